// Tensors that are stored in 8 bits. A value is rounded to the nearest code, and saturates.
#pragma once
#include "numbers.cuh"

template <typename T>
constexpr bool IS_FP8 = false;
template <>
constexpr bool IS_FP8<Fp8> = true;

// What the tensor cores add products of T in.
template <typename T>
struct Summed {
  using As = float;
};
template <>
struct Summed<Int8> {
  using As = int;
};
template <>
struct Summed<Uint8> {
  using As = int;
};

DEVICE float widen(Int8 x) { return x.code; }
DEVICE float widen(Uint8 x) { return x.code; }

template <typename T>
DEVICE unsigned four_codes(float a, float b, float c, float d) {
  return push_codes(T{}, push_codes(T{}, 0, c, d), a, b);
}

template <int N, typename T>
DEVICE void store_codes(T* target, const Floats<N>& v) {
  if constexpr (N == 1) {
    target->code = push_codes(T{}, 0, v.at[0], 0);
  } else if constexpr (N == 2) {
    *reinterpret_cast<unsigned short*>(target) = push_codes(T{}, 0, v.at[0], v.at[1]);
  } else {
    Chunk<N> chunk;
#pragma unroll
    for (int i = 0; i < N; i += 4)
      chunk.words[i / 4] = four_codes<T>(v.at[i], v.at[i + 1], v.at[i + 2], v.at[i + 3]);
    *reinterpret_cast<Chunk<N>*>(target) = chunk;
  }
}

#define STORES_CODES(T)                                   \
  template <int N>                                        \
  DEVICE void store(T* target, const Floats<N>& values) { \
    store_codes(target, values);                          \
  }
STORES_CODES(Int8)
STORES_CODES(Uint8)
STORES_CODES(Fp8)

// The most that rounding to T moves a value. fp8 has three binary digits after its first.
template <typename T>
DEVICE float half_spacing(float x) {
  const unsigned exponent = __float_as_uint(fmaxf(fabsf(x), 1.0f / 64)) & 0x7f800000u;
  return IS_FP8<T> ? __uint_as_float(exponent) / 16 : 0.5f;
}
