// What the attention kernels share. Keys and values pass through shared memory KEYS at a time, and
// the softmax is kept up to date as they come. Which keys a query sees, and how a product becomes
// a score, are left to one of two headers, which define the same names. Scores are in units of
// log2, since the softmax uses exp2.
//
// Needs IN, HEAD (the size of a head) and KEYS.
#pragma once
#include "attention_operands.cuh"

// The least finite float. It is where peaks start, since a whole tile of scores may be -inf.
constexpr float NO_PEAK = -3.40282347e38f;

// The keys that a query sees.
struct Span {
  int start, end, own;
};

#if STRIDED
#include "attention_strided.cuh"
#else
#include "attention_heads.cuh"
#endif

// What each key of a tile adds to all its scores: a padding mask, or -inf past the last key.
struct alignas(16) KeyBiases {
  float at[KEYS];
  bool any;  // Whether one is not zero.

  // Called by one whole warp.
  DEVICE void fill(const Attention& a, int first) {
    constexpr int EACH = (KEYS + 31) / 32;
    float own[EACH], found = 0;
#pragma unroll
    for (int i = 0; i < EACH; ++i) own[i] = a.key_bias(first + min(key_of(i), KEYS - 1));
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      if (key_of(i) < KEYS) at[key_of(i)] = own[i];
      if (own[i] != 0) found = 1;
    }
    found = lanes_max(found);
    if (key_of(0) == 0) any = found;
  }

  static DEVICE int key_of(int turn) { return 32 * turn + threadIdx.x % 32; }
};

// Rows are padded, so that eight of them miss each other's banks.
constexpr int PITCH = HEAD + 16 / sizeof(IN);
static_assert(HEAD * sizeof(IN) % 16 == 0);

// As the kernels that copy for themselves hold it.
struct KeyTile {
  IN keys[KEYS][PITCH], values[KEYS][PITCH];
  KeyBiases biases;

  // Starts the copies. Called by the whole block.
  DEVICE void request(const Attention& a, int first) {
    constexpr int PIECES = HEAD / PIECE;
    for (int i = threadIdx.x; i < KEYS * PIECES; i += blockDim.x) {
      const int key = i / PIECES, at = i % PIECES * PIECE;
      const auto copy = [&](IN* target, const Rows& rows, int size) {
        const IN* row = rows.at<const IN>(min(first + key, a.key_count - 1));
        const bool inside = size == HEAD || at < size;
        copy_piece<PIECE>(target, row + (inside ? at : 0), inside);
      };
      copy(&keys[key][at], a.tensors[KEY_ROWS], KEY_SIZE);
      copy(&values[key][at], a.tensors[VALUE_ROWS], VALUE_SIZE);
    }
    commit_copies();
    if (HAS_KEY_BIASES && threadIdx.x < 32) biases.fill(a, first);
  }
};
