// A block combines the rows of a matrix, each column apart. Neighbouring threads take neighbouring
// vectors of a row, so they read side by side. It needs VECTOR floats of shared memory a thread.
#pragma once
#include "functions.cuh"

// The loops here are short, so they stay rolled: to unroll one costs a division for its count.
template <typename Visit>
DEVICE void for_each(int count, Visit visit) {
#pragma unroll 1
  for (int index = threadIdx.x; index < count; index += blockDim.x) visit(index);
}

// Combines values[first], values[first + step], ... before `end`.
template <auto F>
DEVICE float strided(const float* values, int first, int step, int end) {
  float total = values[first];
#pragma unroll 1
  for (int at = first + step; at < end; at += 4 * step) {
    float next[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) next[i] = at + i * step < end ? values[at + i * step] : 0;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (at + i * step < end) total = F(total, next[i]);
  }
  return total;
}

// This thread's share of `rows` rows of `vectors` vectors: one vector of every `lanes`-th row.
struct Columns {
  int rows, vectors, vector, lane, lanes;

  DEVICE Columns(int rows, int vectors) : rows(rows), vectors(vectors) {
    const float inverse = quick_reciprocal(vectors);  // It divides numbers this small exactly.
    lane = (threadIdx.x + 0.5f) * inverse, vector = threadIdx.x - lane * vectors;
    lanes = min(rows, int((blockDim.x + 0.5f) * inverse));
  }

  // Calls use(row, read(row)) for each of its rows, with IN_FLIGHT reads under way at a time.
  template <int IN_FLIGHT, typename Read, typename Use>
  DEVICE void for_rows(Read read, Use use) const {
#pragma unroll 1
    for (int first = lane < lanes ? lane : rows; first < rows; first += IN_FLIGHT * lanes) {
      decltype(read(0)) found[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i)
        if (first + i * lanes < rows) found[i] = read(first + i * lanes);
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        if (first + i * lanes >= rows) break;
        use(first + i * lanes, found[i]);
      }
    }
  }

  // Combines what each thread has of its vector, and calls finish(column, total) once a column.
  // The whole block calls it, and afterwards sees what `finish` has written.
  template <auto F = fn::add, typename Finish>
  DEVICE void combine(const Floats<VECTOR>& own, Finish finish) const {
    constexpr int AT_ONCE = 16;
    float* const staged = reinterpret_cast<float*>(dynamic_shared());  // [lanes, width]
    const int width = vectors * VECTOR;
    store(staged + threadIdx.x * VECTOR, own);
    __syncthreads();
    int left = lanes;
#pragma unroll 1
    while (left > AT_ONCE) {
      const int end = left * width;
      left = (left + AT_ONCE - 1) / AT_ONCE;
      for_each(left * width,
               [&](int at) { staged[at] = strided<F>(staged, at, left * width, end); });
      __syncthreads();
    }
    for_each(width, [&](int at) { finish(at, strided<F>(staged, at, width, left * width)); });
    __syncthreads();
  }
};

// The shared memory that follows what `Columns` needs.
DEVICE float* spare_shared() {
  return reinterpret_cast<float*>(dynamic_shared()) + blockDim.x * VECTOR;
}
