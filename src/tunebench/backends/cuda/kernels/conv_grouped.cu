// Grouped or dilated convolution with plain FMA.
//
// VECTOR               output channels of a thread: of one group, unless it is DEPTHWISE
// PIXELS               neighbouring output pixels of a thread
// WINDOW_W, ACROSS,    the window's width, stride and dilation along a row. Known here, they let
// SPREAD               neighbouring pixels share their loads
#include "numbers.cuh"

constexpr int UNROLLED = WINDOW_W <= 7 ? WINDOW_W : 1;

struct Window {
  int height, width, channels, depth;  // `depth` is the channels of one group.
  int filter_height, down, spread_down, top, left, out_width;
  Divisor vectors, strips, out_height, group_columns;
};

// filters: [filter_height, WINDOW_W, depth, output channels]
extern "C" __global__ void __launch_bounds__(128)
    conv_grouped(const IN* x, const IN* residual, const float* __restrict__ filters,
                 const float* __restrict__ bias, OUT* y, int count, Window w,
                 Activation activation) {
  begin_short_kernel();
  if (global_thread() >= count) return;
  int item = global_thread();
  const int columns = w.vectors.value * VECTOR, column = w.vectors.split(item) * VECTOR;
  const int q = w.strips.split(item) * PIXELS, p = w.out_height.split(item);
  int group = column;
  w.group_columns.split(group);
  const int depth = DEPTHWISE ? 1 : w.depth, left = q * ACROSS - w.left;

  Floats<VECTOR> sums[PIXELS];
  for (auto& sum : sums) sum = load<VECTOR>(bias + column);
  for (int r = 0; r < w.filter_height; ++r) {
    const int row = p * w.down - w.top + r * w.spread_down;
    if (row < 0 || row >= w.height) continue;
    for (int c = 0; c < depth; ++c) {
      const IN* line = x + (item * w.height + row) * w.width * w.channels + group * depth + c;
      const auto pixel = [&](int step) {
        if (unsigned(left + step) >= w.width) return filled<VECTOR>(0);
        const IN* at = line + (left + step) * w.channels;
        if constexpr (DEPTHWISE) return load<VECTOR>(at);
        return filled<VECTOR>(widen(*at));
      };
#pragma unroll UNROLLED
      for (int s = 0; s < WINDOW_W; ++s) {
        const int tap = (r * WINDOW_W + s) * depth + c;
        const Floats<VECTOR> weight = load<VECTOR>(filters + tap * columns + column);
#pragma unroll
        for (int i = 0; i < PIXELS; ++i) {
          const Floats<VECTOR> values = pixel(i * ACROSS + s * SPREAD);
#pragma unroll
          for (int k = 0; k < VECTOR; ++k) sums[i].at[k] += values.at[k] * weight.at[k];
        }
      }
    }
  }

  const int first = ((item * w.out_height.value + p) * w.out_width + q) * columns + column;
#pragma unroll
  for (int i = 0; i < PIXELS; ++i) {
    if (q + i >= w.out_width) break;
    if (residual) sums[i] += load<VECTOR>(residual + first + i * columns);
    store(y + first + i * columns, activation(sums[i]));
  }
}
