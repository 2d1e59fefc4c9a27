// Softmax, or its LOGARITHM, along rows. LANES threads hold one in registers, in PIECES vectors
// each.
#include "functions.cuh"

extern "C" __global__ void __launch_bounds__(LANES > 128 ? LANES : 128)
    softmax_rows(const IN* x, OUT* y, int rows, int length) {
  begin_short_kernel();
  const int row = blockIdx.x * (blockDim.x / LANES) + threadIdx.x / LANES;
  const auto column = [](int piece) { return int(piece * LANES + threadIdx.x % LANES) * VECTOR; };
  x += min(row, rows - 1) * length;  // Idle lanes stay for the shuffles.

  Floats<VECTOR> values[PIECES];
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece)
    values[piece] = load<VECTOR>(x + min(column(piece), length - VECTOR));
  float peak = -INFINITE, total = 0;
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece)  // A NaN comes back in the total.
    for (float value : values[piece].at) peak = fmaxf(peak, value);
  peak = across<fn::maximum, LANES>(peak);
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece)
    for (float& value : values[piece].at) {
      const float share = quick_exp2((value - peak) * LOG2_E);
      if (column(piece) < length) total += share;
      value = LOGARITHM ? value - peak : share;
    }
  total = across<fn::add, LANES>(total);

  const Floats<VECTOR> by = filled<VECTOR>(LOGARITHM ? logf(total) : 1 / total);
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece)
    if (column(piece) < length && row < rows)
      store(y + row * length + column(piece), LOGARITHM ? each<fn::subtract>(values[piece], by)
                                                        : each<fn::multiply>(values[piece], by));
}
