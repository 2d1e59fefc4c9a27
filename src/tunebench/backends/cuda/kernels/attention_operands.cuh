// Where an attention's tensors lie. A task is one tile of one head's queries. Tasks are numbered by
// their tile, then by the operation's other axes from the innermost out, and then by their item.
//
// AXES                   how many of those there are, with the items and without the tiles
// KEY_SIZE, VALUE_SIZE   of a head. Shared memory and registers hold zeros from there to HEAD
// PIECE                  elements in one copy. It divides those sizes, and where each head starts
// TERMS                  how many more tensors the scores read
// CAUSAL                 whether a query sees no later key
#pragma once
#include "output.cuh"
#include "staging.cuh"

static_assert(KEY_SIZE % PIECE == 0 && VALUE_SIZE % PIECE == 0);
static_assert(KEY_SIZE <= HEAD && VALUE_SIZE <= HEAD);

// A tensor of rows, with its offset and strides in elements.
struct Rows {
  void* start;
  int offset, token, outer[AXES];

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

struct Operands {
  Rows tensors[FIRST_TERM + TERMS];
  Divisor tiles, heads, axes[AXES];  // `heads` is the product of the axes.
  int length, key_count;
  float scale;  // From a product to units of log2.
  int tile;     // Set by `locate`.
#ifdef CODES
  Output output;

  DEVICE Output output_at(int token) const {
    return output + (tensors[OUTPUT].offset + token * tensors[OUTPUT].token);
  }
#endif

  // Moves each tensor to the task's head.
  DEVICE void locate(int task) {
    if (CAUSAL) {  // Later queries have more to do, so those of all heads come first.
      const int head = heads.split(task);
      tile = tiles.value - 1 - task, task = head;
    } else {
      tile = tiles.split(task);
    }
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
      const int place = axis < AXES - 1 ? axes[axis].split(task) : task;
#pragma unroll
      for (Rows& each : tensors) each.offset += place * each.outer[axis];
    }
  }

  template <int N>
  DEVICE Pack<IN, N> query_part(int token, int column) const {
    const IN* query = tensors[QUERIES].at<const IN>(min(token, length - 1));
    Pack<IN, N> part = {};
    if constexpr (PIECE % N == 0) {
      if (KEY_SIZE == HEAD || column < KEY_SIZE) part = load_raw<N>(query + column);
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

  template <int N>
  DEVICE void write(int token, int column, const Floats<N>& values) const {
#ifdef CODES
    static_assert(VALUE_SIZE == HEAD);
    store(output_at(token) + column, values);
#else
    store_within<VALUE_SIZE % N == 0>(tensors[OUTPUT].at<OUT>(token), column, VALUE_SIZE, values);
#endif
  }
};
