// One step of a decoder's attention: rotates the new query and key, appends the key and the value
// to the cache, and attends to all of it. The grid is (heads, batch, splits), and the splits take
// turns at spans of the cache. Earlier steps are over, so the first span is read into registers
// while the predecessor still runs.
//
// IN, OUT   element types
// HEAD      the size of a head
// VECTOR    elements that a lane loads at once
// LANES     lanes that share a key: a seat
// THREADS   of a block
// ROUNDS    keys of a span for each seat
// NORM      whether the query and the key are normed
// WINDOW, CAP   as the operation's, or 0
#include "decoder.cuh"

constexpr int SEATS = THREADS / LANES, SPAN = SEATS * ROUNDS, WARPS = THREADS / 32;
static_assert(HEAD % VECTOR == 0 && HEAD <= LANES * VECTOR && LANES <= 32);

// A softmax over some of the keys, not yet divided by its total. Weights are exp2(score - peak).
struct alignas(16) Partial {
  float mixed[HEAD], peak, total;
};

struct Merged {
  float mixed, peak, total;
};

DEVICE Merged merge(const Partial* partials, int count, int element) {
  Merged all = {0, partials[0].peak, 0};
#pragma unroll 8
  for (int i = 1; i < count; ++i) all.peak = fmaxf(all.peak, partials[i].peak);
#pragma unroll 8
  for (int i = 0; i < count; ++i) {
    const float fade = quick_exp2(partials[i].peak - all.peak);
    all.mixed += fade * partials[i].mixed[element];
    all.total += fade * partials[i].total;
  }
  return all;
}

// Combines the same lane of every seat of the warp.
template <typename Combine>
DEVICE float over_seats(float x, Combine combine) {
#pragma unroll
  for (int step = LANES; step < 32; step *= 2) x = combine(x, __shfl_xor_sync(WHOLE_WARP, x, step));
  return x;
}

struct Step {
  const IN* qkv;               // [batch, heads + 2 groups, HEAD]
  IN* cache;                   // [batch, 2, groups, capacity, HEAD]
  const long long* positions;  // [batch]
  const float* turns;          // [capacity, HEAD]
  const float* gains;          // [2, HEAD], with NORM
  OUT* y;                      // [batch, heads, HEAD]
  Partial* partials;           // [batch, heads, splits]
  unsigned* arrivals;          // [batch, heads], zero between launches
  int groups, capacity;
  Divisor heads_a_group;
  float scale;  // Times log2(e), since the softmax uses exp2.
  float eps;
};

// The splits meet in global memory, and the last to arrive writes the result.
DEVICE void finish(const Step& s, const Partial* by_warp, int splits) {
  const int query = blockIdx.y * gridDim.x + blockIdx.x;
  Partial* const by_split = s.partials + query * gridDim.z;
  for (int i = threadIdx.x; i < HEAD; i += THREADS) {
    const Merged all = merge(by_warp, WARPS, i);
    if (splits == 1) {
      narrow(s.y[query * HEAD + i], all.mixed * quick_reciprocal(all.total));
    } else {
      by_split[blockIdx.z].mixed[i] = all.mixed;
      if (i == 0) by_split[blockIdx.z].peak = all.peak, by_split[blockIdx.z].total = all.total;
    }
  }
  if (splits == 1) return;
  __threadfence();
  __syncthreads();
  const bool last = threadIdx.x == 0 && atomicInc(s.arrivals + query, splits - 1) == splits - 1;
  if (!__syncthreads_or(last)) return;
  __threadfence();
  for (int i = threadIdx.x; i < HEAD; i += THREADS) {
    const Merged all = merge(by_split, splits, i);
    narrow(s.y[query * HEAD + i], all.mixed * quick_reciprocal(all.total));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) attention_step(Step s) {
  admit_successor();
  const int item = blockIdx.y, position = s.positions[item];
  const int oldest = WINDOW ? max(0, position - WINDOW + 1) : 0;
  const int splits = max(1, min(int(gridDim.z), (position - oldest + SPAN - 1) / SPAN));
  if (blockIdx.z >= splits) return;

  // Where a head does not fill its seat, the spare lanes repeat its end and count for nothing.
  const int seat = threadIdx.x / LANES, at = min(int(threadIdx.x % LANES * VECTOR), HEAD - VECTOR);
  const bool used = threadIdx.x % LANES * VECTOR < HEAD;
  int group = blockIdx.x;
  const bool appends = s.heads_a_group.split(group) == 0;
  IN* const keys = s.cache + (2 * item * s.groups + group) * s.capacity * HEAD + at;
  IN* const values = keys + s.groups * s.capacity * HEAD;

  Floats<VECTOR> held_keys[ROUNDS] = {}, held_values[ROUNDS] = {};
  const auto fetch = [&](int first) {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      // From the position on, the cache may hold NaN, so spare seats repeat the token before it.
      const int token = min(first + round * SEATS + seat, position - 1);
      held_keys[round] = load<VECTOR>(keys + token * HEAD);
      held_values[round] = load<VECTOR>(values + token * HEAD);
    }
  };
  int first = oldest + blockIdx.z * SPAN;
  if (position) fetch(first);
  const Floats<VECTOR> turn = load<VECTOR>(s.turns + position * HEAD + at);
  const Floats<VECTOR> scaled_turn = turn * (used ? s.scale : 0);
  const IN* const fresh = s.qkv + item * (gridDim.x + 2 * s.groups) * HEAD + at;

  const auto normed = [&](int slot, int kind) {
    const Floats<VECTOR> x = load<VECTOR>(fresh + slot * HEAD);
    if (!NORM) return x;
    const float squares = lanes_sum<LANES>(used ? dot(x, x) : 0);
    return x * rsqrtf(squares / HEAD + s.eps) * load<VECTOR>(s.gains + kind * HEAD + at);
  };

  await_predecessor();
  const Floats<VECTOR> query = rotated(normed(blockIdx.x, 0), scaled_turn);
  const Floats<VECTOR> key = rotated(normed(gridDim.x + group, 1), turn);
  const Floats<VECTOR> value = load<VECTOR>(fresh + (gridDim.x + s.groups + group) * HEAD);
  const bool owns_token = blockIdx.z == 0 && seat == 0;
  if (owns_token && appends && used) {
    store(keys + position * HEAD, key);
    store(values + position * HEAD, value);
  }

  // Every seat starts from the new token's score, so that no peak is ever infinite.
  float peak = capped(lanes_sum<LANES>(dot(query, key)), CAP), total = owns_token;
  Floats<VECTOR> mixed = value * total;
  while (true) {
    float scores[ROUNDS], highest = peak;
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const float score = capped(lanes_sum<LANES>(dot(query, held_keys[round])), CAP);
      scores[round] = first + round * SEATS + seat < position ? score : -INFINITE;
      highest = fmaxf(highest, scores[round]);
    }
    highest = over_seats(highest, [](float a, float b) { return fmaxf(a, b); });
    const float fade = quick_exp2(peak - highest);
    peak = highest, total *= fade, mixed = mixed * fade;
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const float weight = quick_exp2(scores[round] - peak);
      total += weight;
      mixed += held_values[round] * weight;
    }
    first += splits * SPAN;
    if (first >= position) break;
    fetch(first);
  }

  const auto add = [](float a, float b) { return a + b; };
  total = over_seats(total, add);
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) mixed.at[i] = over_seats(mixed.at[i], add);
  Partial* const by_warp = reinterpret_cast<Partial*>(dynamic_shared());
  Partial& own = by_warp[threadIdx.x / 32];
  if (threadIdx.x % 32 < LANES && used) store(own.mixed + at, mixed);
  if (threadIdx.x % 32 == 0) own.peak = peak, own.total = total;
  __syncthreads();
  finish(s, by_warp, splits);
}
