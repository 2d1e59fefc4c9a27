// Combines the rows of each item by FUNCTION. LANES threads share the rows of VECTOR columns.
#include "source.cuh"

// x: [batch, length, vectors * VECTOR]. `neutral` is what FUNCTION leaves a value unchanged with.
extern "C" __global__ void __launch_bounds__(LANES > 128 ? LANES : 128)
    reduce(Source x, OUT* y, int outputs, int length, Divisor vectors, float neutral, float scale) {
  begin_short_kernel();
  const int output = global_thread() / LANES, lane = threadIdx.x % LANES;
  int item = min(output, outputs - 1);  // Idle lanes stay for the shuffles.
  const int vector = vectors.split(item);

  Floats<VECTOR> total = filled<VECTOR>(neutral);
#pragma unroll 4
  for (int row = lane; row < length; row += LANES) {
    const int at = ((item * length + row) * vectors.value + vector) * VECTOR;
    total = each<fn::FUNCTION>(total, x(at));
  }
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) total.at[i] = across<fn::FUNCTION, LANES>(total.at[i]) * scale;
  if (lane == 0 && output < outputs) store(y + output * VECTOR, total);
}
