// Copies each item's vectors to a longer or shorter item: y[i] = x[i - shift] + addend[i], where
// x is zero before its start. That puts a class token first, or keeps the first token alone.
#include "numbers.cuh"

extern "C" __global__ void shift_tokens(const IN* x, OUT* y, int count,
                                        const float* __restrict__ addend, int shift, int in_length,
                                        Divisor out_length) {
  begin_short_kernel();
  if (global_thread() >= count) return;
  int item = global_thread();
  const int i = out_length.split(item);

  Floats<VECTOR> value = {};
  if (i >= shift) value = load<VECTOR>(x + (item * in_length + i - shift) * VECTOR);
  if (addend) value += load<VECTOR>(addend + i * VECTOR);
  store(y + global_thread() * VECTOR, value);
}
