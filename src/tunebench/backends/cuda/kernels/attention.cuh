// What the two attention kernels share. The grid is (query tiles, heads, batch). Keys and values
// pass through shared memory KEYS at a time, and the softmax is kept up to date as they come.
//
// Needs IN, HEAD (the size of a head) and KEYS.
#pragma once
#include "numbers.cuh"

constexpr int PITCH =
    HEAD + 16 / sizeof(IN);       // Padded, so that eight rows miss each other's banks.
constexpr float MASKED = -1e30f;  // Finite: with every key masked, all count equally.
static_assert(HEAD * sizeof(IN) % 16 == 0);

struct Attention {
  const IN* qkv;          // [batch, length, 3, heads, HEAD]
  const long long* mask;  // [batch, length], or null
  OUT* y;                 // [batch, length, heads, HEAD]
  int length;
  float scale;  // log2(e) / sqrt(HEAD), since the softmax uses exp2

  DEVICE const IN* head(int token, int part) const {
    return qkv + (((blockIdx.z * length + token) * 3 + part) * gridDim.y + blockIdx.y) * HEAD;
  }

  DEVICE OUT* output(int token) const {
    return y + ((blockIdx.z * length + token) * gridDim.y + blockIdx.y) * HEAD;
  }
};

struct alignas(16) KeyTile {
  IN keys[KEYS][PITCH], values[KEYS][PITCH];
  float forced[KEYS];  // The score that a masked or absent key must get, else zero.

  // Called by the whole block.
  DEVICE void fetch(const Attention& a, int first) {
    constexpr int PIECE = 16 / sizeof(IN), PIECES = HEAD / PIECE;
    __syncthreads();
    for (int i = threadIdx.x; i < KEYS * PIECES; i += blockDim.x) {
      const int key = i / PIECES, at = i % PIECES * PIECE, token = min(first + key, a.length - 1);
      copy_async<16>(&keys[key][at], a.head(token, 1) + at, true);
      copy_async<16>(&values[key][at], a.head(token, 2) + at, true);
    }
    commit_copies();
    for (int key = threadIdx.x; key < KEYS; key += blockDim.x)
      forced[key] = first + key >= a.length                                  ? -INFINITE
                    : a.mask && !a.mask[blockIdx.z * a.length + first + key] ? MASKED
                                                                             : 0.0f;
    await_copies<0>();
    __syncthreads();
  }

  DEVICE float score(int key, float product) const {
    return forced[key] < 0 ? forced[key] : product;
  }
};
