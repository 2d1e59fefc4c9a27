// A chain of elementwise steps. A thread takes VECTOR neighbours along the last axis.
//
// SOURCES   the tensors that it reads, as parameters
// STEPS     statements that start from `at`, the first neighbour's place, and end with `result`
#include "functions.cuh"

using Values = Floats<VECTOR>;

// Neighbours from `first` to `end` lie STRIDE apart, and the others are `fill`.
// WHOLE promises that all of them together would be one aligned vector.
template <int STRIDE, bool WHOLE, typename T>
DEVICE Values read(const T* source, int index, int first = 0, int end = VECTOR, float fill = 0) {
  if constexpr (WHOLE)
    if (first <= 0 && end >= VECTOR) return load<VECTOR>(source + index);
  Values values;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i)
    values.at[i] = first <= i && i < end ? widen(source[index + i * STRIDE]) : fill;
  return values;
}

// As `read`, from the one of ROWS rows, PITCH apart, that `chosen` names. WHOLE also promises that
// the neighbours name the same.
template <int STRIDE, bool WHOLE, int ROWS, int PITCH, typename T>
DEVICE Values look_up(const T* source, int index, const Values& chosen) {
  const auto exists = [](float row) { return -ROWS <= row && row < ROWS; };
  const auto start = [&](float row) { return index + int(row < 0 ? row + ROWS : row) * PITCH; };
  if constexpr (WHOLE)
    if (exists(chosen.at[0])) return load<VECTOR>(source + start(chosen.at[0]));
  Values values;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i)
    values.at[i] =
        exists(chosen.at[i]) ? widen(source[start(chosen.at[i]) + i * STRIDE]) : NOT_A_NUMBER;
  return values;
}

extern "C" __global__ void map(OUT* y, int count, SOURCES) {
  begin_short_kernel();
  if (global_thread() >= count) return;
  const unsigned at = global_thread() * VECTOR;
  STEPS
  store(y + at, result);
}
