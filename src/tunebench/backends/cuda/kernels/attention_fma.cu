// Fused attention with plain FMA, so exact in fp32. LANES lanes share a query, and take turns at
// its keys.
#include "attention.cuh"

constexpr int BURST = 4;  // Keys that a lane scores before it rescales its sums.
static_assert(KEYS % (LANES * BURST) == 0 && HEAD % 4 == 0);

extern "C" __global__ void __launch_bounds__(128) attention_fma(Attention a) {
  a.locate(blockIdx.x);
  begin_short_kernel();
  KeyTile& tile = *reinterpret_cast<KeyTile*>(dynamic_shared());
  const int queries = blockDim.x / LANES;
  const int token = a.tile * queries + threadIdx.x / LANES, lane = threadIdx.x % LANES;
  const Span seen = a.span(a.tile * queries, queries), own = a.span(token);

  Floats<4> query[HEAD / 4], mixed[HEAD / 4] = {};
#pragma unroll
  for (int i = 0; i < HEAD / 4; ++i) query[i] = widen(a.query_part<4>(token, 4 * i));

  float peak = NO_PEAK, total = 0;
  const auto rescale = [&](float highest) {
    const float fade = exp2f(peak - highest);
    peak = highest;
    total *= fade;
#pragma unroll
    for (int i = 0; i < HEAD; ++i) mixed[i / 4].at[i % 4] *= fade;
  };

  for (int first = seen.start; first < seen.end; first += KEYS) {
    __syncthreads();
    tile.request(a, first);
    await_tiles();
#pragma unroll 1
    for (int base = lane; base < KEYS; base += LANES * BURST) {
      float scores[BURST] = {}, highest = peak;
#pragma unroll
      for (int j = 0, key = base; j < BURST; ++j, key += LANES) {
#pragma unroll
        for (int i = 0; i < HEAD / 4; ++i) {
          const Floats<4> k = load<4>(&tile.keys[key][4 * i]);
#pragma unroll
          for (int c = 0; c < 4; ++c) scores[j] += query[i].at[c] * k.at[c];
        }
        scores[j] = a.score(own, first, key, scores[j], HAS_KEY_BIASES ? tile.biases.at[key] : 0);
        highest = fmaxf(highest, scores[j]);
      }
      rescale(highest);
#pragma unroll
      for (int j = 0, key = base; j < BURST; ++j, key += LANES) {
        const float weight = exp2f(scores[j] - peak);
        total += weight;
#pragma unroll
        for (int i = 0; i < HEAD / 4; ++i) {
          const Floats<4> v = load<4>(&tile.values[key][4 * i]);
#pragma unroll
          for (int c = 0; c < 4; ++c) mixed[i].at[c] += weight * v.at[c];
        }
      }
    }
  }

  rescale(lanes_max<LANES>(peak));
  const float share = normaliser(peak, lanes_sum<LANES>(total));
#pragma unroll
  for (int i = 0; i < HEAD / 4; ++i) {
    for (float& value : mixed[i].at) value = normalised(lanes_sum<LANES>(value), share);
    if (token < a.length && i % LANES == lane) a.write(token, 4 * i, mixed[i]);
  }
}
