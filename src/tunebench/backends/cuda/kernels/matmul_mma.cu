// The product of two activations on the tensor cores. A block of 2 x 2 warps takes a square tile,
// and the next slab of both operands arrives while one is used.
//
// TILE               the side of a block's tile
// A_PIECE, B_PIECE   elements in one copy. They divide the depth and the width
#include "staging.cuh"

constexpr int THREADS = 128, SLAB = 32, PATCH = TILE / 2;
constexpr int STEP = 32 / sizeof(IN);  // The depth of one mma.
static_assert(PATCH % 16 == 0);

// Rows are padded, so that those which a warp reads together miss each other's banks.
struct alignas(16) Slab {
  IN a[TILE][SLAB + 16 / sizeof(IN)], b[SLAB][TILE + 8];
};

// Starts to copy ROWS x COLUMNS from (top, left) of a matrix. What lies outside that is zero.
template <int COLUMNS, int PIECE, int ROWS, int PITCH>
DEVICE void request(IN (&tile)[ROWS][PITCH], const IN* matrix, int top, int left, int height,
                    int width) {
  constexpr int PIECES = COLUMNS / PIECE;
  for (int i = threadIdx.x; i < ROWS * PIECES; i += THREADS) {
    const int row = i / PIECES, column = i % PIECES * PIECE;
    const bool inside = top + row < height && left + column < width;
    const int at = inside ? (top + row) * width + left + column : 0;
    copy_piece<PIECE>(&tile[row][column], matrix + at, inside);
  }
}

// The right operands of two mmas side by side, from (k, column) of a slab.
template <typename T, int PITCH>
DEVICE void load_columns(unsigned (&operands)[4], const T (&b)[SLAB][PITCH], int k, int column) {
  const int lane = threadIdx.x % 32;
  if constexpr (sizeof(T) == 2) {
    load_matrices_transposed(operands, &b[k + lane % 16][column + lane / 16 * 8]);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float x = b[k + i % 2 * 4 + lane % 4][column + i / 2 * 8 + lane / 4];
      operands[i] = as_operand(__float_as_uint(x));
    }
  }
}

// a: [batch, height, depth], b: [batch, depth, width]
extern "C" __global__ void __launch_bounds__(THREADS)
    matmul_mma(const IN* a, const IN* b, OUT* y, int height, int depth, int width,
               Divisor tiles_across, Divisor tiles_down) {
  begin_short_kernel();
  Slab* const slabs = reinterpret_cast<Slab*>(dynamic_shared());  // [2]
  int item = blockIdx.x;
  const int left = tiles_across.split(item) * TILE, top = tiles_down.split(item) * TILE;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int own_row = warp / 2 * PATCH, own_column = warp % 2 * PATCH;
  a += item * height * depth;
  b += item * depth * width;
  const auto request_slab = [&](int number) {
    request<SLAB, A_PIECE>(slabs[number % 2].a, a, top, number * SLAB, height, depth);
    request<TILE, B_PIECE>(slabs[number % 2].b, b, number * SLAB, left, depth, width);
    commit_copies();
  };
  request_slab(0);

  float sums[PATCH / 16][PATCH / 8][4] = {};
  for (int number = 0; number * SLAB < depth; ++number) {
    await_tiles();
    if ((number + 1) * SLAB < depth) request_slab(number + 1);
    const Slab& slab = slabs[number % 2];
#pragma unroll
    for (int k = 0; k < SLAB; k += STEP) {
      unsigned rows[PATCH / 16][4];
#pragma unroll
      for (int m = 0; m < PATCH / 16; ++m) {
        load_matrices(rows[m], &slab.a[own_row + m * 16 + lane % 16][k + lane / 16 * STEP / 2]);
#pragma unroll
        for (unsigned& word : rows[m]) word = as_operand(word);
      }
#pragma unroll
      for (int n = 0; n < PATCH / 8; n += 2) {
        unsigned columns[4];
        load_columns(columns, slab.b, k, own_column + n * 8);
#pragma unroll
        for (int m = 0; m < PATCH / 16; ++m) {
          mma<IN>(sums[m][n], rows[m], columns[0], columns[1]);
          mma<IN>(sums[m][n + 1], rows[m], columns[2], columns[3]);
        }
      }
    }
  }

#pragma unroll
  for (int m = 0; m < PATCH / 8; ++m) {
    const int row = top + own_row + m * 8 + lane / 4;
    if (row >= height) continue;
#pragma unroll
    for (int n = 0; n < PATCH / 8; ++n) {
      const float* pair = &sums[m / 2][n][m % 2 * 2];
      store_within<B_PIECE % 2 == 0>(y + (item * height + row) * width,
                                     left + own_column + n * 8 + lane % 4 * 2, width,
                                     Floats<2>{{pair[0], pair[1]}});
    }
  }
}
