// Where a kernel stores its result: a tensor of OUT, or one that products will read in 8 bits.
//
// CODES   that 8-bit type. If OUT is another, the result is stored in both
#pragma once
#include "codes.cuh"

#ifdef CODES
// It is written as a pointer would be, in vectors that lie within one row of channels.
struct Output {
  OUT* whole;
  CODES* codes;
  const float* gains;  // [channels], from a value to its code
  Divisor channels;
  float zero;
  int index;

  DEVICE Output operator+(int offset) const {
    return {whole, codes, gains, channels, zero, index + offset};
  }

  DEVICE const float* own_gains() const {
    int row = index;
    return gains + channels.split(row);
  }
};

template <int N>
DEVICE void store(const Output& y, Floats<N> values) {
  const Floats<N> gains = load<N>(y.own_gains());
  if (sizeof(OUT) > 1) store(y.whole + y.index, values);
#pragma unroll
  for (int i = 0; i < N; ++i) values.at[i] = values.at[i] * gains.at[i] + y.zero;
  store(y.codes + y.index, values);
}
#else
using Output = OUT*;
#endif
