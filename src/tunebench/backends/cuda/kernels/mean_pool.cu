// The mean over all pixels. LANES lanes share the pixels of VECTOR channels.
#include "numbers.cuh"

// x: [batch, pixels, vectors * VECTOR]
extern "C" __global__ void mean_pool(const IN* x, OUT* y, int outputs, int pixels,
                                     Divisor vectors) {
  begin_short_kernel();
  const int output = global_thread() / LANES, lane = threadIdx.x % LANES;
  int item = min(output, outputs - 1);  // Idle lanes stay for the shuffles.
  const int vector = vectors.split(item);

  Floats<VECTOR> sum = {};
#pragma unroll 8
  for (int pixel = lane; pixel < pixels; pixel += LANES)
    sum += load<VECTOR>(x + ((item * pixels + pixel) * vectors.value + vector) * VECTOR);
  for (float& value : sum.at) value = lanes_sum<LANES>(value) / pixels;
  if (lane == 0 && output < outputs) store(y + output * VECTOR, sum);
}
