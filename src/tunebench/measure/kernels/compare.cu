// Compares a batch with its reference, which is stored once for each distinct item.
// Each warp writes its sum of squared errors and its worst error; the host adds them up.
// Of a code, only the error counts that rounding the reference would not have made.
#include "codes.cuh"

// actual: [batch, size], expected: [distinct, size], which: [batch], results: [warps, 2]
extern "C" __global__ void compare(const IN* actual, const float* expected, const int* which,
                                   int count, Divisor size, float typical, float* results) {
  float squares = 0, worst = 0;
#pragma unroll 4
  for (unsigned i = global_thread(); i < count; i += gridDim.x * blockDim.x) {
    int item = i;
    const int at = size.split(item);
    const float wanted = expected[which[item] * size.value + at], found = widen(actual[i]);
    float error = found == wanted ? 0 : fabsf(found - wanted);  // Infinities may be right.
    if (sizeof(IN) == 1) error = larger(error - half_spacing<IN>(wanted), 0);
    squares += error * error;  // A NaN survives in this sum.
    worst = fmaxf(worst, error / (fabsf(wanted) + typical));
  }
  const Floats<2> result = {{lanes_sum(squares), lanes_max(worst)}};
  if (threadIdx.x % 32 == 0) store(results + global_thread() / 32 * 2, result);
}
