// Log mel energies in fp32, a warp for each frame. The real frame is transformed as a complex
// sequence of half the length, by a radix-2 FFT in shared memory.
//
// FFT   the transform's length, a power of two
#include "numbers.cuh"

constexpr int HALF = FFT / 2;
static_assert((FFT & (FFT - 1)) == 0 && HALF >= 64);

struct alignas(8) Complex {
  float re, im;
};

DEVICE Complex operator*(Complex a, Complex b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

struct Tables {
  const float* window;      // [frame]
  const Complex* twiddles;  // [HALF + 1], exp(-2 pi i k / FFT)
  const int* mel_starts;    // [bins], the first frequency of each filter
  const float* mel;         // [mel_width, bins], its weights from there on
  int frame, hop, bins, mel_width;
  float preemphasis, floor;
};

// x: [batch, samples], y: [batch, frames, bins]
extern "C" __global__ void filterbank(const float* x, float* y, int count, int samples,
                                      Divisor frames, Tables t) {
  begin_short_kernel();
  const int lane = threadIdx.x % 32, index = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  if (index >= count) return;
  Complex* from = reinterpret_cast<Complex*>(dynamic_shared()) + threadIdx.x / 32 * 2 * HALF;
  Complex* to = from + HALF;
  int item = index;
  const int frame = frames.split(item);
  x += item * samples + frame * t.hop;

  float sum = 0;
  for (int i = lane; i < t.frame; i += 32) sum += x[i];
  const float mean = lanes_sum(sum) / t.frame;
#pragma unroll
  for (int i = lane; i < FFT; i += 32)
    reinterpret_cast<float*>(from)[i] =
        i < t.frame ? (x[i] - mean - t.preemphasis * (x[max(i - 1, 0)] - mean)) * t.window[i]
                    : 0.0f;
  __syncwarp();

  // Stockham's form sorts as it goes, so no bit reversal is needed.
#pragma unroll
  for (int span = 1; span < HALF; span *= 2) {
#pragma unroll
    for (int i = lane; i < HALF / 2; i += 32) {
      const int k = i % span;
      const Complex a = from[i], b = from[i + HALF / 2] * t.twiddles[k * (HALF / span)];
      to[2 * i - k] = {a.re + b.re, a.im + b.im};
      to[2 * i - k + span] = {a.re - b.re, a.im - b.im};
    }
    __syncwarp();
    Complex* const done = from;
    from = to;
    to = done;
  }

  // Separate the transforms of the even and the odd samples, and join them into the real one's
  // power.
  float* power = reinterpret_cast<float*>(to);
  for (int k = lane; k <= HALF; k += 32) {
    const Complex a = from[k % HALF], b = from[(HALF - k) % HALF];
    const Complex odd = Complex{a.im + b.im, b.re - a.re} * t.twiddles[k];
    const float re = a.re + b.re + odd.re, im = a.im - b.im + odd.im;
    power[k] = 0.25f * (re * re + im * im);
  }
  __syncwarp();

  for (int bin = lane; bin < t.bins; bin += 32) {
    const float* under = power + t.mel_starts[bin];
    float energy = 0;
#pragma unroll 4
    for (int k = 0; k < t.mel_width; ++k) energy += under[k] * t.mel[k * t.bins + bin];
    y[index * t.bins + bin] = logf(larger(t.floor, energy));
  }
}
