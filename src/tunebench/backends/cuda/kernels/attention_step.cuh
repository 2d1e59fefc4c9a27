// What the kernels for one step of a decoder's attention share: its new token, and how they join
// the softmaxes of warps and of splits. The grid is (heads / QUERIES, batch, splits).
//
// IN, OUT   element types
// HEAD      the size of a head
// QUERIES   heads of a block, which share their keys
// VECTOR    elements of a head that a lane holds
// LANES     lanes that share a head: a seat
// THREADS   of a block
// NORM      whether the query and the key are normed
// WINDOW, CAP   as the operation's, or 0
#pragma once
#include "decoder.cuh"

constexpr int WARPS = THREADS / 32;
static_assert(HEAD % VECTOR == 0 && HEAD <= LANES * VECTOR && LANES <= 32);

// A softmax over some of the keys, not yet divided by its total. Weights are exp2(score - peak).
struct alignas(16) Partial {
  float mixed[HEAD], peak, total;
};

struct Step {
  const IN* qkv;               // [batch, heads + 2 groups, HEAD]
  IN* cache;                   // [batch, 2, groups, capacity, HEAD]
  const long long* positions;  // [batch]
  const float* turns;          // [capacity, HEAD]
  const float* gains;          // [2, HEAD], with NORM
  OUT* y;                      // [batch, heads, HEAD]
  unsigned long long* mail;    // [batch, blocks along x, splits, QUERIES, HEAD], zero in between
  int groups, capacity;
  Divisor heads_a_group;
  float scale;  // Times log2(e), since the softmax uses exp2.
  float eps;
};

// The cache of this block's heads.
struct History {
  int position, oldest, group;
  bool appends;  // Whether it is the one block that is to add the new token.
  IN *keys, *values;

  DEVICE History(const Step& s) : position(s.positions[blockIdx.y]), group(blockIdx.x * QUERIES) {
    oldest = WINDOW ? max(0, position - WINDOW + 1) : 0;
    appends = s.heads_a_group.split(group) == 0 && blockIdx.z == 0;
    keys = s.cache + (2 * blockIdx.y * s.groups + group) * s.capacity * HEAD;
    values = keys + s.groups * s.capacity * HEAD;
  }

  // As many as have `span` keys to take, and at least one.
  DEVICE int splits(int span) const {
    return max(1, min(int(gridDim.z), (position - oldest + span - 1) / span));
  }
};

// A seat's view of the new token. Where a head does not fill it, the spare lanes repeat its end.
struct Seat {
  const int number = threadIdx.x / LANES;
  const int at = min(int(threadIdx.x % LANES * VECTOR), HEAD - VECTOR);
  const bool used = threadIdx.x % LANES * VECTOR < HEAD;
  Floats<VECTOR> turn, query, key, value;

  DEVICE Seat(const Step& s, const History& h) {
    turn = load<VECTOR>(s.turns + h.position * HEAD + at);
  }

  // Rotates one of the block's queries and the key, and appends the key and the value.
  DEVICE void take_token(const Step& s, const History& h, int own_query) {
    const int heads = gridDim.x * QUERIES;
    const IN* const fresh = s.qkv + blockIdx.y * (heads + 2 * s.groups) * HEAD + at;
    const auto normed = [&](int slot, int kind) {
      const Floats<VECTOR> x = load<VECTOR>(fresh + slot * HEAD);
      if (!NORM) return x;
      const float squares = lanes_sum<LANES>(used ? dot(x, x) : 0);
      return x * rsqrtf(squares / HEAD + s.eps) * load<VECTOR>(s.gains + kind * HEAD + at);
    };
    query = rotated(normed(blockIdx.x * QUERIES + own_query, 0), turn);
    key = rotated(normed(heads + h.group, 1), turn);
    value = load<VECTOR>(fresh + (heads + s.groups + h.group) * HEAD);
    if (h.appends && number == 0 && used) {
      store(h.keys + h.position * HEAD + at, key);
      store(h.values + h.position * HEAD + at, value);
    }
  }

  DEVICE float score(const Step& s, const Floats<VECTOR>& other) const {
    return capped(lanes_sum<LANES>(dot(query, other) * (used ? s.scale : 0)), CAP);
  }
};

// One element of a `Partial`.
struct Part {
  float mixed = 0, peak = -INFINITE, total = 0;

  template <int N>
  DEVICE void add(const Part (&others)[N]) {
    float highest = peak;
#pragma unroll
    for (const Part& each : others) highest = fmaxf(highest, each.peak);
    const float earlier = quick_exp2(peak - highest);
    mixed *= earlier, peak = highest, total *= earlier;
#pragma unroll
    for (const Part& each : others) {
      const float fade = quick_exp2(each.peak - peak);
      mixed += fade * each.mixed, total += fade * each.total;
    }
  }

  // Scaled to a total of 1 it fits a word, which arrives whole and so needs no fence. A spare bit
  // tells it from an empty place.
  DEVICE unsigned long long as_word() const {
    const float mean = mixed * quick_reciprocal(fmaxf(total, 1e-30f));
    return (__float_as_uint(peak + log2f(total)) | 1ull) << 32 | __float_as_uint(mean);
  }

  static DEVICE Part from(unsigned long long word) {
    return {__uint_as_float(word), __uint_as_float(word >> 32 & ~1u), 1};
  }
};

// Adds the parts of `count` other splits as they arrive, and empties their places.
DEVICE void collect(Part& all, volatile unsigned long long* mail, int count) {
  constexpr int AT_ONCE = QUERIES > 1 ? 16 : 4;  // Blocks of several heads have more splits.
#pragma unroll 1
  for (; count > 0; count -= AT_ONCE, mail += AT_ONCE * QUERIES * HEAD) {
    unsigned long long words[AT_ONCE];
    for (bool missing = true; missing;) {
      missing = false;
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) words[i] = i < count ? mail[i * QUERIES * HEAD] : ~0ull;
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) missing |= words[i] >> 32 == 0;
    }
    Part others[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
      if (i < count) others[i] = Part::from(words[i]), mail[i * QUERIES * HEAD] = 0;
    all.add(others);
  }
}

// own: [QUERIES, PARTS]. The last split waits for the others and writes the result. Those start
// before it and wait for none, so it never keeps them from a multiprocessor.
template <int PARTS>
DEVICE void finish(const Step& s, const Partial* own, int splits) {
  const int block = blockIdx.y * gridDim.x + blockIdx.x;
  for (int i = threadIdx.x; i < QUERIES * HEAD; i += THREADS) {
    Part all, parts[PARTS];
#pragma unroll
    for (int n = 0; n < PARTS; ++n) {
      const Partial& each = own[i / HEAD * PARTS + n];
      parts[n] = {each.mixed[i % HEAD], each.peak, each.total};
    }
    all.add(parts);
    volatile unsigned long long* const mail = s.mail + block * gridDim.z * QUERIES * HEAD + i;
    if (blockIdx.z + 1 < splits) {
      mail[blockIdx.z * QUERIES * HEAD] = all.as_word();
    } else {
      collect(all, mail, splits - 1);
      narrow(s.y[block * QUERIES * HEAD + i], all.mixed * quick_reciprocal(all.total));
    }
  }
}
