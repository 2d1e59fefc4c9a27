// The scores of a `StridedAttention`, each of which is a sum of up to three parts.
//
// SCORE               statements from `product` to `result`, which may call `term`. Without them,
//                     that part is the product times the scale
// KEY_BIAS            statements that give, as `result`, the part that all queries share
// TABLE               the type of the last term, which has the constant part: see `TableTile`
// ZERO_IF_UNDEFINED   what a query with no softmax gives, in place of NaN
#pragma once
#include "typed.cuh"

constexpr bool HAS_SPANS = false;

#ifdef SCORE
constexpr bool IS_LINEAR = false;
#else
constexpr bool IS_LINEAR = true;
#endif

#if defined(TABLE) && !defined(KEY_BIAS)
constexpr bool HAS_KEY_BIASES = false;  // The table has -inf past the last key.
#else
constexpr bool HAS_KEY_BIASES = true;
#endif

// The lowest floats are left unscaled, or a finite mask would become -inf.
DEVICE float in_log2(float x) { return fmaxf(x * LOG2_E, x - 1e30f); }

struct Attention : Operands {
  DEVICE Span span(int query, int = 1) const { return {0, key_count, min(query, length - 1)}; }

  // What the term NUMBER holds for a query and a key. Its keys lie ACROSS apart.
  template <int NUMBER, typename T, bool BY_QUERY, int ACROSS>
  DEVICE float term(int query, int key) const {
    const T* row = tensors[FIRST_TERM + NUMBER].template at<const T>(BY_QUERY ? query : 0);
    return key < key_count ? as<float>(row[key * ACROSS]) : 0.0f;
  }

  DEVICE float key_bias(int key) const {
#ifdef KEY_BIAS
    const int query = 0;
    KEY_BIAS
#else
    const float result = 0;
#endif
    return key < key_count ? in_log2(result) : -INFINITE;
  }

  // `key` counts from `first`.
  DEVICE float score(Span span, int first, int key, float product, float bias) const {
#ifdef SCORE
    const int query = span.own;
    key += first;
    SCORE
    return key < key_count ? in_log2(result) + bias : -INFINITE;
#else
    return product * scale + bias;
#endif
  }
};

// What a query's weighted sum is multiplied by. The total is 0 where every score is -inf.
DEVICE float normaliser(float, float total) {
  return total > 0 ? quick_reciprocal(total) : ZERO_IF_UNDEFINED ? 0 : NOT_A_NUMBER;
}

DEVICE float normalised(float sum, float share) {
  return ZERO_IF_UNDEFINED && share == 0 ? 0 : sum * share;
}
