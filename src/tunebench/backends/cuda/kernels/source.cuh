// What a kernel reads: a tensor as it is, or a chain of elementwise steps that mapping.py writes.
//
// VECTOR    the neighbours along the last axis that are read together
// SOURCES   the tensors that the steps read, as members
// STEPS     statements that return the neighbours from place `at` on
#pragma once
#include "typed.cuh"

using Values = Floats<VECTOR>;

// A map that is read as a tensor would be, and computed there. It gives whole vectors alone.
template <typename Steps>
struct Unstored {
  Steps steps;
  int index;

  DEVICE Unstored operator+(int offset) const { return {steps, index + offset}; }
};

template <typename Steps>
DEVICE Unstored<Steps> unstored(Steps steps) {
  return {steps, 0};
}

template <int N, typename Steps>
DEVICE Values load(const Unstored<Steps>& source) {
  return source.steps(source.index);
}

// An aligned vector that lies inside its source or outside it as a whole.
template <typename Pointer>
DEVICE Values read_whole(const Pointer& source, bool inside = true, float fill = 0) {
  return inside ? load<VECTOR>(source) : filled<VECTOR>(fill);
}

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

// As `read`, from the one of CHOICES rows, PITCH apart, that `chosen` names. WHOLE also promises
// that the neighbours name the same.
template <int STRIDE, bool WHOLE, int CHOICES, int PITCH, typename T>
DEVICE Values look_up(const T* source, int index, const Values& chosen) {
  const auto exists = [](float row) { return -CHOICES <= row && row < CHOICES; };
  const auto start = [&](float row) { return index + int(row < 0 ? row + CHOICES : row) * PITCH; };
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
template <typename V, int STRIDE, int CHOICES, int PITCH, typename T>
DEVICE Pack<V, VECTOR> look_up_as(const T* source, int index, const Values& chosen) {
  Pack<V, VECTOR> values;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    const float row = chosen.at[i];
    if (-CHOICES <= row && row < CHOICES)
      values.at[i] = as<V>(source[index + int(row < 0 ? row + CHOICES : row) * PITCH + i * STRIDE]);
    else
      values.at[i] = as<V>(IS_REAL<V> ? NOT_A_NUMBER : 0.0f);
  }
  return values;
}

struct Source {
  SOURCES

  DEVICE auto operator()(unsigned at) const { STEPS }
};
