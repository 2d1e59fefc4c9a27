// Softmax, or its LOGARITHM, down each column of each item. LANES threads share a column.
#include "functions.cuh"

// x: [batch, length, width]
extern "C" __global__ void __launch_bounds__(LANES > 128 ? LANES : 128)
    softmax(const IN* x, OUT* y, int columns, int length, Divisor width) {
  begin_short_kernel();
  const int column = global_thread() / LANES, lane = threadIdx.x % LANES;
  int item = min(column, columns - 1);  // Idle lanes stay for the shuffles.
  const int inner = width.split(item);
  const auto at = [&](int row) { return (item * length + row) * width.value + inner; };

  float peak = -INFINITE, total = 0;
  for (int row = lane; row < length; row += LANES) peak = larger(peak, widen(x[at(row)]));
  peak = across<fn::maximum, LANES>(peak);
  for (int row = lane; row < length; row += LANES) total += expf(widen(x[at(row)]) - peak);
  total = across<fn::add, LANES>(total);

  if (column >= columns) return;
  for (int row = lane; row < length; row += LANES) {
    const float shifted = widen(x[at(row)]) - peak;
    narrow(y[at(row)], LOGARITHM ? shifted - logf(total) : expf(shifted) / total);
  }
}
