// Element types, vector loads and stores, activations and small reductions. Arithmetic is float.
#pragma once
#include "ptx.cuh"

#define INFINITE __uint_as_float(0x7f800000u)
#define NOT_A_NUMBER __uint_as_float(0x7fffffffu)
constexpr unsigned WHOLE_WARP = 0xffffffffu;

DEVICE float widen(float x) { return x; }
DEVICE float widen(BFloat16 x) { return __uint_as_float(static_cast<unsigned>(x.bits) << 16); }
DEVICE void narrow(float& y, float x) { y = x; }

// N neighbouring elements, moved by as few instructions as possible.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

template <int N>
using Floats = Pack<float, N>;

template <int N, typename T>
DEVICE Pack<T, N> load_raw(const T* source) {
  return *reinterpret_cast<const Pack<T, N>*>(source);
}

template <typename T, int N>
DEVICE Floats<N> widen(const Pack<T, N>& pack) {
  Floats<N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values.at[i] = widen(pack.at[i]);
  return values;
}

template <int N, typename T>
DEVICE Floats<N> load(const T* source) {
  return widen(load_raw<N>(source));
}

template <int N, typename T>
DEVICE void store(T* target, const Floats<N>& values) {
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) narrow(pack.at[i], values.at[i]);
  *reinterpret_cast<Pack<T, N>*>(target) = pack;
}

template <int N>
DEVICE void operator+=(Floats<N>& a, const Floats<N>& b) {
#pragma unroll
  for (int i = 0; i < N; ++i) a.at[i] += b.at[i];
}

template <int N>
DEVICE Floats<N> filled(float value) {
  Floats<N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values.at[i] = value;
  return values;
}

// Unlike fmaxf, this keeps NaN, as the upstream frameworks do.
DEVICE float larger(float a, float b) { return b > a || b != b ? b : a; }

template <int N>
DEVICE Floats<N> larger(Floats<N> a, const Floats<N>& b) {
#pragma unroll
  for (int i = 0; i < N; ++i) a.at[i] = larger(a.at[i], b.at[i]);
  return a;
}

constexpr float LOG2_E = 1.44269504f;

// The normal distribution function, by Abramowitz and Stegun 26.2.17. It is good to 7.5e-8, as
// erff is, in half the instructions.
DEVICE float normal_below(float x) {
  const float t = quick_reciprocal(1 + 0.2316419f * fabsf(x));
  const float series =
      0.127414796f +
      t * (-0.142248368f + t * (0.710706871f + t * (-0.726576014f + t * 0.530702715f)));
  const float tail = t * series * quick_exp2(-0.5f * LOG2_E * x * x);
  return x < 0 ? tail : 1 - tail;
}

// GELU to within 1e-6, which is enough beside tensor cores, in half the instructions again. The
// polynomial is a minimax fit to log2 of the normal distribution's tail, and falls without end.
DEVICE float short_gelu(float x) {
  const float a = fabsf(x);
  const float high = -0.0523432851f + a * (0.00728239598f - a * 0.000500262069f);
  const float log_tail = -1.00000185f + a * (-1.15105207f + a * (-0.459414029f + a * high));
  return fmaxf(x, 0) - a * quick_exp2(log_tail);
}

// GELU's tanh approximation is x times the sigmoid of this.
template <typename T>
DEVICE T gelu_tanh_logit(T x) {
  return T(1.5957691216057308) * x * (1 + T(0.044715) * x * x);
}

// A score in units of log2, bounded as cap tanh(score / cap) bounds a plain one. 0 is no cap.
DEVICE float capped(float score, float cap) {
  return cap ? cap * LOG2_E * tanhf(score / (cap * LOG2_E)) : score;
}

DEVICE float quick_sigmoid(float x) { return quick_reciprocal(1 + quick_exp2(-LOG2_E * x)); }
DEVICE float hard_sigmoid(float x) { return fminf(fmaxf(x * (1.0f / 6) + 0.5f, 0), 1); }
DEVICE float up_to_six(float x) { return x < 0 ? 0 : x > 6 ? 6 : x; }

enum class Curve { none, gelu, gelu_tanh, silu, hard_swish, relu6 };

// A curve, or else x times `slope` below zero: 1 is none, 0 ReLU, 0.01 leaky ReLU and -1 abs.
struct Activation {
  float slope;
  Curve curve;

  template <int N, typename Function>
  static DEVICE Floats<N> through(Floats<N> x, Function function) {
#pragma unroll
    for (int i = 0; i < N; ++i) x.at[i] = function(x.at[i]);
    return x;
  }

  template <int N>
  DEVICE Floats<N> operator()(const Floats<N>& x) const {
    if (curve == Curve::none)  // Minus infinity times a slope of 0 would be NaN.
      return through(x, [&](float v) { return v < 0 ? (slope == 0 ? 0 : v * slope) : v; });
    if (curve == Curve::gelu) return through(x, [](float v) { return v * normal_below(v); });
    if (curve == Curve::silu) return through(x, [](float v) { return v * quick_sigmoid(v); });
    if (curve == Curve::hard_swish) return through(x, [](float v) { return v * hard_sigmoid(v); });
    if (curve == Curve::relu6) return through(x, [](float v) { return up_to_six(v); });
    return through(x, [](float v) { return v * quick_sigmoid(gelu_tanh_logit(v)); });
  }
};

// For a long epilogue. With every curve inlined there, a short launch waits for its instructions.
template <Curve KIND>
struct FixedActivation {
  float slope;

  template <int N>
  DEVICE Floats<N> operator()(const Floats<N>& x) const {
    return Activation{slope, KIND}(x);
  }
};

// Divides numbers in [0, 2^31) by a multiply and a shift.
struct Divisor {
  int value;
  unsigned multiplier, shift;

  // Leaves the quotient in n and returns the remainder.
  DEVICE int split(int& n) const {
    const int whole = n;
    n = (__umulhi(n, multiplier) + n) >> shift;
    return whole - n * value;
  }
};

// Reductions over each aligned group of SPAN lanes. Every lane gets the result.
template <int SPAN = 32, typename T>
DEVICE T lanes_sum(T x) {
#pragma unroll
  for (int step = SPAN / 2; step; step /= 2) x += __shfl_xor_sync(WHOLE_WARP, x, step);
  return x;
}

template <int SPAN = 32>
DEVICE float lanes_max(float x) {
#pragma unroll
  for (int step = SPAN / 2; step; step /= 2) x = fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, step));
  return x;
}

// Unsigned, since the last block may reach past 2^31.
DEVICE unsigned global_thread() { return blockIdx.x * blockDim.x + threadIdx.x; }

// How a short kernel starts: its successor may get ready while it waits for its own inputs.
DEVICE void begin_short_kernel() {
  admit_successor();
  await_predecessor();
}
