// A projection whose lanes take one column each. Weights are read into registers while the
// predecessor still runs, so that after it ends only the input is left to wait for. The grid is
// (column groups, row groups).
#include "projection.cuh"

// x: [rows, DEPTH], weights: [MATRICES, columns, DEPTH], bias: [MATRICES, columns] or null.
// The weights are not __restrict__, which would let the compiler move their loads below the wait.
extern "C" __global__ void __maxnreg__(REGISTERS)
    projection_rows(const IN* x, const IN* residual, const IN* weights, const float* bias, OUT* y,
                    int rows, int columns, float eps) {
  admit_successor();
  const int first = blockIdx.y * ROWS, own_row = first + own_lane();
  const int column = min(int(global_thread() / LANES), columns - 1);  // Idle lanes must shuffle.
  const bool writes = global_thread() / LANES < columns && own_lane() < ROWS && own_row < rows;

  Weights held;
  const auto fetch = [&](int pass) {
#pragma unroll
    for (int m = 0; m < MATRICES; ++m)
#pragma unroll
      for (int piece = 0; piece < PIECES; ++piece)
        held[m][piece] =
            Products::weights_at(piece_in(weights + (m * columns + column) * DEPTH, pass, piece));
  };
  fetch(0);
  const Bias shift(bias, column, columns);

  await_predecessor();
  const float carried = RESIDUAL ? widen(residual[min(own_row, rows - 1) * columns + column]) : 0;
  Sums sums;
#pragma unroll 1
  for (int pass = 0; pass < PASSES; ++pass) {
    if (pass) fetch(pass);
#pragma unroll
    for (int i = 0; i < ROWS; ++i)  // Spare rows repeat the last.
      sums.add(i, pass, held, Input(x + (i ? min(first + i, rows - 1) : first) * DEPTH, pass));
  }
  const float result = sums.result(shift, eps);
  if (writes) narrow(y[own_row * columns + column], result + carried);
}
