// Depthwise convolution of 16-bit numbers on the tensor cores.
//
// The image is seen as cells of four pixels. What one input cell adds to one output cell, in a pair
// of channels, is a product with an 8 x 8 matrix of taps and zeros, so a 7 x 7 window is 4 x 4 such
// products. An mma does two of them for 16 cells. A lane holds one pixel of a cell, and the 16
// bytes that it loads are its operands for four pairs of channels, just as they lie in memory.
//
// A warp has 8 channels of 16 strips. A strip is ROWS output cells, one below another, which share
// each input that they load.
//
// IN, OUT                    element types
// CELL_H                     a cell's height: 2, or 4 for a window of one column
// CELLS_DOWN, CELLS_ACROSS   input cells under one output cell
// DOWN, ACROSS               the strides
// ROWS                       cells of a strip
#include "patches.cuh"

constexpr int CELL_W = 4 / CELL_H, PAIRS = 4;
// A filter has zeros around it, for the pixels of those cells that are outside an output's window.
constexpr int TAPS_DOWN = CELLS_DOWN * CELL_H + (CELL_H - 1) * DOWN;
constexpr int TAPS_ACROSS = CELLS_ACROSS * CELL_W + (CELL_W - 1) * ACROSS;
constexpr int TAPS = TAPS_DOWN * TAPS_ACROSS;
static_assert(sizeof(IN) == 2);

using Pixel = Chunk<16>;  // A word for each pair of channels.

struct Filters {
  const Pixel* taps;  // [channels / 8, TAPS_DOWN, TAPS_ACROSS], padded to whole blocks
  int staged;         // Where they go in shared memory.
};

// How many a patch has.
struct Strips {
  Divisor across, down;
};

// The place of this lane's pixel in the first cell of a strip.
struct Strip {
  int patch, row, column, pixel_row, pixel_column;

  DEVICE Strip(const Strips& strips, int index) : patch(index) {
    column = strips.across.split(patch) * CELL_W;
    row = strips.down.split(patch) * ROWS * CELL_H;
    pixel_row = threadIdx.x % 4 / CELL_W, pixel_column = threadIdx.x % CELL_W;
  }

  // A strip past the block's last patch reads that one again.
  DEVICE const char* input(const Block& b) const {
    return b.inputs.at(min(patch, b.patches.value - 1), row * DOWN + pixel_row,
                       column * ACROSS + pixel_column);
  }

  DEVICE char* sum(const Block& b, int cell) const {
    return b.sums.at(patch, row + cell * CELL_H + pixel_row, column + pixel_column);
  }
};

// Adds N columns of input cells, from the column `first` on.
template <int N>
DEVICE void add_cells(float (&sums)[ROWS][PAIRS][4], const Pixel* taps,
                      const char* const (&strips)[2], const Staged& inputs, int first) {
  // This lane's column of the matrix belongs to one channel of the pair.
  const unsigned own_channel = threadIdx.x / 4 % 2 ? 0xffff0000 : 0xffff;
  unsigned b[CELLS_DOWN][PAIRS][N];
#pragma unroll
  for (int i = 0; i < CELLS_DOWN * N; ++i) {
    const Pixel tap = taps[i / N * CELL_H * TAPS_ACROSS + (first + i % N) * CELL_W];
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) b[i / N][pair][i % N] = tap.words[pair] & own_channel;
  }

#pragma unroll
  for (int row = 0; row < (ROWS - 1) * DOWN + CELLS_DOWN; ++row) {
    unsigned a[PAIRS][2 * N];
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      const int offset =
          row * CELL_H * inputs.row_pitch + (first + i / 2) * CELL_W * inputs.column_pitch;
      const Pixel pixel = *reinterpret_cast<const Pixel*>(strips[i % 2] + offset);
#pragma unroll
      for (int pair = 0; pair < PAIRS; ++pair) a[pair][i] = pixel.words[pair];
    }
#pragma unroll
    for (int i = 0; i < ROWS * PAIRS; ++i) {
      const int cell = i / PAIRS, pair = i % PAIRS, r = row - cell * DOWN;
      if (r < 0 || r >= CELLS_DOWN) continue;
      if constexpr (N == 2)
        mma<IN>(sums[cell][pair], a[pair], b[r][pair][0], b[r][pair][1]);
      else
        short_mma<IN>(sums[cell][pair], a[pair], b[r][pair][0]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(256)
    depthwise_mma(Convolution c, Block b, Filters filters, Strips strips) {
  admit_successor();
  int tile = blockIdx.x, team = threadIdx.x / 32;
  const int vectors = b.inputs.vectors.value, first_vector = b.slices.split(tile) * vectors;
  const int vector = b.inputs.vectors.split(team), lane = threadIdx.x % 32;

  Pixel* const taps = reinterpret_cast<Pixel*>(dynamic_shared() + filters.staged);
#pragma unroll 1
  for (int i = threadIdx.x; i < vectors * TAPS; i += blockDim.x)
    copy_async<16>(taps + i, filters.taps + first_vector * TAPS + i, true);
  const Floats<8> bias = load<8>(c.bias + min(8 * (first_vector + vector), c.columns - 8));

  // The lane's tap is the one between its input pixel and the output pixel of its matrix column.
  const Strip own[2] = {{strips, 16 * team + lane / 4}, {strips, 16 * team + lane / 4 + 8}};
  const int tap_row = own[0].pixel_row + (CELL_H - 1 - lane / 8 / CELL_W) * DOWN;
  const int tap_column = own[0].pixel_column + (CELL_W - 1 - lane / 8 % CELL_W) * ACROSS;
  const Pixel* const own_taps = taps + vector * TAPS + tap_row * TAPS_ACROSS + tap_column;
  const char* const inputs[2] = {own[0].input(b) + vector * b.inputs.vector_pitch,
                                 own[1].input(b) + vector * b.inputs.vector_pitch};
  load_patches(c, b, tile * b.patches.value, 8 * first_vector);

  float sums[ROWS][PAIRS][4];  // Two channels of the first strip, then of the second.
#pragma unroll
  for (int i = 0; i < ROWS * 16; ++i)
    sums[i / 16][i / 4 % 4][i % 4] = bias.at[i / 4 % 4 * 2 + i % 2];
#pragma unroll 1
  for (int first = 0; first + 2 <= CELLS_ACROSS; first += 2)
    add_cells<2>(sums, own_taps, inputs, b.inputs, first);
  if constexpr (CELLS_ACROSS % 2) add_cells<1>(sums, own_taps, inputs, b.inputs, CELLS_ACROSS - 1);

  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2 * ROWS; ++i) {
    const int strip = i / ROWS, cell = i % ROWS;
    Floats<8> pixel;
#pragma unroll
    for (int k = 0; k < 8; ++k) pixel.at[k] = sums[cell][k / 2][2 * strip + k % 2];
    if (own[strip].patch < b.patches.value) stage(own[strip].sum(b, cell), 8 * vector, pixel);
  }
  store_patches(c, b, tile * b.patches.value, 8 * first_vector);
}
