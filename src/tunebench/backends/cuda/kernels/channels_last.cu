// [batch, channels, pixels] to [batch, pixels, padded channels], with zeros in the added channels.
// A thread writes VECTOR channels of one pixel.
#include "numbers.cuh"

extern "C" __global__ void channels_last(const IN* x, OUT* y, int count, int channels,
                                         Divisor vectors, Divisor pixels) {
  begin_short_kernel();
  if (global_thread() >= count) return;
  int item = global_thread();
  const int first = vectors.split(item) * VECTOR, pixel = pixels.split(item);

  Floats<VECTOR> values = {};
#pragma unroll
  for (int i = 0; i < VECTOR; ++i)
    if (first + i < channels)
      values.at[i] = widen(x[(item * channels + first + i) * pixels.value + pixel]);
  store(y + global_thread() * VECTOR, values);
}
