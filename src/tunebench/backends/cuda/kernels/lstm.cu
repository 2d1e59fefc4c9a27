// The recurrence of one bidirectional LSTM layer, in fp32. A block, or a cluster of them, runs one
// direction of one sequence from end to end, and keeps the recurrent weights on the chip: in
// registers as far as they reach, and the rest in shared memory. The grid is (batch, 2, CLUSTER).
//
// HIDDEN      units of a direction
// CLUSTER     blocks that divide the units among them; more than one needs tier sm90
// LANES       lanes that share a unit, 2 or 4; each reads only its part of the state
// IN_SHARED   how many of a lane's groups of four weights live in shared memory
#include "numbers.cuh"
#if CLUSTER > 1
#include "hopper.cuh"
#endif

constexpr int THREADS = HIDDEN * LANES / CLUSTER;
constexpr int GROUPS = HIDDEN / LANES;  // Of four weights: as many inputs for each of four gates.
constexpr int IN_REGISTERS = GROUPS - IN_SHARED;
constexpr int GATES = 4 / LANES;  // that a lane finishes
constexpr int FETCH_AHEAD = 8;
static_assert((LANES == 2 || LANES == 4) && GROUPS % 4 == 0 && THREADS % 32 == 0);
static_assert(CLUSTER <= LANES);

// The state before frame t is in copy t % 2, so a frame needs one barrier and no more.
struct State {
  Floats<4> copies[2][HIDDEN / 4];

  DEVICE float* of(int t, int unit) { return &copies[t % 2][unit / 4].at[unit % 4]; }

#if CLUSTER > 1
  Barrier arrived[2];

  DEVICE void begin() {
    if (threadIdx.x < 2) arrived[threadIdx.x].init(1);
    cluster_sync();
  }

  // Each of a unit's lanes serves one block. All return once the whole state is here.
  DEVICE void share(int t, int unit, int lane, float value) {
    if (lane < CLUSTER) send(value, of(t, unit), arrived[t % 2], lane);
    if (threadIdx.x == 0) arrived[t % 2].arrive_expecting(sizeof(copies[0]));
    arrived[t % 2].await((t - 1) / 2);
  }

  DEVICE void end() { cluster_sync(); }
#else
  DEVICE void begin() { __syncthreads(); }

  DEVICE void share(int t, int unit, int lane, float value) {
    if (lane == 0) *of(t, unit) = value;
    __syncthreads();
  }

  DEVICE void end() {}
#endif
};

struct Shared {
  State state;
  Floats<4> weights[IN_SHARED ? IN_SHARED : 1][THREADS];
};

// Gates come in the order i, f, g, o. Gate g takes tanh(x) = 2 sigmoid(2x) - 1.
DEVICE float open_gate(int gate, float x) {
  const float stretch = gate == 2 ? 2.0f : 1.0f;
  return stretch * quick_reciprocal(1.0f + quick_exp2(-LOG2_E * stretch * x)) - (stretch - 1.0f);
}

// drive:   [batch, frames, 2, 4, HIDDEN], the input's share of each gate
// weights: [2, GROUPS, HIDDEN, LANES]; group 4j + s of lane l is gate s ^ l on vector j LANES + l
// y:       [batch, frames, 2, HIDDEN]
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    lstm(const float* drive, const Floats<4>* __restrict__ weights, OUT* y, int frames) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const int unit = (blockIdx.z * THREADS + threadIdx.x) / LANES, lane = threadIdx.x % LANES;
  const int backward = blockIdx.y, step = backward ? -2 : 2;

  Floats<4> held[IN_REGISTERS];
  weights += (backward * GROUPS * HIDDEN + unit) * LANES + lane;
#pragma unroll
  for (int g = 0; g < GROUPS; ++g)
    (g < IN_REGISTERS ? held[g] : shared.weights[g - IN_REGISTERS][threadIdx.x]) =
        weights[g * HIDDEN * LANES];
  if (threadIdx.x < HIDDEN / 4) shared.state.copies[0][threadIdx.x] = {};
  shared.state.begin();
  await_predecessor();

  int place = (blockIdx.x * frames + (backward ? frames - 1 : 0)) * 2 + backward;
  const auto input = [&](int ahead, int i) {
    return drive + ((place + ahead * step) * 4 + 2 * i + lane) * HIDDEN + unit;
  };
  float cell = 0, next[GATES];
#pragma unroll
  for (int i = 0; i < GATES; ++i) next[i] = *input(0, i);

#pragma unroll 1
  for (int t = 0; t < frames; ++t, place += step) {
    // Slot s holds gate s ^ lane, so exchanging slots leaves each lane with whole gates of its own.
    float own[GATES], sums[4] = {};
#pragma unroll
    for (int i = 0; i < GATES; ++i) {
      sums[2 * i] = next[i];
      if (t + 1 < frames) next[i] = *input(1, i);
      if (t + FETCH_AHEAD < frames) prefetch_line(input(FETCH_AHEAD, i));
    }
#pragma unroll
    for (int j = 0; j < GROUPS / 4; ++j) {
      const Floats<4> h = shared.state.copies[t % 2][j * LANES + lane];
#pragma unroll
      for (int s = 0, g = 4 * j; s < 4; ++s, ++g) {
        const Floats<4> w =
            g < IN_REGISTERS ? held[g] : shared.weights[g - IN_REGISTERS][threadIdx.x];
#pragma unroll
        for (int c = 0; c < 4; ++c) sums[s] += w.at[c] * h.at[c];
      }
    }
#pragma unroll
    for (int i = 0; i < GATES; ++i) {
      float total = sums[2 * i];
#pragma unroll
      for (int other = 1; other < LANES; ++other)
        total += __shfl_xor_sync(WHOLE_WARP, sums[2 * i + other], other);
      own[i] = open_gate(2 * i + lane, total);
    }

    const auto gate = [&](int n) {
      return __shfl_xor_sync(WHOLE_WARP, own[n / LANES], lane ^ n % LANES);
    };
    const float admit = gate(0), forget = gate(1), candidate = gate(2), reveal = gate(3);
    cell = forget * cell + admit * candidate;
    const float state = reveal * open_gate(2, cell);
    if (lane == 0) narrow(y[place * HIDDEN + unit], state);
    shared.state.share(t + 1, unit, lane, state);
  }
  shared.state.end();
}
