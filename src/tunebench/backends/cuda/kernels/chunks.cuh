// Moves a warp's tensor-core results between its registers and a chunk of shared memory: 16 rows
// of ROW_BYTES, swizzled as the tensor copy engine has them.
//
// A square is 16 columns of a chunk. Each thread holds eight of its values, as two results of
// `mma` side by side.
//
// Where the elements are bytes, the filters are in such an order that a thread's four values in a
// row of a square are neighbours. Two squares then move as one of 16-bit elements does.
#pragma once
#include "codes.cuh"
#include "hopper.cuh"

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
    write_matrices(chunk + matrix_row<ROW_BYTES>(square),
                   {narrow_pair(T{}, v[0], v[1]), narrow_pair(T{}, v[2], v[3]),
                    narrow_pair(T{}, v[4], v[5]), narrow_pair(T{}, v[6], v[7])});
  } else {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair)
      store(reinterpret_cast<T*>(chunk + float_pair<ROW_BYTES>(square, pair)),
            Floats<2>{{v[2 * pair], v[2 * pair + 1]}});
  }
}

// Where among a thread's 16 values of two squares is this byte of this of its four words.
DEVICE constexpr int place_of_code(int word, int byte) {
  return word / 2 * 8 + word % 2 * 2 + byte / 2 * 4 + byte % 2;
}

// Integers go into the last bits of a float, which is quicker than a conversion.
template <typename T>
DEVICE float code_in(unsigned word, int byte) {
  if constexpr (IS_FP8<T>) {
    return widen(T{static_cast<unsigned char>(word >> 8 * byte)});
  } else {
    constexpr unsigned LIFT = decltype(T::code)(-1) < 0 ? 128 : 0, TWO_TO_23 = 0x4b000000;
    const unsigned lifted = __byte_perm(word ^ LIFT * 0x01010101, TWO_TO_23, 0x7440 + byte);
    return __uint_as_float(lifted) - __uint_as_float(TWO_TO_23 + LIFT);
  }
}

template <typename T, int ROW_BYTES>
DEVICE void add_two_squares(float* values, const float* gains, const char* chunk, int pair) {
  unsigned words[4];
  load_matrices(words, chunk + matrix_row<ROW_BYTES>(pair));
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int place = place_of_code(i / 4, i % 4);
    values[place] += code_in<T>(words[i / 4], i % 4) * gains[place];
  }
}

template <typename T, int ROW_BYTES>
DEVICE void store_two_squares(char* chunk, int pair, const float* v) {
  const auto word = [&](int n) {
    return four_codes<T>(v[place_of_code(n, 0)], v[place_of_code(n, 1)], v[place_of_code(n, 2)],
                         v[place_of_code(n, 3)]);
  };
  write_matrices(chunk + matrix_row<ROW_BYTES>(pair), {word(0), word(1), word(2), word(3)});
}
