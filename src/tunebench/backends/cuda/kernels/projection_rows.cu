// RMS norm, product, and gate or residual in one kernel, for the few rows of a decoder's step.
// Weights are read into registers while the predecessor still runs, so that after it ends only the
// input is left to wait for. The grid is (column groups, row groups).
//
// IN, OUT       element types
// DEPTH         the length of a row
// VECTOR        elements that a lane loads at once
// LANES         lanes that share an output column
// ROWS          rows that share each load of the weights
// NORM, GATE    whether to normalise the input, and the output's `Gate`
// RESIDUAL      whether to add one
#include "decoder.cuh"

constexpr int MATRICES = GATE ? 2 : 1, STRIDE = LANES * VECTOR;
constexpr int ALL_PIECES = (DEPTH + STRIDE - 1) / STRIDE, MOST_HELD = 12;
constexpr int PASSES = (ALL_PIECES * MATRICES + MOST_HELD - 1) / MOST_HELD;
constexpr int PIECES = (ALL_PIECES + PASSES - 1) / PASSES;
static_assert(DEPTH % VECTOR == 0 && ROWS <= LANES);

// x: [rows, DEPTH], weights: [MATRICES, columns, DEPTH], bias: [MATRICES, columns] or null.
// The weights are not __restrict__, which would let the compiler move their loads below the wait.
extern "C" __global__ void __launch_bounds__(256, 1)
    projection_rows(const IN* x, const IN* residual, const IN* weights, const float* bias, OUT* y,
                    int rows, int columns, float eps) {
  admit_successor();
  const int lane = threadIdx.x % LANES, first = blockIdx.y * ROWS, own_row = first + lane;
  const int column = min(int(global_thread() / LANES), columns - 1);  // Idle lanes must shuffle.
  const bool writes = global_thread() / LANES < columns && lane < ROWS && own_row < rows;
  const auto depth = [&](int pass, int piece) {
    return (pass * PIECES + piece) * STRIDE + lane * VECTOR;
  };

  Pack<IN, VECTOR> held[MATRICES][PIECES];
  const auto fetch = [&](int pass) {
#pragma unroll
    for (int m = 0; m < MATRICES; ++m)
#pragma unroll
      for (int piece = 0; piece < PIECES; ++piece)
        held[m][piece] = load_raw<VECTOR>(weights + (m * columns + column) * DEPTH +
                                          min(depth(pass, piece), DEPTH - VECTOR));
  };
  fetch(0);
  float shift[MATRICES] = {};
#pragma unroll
  for (int m = 0; m < MATRICES; ++m)
    if (bias) shift[m] = bias[m * columns + column];

  await_predecessor();
  const float carried = RESIDUAL ? widen(residual[min(own_row, rows - 1) * columns + column]) : 0;
  float sums[ROWS][MATRICES] = {}, squares[ROWS] = {};
#pragma unroll 1
  for (int pass = 0; pass < PASSES; ++pass) {
    if (pass) fetch(pass);
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      Pack<IN, VECTOR> given[PIECES];
#pragma unroll
      for (int piece = 0; piece < PIECES; ++piece)
        given[piece] = load_raw<VECTOR>(x + min(first + i, rows - 1) * DEPTH +
                                        min(depth(pass, piece), DEPTH - VECTOR));
      __syncwarp();  // Keeps the loads together. Spread among their uses, they wait in turn.
#pragma unroll
      for (int piece = 0; piece < PIECES; ++piece) {
        const Floats<VECTOR> value = widen(given[piece]);
        // A branch would hold the loads back, and a factor of 0 would turn infinities into NaN.
        const auto counted = [&](float sum) { return depth(pass, piece) < DEPTH ? sum : 0.0f; };
        if (NORM) squares[i] += counted(dot(value, value));
#pragma unroll
        for (int m = 0; m < MATRICES; ++m) sums[i][m] += counted(dot(value, widen(held[m][piece])));
      }
    }
  }

  float own[MATRICES] = {};  // Lane i finishes row i.
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    const float gain = NORM ? rsqrtf(lanes_sum<LANES>(squares[i]) * (1.0f / DEPTH) + eps) : 1;
#pragma unroll
    for (int m = 0; m < MATRICES; ++m)
      if (const float sum = lanes_sum<LANES>(sums[i][m]); lane == i) own[m] = sum * gain + shift[m];
  }
  const float result = GATE ? gated(GATE, own[0], own[MATRICES - 1]) : own[0];
  if (writes) narrow(y[own_row * columns + column], result + carried);
}
