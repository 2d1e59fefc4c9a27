// The arithmetic that a decoder's kernels share.
#pragma once
#include "numbers.cuh"

template <int N>
DEVICE float dot(const Floats<N>& a, const Floats<N>& b) {
  float sum = a.at[0] * b.at[0];
#pragma unroll
  for (int i = 1; i < N; ++i) sum += a.at[i] * b.at[i];
  return sum;
}

template <int N>
DEVICE Floats<N> operator*(Floats<N> a, float factor) {
#pragma unroll
  for (int i = 0; i < N; ++i) a.at[i] *= factor;
  return a;
}

enum Gate { NO_GATE, SILU, GELU_TANH };

// That function of `gate`, times `x`.
DEVICE float gated(Gate function, float gate, float x) {
  const float logit = function == GELU_TANH ? gelu_tanh_logit(gate) : gate;
  return x * gate * quick_reciprocal(1 + quick_exp2(-LOG2_E * logit));
}

template <int N>
DEVICE Floats<N> operator*(Floats<N> a, const Floats<N>& factors) {
#pragma unroll
  for (int i = 0; i < N; ++i) a.at[i] *= factors.at[i];
  return a;
}

// Turns each pair of neighbours by the cosine and sine that `turns` holds in its place.
template <int N>
DEVICE Floats<N> rotated(const Floats<N>& x, const Floats<N>& turns) {
  static_assert(N % 2 == 0);
  Floats<N> y;
#pragma unroll
  for (int i = 0; i < N; i += 2) {
    y.at[i] = x.at[i] * turns.at[i] - x.at[i + 1] * turns.at[i + 1];
    y.at[i + 1] = x.at[i] * turns.at[i + 1] + x.at[i + 1] * turns.at[i];
  }
  return y;
}
