// Puts packed tokens back in their padded rows, with zeros between them. `y` may be on the host.
//
// x: [tokens, x_pitch]; sources: [items, places], each a token or -1; y: [items, y_pitch]
#include "numbers.cuh"

extern "C" __global__ void spread_tokens(const float* x, const int* sources, float* y, int count,
                                         Divisor vectors, Divisor places, int x_pitch,
                                         int y_pitch) {
  begin_short_kernel();
  if (global_thread() >= count) return;
  int item = global_thread();
  const int column = vectors.split(item) * VECTOR, token = sources[item];
  const int place = places.split(item);

  Floats<VECTOR> values = {};
  if (token >= 0) values = load<VECTOR>(x + token * x_pitch + column);
  store(y + item * y_pitch + place * vectors.value * VECTOR + column, values);
}
