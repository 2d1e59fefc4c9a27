// An activation alone, which also converts IN to OUT. A thread takes VECTOR elements.
#include "numbers.cuh"

extern "C" __global__ void activate(const IN* x, OUT* y, int count, Activation activation) {
  begin_short_kernel();
  const unsigned i = global_thread();
  if (i < count) store(y + i * VECTOR, activation(load<VECTOR>(x + i * VECTOR)));
}
