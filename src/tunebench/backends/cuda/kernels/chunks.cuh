// Moves a warp's tensor-core results between its registers and a chunk of shared memory: 16 rows
// of ROW_BYTES, swizzled as the tensor copy engine has them.
//
// A square is 16 columns of a chunk. Each thread holds eight of its values, as two results of
// `mma` side by side.
#pragma once
#include "numbers.cuh"

template <int ROW_BYTES>
DEVICE int swizzled(int row, int byte) {
  const int offset = row * ROW_BYTES + byte;
  return offset ^ (offset >> 3 & (ROW_BYTES - 16));
}

// Where this lane points ldmatrix and stmatrix.
template <int ROW_BYTES>
DEVICE int matrix_row(int square) {
  const int lane = threadIdx.x % 32;
  return swizzled<ROW_BYTES>(lane % 16, 32 * square + lane / 16 * 16);
}

// Where one of this thread's four pairs of floats lies.
template <int ROW_BYTES>
DEVICE int float_pair(int square, int pair) {
  const int lane = threadIdx.x % 32;
  return swizzled<ROW_BYTES>(pair % 2 * 8 + lane / 4, 64 * square + pair / 2 * 32 + lane % 4 * 8);
}

DEVICE unsigned narrow_pair(Half, float low, float high) {
  unsigned both;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}

DEVICE unsigned narrow_pair(BFloat16, float low, float high) {
  unsigned both;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}

template <typename T, int ROW_BYTES>
DEVICE void add_square(float* values, const char* chunk, int square) {
  if constexpr (sizeof(T) == 2) {
    unsigned pairs[4];
    load_matrices(pairs, chunk + matrix_row<ROW_BYTES>(square));
#pragma unroll
    for (int i = 0; i < 8; ++i)
      values[i] += widen(T{static_cast<unsigned short>(pairs[i / 2] >> i % 2 * 16)});
  } else {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const auto both =
          load<2>(reinterpret_cast<const T*>(chunk + float_pair<ROW_BYTES>(square, pair)));
      values[2 * pair] += both.at[0];
      values[2 * pair + 1] += both.at[1];
    }
  }
}

template <typename T, int ROW_BYTES>
DEVICE void store_square(char* chunk, int square, const float* v) {
  if constexpr (sizeof(T) == 2) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(chunk + matrix_row<ROW_BYTES>(square))),
                 "r"(narrow_pair(T{}, v[0], v[1])), "r"(narrow_pair(T{}, v[2], v[3])),
                 "r"(narrow_pair(T{}, v[4], v[5])), "r"(narrow_pair(T{}, v[6], v[7]))
                 : "memory");
  } else {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair)
      store(reinterpret_cast<T*>(chunk + float_pair<ROW_BYTES>(square, pair)),
            Floats<2>{{v[2 * pair], v[2 * pair + 1]}});
  }
}
