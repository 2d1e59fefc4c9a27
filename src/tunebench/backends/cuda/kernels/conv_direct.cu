// Convolution of any shape with plain FMA. It suits inputs of one or a few channels.
//
// IN, OUT   element types
// VECTOR    output channels of a thread
// PIXELS    neighbouring output pixels of a thread
// RUN       input elements under one row of a filter
#include "numbers.cuh"

constexpr int UNROLLED = RUN < 8 ? RUN : 1;

struct Window {
  int height, width, channels, filter_height;
  int down, across, top, left, out_width;
  Divisor vectors, strips, out_height;
};

// filters: [filter_height, filter_width, channels, output channels]
extern "C" __global__ void conv_direct(const IN* x, const IN* residual,
                                       const float* __restrict__ filters,
                                       const float* __restrict__ bias, OUT* y, int count, Window w,
                                       Activation activation) {
  begin_short_kernel();
  if (global_thread() >= count) return;
  int item = global_thread();
  const int columns = w.vectors.value * VECTOR, column = w.vectors.split(item) * VECTOR;
  const int q = w.strips.split(item) * PIXELS, p = w.out_height.split(item);

  Floats<VECTOR> sums[PIXELS];
  for (auto& sum : sums) sum = load<VECTOR>(bias + column);
  for (int r = 0; r < w.filter_height; ++r) {
    const int row = p * w.down - w.top + r;
    if (row < 0 || row >= w.height) continue;
    const IN* line = x + (item * w.height + row) * w.width * w.channels;
#pragma unroll UNROLLED
    for (int j = 0; j < RUN; ++j) {
      const Floats<VECTOR> weight = load<VECTOR>(filters + (r * RUN + j) * columns + column);
#pragma unroll
      for (int i = 0; i < PIXELS; ++i) {
        const int at = ((q + i) * w.across - w.left) * w.channels + j;
        const float value = unsigned(at) < w.width * w.channels ? widen(line[at]) : 0.0f;
#pragma unroll
        for (int k = 0; k < VECTOR; ++k) sums[i].at[k] += value * weight.at[k];
      }
    }
  }

#pragma unroll
  for (int i = 0; i < PIXELS; ++i) {
    if (q + i >= w.out_width) break;
    const int at = ((item * w.out_height.value + p) * w.out_width + q + i) * columns + column;
    if (residual) sums[i] += load<VECTOR>(residual + at);
    store(y + at, activation(sums[i]));
  }
}
