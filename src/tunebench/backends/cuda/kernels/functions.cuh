// The functions that elementwise steps call, as in ir/ops/functions.py. Truth is 1 or 0.
#pragma once
#include "numbers.cuh"

namespace fn {
DEVICE float none(float x) { return x; }
DEVICE float add(float a, float b) { return a + b; }
DEVICE float multiply(float a, float b) { return a * b; }
DEVICE float maximum(float a, float b) { return larger(a, b); }
DEVICE float minimum(float a, float b) { return -larger(-a, -b); }
DEVICE float relu(float x) { return larger(x, 0.0f); }
DEVICE float abs(float x) { return fabsf(x); }
DEVICE float gelu(float x) { return x * normal_below(x); }
DEVICE float subtract(float a, float b) { return a - b; }
DEVICE float divide(float a, float b) { return a / b; }
DEVICE float power(float a, float b) { return powf(a, b); }
DEVICE float exp(float x) { return expf(x); }
DEVICE float log(float x) { return logf(x); }
DEVICE float sqrt(float x) { return sqrtf(x); }
DEVICE float erf(float x) { return erff(x); }
DEVICE float tanh(float x) { return tanhf(x); }
DEVICE float sigmoid(float x) { return quick_reciprocal(1 + expf(-x)); }
DEVICE float gelu_tanh(float x) { return x * sigmoid(gelu_tanh_logit(x)); }
DEVICE float silu(float x) { return x * quick_sigmoid(x); }
DEVICE float hard_swish(float x) { return x * hard_sigmoid(x); }
DEVICE float relu6(float x) { return up_to_six(x); }
DEVICE float leaky_relu(float x) { return larger(x, 0.01f * x); }
DEVICE float softplus(float x) { return relu(x) + log1pf(expf(-fabsf(x))); }
DEVICE float sin(float x) { return sinf(x); }
DEVICE float cos(float x) { return cosf(x); }
DEVICE float tan(float x) { return tanf(x); }
DEVICE float asin(float x) { return asinf(x); }
DEVICE float acos(float x) { return acosf(x); }
DEVICE float atan(float x) { return atanf(x); }
DEVICE float sinh(float x) { return sinhf(x); }
DEVICE float cosh(float x) { return coshf(x); }
DEVICE float asinh(float x) { return asinhf(x); }
DEVICE float atanh(float x) { return atanhf(x); }
DEVICE float expm1(float x) { return expm1f(x); }
DEVICE float log1p(float x) { return log1pf(x); }
DEVICE float floor(float x) { return floorf(x); }
DEVICE float trunc(float x) { return truncf(x); }
DEVICE float rint(float x) { return rintf(x); }
DEVICE float less(float a, float b) { return a < b; }
DEVICE float less_equal(float a, float b) { return a <= b; }
DEVICE float equal(float a, float b) { return a == b; }
DEVICE float where(float truth, float a, float b) { return truth != 0 ? a : b; }
}  // namespace fn

// Applies a function to each place of its arguments.
template <auto F, int N, typename... Others>
DEVICE Floats<N> each(Floats<N> first, const Others&... others) {
#pragma unroll
  for (int i = 0; i < N; ++i) first.at[i] = F(first.at[i], others.at[i]...);
  return first;
}

// Combines over each aligned group of SPAN threads, and gives each of them the result.
// A group that is wider than a warp is the whole block, and needs a float of shared memory a warp.
template <auto F, int SPAN>
DEVICE float across(float x) {
#pragma unroll
  for (int step = (SPAN < 32 ? SPAN : 32) / 2; step; step /= 2)
    x = F(x, __shfl_xor_sync(WHOLE_WARP, x, step));
  if constexpr (SPAN > 32) {
    float* warps = reinterpret_cast<float*>(dynamic_shared());
    __syncthreads();  // An earlier call may still be reading.
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
    __syncthreads();
    return across<F, SPAN / 32>(warps[threadIdx.x % (SPAN / 32)]);
  }
  return x;
}
