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
  Partial* partials;           // [batch, heads, splits]
  unsigned* arrivals;          // [batch, blocks along x], zero between launches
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

struct Merged {
  float mixed, peak, total;
};

// One element of `count` partials, of which AT_ONCE are loaded together.
template <int AT_ONCE>
DEVICE Merged merge(const Partial* partials, int count, int element) {
  Merged all = {0, -INFINITE, 0};
#pragma unroll 1
  for (int first = 0; first < count; first += AT_ONCE) {
    Merged some[AT_ONCE];
    float peak = all.peak;
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const Partial& each = partials[min(first + i, count - 1)];
      some[i] = {each.mixed[element], each.peak, each.total};
      peak = fmaxf(peak, some[i].peak);
    }
    const float earlier = quick_exp2(all.peak - peak);
    all = {all.mixed * earlier, peak, all.total * earlier};
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const float fade = quick_exp2(some[i].peak - peak);
      if (first + i < count) all.mixed += fade * some[i].mixed, all.total += fade * some[i].total;
    }
  }
  return all;
}

// own: [QUERIES, PARTS]. The splits meet in global memory, and the last to arrive writes the
// result.
template <int PARTS>
DEVICE void finish(const Step& s, const Partial* own, int splits) {
  const int block = blockIdx.y * gridDim.x + blockIdx.x;
  Partial* const by_split = s.partials + block * QUERIES * gridDim.z;
  OUT* const y = s.y + block * QUERIES * HEAD;
  for (int i = threadIdx.x; i < QUERIES * HEAD; i += THREADS) {
    const Merged all = merge<PARTS>(own + i / HEAD * PARTS, PARTS, i % HEAD);
    if (splits == 1) {
      narrow(y[i], all.mixed * quick_reciprocal(all.total));
    } else {
      Partial& shown = by_split[i / HEAD * gridDim.z + blockIdx.z];
      shown.mixed[i % HEAD] = all.mixed;
      if (i % HEAD == 0) shown.peak = all.peak, shown.total = all.total;
    }
  }
  if (splits == 1) return;
  __threadfence();
  __syncthreads();
  const bool last = threadIdx.x == 0 && atomicInc(s.arrivals + block, splits - 1) == splits - 1;
  if (!__syncthreads_or(last)) return;
  __threadfence();
  constexpr int AT_ONCE = QUERIES > 1 ? 16 : 4;  // Blocks of several heads have more splits.
  for (int i = threadIdx.x; i < QUERIES * HEAD; i += THREADS) {
    const Merged all = merge<AT_ONCE>(by_split + i / HEAD * gridDim.z, splits, i % HEAD);
    narrow(y[i], all.mixed * quick_reciprocal(all.total));
  }
}
