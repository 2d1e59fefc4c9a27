// Each output row combines TAPS input rows by FUNCTION. A thread takes VECTOR columns of one.
#include "functions.cuh"

// A row with no share may hold an infinity.
DEVICE float weighted(float x, float share) { return share == 0 ? 0 : x * share; }

// x: [batch, length, vectors * VECTOR]; places, shares: [out_length, TAPS]
extern "C" __global__ void resample(const IN* x, OUT* y, const int* __restrict__ places,
                                    const float* __restrict__ shares, int count, int length,
                                    Divisor vectors, Divisor out_length) {
  begin_short_kernel();
  if (global_thread() >= count) return;
  int item = global_thread();
  const int vector = vectors.split(item), row = out_length.split(item);
  const auto tap = [&](int index) {
    const int at = ((item * length + places[row * TAPS + index]) * vectors.value + vector) * VECTOR;
    return each<weighted>(load<VECTOR>(x + at), filled<VECTOR>(shares[row * TAPS + index]));
  };

  Floats<VECTOR> total = tap(0);
#pragma unroll 4
  for (int index = 1; index < TAPS; ++index) total = each<fn::FUNCTION>(total, tap(index));
  store(y + global_thread() * VECTOR, total);
}
