// Linear of any shape with plain FMA: a warp takes one output column of ROWS rows. It suits few
// rows.
//
// IN, OUT   element types
// VECTOR    elements that a lane loads at once
// ROWS      rows that share each load of the weights
#include "numbers.cuh"

// x: [rows, depth], weights: [columns, depth]
extern "C" __global__ void linear_rows(const IN* x, const IN* residual,
                                       const IN* __restrict__ weights,
                                       const float* __restrict__ bias, OUT* y, int rows, int depth,
                                       Divisor columns, Activation activation) {
  begin_short_kernel();
  const int lane = threadIdx.x % 32;
  int first = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  const int column = columns.split(first);
  first *= ROWS;
  if (first >= rows) return;

  float sums[ROWS] = {};
#pragma unroll 4
  for (int k = lane * VECTOR; k < depth; k += 32 * VECTOR) {
    const Floats<VECTOR> weight = load<VECTOR>(weights + column * depth + k);
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const Floats<VECTOR> value = load<VECTOR>(x + min(first + i, rows - 1) * depth + k);
#pragma unroll
      for (int j = 0; j < VECTOR; ++j) sums[i] += value.at[j] * weight.at[j];
    }
  }

  Floats<1> own = {};  // Lane i finishes row i.
#pragma unroll
  for (int i = 0; i < ROWS; ++i)
    if (const float sum = lanes_sum(sums[i]); lane == i) own.at[0] = sum + bias[column];
  if (lane >= ROWS || first + lane >= rows) return;
  const int at = (first + lane) * columns.value + column;
  if (residual) own += load<1>(residual + at);
  store(y + at, activation(own));
}
