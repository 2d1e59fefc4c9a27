// Fused attention on the tensor cores. A warp takes 16 queries, and scores never leave its
// registers.
//
// SPLITS   warps that share their queries, and take a tile of keys each
// STAGES   with 2, the next tiles arrive while these are used
#include "attention.cuh"

constexpr int STEP = 32 / sizeof(IN);  // The depth of one mma.
static_assert(HEAD % 16 == 0 && KEYS % 16 == 0);

template <typename T>
DEVICE unsigned pack_pair(float low, float high) {
  T pair[2];
  narrow(pair[0], low);
  narrow(pair[1], high);
  return pair[0].bits | unsigned(pair[1].bits) << 16;
}

// mixed += weights * values. The layout of one mma's result is that of the next one's operand.
template <typename T>
DEVICE void mix(float (&mixed)[HEAD / 8][4], const float (&p)[KEYS / 8][4],
                const T (&values)[KEYS][PITCH]) {
  const int lane = threadIdx.x % 32;
  if constexpr (sizeof(T) == 2) {
#pragma unroll
    for (int k = 0; k < KEYS / 8; k += 2) {
      const unsigned a[4] = {pack_pair<T>(p[k][0], p[k][1]), pack_pair<T>(p[k][2], p[k][3]),
                             pack_pair<T>(p[k + 1][0], p[k + 1][1]),
                             pack_pair<T>(p[k + 1][2], p[k + 1][3])};
#pragma unroll
      for (int n = 0; n < HEAD / 8; n += 2) {
        unsigned b[4];
        load_matrices_transposed(b, &values[k * 8 + lane % 16][n * 8 + lane / 16 * 8]);
        mma<T>(mixed[n], a, b[0], b[1]);
        mma<T>(mixed[n + 1], a, b[2], b[3]);
      }
    }
  } else {
    // tf32 wants keys t and t + 4 where a lane holds 2t and 2t + 1, so the values are read in that
    // order.
    const auto operand = [](float x) { return as_operand(__float_as_uint(x)); };
#pragma unroll
    for (int k = 0; k < KEYS / 8; ++k) {
      const unsigned a[4] = {operand(p[k][0]), operand(p[k][2]), operand(p[k][1]),
                             operand(p[k][3])};
#pragma unroll
      for (int n = 0; n < HEAD / 8; ++n) {
        const T* pair = &values[k * 8 + lane % 4 * 2][n * 8 + lane / 4];
        mma<T>(mixed[n], a, operand(pair[0]), operand(pair[PITCH]));
      }
    }
  }
}

// What a lane has summed for its two queries, with weights of exp2(score - peak).
struct alignas(16) Sums {
  float mixed[HEAD / 8][4] = {}, peak[2] = {NO_PEAK, NO_PEAK}, total[2] = {};

  DEVICE void rescale(int half, float highest) {
    const float fade = quick_exp2(peak[half] - highest);
    peak[half] = highest;
    total[half] *= fade;
#pragma unroll
    for (int i = 0; i < HEAD / 4; ++i) mixed[i / 2][2 * half + i % 2] *= fade;
  }

  DEVICE void absorb(const Sums& other) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rescale(half, fmaxf(peak[half], other.peak[half]));
      const float fade = quick_exp2(other.peak[half] - peak[half]);
      total[half] += fade * other.total[half];
#pragma unroll
      for (int i = 0; i < HEAD / 4; ++i)
        mixed[i / 2][2 * half + i % 2] += fade * other.mixed[i / 2][2 * half + i % 2];
    }
  }
};

extern "C" __global__ void __launch_bounds__(256) attention_mma(Attention a) {
  begin_short_kernel();
  a.locate();
  const auto tiles = reinterpret_cast<KeyTile(*)[SPLITS]>(dynamic_shared());  // [STAGES]
  const int lane = threadIdx.x % 32, split = threadIdx.x / 32 % SPLITS;
  const int team = threadIdx.x / 32 / SPLITS, teams = blockDim.x / 32 / SPLITS;
  const int top = a.first_query(16 * teams) + 16 * team;
  const int query = top + lane / 4;  // A lane holds this row and the one 8 below.
  const Span seen = a.span(a.first_query(16 * teams), 16 * teams), by_team = a.span(top, 16);
  const Span own[2] = {a.span(query), a.span(query + 8)};
  const auto request = [&](int round) {
#pragma unroll
    for (int i = 0, first = seen.start + round * SPLITS * KEYS; i < SPLITS; ++i, first += KEYS)
      if (first < seen.end) tiles[round % STAGES][i].request(a, first);
  };
  request(0);

  unsigned queries[HEAD / STEP][4];
#pragma unroll
  for (int k = 0; k < HEAD / STEP; ++k)
#pragma unroll
    for (int i = 0; i < 4; ++i)
      queries[k][i] = as_operand(a.query_word(query + i % 2 * 8, k * 8 + i / 2 * 4 + lane % 4));

  Sums sums;
  for (int round = 0; seen.start + round * SPLITS * KEYS < seen.end; ++round) {
    if (STAGES == 1 && round) __syncthreads(), request(round);
    await_tiles();
    if (STAGES == 2) request(round + 1);
    const KeyTile& tile = tiles[round % STAGES][split];
    const int first = seen.start + (round * SPLITS + split) * KEYS;
    if (first >= by_team.end || first + KEYS <= by_team.start) continue;

    float scores[KEYS / 8][4] = {};
#pragma unroll
    for (int n = 0; n < KEYS / 8; n += 2)
#pragma unroll
      for (int k = 0; k < HEAD / STEP; ++k) {
        unsigned b[4];
        load_matrices(
            b, &tile.keys[n * 8 + lane / 16 * 8 + lane % 8][k * STEP + lane / 8 % 2 * STEP / 2]);
        mma<IN>(scores[n], queries[k], as_operand(b[0]), as_operand(b[1]));
        mma<IN>(scores[n + 1], queries[k], as_operand(b[2]), as_operand(b[3]));
      }

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float highest = sums.peak[half];
#pragma unroll
      for (int i = 0; i < KEYS / 4; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = tile.score(a, i / 2 * 8 + lane % 4 * 2 + i % 2, first, own[half], score);
        highest = fmaxf(highest, score);
      }
      highest = lanes_max<4>(highest);
      sums.rescale(half, highest);
#pragma unroll
      for (int i = 0; i < KEYS / 4; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        sums.total[half] += score = quick_exp2(score - highest);
      }
    }
    mix(sums.mixed, scores, tile.values);
  }

  if (SPLITS > 1) {  // The sums take the tiles' place, and each team's first warp gathers them.
    Sums* const everyone = reinterpret_cast<Sums*>(dynamic_shared());
    __syncthreads();
    if (split) everyone[threadIdx.x] = sums;
    __syncthreads();
    if (split) return;
#pragma unroll
    for (int i = 1; i < SPLITS; ++i) sums.absorb(everyone[threadIdx.x + 32 * i]);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float share = normaliser(sums.peak[half], lanes_sum<4>(sums.total[half]));
    if (query + 8 * half >= a.length) continue;
#pragma unroll
    for (int n = 0; n < HEAD / 8; ++n)
      a.write(query + 8 * half, n * 8 + lane % 4 * 2,
              Floats<2>{{normalised(sums.mixed[n][2 * half], share),
                         normalised(sums.mixed[n][2 * half + 1], share)}});
  }
}
