// Fused attention on the tensor cores. A warp takes 16 queries, and scores never leave its
// registers.
//
// SPLITS   warps that share their queries, and take a tile of keys each
// STAGES   with 2, the next tiles arrive while these are used
#include "attention_softmax.cuh"

constexpr int STEP = 32 / sizeof(IN);  // The depth of one mma.

// mixed += weights * values. The layout of one mma's result is that of the next one's operand.
template <typename T>
DEVICE void mix(Mixed& mixed, const Scores& p, const T (&values)[KEYS][PITCH]) {
  const int lane = threadIdx.x % 32;
  if constexpr (sizeof(T) == 2) {
#pragma unroll
    for (int k = 0; k < KEYS / 8; k += 2) {
      unsigned a[4];
      pack_operand<T>(a, p + k);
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

// What a lane has summed for its two queries.
struct alignas(16) Sums {
  Mixed mixed = {};
  Softmax softmax;

  DEVICE void absorb(Sums other) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      softmax.raise_peak(half, other.softmax.peak[half]);
      other.softmax.raise_peak(half, softmax.peak[half]);
      softmax.total[half] += other.softmax.total[half];
    }
    softmax.rescale(mixed);
    other.softmax.rescale(other.mixed);
#pragma unroll
    for (int i = 0; i < HEAD / 2; ++i) mixed[i / 4][i % 4] += other.mixed[i / 4][i % 4];
  }
};

extern "C" __global__ void __launch_bounds__(256) attention_mma(Attention a) {
  a.locate(blockIdx.x);
  begin_short_kernel();
  const auto tiles = reinterpret_cast<KeyTile(*)[SPLITS]>(dynamic_shared());  // [STAGES]
  const int lane = threadIdx.x % 32, split = threadIdx.x / 32 % SPLITS;
  const int team = threadIdx.x / 32 / SPLITS, teams = blockDim.x / 32 / SPLITS;
  const int top = 16 * (a.tile * teams + team);
  const int query = top + lane / 4;  // A lane holds this row and the one 8 below.
  const Span seen = a.span(16 * a.tile * teams, 16 * teams), by_team = a.span(top, 16);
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

    const Biases biases(a, tile.biases, top, first);
    Scores scores = {};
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

    sums.softmax.weigh(scores, a, own, first, biases);
    sums.softmax.rescale(sums.mixed);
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

  sums.softmax.normalise(sums.mixed);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (query + 8 * half >= a.length) continue;
#pragma unroll
    for (int n = 0; n < HEAD / 8; ++n)
      a.write(query + 8 * half, n * 8 + lane % 4 * 2,
              Floats<2>{{sums.mixed[n][2 * half], sums.mixed[n][2 * half + 1]}});
  }
}
