// The recurrence of one bidirectional LSTM layer, in fp32. A block runs one direction of one
// sequence from end to end, and keeps the recurrent weights on the chip: in registers as far as
// they reach, and the rest in shared memory. The grid is (batch, 2).
//
// HIDDEN      units of a direction
// LANES       lanes that share a unit, 2 or 4; each reads only its part of the state
// IN_SHARED   how many of a lane's groups of four weights live in shared memory
#include "numbers.cuh"

constexpr int THREADS = HIDDEN * LANES;
constexpr int GROUPS =
    HIDDEN / LANES;  // Of four weights: HIDDEN / LANES inputs for each of four gates.
constexpr int IN_REGISTERS = GROUPS - IN_SHARED;
static_assert((LANES == 2 || LANES == 4) && GROUPS % 4 == 0 && THREADS % 32 == 0);

struct Shared {
  Floats<4> state[2][HIDDEN / 4];  // Written and read in turns, so a step needs one barrier.
  Floats<4> weights[IN_SHARED ? IN_SHARED : 1][THREADS];
};

DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }

// Gates come in the order i, f, g, o. Gate g takes tanh(x) = 2 sigmoid(2x) - 1.
DEVICE float open_gate(int gate, float x) {
  const float stretch = gate == 2 ? 2.0f : 1.0f;
  return stretch * sigmoid(stretch * x) - (stretch - 1.0f);
}

// drive: [batch, frames, 2, 4, HIDDEN], the input's share of each gate
// weights: [2, GROUPS, THREADS]. Group 4j + s of lane l holds gate s ^ l on state vector j * LANES
// + l. y: [batch, frames, 2, HIDDEN]
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    lstm(const float* drive, const Floats<4>* __restrict__ weights, OUT* y, int frames) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const int unit = threadIdx.x / LANES, lane = threadIdx.x % LANES, backward = blockIdx.y;

  Floats<4> held[IN_REGISTERS];
  weights += backward * GROUPS * THREADS + threadIdx.x;
#pragma unroll
  for (int g = 0; g < GROUPS; ++g)
    (g < IN_REGISTERS ? held[g] : shared.weights[g - IN_REGISTERS][threadIdx.x]) =
        weights[g * THREADS];
  if (threadIdx.x < HIDDEN / 4) shared.state[0][threadIdx.x] = {};
  await_predecessor();
  __syncthreads();

  const int step = backward ? -2 : 2;
  int place = (blockIdx.x * frames + (backward ? frames - 1 : 0)) * 2 + backward;
  float cell = 0;
#pragma unroll 1
  for (int t = 0; t < frames; ++t, place += step) {
    // Slot s holds gate s ^ lane, so exchanging slots leaves each lane with whole gates of its own.
    float own[4 / LANES], sums[4] = {};
#pragma unroll
    for (int i = 0; i < 4 / LANES; ++i) own[i] = drive[(place * 4 + 2 * i + lane) * HIDDEN + unit];
    if (t + 4 < frames && threadIdx.x < HIDDEN / 8)
      prefetch_line(drive + (place + 4 * step) * 4 * HIDDEN + threadIdx.x * 32);
#pragma unroll
    for (int j = 0; j < GROUPS / 4; ++j) {
      const Floats<4> h = shared.state[t % 2][j * LANES + lane];
#pragma unroll
      for (int s = 0, g = 4 * j; s < 4; ++s, ++g) {
        const Floats<4> w =
            g < IN_REGISTERS ? held[g] : shared.weights[g - IN_REGISTERS][threadIdx.x];
#pragma unroll
        for (int c = 0; c < 4; ++c) sums[s] += w.at[c] * h.at[c];
      }
    }
    sums[0] += __shfl_xor_sync(WHOLE_WARP, sums[1], 1);
    sums[2] += __shfl_xor_sync(WHOLE_WARP, sums[3], 1);
    if (LANES == 4) sums[0] += __shfl_xor_sync(WHOLE_WARP, sums[2], 2);
#pragma unroll
    for (int i = 0; i < 4 / LANES; ++i) own[i] = open_gate(2 * i + lane, own[i] + sums[2 * i]);

    // Only the unit's first lane gets the gates in the right order, and only its result is kept.
    const float candidate =
        LANES == 4 ? __shfl_xor_sync(WHOLE_WARP, own[0], 2) : own[4 / LANES - 1];
    const float forget = __shfl_xor_sync(WHOLE_WARP, own[0], 1);
    const float output = __shfl_xor_sync(WHOLE_WARP, own[4 / LANES - 1], LANES - 1);
    cell = forget * cell + own[0] * candidate;
    const float state = output * open_gate(2, cell);
    if (lane == 0) {
      shared.state[1 - t % 2][unit / 4].at[unit % 4] = state;
      narrow(y[place * HIDDEN + unit], state);
    }
    __syncthreads();
  }
}
