// Log-softmax over short rows, a thread for each.
#include "numbers.cuh"

extern "C" __global__ void log_softmax(const IN* x, OUT* y, int rows, int width) {
  begin_short_kernel();
  if (global_thread() >= rows) return;
  x += global_thread() * width;
  y += global_thread() * width;

  float peak = -INFINITE, total = 0;
  for (int i = 0; i < width; ++i) peak = fmaxf(peak, widen(x[i]));
  for (int i = 0; i < width; ++i) total += expf(widen(x[i]) - peak);
  const float log_total = logf(total);
  for (int i = 0; i < width; ++i) narrow(y[i], widen(x[i]) - peak - log_total);
}
