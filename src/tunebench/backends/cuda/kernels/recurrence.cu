// One direction of an LSTM of any width, a block for each sequence. lstm.cu is much faster, for the
// widths whose weights fit on a multiprocessor.
#include "functions.cuh"

// x: [batch, 1 + frames, 4 * hidden], y: [batch, frames + 1, hidden]; see `Recurrence`.
// weights: [hidden, 4 * hidden]
extern "C" __global__ void __launch_bounds__(1024)
    recurrence(const IN* x, OUT* y, const float* __restrict__ weights, int frames, int hidden) {
  begin_short_kernel();
  float* state = reinterpret_cast<float*>(dynamic_shared());  // [hidden]
  float* cell = state + hidden;                               // [hidden]
  float* gates = cell + hidden;                               // [4, hidden]
  x += blockIdx.x * (1 + frames) * 4 * hidden;
  y += blockIdx.x * (frames + 1) * hidden;
  for (int i = threadIdx.x; i < 2 * hidden; i += blockDim.x) state[i] = widen(x[i]);

  for (int t = 0; t < frames; ++t) {
    __syncthreads();
    for (int gate = threadIdx.x; gate < 4 * hidden; gate += blockDim.x) {
      float sum = widen(x[(1 + t) * 4 * hidden + gate]);
#pragma unroll 8
      for (int j = 0; j < hidden; ++j) sum += state[j] * weights[j * 4 * hidden + gate];
      gates[gate] = gate / hidden == 2 ? tanhf(sum) : fn::sigmoid(sum);
    }
    __syncthreads();
    for (int unit = threadIdx.x; unit < hidden; unit += blockDim.x) {
      const auto gate = [&](int which) { return gates[which * hidden + unit]; };
      cell[unit] = gate(1) * cell[unit] + gate(0) * gate(2);
      state[unit] = gate(3) * tanhf(cell[unit]);
      narrow(y[t * hidden + unit], state[unit]);
      if (t == frames - 1) narrow(y[frames * hidden + unit], cell[unit]);
    }
  }
}
