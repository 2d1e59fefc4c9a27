// One step of a decoder's attention on the tensor cores, for long caches. The heads of a block
// share each load of a key. Warps take turns at tiles of 16 keys, which go from memory straight
// into the operands: a sum does not mind the order of its terms. The first ones are read while the
// predecessor still runs.
//
// TILES     that a warp has on their way
#include "attention_step.cuh"

constexpr int TILE = 16, KEY_CHUNKS = HEAD / 32, VALUE_CHUNKS = (HEAD + 63) / 64;
static_assert(sizeof(IN) == 2 && VECTOR == 8 && HEAD % 32 == 0);
static_assert(QUERIES <= 8 && QUERIES <= THREADS / LANES);

struct Shared {
  Partial partials[QUERIES][WARPS + 1];  // The last is of the new token.
  alignas(16) IN queries[QUERIES][HEAD];
};

// Lanes are numbered as in an mma: four neighbours form a row.
DEVICE int lane_row() { return threadIdx.x % 32 / 4; }
DEVICE int lane_column() { return threadIdx.x % 4; }

struct Tile {
  Chunk<16> keys[2][KEY_CHUNKS];      // Keys `lane_row` and 8 more.
  Chunk<16> values[4][VALUE_CHUNKS];  // Those of `token`.

  // The keys whose scores this lane gets.
  static DEVICE int token(int i) { return 2 * lane_column() + i % 2 + i / 2 * 8; }

  // From the position on, the cache may hold NaN, so spare places repeat the token before it.
  DEVICE void fetch(const History& h, int first) {
    if (first >= h.position) return;
    const auto start = [&](int place) { return min(first + place, h.position - 1) * HEAD; };
#pragma unroll
    for (int i = 0; i < 2; ++i)
#pragma unroll
      for (int c = 0; c < KEY_CHUNKS; ++c)
        keys[i][c] = load_once(h.keys + start(lane_row() + 8 * i) + 32 * c + 8 * lane_column());
#pragma unroll
    for (int i = 0; i < 4; ++i)
#pragma unroll
      for (int c = 0; c < VALUE_CHUNKS; ++c)
        values[i][c] =
            load_once(h.values + start(token(i)) + min(64 * c + 8 * lane_row(), HEAD - 8));
  }
};

// A warp's running softmax. A lane has the peak and its part of the total for head `lane_row`, and
// eight neighbouring elements of each chunk for two heads, from twice `lane_column` on.
struct Softmax {
  float peak, total = 0, mixed[VALUE_CHUNKS][4][4] = {};

  DEVICE void add(const Step& s, const Tile& tile, const IN* query, int keys_left) {
    float dots[2][4] = {};
#pragma unroll
    for (int c = 0; c < KEY_CHUNKS; ++c) {
      const auto q = *reinterpret_cast<const Chunk<16>*>(query + 32 * c + 8 * lane_column());
#pragma unroll
      for (int w = 0; w < 4; w += 2)
#pragma unroll
        for (int i = 0; i < 2; ++i)
          mma<IN>(dots[i], {q.words[w], 0, q.words[w + 1], 0}, tile.keys[i][c].words[w],
                  tile.keys[i][c].words[w + 1]);
    }
    float scores[4], highest = peak;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float score = capped(dots[i / 2][i % 2] * s.scale, CAP);
      scores[i] = Tile::token(i) < keys_left ? score : -INFINITE;
      highest = fmaxf(highest, scores[i]);
    }
    highest = lanes_max<4>(highest);
    const float fade = quick_exp2(peak - highest);
    const float fades[2] = {__shfl_sync(WHOLE_WARP, fade, 8 * lane_column()),
                            __shfl_sync(WHOLE_WARP, fade, 8 * lane_column() + 4)};
    peak = highest, total *= fade;
    Pack<IN, 4> weights;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      narrow(weights.at[i], quick_exp2(scores[i] - peak));
      total += widen(weights.at[i]);
    }
    const auto pair = [&](int i) { return weights.at[i].bits | weights.at[i + 1].bits << 16; };

    // The values are the left operand, so that the result has no rows for heads that are not there.
#pragma unroll
    for (int c = 0; c < VALUE_CHUNKS; ++c)
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        unsigned across_keys[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          mixed[c][w][i] *= fades[i % 2];
          across_keys[i] = __byte_perm(tile.values[i & 2][c].words[w],
                                       tile.values[i | 1][c].words[w], i % 2 ? 0x7632 : 0x5410);
        }
        mma<IN>(mixed[c][w], across_keys, pair(0), pair(2));
      }
  }

  DEVICE void show(Shared& shared, int warp) const {
    const float whole = lanes_sum<4>(total);
    if (lane_row() < QUERIES && lane_column() == 0) {
      Partial& own = shared.partials[lane_row()][warp];
      own.peak = peak, own.total = whole;
    }
#pragma unroll
    for (int c = 0; c < VALUE_CHUNKS; ++c)
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int query = 2 * lane_column() + i, at = 64 * c + 8 * lane_row();
        Floats<8> own;
#pragma unroll
        for (int e = 0; e < 8; ++e) own.at[e] = mixed[c][e / 2][e % 2 * 2 + i];
        if (query < QUERIES && at < HEAD) store(shared.partials[query][warp].mixed + at, own);
      }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) attention_step_mma(Step s) {
  admit_successor();
  const History h(s);
  const int splits = h.splits(WARPS * TILES * TILE), warp = threadIdx.x / 32;
  if (blockIdx.z >= splits) return;
  const int start = h.oldest + (warp * splits + blockIdx.z) * TILE, stride = splits * WARPS * TILE;
  Tile held[TILES];
#pragma unroll
  for (int i = 0; i < TILES; ++i) held[i].fetch(h, start + i * stride);
  Seat seat(s, h);

  await_predecessor();
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  if (warp * 32 < QUERIES * LANES) {
    seat.take_token(s, h, min(seat.number, QUERIES - 1));
    const float score = seat.score(s, seat.key), share = blockIdx.z == 0;
    if (seat.number < QUERIES && seat.used) {
      Partial& own = shared.partials[seat.number][WARPS];
      store(shared.queries[seat.number] + seat.at, seat.query);
      store(own.mixed + seat.at, seat.value * share);
      if (seat.at == 0) own.peak = score, own.total = share;
    }
  }
  __syncthreads();

  // Every warp starts from the new token's score, so that no peak is ever infinite.
  const int query = min(lane_row(), QUERIES - 1);
  Softmax softmax = {shared.partials[query][WARPS].peak};
#pragma unroll 1
  for (int round = start; round < h.position; round += TILES * stride)
#pragma unroll
    for (int i = 0; i < TILES; ++i)
      if (const int first = round + i * stride; first < h.position) {
        softmax.add(s, held[i], shared.queries[query], h.position - first);
        held[i].fetch(h, first + TILES * stride);
      }
  softmax.show(shared, warp);
  __syncthreads();
  finish<WARPS + 1>(s, shared.partials[0], splits);
}
