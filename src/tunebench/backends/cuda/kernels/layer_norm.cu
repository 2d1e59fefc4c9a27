// Layer norm over rows of WIDTH. LANES lanes hold a row in registers, VECTOR elements at a time.
#include "numbers.cuh"

constexpr int PIECES = (WIDTH / VECTOR + LANES - 1) / LANES;
static_assert(WIDTH % VECTOR == 0);

extern "C" __global__ void __launch_bounds__(256)
    layer_norm(const IN* x, OUT* y, int rows, const float* __restrict__ scale,
               const float* __restrict__ shift, float eps) {
  begin_short_kernel();
  const int row = blockIdx.x * (blockDim.x / LANES) + threadIdx.x / LANES;
  const auto column = [&](int piece) { return (piece * LANES + threadIdx.x % LANES) * VECTOR; };
  x += min(row, rows - 1) * WIDTH;  // Idle lanes stay for the shuffles.

  Floats<VECTOR> values[PIECES] = {};
  float sum = 0, squares = 0;
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) {
    if (column(piece) < WIDTH) values[piece] = load<VECTOR>(x + column(piece));
    for (float value : values[piece].at) sum += value;
  }
  const float mean = lanes_sum<LANES>(sum) / WIDTH;
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece)
    if (column(piece) < WIDTH)
      for (float value : values[piece].at) squares += (value - mean) * (value - mean);
  const float gain = rsqrtf(lanes_sum<LANES>(squares) / WIDTH + eps);

#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) {
    if (column(piece) >= WIDTH || row >= rows) break;
    const Floats<VECTOR> a = load<VECTOR>(scale + column(piece));
    Floats<VECTOR> result = load<VECTOR>(shift + column(piece));
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) result.at[i] += (values[piece].at[i] - mean) * gain * a.at[i];
    store(y + row * WIDTH + column(piece), result);
  }
}
