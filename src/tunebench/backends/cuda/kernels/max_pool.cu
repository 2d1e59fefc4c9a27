// Max-pool over a window of WINDOW_H x WINDOW_W. A thread takes VECTOR channels of one output
// pixel.
#include "output.cuh"

struct Window {
  int height, width, down, across, top, left;
  Divisor vectors, out_width, out_height;
};

extern "C" __global__ void max_pool(const IN* x, Output y, int count, Window w) {
  begin_short_kernel();
  if (global_thread() >= count) return;
  int item = global_thread();
  const int vector = w.vectors.split(item);
  const int left = w.out_width.split(item) * w.across - w.left;
  const int top = w.out_height.split(item) * w.down - w.top;

  // Padding repeats the edge, which is in the window anyway. So no load waits for a branch.
  Floats<VECTOR> best = filled<VECTOR>(-INFINITE);
#pragma unroll
  for (int r = 0; r < WINDOW_H; ++r)
#pragma unroll
    for (int s = 0; s < WINDOW_W; ++s) {
      const int row = max(0, min(top + r, w.height - 1)),
                column = max(0, min(left + s, w.width - 1));
      const int pixel = (item * w.height + row) * w.width + column;
      best = larger(best, load<VECTOR>(x + (pixel * w.vectors.value + vector) * VECTOR));
    }
  store(y + global_thread() * VECTOR, best);
}
