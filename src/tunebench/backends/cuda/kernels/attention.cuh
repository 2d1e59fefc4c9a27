// What the two attention kernels share. Keys and values pass through shared memory KEYS at a time,
// and the softmax is kept up to date as they come. Where the operands lie and how a product becomes
// a score are left to one of two headers, which define the same names.
//
// Needs IN, HEAD (the size of a head) and KEYS.
#pragma once
#include "staging.cuh"

constexpr int PITCH =
    HEAD + 16 / sizeof(IN);  // Padded, so that eight rows miss each other's banks.
static_assert(HEAD * sizeof(IN) % 16 == 0);

// The keys that a query sees.
struct Span {
  int start, end, own;
};

#ifdef SCORE
#include "attention_strided.cuh"
#else
#include "attention_heads.cuh"
#endif
