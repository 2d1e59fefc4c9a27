// The scores of an `Attention`. Its one term is the mask [length], which may be null.
//
// PACKED        whether the tokens are several sequences, end to end. The term then has the spans
// WINDOW, CAP   the operation's, or 0
#pragma once

constexpr float MASKED = -1e30f;
constexpr bool HAS_SPANS = CAUSAL || PACKED || WINDOW, IS_LINEAR = !CAP;
constexpr bool HAS_KEY_BIASES = !(CAUSAL || PACKED);  // There, an absent key is past every span.
static_assert(!(PACKED && WINDOW));

struct Attention : Operands {
  // Neither end of it goes back from one query to the next.
  DEVICE Span span(int query) const {
    // A prompt follows the keys that were already in the cache.
    const int token = min(query, length - 1) + (CAUSAL ? key_count - length : 0);
    if (WINDOW)
      return {max(0, token - WINDOW + 1), CAUSAL ? token + 1 : min(length, token + WINDOW), token};
    if (!PACKED) return {0, CAUSAL ? token + 1 : length};
    const long long* own = tensors[FIRST_TERM].at<const long long>(token);
    return {int(own[0]), int(own[1])};
  }

  // The keys that any of `count` queries sees.
  DEVICE Span span(int first, int count) const {
    return {span(first).start, span(first + count - 1).end};
  }

  // What cannot be a mask spoils the result.
  DEVICE float key_bias(int key) const {
    const Rows& mask = tensors[FIRST_TERM];
    const long long kept = mask.start && key < length ? *mask.at<const long long>(key) : 1;
    return key >= length ? -INFINITE : kept == 1 ? 0.0f : kept == 0 ? MASKED : NOT_A_NUMBER;
  }

  // `key` counts from `first`.
  DEVICE float score(Span span, int first, int key, float product, float bias) const {
    if (WINDOW && !CAUSAL && key == span.own - first && bias == MASKED) bias = 0;
    const float score = capped(product * scale, CAP) + bias;
    const bool early = (WINDOW || PACKED) && key < span.start - first;
    return early || (HAS_SPANS && key >= span.end - first) ? -INFINITE : score;
  }
};

// What a query's weighted sum is multiplied by. With every key masked there is no answer.
DEVICE float normaliser(float peak, float total) {
  return CAUSAL || peak > MASKED ? quick_reciprocal(total) : NOT_A_NUMBER;
}

DEVICE float normalised(float sum, float share) { return sum * share; }
