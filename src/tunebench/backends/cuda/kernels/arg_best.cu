// The row of each column's LARGEST value, or else its smallest. Among equals it takes the first, or
// the LAST. LANES threads share a column.
#include "ranked.cuh"

// x: [batch, length, width]
extern "C" __global__ void __launch_bounds__(LANES > 128 ? LANES : 128)
    arg_best(const IN* x, float* y, int columns, int length, Divisor width) {
  begin_short_kernel();
  const int column = global_thread() / LANES, lane = threadIdx.x % LANES;
  int item = min(column, columns - 1);  // Idle lanes stay for the shuffles.
  const int inner = width.split(item);

  // With these signs, the largest key wins, and then the largest rank.
  constexpr float KEY_SIGN = LARGEST ? 1 : -1, ROW_SIGN = LAST ? 1 : -1;
  float best = -INFINITE, rank = -INFINITE;
#pragma unroll 4
  for (int row = lane; row < length; row += LANES) {
    const float key = KEY_SIGN * key_of<float>(x[(item * length + row) * width.value + inner]);
    if (key > best || (key == best && ROW_SIGN * row > rank)) best = key, rank = ROW_SIGN * row;
  }
  const bool holds_it = across<fn::maximum, LANES>(best) == best;
  rank = across<fn::maximum, LANES>(holds_it ? rank : -INFINITE);
  if (lane == 0 && column < columns) y[column] = fabsf(rank);
}
