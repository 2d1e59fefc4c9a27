// Weighted mean and standard deviation over time. LANES lanes share the frames of VECTOR features.
// The grid is (feature tiles, masks, batch).
#include "numbers.cuh"

// x: [batch, frames, features], masks: [batch, masks, mask_length], y: [batch, masks, 2, features]
extern "C" __global__ void stats_pool(const IN* x, const float* masks, OUT* y, int frames,
                                      int features, int mask_length, float variance_floor) {
  begin_short_kernel();
  const int lane = threadIdx.x % LANES, feature = global_thread() / LANES * VECTOR;
  const int row = blockIdx.z * gridDim.y + blockIdx.y;
  x += blockIdx.z * frames * features +
       min(feature, features - VECTOR);  // Idle lanes stay for the shuffles.

  float* weights = reinterpret_cast<float*>(dynamic_shared());  // [frames]
  for (int t = threadIdx.x; t < frames; t += blockDim.x)
    weights[t] = masks[row * mask_length + t * mask_length / frames];
  __syncthreads();

  Floats<VECTOR> mean = {}, spread = {};
  float total = 0, squares = 0, present = 0;
#pragma unroll 4
  for (int t = lane; t < frames; t += LANES) {
    const Floats<VECTOR> value = load<VECTOR>(x + t * features);
    total += weights[t];
    squares += weights[t] * weights[t];
    present += weights[t] != 0;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) mean.at[i] += weights[t] * value.at[i];
  }
  total = lanes_sum<LANES>(total);
  if (total == 0) total = 1;
  for (float& value : mean.at) value = lanes_sum<LANES>(value) / total;

#pragma unroll 4
  for (int t = lane; t < frames; t += LANES) {
    const Floats<VECTOR> value = load<VECTOR>(x + t * features);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i)
      spread.at[i] += weights[t] * (value.at[i] - mean.at[i]) * (value.at[i] - mean.at[i]);
  }
  // Under two frames there is no variance, and the formula would give 0 / 0.
  const float freedom = total - lanes_sum<LANES>(squares) / total;
  const float share = lanes_sum<LANES>(present) > 1 && freedom > 0 ? 1 / freedom : 0.0f;
  for (float& value : spread.at)
    value = sqrtf(larger(variance_floor, lanes_sum<LANES>(value) * share));

  if (lane > 0 || feature >= features) return;
  store(y + 2 * row * features + feature, mean);
  store(y + (2 * row + 1) * features + feature, spread);
}
