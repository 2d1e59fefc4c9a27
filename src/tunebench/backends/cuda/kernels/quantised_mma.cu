// As quantised_rows.cu, on the integer tensor cores, which take the weights' bytes as they are.
// Each run of the input is scaled to 16-bit integers, which are multiplied as two bytes each. A
// block walks over tiles of 16 rows of the weight, whose depth its warps share. The grid is (any
// number of blocks, row groups).
//
// IN, OUT       element types
// BLOCK         the weights' type
// DEPTH         the length of a row
// THREADS       of a block
// AHEAD         steps that a warp has on their way. In one, it takes four pieces of each row
// ROWS          rows that share each unpacking
// NORM, GATE    whether to normalise the input, and the output's `Gate`
// RESIDUAL      whether to add one
#include "decoder.cuh"
#include "ggml_blocks.cuh"

constexpr int WARPS = THREADS / 32, MATRICES = GATE ? 2 : 1, COLUMNS = 16 / MATRICES;
constexpr int PIECES = DEPTH / PIECE, PASSES = (PIECES + 4 * WARPS - 1) / (4 * WARPS);
static_assert(DEPTH % PIECE == 0 && ROWS * COLUMNS <= THREADS);

// The inputs that meet one piece. Each is its run's unit times (256 high + low).
struct alignas(16) Inputs {
  Chunk<16> bytes[2][2];  // [run, high and low]
  Floats<4> factors;      // The unit and the sum of each run.

  DEVICE void set(int run, const Floats<RUN>& x) {
    constexpr float TOP = 127 * 256, ROUNDER = 0x1.8p23f + 128;
    float peak = 0x1p-100f, sum = 0;
#pragma unroll
    for (float each : x.at) peak = fmaxf(peak, fabsf(each));
    const float gain = TOP * quick_reciprocal(peak);
    Chunk<16> high, low;
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      unsigned whole[4];  // In its last bits, a float of this size has the integer plus 128.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float lifted = x.at[4 * w + i] * gain + ROUNDER;
        whole[i] = __float_as_uint(lifted), sum += lifted - ROUNDER;
      }
      const unsigned front = __byte_perm(whole[0], whole[1], 0x5140);
      const unsigned back = __byte_perm(whole[2], whole[3], 0x5140);
      high.words[w] = __byte_perm(front, back, 0x7632);
      low.words[w] = __byte_perm(front, back, 0x5410) ^ 128 * EACH_BYTE;
    }
    bytes[run][0] = high, bytes[run][1] = low;
    store(factors.at + 2 * run, Floats<2>{{peak / TOP, sum}});  // The sum keeps any NaN.
  }
};

struct Shared {
  Inputs inputs[ROWS][PIECES];
  alignas(16) float squares[ROWS][WARPS];
  alignas(16) float sums[2][ROWS][16][WARPS];  // Of a tile, and of the one before it.
};

// x: [ROWS, DEPTH], of which `rows` are there.
DEVICE void stage(Shared& shared, const IN* x, const float* scale, int rows) {
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    float squares = 0;
#pragma unroll 2
    for (int first = 0; first < 2 * PIECES; first += THREADS) {
      const int run = first + threadIdx.x;
      if (2 * PIECES % THREADS && run >= 2 * PIECES) break;
      const int at = BLOCK::start(run / 2) + run % 2 * BLOCK::GAP;
      const Floats<RUN> values = load<RUN>(x + min(i, rows - 1) * DEPTH + at);
      squares += dot(values, values);
      shared.inputs[i][run / 2].set(run % 2, scale ? values * load<RUN>(scale + at) : values);
    }
    if (NORM) squares = lanes_sum(squares);
    if (NORM && threadIdx.x % 32 == 0) shared.squares[i][threadIdx.x / 32] = squares;
  }
  __syncthreads();
}

// Four neighbouring lanes have four pieces of the same two rows. Each piece's bytes fill two
// columns of the right operand, with zeros for the other pieces, so a lane gets its own piece's
// sums.
DEVICE void add_piece(float (&sums)[ROWS][2], const BLOCK (&held)[2], const Shared& shared,
                      int piece) {
  const int lane = threadIdx.x % 32, place = min(piece, PIECES - 1);
#pragma unroll
  for (int second = 0; second < 2; ++second) {
    const decltype(held->run(0, 0)) runs[2] = {held[0].run(place % 8, second),
                                               held[1].run(place % 8, second)};
    const unsigned *upper = runs[0].bytes.words, *lower = runs[1].bytes.words;
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const Inputs& given = shared.inputs[i][place];
      Chunk<16> x = {};
      if (lane / 8 == lane % 4) x = given.bytes[second][lane / 4 % 2];
      int dots[4] = {};
#pragma unroll
      for (int w = 0; w < 4; w += 2)
        mma<Uint8>(dots, {upper[w], lower[w], upper[w + 1], lower[w + 1]}, x.words[w],
                   x.words[w + 1]);
      const Floats<2> factors = load<2>(given.factors.at + 2 * second);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const float whole = 256 * dots[2 * h] + dots[2 * h + 1];
        const float part = runs[h].scale * whole + runs[h].offset * factors.at[1];
        if (PIECES % (4 * WARPS) == 0 || piece < PIECES) sums[i][h] += factors.at[0] * part;
      }
    }
  }
}

DEVICE float over_warps(const float (&parts)[WARPS]) {
  return dot(load<WARPS>(parts), filled<WARPS>(1));
}

// The arguments are those of quantised_rows.
extern "C" __global__ void __launch_bounds__(THREADS, ROWS > 1 ? 1 : 512 / THREADS)
    quantised_mma(const IN* x, const IN* residual, Blocks weights, const float* scale,
                  const float* bias, OUT* y, int rows, int first_column, int columns, int pitch,
                  float eps) {
  admit_successor();
  const int warp = threadIdx.x / 32, lane_row = threadIdx.x % 32 / 4, first_row = blockIdx.y * ROWS;
  const int start = blockIdx.x * COLUMNS, stride = gridDim.x * COLUMNS;
  const int steps = (columns - start + stride - 1) / stride * PASSES;
  const auto piece_of = [&](int step) {
    return (step % PASSES * WARPS + warp) * 4 + int(threadIdx.x % 4);
  };

  BLOCK held[AHEAD][2];
  const auto fetch = [&](BLOCK(&into)[2], int step) {
    if (step >= steps) return;
    const int column = start + step / PASSES * stride + lane_row;
    const int piece = min(piece_of(step), PIECES - 1);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row =
          GATE ? h * columns + min(column, columns - 1) : min(column + 8 * h, columns - 1);
      into[h].fetch(weights, row * PIECES + piece);
    }
  };
#pragma unroll
  for (int ahead = 0; ahead < AHEAD; ++ahead) fetch(held[ahead], ahead);
  if (scale && threadIdx.x < PIECES) prefetch_line(scale + threadIdx.x * PIECE);

  // Each of the first threads finishes one row of one column. It loads what it adds a tile ahead.
  const int own_row = threadIdx.x / COLUMNS, own_column = threadIdx.x % COLUMNS;
  const bool finishes = own_row < ROWS && first_row + own_row < rows;
  const int own_start = (first_row + own_row) * pitch + first_column;
  IN carried = {};
  float shifts[MATRICES] = {};
  const auto fetch_terms = [&](int column) {
    if (!finishes || column >= columns) return;
    if (RESIDUAL) carried = residual[own_start + column];
#pragma unroll
    for (int m = 0; m < MATRICES; ++m)
      if (bias) shifts[m] = bias[m * pitch + first_column + column];
  };

  await_predecessor();
  fetch_terms(start + own_column);
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  stage(shared, x + first_row * DEPTH, scale, rows - first_row);
  const float squares = NORM && finishes ? over_warps(shared.squares[own_row]) : 1;
  const float gain = NORM ? rsqrtf(squares * (1.0f / DEPTH) + eps) : 1;

  float sums[ROWS][2] = {};
  const auto finish = [&](int tile) {
    auto& shown = shared.sums[tile % 2];
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const float sum = lanes_sum<4>(sums[i][h]);
        if (threadIdx.x % 4 == 0) shown[i][lane_row + 8 * h][warp] = sum;
        sums[i][h] = 0;
      }
    __syncthreads();
    const int column = start + tile * stride + own_column;
    if (!finishes || column >= columns) return;
    float own[MATRICES];
#pragma unroll
    for (int m = 0; m < MATRICES; ++m)
      own[m] = over_warps(shown[own_row][own_column + 8 * m]) * gain + shifts[m];
    const float result = GATE ? gated(GATE, own[0], own[MATRICES - 1]) : own[0];
    narrow(y[own_start + column], result + widen(carried));
    fetch_terms(column + stride);
  };
#pragma unroll 1
  for (int round = 0; round < steps; round += AHEAD)
#pragma unroll
    for (int ahead = 0; ahead < AHEAD; ++ahead)
      if (const int step = round + ahead; step < steps) {
        add_piece(sums, held[ahead], shared, piece_of(step));
        fetch(held[ahead], step + AHEAD);
        if (step % PASSES == PASSES - 1) finish(step / PASSES);
      }
}
