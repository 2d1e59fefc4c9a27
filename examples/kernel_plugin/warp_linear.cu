// Linear: a warp takes one element of the output.
//
// IN, OUT   element types, which tunebench sets
// WARPS     warps in a block
// VECTOR    elements that a lane loads at once
#include "numbers.cuh"

// x: [rows, depth], weights: [columns, depth], residual and y: [rows, columns]
extern "C" __global__ void warp_linear(const IN* x, const IN* residual, const float* weights,
                                       const float* bias, OUT* y, int rows, int depth, int columns,
                                       int relu) {
  const int lane = threadIdx.x % 32, at = blockIdx.x * WARPS + threadIdx.x / 32;
  if (at >= rows * columns) return;
  const int row = at / columns, column = at % columns;

  float sum = 0;
  for (int k = lane * VECTOR; k < depth; k += 32 * VECTOR) {
    const Floats<VECTOR> value = load<VECTOR>(x + row * depth + k);
    const Floats<VECTOR> weight = load<VECTOR>(weights + column * depth + k);
    for (int i = 0; i < VECTOR; ++i) sum += value.at[i] * weight.at[i];
  }
  sum = lanes_sum(sum) + bias[column];

  if (lane) return;
  if (residual) sum += widen(residual[at]);
  narrow(y[at], relu ? larger(0.0f, sum) : sum);
}
