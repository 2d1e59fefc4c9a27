// The functions of ir/ops/functions.py in a type T of their own: an integer, a float or a double.
#pragma once
#include "functions.cuh"

template <typename T>
constexpr bool IS_REAL = T(0.5) != T(0);
template <typename T>
constexpr bool IS_SIGNED = T(-1) < T(1);
using Bits = unsigned long long;  // Its arithmetic wraps, where that of a signed type is undefined.

// As a C cast, except that a float also wraps, as the integer that it is cut to.
template <typename To, typename From>
DEVICE To as(From x) {
  if constexpr (IS_REAL<From> && !IS_REAL<To>) {
    if constexpr (sizeof(To) == 8 && !IS_SIGNED<To>)
      if (x >= 0) return To(x);
    return To(static_cast<long long>(x));
  } else {
    return To(x);
  }
}

template <typename To>
DEVICE To as(Half x) {
  return as<To>(widen(x));
}

template <typename To>
DEVICE To as(BFloat16 x) {
  return as<To>(widen(x));
}

template <typename To, typename From, int N>
DEVICE Pack<To, N> all_as(const Pack<From, N>& values) {
  Pack<To, N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result.at[i] = as<To>(values.at[i]);
  return result;
}

// As `store` takes them for a tensor of T: floats, unless T is wider.
template <typename T, typename From, int N>
DEVICE auto stored_as(const Pack<From, N>& values) {
  if constexpr (sizeof(T) == 8)
    return all_as<T>(values);
  else
    return all_as<float>(values);
}

#define STORES_AS_IT_IS(T)                         \
  template <int N>                                 \
  DEVICE void store(T* target, Pack<T, N> values) { \
    *reinterpret_cast<Pack<T, N>*>(target) = values; \
  }
STORES_AS_IT_IS(long long)
STORES_AS_IT_IS(unsigned long long)
STORES_AS_IT_IS(double)

// Applies a function to each place of its arguments.
template <auto F, typename T, int N, typename... Others>
DEVICE auto each_typed(const Pack<T, N>& first, const Others&... others) {
  Pack<decltype(F(first.at[0], others.at[0]...)), N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result.at[i] = F(first.at[i], others.at[i]...);
  return result;
}

// clang-format off
namespace typed {
#define TYPED template <typename T> DEVICE T
#define WRAPPING(a, op, b) if constexpr (IS_REAL<T>) return a op b; else return T(Bits(a) op Bits(b))

TYPED cast(T x) { return x; }
TYPED add(T a, T b) { WRAPPING(a, +, b); }
TYPED subtract(T a, T b) { WRAPPING(a, -, b); }
TYPED multiply(T a, T b) { WRAPPING(a, *, b); }
TYPED maximum(T a, T b) { return b > a || b != b ? b : a; }
TYPED minimum(T a, T b) { return b < a || b != b ? b : a; }
TYPED relu(T x) { return maximum<T>(x, 0); }
TYPED abs(T x) { return x > 0 ? x : subtract<T>(0, x); }
TYPED less(T a, T b) { return a < b; }
TYPED less_equal(T a, T b) { return a <= b; }
TYPED equal(T a, T b) { return a == b; }
TYPED where(T truth, T a, T b) { return truth != 0 ? a : b; }

// Dividing the lowest integer by -1 would overflow.
template <typename T> DEVICE bool is_minus_one(T x) { return IS_SIGNED<T> && x == T(-1); }
TYPED quotient(T a, T b) { return b == 0 ? T(0) : is_minus_one(b) ? subtract<T>(0, a) : T(a / b); }
TYPED fmod(T a, T b) {
  if constexpr (!IS_REAL<T>) return b == 0 || is_minus_one(b) ? T(0) : T(a % b);
  else if constexpr (sizeof(T) == 4) return fmodf(a, b);
  else return ::fmod(a, b);
}
TYPED modulo(T a, T b) {
  const T left = fmod<T>(a, b);
  return left != 0 && (left > 0) != (b > 0) ? T(left + b) : left;
}

// Of integers.
TYPED bitwise_and(T a, T b) { return a & b; }
TYPED bitwise_or(T a, T b) { return a | b; }
TYPED bitwise_xor(T a, T b) { return a ^ b; }
TYPED left_shift(T a, T by) { return Bits(by) < 8 * sizeof(T) ? T(Bits(a) << by) : T(0); }
TYPED right_shift(T a, T by) { return Bits(by) < 8 * sizeof(T) ? T(a >> by) : T(a >= 0 ? 0 : -1); }

// Of doubles.
template <typename T> DEVICE long long bits(T x) { return __double_as_longlong(x); }
TYPED divide(T a, T b) { return a / b; }
TYPED power(T a, T b) { return ::pow(a, b); }
TYPED gelu(T x) { return 0.5 * x * (1 + ::erf(x * 0.7071067811865476)); }
TYPED sigmoid(T x) { return 1 / (1 + ::exp(-x)); }
TYPED gelu_tanh(T x) { return x * sigmoid(gelu_tanh_logit(x)); }
TYPED silu(T x) { return x * sigmoid(x); }
TYPED relu6(T x) { return minimum<T>(relu(x), 6); }
TYPED hard_swish(T x) { return x * relu6(x + 3) / 6; }
TYPED leaky_relu(T x) { return maximum<T>(x, 0.01 * x); }
TYPED softplus(T x) { return relu<T>(x) + ::log1p(::exp(-::fabs(x))); }
#define AS_IN_C(name) TYPED name(T x) { return ::name(x); }
AS_IN_C(exp) AS_IN_C(log) AS_IN_C(sqrt) AS_IN_C(erf) AS_IN_C(floor) AS_IN_C(trunc) AS_IN_C(rint)
AS_IN_C(sin) AS_IN_C(cos) AS_IN_C(tan) AS_IN_C(asin) AS_IN_C(acos) AS_IN_C(atan)
AS_IN_C(sinh) AS_IN_C(cosh) AS_IN_C(tanh) AS_IN_C(asinh) AS_IN_C(atanh)
AS_IN_C(expm1) AS_IN_C(log1p)

#undef AS_IN_C
#undef WRAPPING
#undef TYPED
}  // namespace typed
// clang-format on
