// The function GATE of the first half of each row, times its second half.
#include "decoder.cuh"

// x: [rows, 2, pieces, VECTOR]
extern "C" __global__ void gate(const IN* x, OUT* y, int count, Divisor pieces) {
  begin_short_kernel();
  if (global_thread() >= count) return;
  int row = global_thread();
  const int piece = pieces.split(row);
  x += (2 * row * pieces.value + piece) * VECTOR;
  const Floats<VECTOR> gates = load<VECTOR>(x);
  Floats<VECTOR> values = load<VECTOR>(x + pieces.value * VECTOR);
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) values.at[i] = gated(GATE, gates.at[i], values.at[i]);
  store(y + global_thread() * VECTOR, values);
}
