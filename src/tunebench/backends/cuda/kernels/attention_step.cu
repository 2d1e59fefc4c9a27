// One step of a decoder's attention, for any type and size of head. A seat takes a key at a time,
// and the splits take turns at spans of the cache. Earlier steps are over, so the first span is
// read into registers while the predecessor still runs.
//
// ROUNDS    keys of a span for each seat
#include "attention_step.cuh"

constexpr int SEATS = THREADS / LANES, SPAN = SEATS * ROUNDS;
static_assert(QUERIES == 1);

// Combines the same lane of every seat of the warp.
template <typename Combine>
DEVICE float over_seats(float x, Combine combine) {
#pragma unroll
  for (int step = LANES; step < 32; step *= 2) x = combine(x, __shfl_xor_sync(WHOLE_WARP, x, step));
  return x;
}

extern "C" __global__ void __launch_bounds__(THREADS) attention_step(Step s) {
  admit_successor();
  const History h(s);
  const int splits = h.splits(SPAN);
  if (blockIdx.z >= splits) return;
  Seat seat(s, h);

  Floats<VECTOR> held_keys[ROUNDS] = {}, held_values[ROUNDS] = {};
  const auto fetch = [&](int first) {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      // From the position on, the cache may hold NaN, so spare seats repeat the token before it.
      const int token = min(first + round * SEATS + seat.number, h.position - 1);
      held_keys[round] = load<VECTOR>(h.keys + token * HEAD + seat.at);
      held_values[round] = load<VECTOR>(h.values + token * HEAD + seat.at);
    }
  };
  int first = h.oldest + blockIdx.z * SPAN;
  if (h.position) fetch(first);

  await_predecessor();
  seat.take_token(s, h, 0);

  // Every seat starts from the new token's score, so that no peak is ever infinite.
  float peak = seat.score(s, seat.key), total = blockIdx.z == 0 && seat.number == 0;
  Floats<VECTOR> mixed = seat.value * total;
  while (true) {
    float scores[ROUNDS], highest = peak;
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const float score = seat.score(s, held_keys[round]);
      scores[round] = first + round * SEATS + seat.number < h.position ? score : -INFINITE;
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
    if (first >= h.position) break;
    fetch(first);
  }

  const auto add = [](float a, float b) { return a + b; };
  total = over_seats(total, add);
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) mixed.at[i] = over_seats(mixed.at[i], add);
  Partial* const by_warp = reinterpret_cast<Partial*>(dynamic_shared());
  Partial& own = by_warp[threadIdx.x / 32];
  if (threadIdx.x % 32 < LANES && seat.used) store(own.mixed + seat.at, mixed);
  if (threadIdx.x % 32 == 0) own.peak = peak, own.total = total;
  __syncthreads();
  finish<WARPS>(s, by_warp, splits);
}
