// The operands and scores of a `StridedAttention`. The grid has one axis, which counts the query
// tiles, then the operation's other axes from the innermost out, and then the items.
//
// AXES                     how many those are, without the items
// KEY_SIZE, VALUE_SIZE     of a head. Shared memory and registers hold zeros from there to HEAD
// PIECE                    elements in one copy. It divides those sizes, and where each head starts
// SCORE                    statements from `product` to `result`, which may call `term`
// TERMS                    how many tensors those read
// ZERO_IF_UNDEFINED        what a query with no softmax gives, in place of NaN
#pragma once
#include "typed.cuh"

// The least finite float. It is where peaks start, since a whole tile of scores may be -inf.
constexpr float MASKED = -3.40282347e38f, NO_PEAK = MASKED;
static_assert(KEY_SIZE % PIECE == 0 && VALUE_SIZE % PIECE == 0);
static_assert(KEY_SIZE <= HEAD && VALUE_SIZE <= HEAD);

// A tensor of rows, with its offset and strides in elements.
struct Rows {
  void* start;
  int offset, token, outer[AXES];  // `outer` ends with the items.

  template <typename T>
  DEVICE T* at(int own_token) const {
    return static_cast<T*>(start) + (offset + own_token * token);
  }
};

DEVICE unsigned as_word(Floats<1> x) { return __float_as_uint(x.at[0]); }

template <typename T>
DEVICE unsigned as_word(Pack<T, 2> x) {
  return x.at[0].bits | unsigned(x.at[1].bits) << 16;
}

enum { QUERIES, KEY_ROWS, VALUE_ROWS, OUTPUT, FIRST_TERM };

struct Attention {
  Rows tensors[FIRST_TERM + TERMS];
  Divisor axes[AXES];
  int length, key_count;
  int tile;  // Set by `locate`.

  // Moves each tensor to this block's head.
  DEVICE void locate() {
    int rest = blockIdx.x;
    tile = axes[0].split(rest);
#pragma unroll
    for (int axis = 1; axis <= AXES; ++axis) {
      const int place = axis < AXES ? axes[axis % AXES].split(rest) : rest;
#pragma unroll
      for (Rows& each : tensors) each.offset += place * each.outer[axis - 1];
    }
  }

  DEVICE int first_query(int queries_a_block) const { return tile * queries_a_block; }
  DEVICE Span span(int query, int = 1) const { return {0, key_count, min(query, length - 1)}; }

  template <int N>
  DEVICE Pack<IN, N> query_part(int token, int column) const {
    const IN* query = tensors[QUERIES].at<const IN>(min(token, length - 1));
    Pack<IN, N> part = {};
    if constexpr (PIECE % N == 0) {
      if (column < KEY_SIZE) part = load_raw<N>(query + column);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i)
        if (column + i < KEY_SIZE) part.at[i] = query[column + i];
    }
    return part;
  }

  DEVICE unsigned query_word(int token, int word) const {
    constexpr int N = 4 / sizeof(IN);
    return as_word(query_part<N>(token, word * N));
  }

  DEVICE Floats<4> query_floats(int token, int column) const {
    return widen(query_part<4>(token, column));
  }

  // What the term NUMBER holds for a query and a key. Its keys lie ACROSS apart.
  template <int NUMBER, typename T, bool BY_QUERY, int ACROSS>
  DEVICE float term(int query, int key) const {
    const T* row = tensors[FIRST_TERM + NUMBER].template at<const T>(BY_QUERY ? query : 0);
    return key < key_count ? as<float>(row[key * ACROSS]) : 0.0f;
  }

  // In units of log2. The lowest floats are left unscaled, or a finite mask would become -inf.
  DEVICE float score(int query, int key, float product) const {
    SCORE
    return key < key_count ? fmaxf(result * LOG2_E, result - 1e30f) : -INFINITE;
  }

  template <int N>
  DEVICE void write(int token, int column, const Floats<N>& values) const {
    store_within<VALUE_SIZE % N == 0>(tensors[OUTPUT].at<OUT>(token), column, VALUE_SIZE, values);
  }
};

struct alignas(16) KeyTile {
  IN keys[KEYS][PITCH], values[KEYS][PITCH];

  // Starts the copies. Called by the whole block.
  DEVICE void request(const Attention& a, int first) {
    constexpr int PIECES = HEAD / PIECE;
    for (int i = threadIdx.x; i < KEYS * PIECES; i += blockDim.x) {
      const int key = i / PIECES, at = i % PIECES * PIECE;
      const auto copy = [&](IN* target, const Rows& rows, int size) {
        const IN* row = rows.at<const IN>(min(first + key, a.key_count - 1));
        copy_piece<PIECE>(target, row + (at < size ? at : 0), at < size);
      };
      copy(&keys[key][at], a.tensors[KEY_ROWS], KEY_SIZE);
      copy(&values[key][at], a.tensors[VALUE_ROWS], VALUE_SIZE);
    }
    commit_copies();
  }

  // `key` counts from this tile's `first`.
  DEVICE float score(const Attention& a, int key, int first, Span span, float product) const {
    return a.score(span.own, first + key, product);
  }
};

// What a query's weighted sum is multiplied by. The total is 0 where every score is -inf.
DEVICE float normaliser(float, float total) {
  return total > 0 ? 1 / total : ZERO_IF_UNDEFINED ? 0 : NOT_A_NUMBER;
}

DEVICE float normalised(float sum, float share) {
  return ZERO_IF_UNDEFINED && share == 0 ? 0 : sum * share;
}
