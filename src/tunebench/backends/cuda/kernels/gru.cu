// One direction of a GRU of any width, a block for each sequence.
// RESET_AFTER and ACTIVATION are the operation's own attributes.
#include "functions.cuh"

// The product of `state` with one column of the weights.
DEVICE float recalled(const float* state, const float* __restrict__ column, int hidden) {
  float sum = 0;
#pragma unroll 8
  for (int j = 0; j < hidden; ++j) sum += state[j] * column[j * 3 * hidden];
  return sum;
}

// x: [batch, 1 + frames, 3 * hidden], y: [batch, frames, hidden]; see `Gru`.
// weights: [hidden, 3 * hidden], bias: [hidden]
extern "C" __global__ void __launch_bounds__(1024)
    gru(const IN* x, OUT* y, const float* __restrict__ weights, const float* __restrict__ bias,
        int frames, int hidden) {
  begin_short_kernel();
  float* state = reinterpret_cast<float*>(dynamic_shared());  // [hidden]
  // Loads of `state` take four at a time, and must not reach what others write meanwhile.
  float* update = state + (hidden + 3) / 4 * 4;  // [hidden]
  float* reset = update + hidden;                // [hidden]
  float* recall = reset + hidden;                // [hidden]
  x += blockIdx.x * (1 + frames) * 3 * hidden;
  y += blockIdx.x * frames * hidden;
  for (int unit = threadIdx.x; unit < hidden; unit += blockDim.x) state[unit] = widen(x[unit]);

  for (int t = 0; t < frames; ++t) {
    const IN* drive = x + (1 + t) * 3 * hidden;
    __syncthreads();
    // It fills `update` and `reset`, and `recall` too if that need not wait for the reset.
    for (int gate = threadIdx.x; gate < (RESET_AFTER ? 3 : 2) * hidden; gate += blockDim.x) {
      const float sum = recalled(state, weights + gate, hidden);
      update[gate] = gate < 2 * hidden ? fn::sigmoid(sum + widen(drive[gate])) : sum;
      if (!RESET_AFTER && gate >= hidden) update[gate] *= state[gate - hidden];
    }
    __syncthreads();
    for (int unit = threadIdx.x; unit < hidden; unit += blockDim.x) {
      const float past = RESET_AFTER
                             ? reset[unit] * (recall[unit] + bias[unit])
                             : recalled(reset, weights + 2 * hidden + unit, hidden) + bias[unit];
      const float fresh = fn::ACTIVATION(widen(drive[2 * hidden + unit]) + past);
      state[unit] = (1 - update[unit]) * fresh + update[unit] * state[unit];
      narrow(y[t * hidden + unit], state[unit]);
    }
  }
}
