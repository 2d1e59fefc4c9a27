// Convolution along a line of few channels, such as a waveform, with its max-pool, in fp32.
//
// Neighbouring outputs read nearly the same inputs, so a strip of the line is copied once, and
// the filters stay in shared memory. Blocks persist. A team of four warps divides the channels,
// so each weight is one broadcast.
//
// OUT       element type of the output
// STEP      elements between the inputs of neighbouring outputs
// TAPS      elements that a lane loads at once; they divide STEP and the depth
// POOL      outputs in a pool's window
// WINDOWS   windows of a lane
// COLUMNS   output channels of a warp
// TEAMS     teams of a block
#include "numbers.cuh"

constexpr int THREADS = 128 * TEAMS, STRIP_WINDOWS = 32 * WINDOWS * TEAMS;
static_assert(STEP % TAPS == 0 && COLUMNS % 4 == 0);

struct Lines {
  const float* x;        // [lines, length]
  const float* filters;  // [depth, 4 * COLUMNS]
  const float* bias;     // [columns]
  OUT* y;                // [lines, windows, columns]
  int length, depth, windows, columns, strips;
  Divisor strips_a_line;
  Activation activation;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) conv_strip(Lines l) {
  float* const filters = reinterpret_cast<float*>(dynamic_shared());
  float* const strip = filters + l.depth * 4 * COLUMNS;
  const int column = threadIdx.x / 32 % 4 * COLUMNS;
  const int own = threadIdx.x / 128 * 32 * WINDOWS + threadIdx.x % 32;  // And every 32nd after it.

  for (int i = 4 * threadIdx.x; i < l.depth * 4 * COLUMNS; i += 4 * THREADS)
    copy_async<16>(filters + i, l.filters + i, true);
  await_predecessor();

  for (int index = blockIdx.x; index < l.strips; index += gridDim.x) {
    int line = index;
    const int first = l.strips_a_line.split(line) * STRIP_WINDOWS, start = first * POOL * STEP;
    __syncthreads();
    for (int i = threadIdx.x; i < STRIP_WINDOWS * POOL * STEP + l.depth; i += THREADS)
      copy_async<4>(strip + i, l.x + line * l.length + min(start + i, l.length - 1),
                    start + i < l.length);
    commit_copies();
    await_copies<0>();
    __syncthreads();

    Floats<4> sums[WINDOWS * POOL][COLUMNS / 4] = {};
#pragma unroll 1
    for (int k = 0; k < l.depth; k += TAPS) {
      Floats<TAPS> x[WINDOWS * POOL];
#pragma unroll
      for (int p = 0; p < WINDOWS * POOL; ++p)
        x[p] = load<TAPS>(strip + ((own + p / POOL * 32) * POOL + p % POOL) * STEP + k);
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap)
#pragma unroll
        for (int n = 0; n < COLUMNS / 4; ++n) {
          const Floats<4> weight = load<4>(filters + (k + tap) * 4 * COLUMNS + column + 4 * n);
#pragma unroll
          for (int i = 0; i < 4 * WINDOWS * POOL; ++i)
            sums[i / 4][n].at[i % 4] += x[i / 4].at[tap] * weight.at[i % 4];
        }
    }

#pragma unroll
    for (int w = 0; w < WINDOWS; ++w)
#pragma unroll
      for (int n = 0; n < COLUMNS / 4; ++n) {
        const int window = first + own + 32 * w, channel = column + 4 * n;
        if (window >= l.windows || channel >= l.columns) continue;
        Floats<4> best = filled<4>(-INFINITE);
#pragma unroll
        for (int p = w * POOL; p < (w + 1) * POOL; ++p) {
          sums[p][n] += load<4>(l.bias + channel);
          best = larger(best, l.activation(sums[p][n]));
        }
        store(l.y + (line * l.windows + window) * l.columns + channel, best);
      }
  }
}
