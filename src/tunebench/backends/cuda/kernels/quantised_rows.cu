// RMS norm, product with quantised weights, and gate or residual, for the few rows of a decoder's
// step in fp32. A block puts the input in shared memory once, and its teams of lanes then walk over
// the columns, unpacking in registers. Weights are fetched ahead, the first while the predecessor
// still runs. The grid is (any number of blocks, row groups).
//
// IN, OUT       element types
// BLOCK         the weights' type
// DEPTH         the length of a row
// LANES         lanes of a team, each with one piece of a column in each pass
// COLUMNS       columns that a team takes at once, which share each load of the input
// ROWS          rows that share each unpacking
// NORM, GATE    whether to normalise the input, and the output's `Gate`
// RESIDUAL      whether to add one
#include "decoder.cuh"
#include "ggml_blocks.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32, AHEAD = 2;
constexpr int MATRICES = GATE ? 2 : 1, HELD = MATRICES * COLUMNS;
constexpr int PIECES = DEPTH / PIECE, PASSES = (PIECES + LANES - 1) / LANES;
static_assert(DEPTH % PIECE == 0 && ROWS * COLUMNS <= LANES);

// The inputs that meet one piece. Its 36 words keep neighbouring lanes on different banks.
struct alignas(16) Inputs {
  Floats<RUN> runs[2];
  float sums[2];
};

struct Shared {
  Inputs inputs[ROWS][PIECES];
  float squares[ROWS][WARPS];
};

// x: [ROWS, DEPTH], of which `rows` are there.
DEVICE void stage(Shared& shared, const IN* x, const float* scale, int rows) {
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    float squares = 0;
#pragma unroll 2
    for (int run = threadIdx.x; run < 2 * PIECES; run += THREADS) {
      const int at = BLOCK::start(run / 2) + run % 2 * BLOCK::GAP;
      Floats<RUN> values = load<RUN>(x + min(i, rows - 1) * DEPTH + at);
      squares += dot(values, values);
      if (scale) values = values * load<RUN>(scale + at);
      shared.inputs[i][run / 2].runs[run % 2] = values;
      shared.inputs[i][run / 2].sums[run % 2] = dot(values, filled<RUN>(1));
    }
    if (NORM) squares = lanes_sum(squares);
    if (NORM && threadIdx.x % 32 == 0) shared.squares[i][threadIdx.x / 32] = squares;
  }
  __syncthreads();
}

DEVICE void add_piece(float (&sums)[ROWS][HELD], const BLOCK (&held)[HELD], const Shared& shared,
                      int piece) {
#pragma unroll
  for (int second = 0; second < 2; ++second) {
    decltype(held->run(0, 0)) runs[HELD];
#pragma unroll
    for (int h = 0; h < HELD; ++h) runs[h] = held[h].run(piece % 8, second);
    float dots[ROWS][HELD] = {};
#pragma unroll
    for (int word = 0; word < RUN / 4; ++word)
#pragma unroll
      for (int i = 0; i < ROWS; ++i) {
        const Floats<4> x = load<4>(shared.inputs[i][piece].runs[second].at + 4 * word);
#pragma unroll
        for (int h = 0; h < HELD; ++h)
#pragma unroll
          for (int j = 0; j < 4; ++j)
            dots[i][h] += x.at[j] * runs->lifted(runs[h].bytes.words[word], j);
      }
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
#pragma unroll
      for (int h = 0; h < HELD; ++h) {
        const float offset = runs[h].offset - runs->LIFT * runs[h].scale;
        sums[i][h] += runs[h].scale * dots[i][h] + offset * shared.inputs[i][piece].sums[second];
      }
  }
}

// x: [rows, DEPTH], weights: [MATRICES, columns, DEPTH], scale: [DEPTH] or null.
// They give `columns` of the `pitch` columns of y, from `first_column`. bias: [MATRICES, pitch] or
// null.
extern "C" __global__ void __launch_bounds__(THREADS, ROWS > 1 ? 1 : 2)
    quantised_rows(const IN* x, const IN* residual, Blocks weights, const float* scale,
                   const float* bias, OUT* y, int rows, int first_column, int columns, int pitch,
                   float eps) {
  admit_successor();
  const int lane = threadIdx.x % LANES, first_row = blockIdx.y * ROWS;
  const int start = global_thread() / LANES * COLUMNS,
            stride = gridDim.x * THREADS / LANES * COLUMNS;
  // The teams of a warp shuffle together, so all take as many steps as its first.
  const int warp_start = global_thread() / 32 * (32 / LANES) * COLUMNS;
  const int steps = (max(columns - warp_start, 0) + stride - 1) / stride * PASSES;

  BLOCK held[AHEAD][HELD];
  const auto fetch = [&](BLOCK(&into)[HELD], int step) {
    if (step >= steps) return;
    const int piece = min(step % PASSES * LANES + lane, PIECES - 1);
#pragma unroll
    for (int h = 0; h < HELD; ++h) {
      const int column = min(start + step / PASSES * stride + h % COLUMNS, columns - 1);
      into[h].fetch(weights, (h / COLUMNS * columns + column) * PIECES + piece);
    }
  };
#pragma unroll
  for (int ahead = 0; ahead < AHEAD; ++ahead) fetch(held[ahead], ahead);

  await_predecessor();
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  stage(shared, x + first_row * DEPTH, scale, rows - first_row);

  // Each of a team's first lanes finishes one row of one column.
  const int own_row = min(lane / COLUMNS, ROWS - 1);
  const bool finishes = lane < ROWS * COLUMNS && first_row + own_row < rows;
  float gain = 1;
  if (NORM) {
    const float squares = dot(load<WARPS>(shared.squares[own_row]), filled<WARPS>(1));
    gain = rsqrtf(squares * (1.0f / DEPTH) + eps);
  }

  float sums[ROWS][HELD] = {};
  const auto take = [&](BLOCK(&now)[HELD], int step) {
    const int column = start + step / PASSES * stride + lane % COLUMNS;
    const int piece = step % PASSES * LANES + lane;
    const bool is_last = step % PASSES == PASSES - 1,
               writes = is_last && finishes && column < columns;
    const int at = (first_row + own_row) * pitch + first_column + column;
    const float carried = RESIDUAL && writes ? widen(residual[at]) : 0;
    float own[MATRICES] = {};
#pragma unroll
    for (int m = 0; m < MATRICES; ++m)
      if (bias && writes) own[m] = bias[m * pitch + first_column + column];

    if (PIECES % LANES == 0 || piece < PIECES) add_piece(sums, now, shared, piece);
    fetch(now, step + AHEAD);
    if (!is_last) return;
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
#pragma unroll
      for (int h = 0; h < HELD; ++h) {
        const float sum = lanes_sum<LANES>(sums[i][h]);
        if (lane == i * COLUMNS + h % COLUMNS) own[h / COLUMNS] += sum * gain;
        sums[i][h] = 0;
      }
    const float result = GATE ? gated(GATE, own[0], own[MATRICES - 1]) : own[0];
    if (writes) narrow(y[at], result + carried);
  };
#pragma unroll 1
  for (int step = 0; step < steps; step += AHEAD)
#pragma unroll
    for (int ahead = 0; ahead < AHEAD; ++ahead)
      if (step + ahead < steps) take(held[ahead], step + ahead);
}
