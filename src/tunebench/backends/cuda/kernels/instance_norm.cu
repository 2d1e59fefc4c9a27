// Normalises each channel of [batch, frames, channels] over its frames, in two launches: sums over
// chunks of frames, then the normalisation. The grid is (chunks, batch). A block's size is a
// multiple of the channels, so a thread stays with one channel.
#include "numbers.cuh"

// Taken about the first frame, so that a large offset does not cancel the variance away.
struct Moments {
  double sum, squares;
};

struct Span {
  int channel, first, end;  // In elements of one item.

  DEVICE Span(int frames, int channels) {
    const int length = (frames + gridDim.x - 1) / gridDim.x;
    channel = threadIdx.x % channels;
    first = blockIdx.x * length * channels + threadIdx.x;
    end = min(frames, int(blockIdx.x + 1) * length) * channels;
  }
};

// Adds up the threads of each channel, and gives every thread its channel's total.
DEVICE Moments block_total(Moments own, int channels) {
  Moments* shared = reinterpret_cast<Moments*>(dynamic_shared());  // [blockDim.x]
  const int place = threadIdx.x / channels;
  shared[threadIdx.x] = own;
  __syncthreads();
  for (int count = blockDim.x / channels; count > 1; count = (count + 1) / 2) {
    if (const int half = (count + 1) / 2; place + half < count) {
      shared[threadIdx.x].sum += shared[threadIdx.x + half * channels].sum;
      shared[threadIdx.x].squares += shared[threadIdx.x + half * channels].squares;
    }
    __syncthreads();
  }
  return shared[threadIdx.x % channels];
}

// partials: [batch, chunks, channels]
extern "C" __global__ void __launch_bounds__(1024)
    sum_chunks(const IN* x, Moments* partials, int frames, int channels) {
  begin_short_kernel();
  const Span span(frames, channels);
  x += blockIdx.y * frames * channels;
  const float origin = widen(x[span.channel]);

  float sum = 0, squares = 0;
#pragma unroll 8
  for (int i = span.first; i < span.end; i += blockDim.x) {
    const float value = widen(x[i]) - origin;
    sum += value;
    squares += value * value;
  }
  const Moments total = block_total({sum, squares}, channels);
  if (threadIdx.x < channels)
    partials[(blockIdx.y * gridDim.x + blockIdx.x) * channels + threadIdx.x] = total;
}

// With no `scale` it only subtracts the mean.
extern "C" __global__ void __launch_bounds__(1024)
    instance_norm(const IN* x, OUT* y, const Moments* partials, int frames, int channels,
                  const float* __restrict__ scale, const float* __restrict__ shift, float eps,
                  Activation activation) {
  begin_short_kernel();
  const Span span(frames, channels);
  x += blockIdx.y * frames * channels;
  y += blockIdx.y * frames * channels;

  Moments own = {};
  for (int i = threadIdx.x; i < gridDim.x * channels; i += blockDim.x) {
    own.sum += partials[blockIdx.y * gridDim.x * channels + i].sum;
    own.squares += partials[blockIdx.y * gridDim.x * channels + i].squares;
  }
  const Moments total = block_total(own, channels);
  const double drift = total.sum / frames;
  const float mean = widen(x[span.channel]) + drift,
              variance = total.squares / frames - drift * drift;
  const float gain = scale ? scale[span.channel] * rsqrtf(fmaxf(variance, 0) + eps) : 1.0f;
  const float offset = scale ? shift[span.channel] : 0.0f;

  constexpr int IN_FLIGHT = 8;
  for (int base = span.first; base < span.end; base += IN_FLIGHT * blockDim.x) {
    Floats<IN_FLIGHT> values = {};
#pragma unroll
    for (int j = 0, i = base; j < IN_FLIGHT; ++j, i += blockDim.x)
      if (i < span.end) values.at[j] = (widen(x[i]) - mean) * gain + offset;
    values = activation(values);
#pragma unroll
    for (int j = 0, i = base; j < IN_FLIGHT; ++j, i += blockDim.x)
      if (i < span.end) narrow(y[i], values.at[j]);
  }
}
