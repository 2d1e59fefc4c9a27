// A chain of elementwise steps. A thread takes VECTOR neighbours along the last axis.
//
// SOURCES   the tensors that it reads, as parameters
// STEPS     statements that start from `at`, the first neighbour's place, and end with `result`
#include "typed.cuh"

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

// As `read`, in the type V.
template <typename V, int STRIDE, typename T>
DEVICE Pack<V, VECTOR> read_as(const T* source, int index, int first = 0, int end = VECTOR,
                               double fill = 0) {
  Pack<V, VECTOR> values;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i)
    values.at[i] = first <= i && i < end ? as<V>(source[index + i * STRIDE]) : as<V>(fill);
  return values;
}

// As `look_up`, in the type V. An integer from a row that does not exist is 0.
template <typename V, int STRIDE, int ROWS, int PITCH, typename T>
DEVICE Pack<V, VECTOR> look_up_as(const T* source, int index, const Values& chosen) {
  Pack<V, VECTOR> values;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    const float row = chosen.at[i];
    if (-ROWS <= row && row < ROWS)
      values.at[i] = as<V>(source[index + int(row < 0 ? row + ROWS : row) * PITCH + i * STRIDE]);
    else
      values.at[i] = as<V>(IS_REAL<V> ? NOT_A_NUMBER : 0.0f);
  }
  return values;
}

extern "C" __global__ void map(OUT* y, int count, SOURCES) {
  begin_short_kernel();
  if (global_thread() >= count) return;
  const unsigned at = global_thread() * VECTOR;
  STEPS
  store(y + at, result);
}
