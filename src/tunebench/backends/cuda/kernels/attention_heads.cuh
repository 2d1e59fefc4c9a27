// The operands and scores of an `Attention`. The grid is (query tiles, heads, batch).
//
// Needs CAUSAL (whether a query sees no later key), PACKED (whether the tokens are several
// sequences, end to end), and the operation's WINDOW and CAP, or 0.
#pragma once

constexpr float MASKED = -1e30f;               // Finite, since a whole tile of keys may be masked.
#define NO_PEAK (WINDOW ? MASKED : -INFINITE)  // A window may leave any two splits with no keys.
static_assert(!(PACKED && WINDOW));

// A tensor of heads, with its strides in elements.
struct Heads {
  const IN* start;
  int item, head, token;

  DEVICE const IN* at(int own_head, int own_token) const {
    return start + (blockIdx.z * item + own_head * head + own_token * token);
  }
};

struct Attention {
  Heads queries, keys, values;
  const long long* mask;  // [batch, length] or null; if PACKED, the spans [batch, length, 2]
  OUT* y;                 // [batch, length, heads, HEAD]
  int length;
  Divisor heads_a_group;  // They share their keys and values.
  float scale;            // Times log2(e), since the softmax uses exp2.

  DEVICE void locate() {}  // The grid's axes already say where a block's head is.

  DEVICE const IN* query(int token) const { return queries.at(blockIdx.y, min(token, length - 1)); }

  DEVICE unsigned query_word(int token, int word) const {
    return reinterpret_cast<const unsigned*>(query(token))[word];
  }

  DEVICE Floats<4> query_floats(int token, int column) const {
    return load<4>(query(token) + column);
  }

  // Later queries of a causal attention have more to do, so their blocks start first.
  DEVICE int first_query(int queries_a_block) const {
    return (CAUSAL ? gridDim.x - 1 - blockIdx.x : blockIdx.x) * queries_a_block;
  }

  // Neither end of it goes back from one query to the next.
  DEVICE Span span(int query) const {
    const int token = min(query, length - 1);
    if (WINDOW)
      return {max(0, token - WINDOW + 1), CAUSAL ? token + 1 : min(length, token + WINDOW), token};
    if (!PACKED) return {0, CAUSAL ? token + 1 : length};
    const long long* own = mask + 2 * (blockIdx.z * length + token);
    return {int(own[0]), int(own[1])};
  }

  // The keys that any of `count` queries sees.
  DEVICE Span span(int first, int count) const {
    return {span(first).start, span(first + count - 1).end};
  }

  // The score that a key must get, else zero. What cannot be a mask spoils the result.
  DEVICE float forced_score(int key) const {
    if (key >= length) return -INFINITE;
    const long long kept = mask ? mask[blockIdx.z * length + key] : 1;
    return kept == 1 ? 0.0f : kept == 0 ? MASKED : NOT_A_NUMBER;
  }

  template <int N>
  DEVICE void write(int token, int column, const Floats<N>& values) const {
    store(y + ((blockIdx.z * length + token) * gridDim.y + blockIdx.y) * HEAD + column, values);
  }
};

struct alignas(16) KeyTile {
  IN keys[KEYS][PITCH], values[KEYS][PITCH];
  float forced[KEYS];

  // Starts the copies. Called by the whole block.
  DEVICE void request(const Attention& a, int first) {
    constexpr int PIECE = 16 / sizeof(IN), PIECES = HEAD / PIECE;
    int group = blockIdx.y;
    a.heads_a_group.split(group);
    for (int i = threadIdx.x; i < KEYS * PIECES; i += blockDim.x) {
      const int key = i / PIECES, at = i % PIECES * PIECE, token = min(first + key, a.length - 1);
      copy_async<16>(&keys[key][at], a.keys.at(group, token) + at, true);
      copy_async<16>(&values[key][at], a.values.at(group, token) + at, true);
    }
    commit_copies();
    if (CAUSAL || PACKED) return;  // An absent key is past every span.
    for (int key = threadIdx.x; key < KEYS; key += blockDim.x)
      forced[key] = a.forced_score(first + key);
  }

  // `key` counts from this tile's `first`.
  DEVICE float score(const Attention& a, int key, int first, Span span, float product) const {
    product = capped(product * a.scale, CAP);
    if ((WINDOW || PACKED) && (key < span.start - first || key >= span.end - first)) return MASKED;
    if (CAUSAL) return key >= span.end - first ? -INFINITE : product;
    if (PACKED || (WINDOW && key == span.own - first && forced[key] == MASKED)) return product;
    return forced[key] != 0 ? forced[key] : product;
  }
};

// What a query's weighted sum is multiplied by. With every key masked there is no answer.
DEVICE float normaliser(float peak, float total) {
  return CAUSAL || peak > MASKED ? 1 / total : NOT_A_NUMBER;
}

DEVICE float normalised(float sum, float share) { return sum * share; }
