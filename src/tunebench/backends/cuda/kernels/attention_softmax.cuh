// The running softmax of the kernels that use tensor cores. A warp has 16 queries. Its tiles are
// laid out as results of `mma`: of every 8 columns a lane holds two neighbours, first in the row
// lane / 4 and then in the row 8 below, which are its two halves.
#pragma once
#include "attention.cuh"

static_assert(HEAD % 16 == 0 && KEYS % 16 == 0);
using Scores = float[KEYS / 8][4];
using Mixed = float[HEAD / 8][4];

template <typename T>
DEVICE unsigned pack_pair(float low, float high) {
  Pack<T, 2> pair;
  narrow(pair.at[0], low);
  narrow(pair.at[1], high);
  return as_word(pair);
}

// 16 columns of results as the left operand of the next product, which has the same layout.
template <typename T>
DEVICE void pack_operand(unsigned (&operand)[4], const float (*results)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    operand[i] = pack_pair<T>(results[i / 2][i % 2 * 2], results[i / 2][i % 2 * 2 + 1]);
}

#ifdef TABLE
// A lane's share of the constant biases of a tile. The host has ordered each band of 16 queries so
// that the lanes of a warp read neighbouring 16 bytes.
struct TableTile {
  static constexpr bool EXISTS = true;
  static constexpr int RUN = 16 / sizeof(TABLE);
  Pack<TABLE, RUN> runs[KEYS / 2 / RUN];

  DEVICE TableTile(const Attention& a, int top, int first) {
    const Rows& table = a.tensors[FIRST_TERM + TERMS - 1];
    const TABLE* own = table.at<const TABLE>(min(top, (a.length - 1) & -16));
    own += 16 * first + threadIdx.x % 32 * RUN;
#pragma unroll
    for (int i = 0; i < KEYS / 2 / RUN; ++i) runs[i] = load_raw<RUN>(own + 32 * RUN * i);
  }

  DEVICE float operator[](int i) const { return widen(runs[i / RUN].at[i % RUN]); }
};
#else
struct TableTile {
  static constexpr bool EXISTS = false;
  DEVICE TableTile(const Attention&, int, int) {}
  DEVICE float operator[](int) const { return -0.0f; }  // Unlike 0, it costs nothing to add.
};
#endif

// What is added to a warp's tile of scores. Made before the product, it loads while that runs.
struct Biases {
  TableTile table;
  const KeyBiases& by_key;
  bool any_by_key;

  DEVICE Biases(const Attention& a, const KeyBiases& keys, int top, int first)
      : table(a, top, first), by_key(keys), any_by_key(HAS_KEY_BIASES && keys.any) {}
};

// For a lane's two queries. A key's weight is exp2(score - peak).
struct Softmax {
  float peak[2] = {NO_PEAK, NO_PEAK}, total[2] = {};
  float fade[2];  // What the sums so far must be multiplied by, since the peak last rose.

  DEVICE void raise_peak(int half, float score) {
    const float highest = fmaxf(peak[half], score);
    fade[half] = quick_exp2(peak[half] - highest);
    peak[half] = highest;
    total[half] *= fade[half];
  }

  DEVICE void rescale(Mixed& mixed) const {
#pragma unroll
    for (int i = 0; i < HEAD / 2; ++i) mixed[i / 4][i % 4] *= fade[i % 4 / 2];
  }

  // Turns the products of the tile that starts at the key `first` into weights.
  DEVICE void weigh(Scores& tile, const Attention& a, const Span (&own)[2], int first,
                    const Biases& biases) {
    const int column = threadIdx.x % 4 * 2;
    const auto make_scores = [&](bool by_key) {
#pragma unroll
      for (int i = 0; i < KEYS / 2; ++i) {
        const int key = i / 4 * 8 + i % 2;
        float bias = biases.table[i];
        if (by_key) bias += load_raw<2>(biases.by_key.at + column + i / 4 * 8).at[i % 2];
        float& x = tile[i / 4][i % 4];
        x = a.score(own[i % 4 / 2], first + column, key, x, bias);
      }
    };

    // Most tiles need only the scale, which then shares an instruction with the peak.
    float factor = 1;
    const bool at_an_edge = HAS_SPANS && (own[1].start > first || own[0].end < first + KEYS);
    if (biases.any_by_key)
      make_scores(true);
    else if (TableTile::EXISTS || !IS_LINEAR || at_an_edge)
      make_scores(false);
    else
      factor = a.scale;

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float highest = tile[0][2 * half];
#pragma unroll
      for (int i = 1; i < KEYS / 4; ++i) highest = fmaxf(highest, tile[i / 2][2 * half + i % 2]);
      raise_peak(half, lanes_max<4>(highest) * factor);
    }
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i) {
      float& x = tile[i / 4][i % 4];
      total[i % 4 / 2] += x = quick_exp2(fmaf(x, factor, -peak[i % 4 / 2]));
    }
  }

  DEVICE void normalise(Mixed& mixed) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float share = normaliser(peak[half], lanes_sum<4>(total[half]));
#pragma unroll
      for (int i = 0; i < HEAD / 4; ++i) {
        float& x = mixed[i / 2][2 * half + i % 2];
        x = normalised(x, share);
      }
    }
  }
};
