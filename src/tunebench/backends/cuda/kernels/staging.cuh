// How operands reach the tensor cores: into shared memory, and from there into an mma.
#pragma once
#include "numbers.cuh"

// Starts to copy N elements, or zeros where they are not `valid`. Both ends are aligned to them.
template <int N, typename T>
DEVICE void copy_piece(T* shared, const T* global, bool valid) {
  if constexpr (N * sizeof(T) >= 4)
    copy_async<N * sizeof(T)>(shared, global, valid);
  else
    *shared = valid ? *global : T{};
}

DEVICE void await_tiles() {
  await_copies<0>();
  __syncthreads();
}

// A word of IN. An mma would cut a float to tf32, so it is rounded first.
DEVICE unsigned as_operand(unsigned bits) {
#if TIER >= 80
  if constexpr (sizeof(IN) == 4) return round_to_tf32(bits);
#endif
  return bits;
}

// Writes those of N neighbours from `column` on that are in a row of `width`. WHOLE promises that
// `width`, and the place where the row starts, are multiples of N.
template <bool WHOLE, int N, typename T>
DEVICE void store_within(T* row, int column, int width, const Floats<N>& values) {
  if constexpr (WHOLE) {
    if (column < width) store(row + column, values);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (column + i < width) narrow(row[column + i], values.at[i]);
  }
}
