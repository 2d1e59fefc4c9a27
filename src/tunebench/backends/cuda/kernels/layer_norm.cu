// Layer norm over rows of WIDTH. LANES threads hold ROWS rows in registers, in pieces of VECTOR.
//
// HOLDS_WEIGHTS   whether they are read while the predecessor ends, and once for all the rows
#include "output.cuh"
#include "source.cuh"

constexpr int PIECES = (WIDTH / VECTOR + LANES - 1) / LANES;
static_assert(WIDTH % VECTOR == 0);

extern "C" __global__ void __launch_bounds__(256)
    layer_norm(Source x, Output y, int rows, const float* __restrict__ scale,
               const float* __restrict__ shift, float eps) {
  admit_successor();
  const int first = (blockIdx.x * (blockDim.x / LANES) + threadIdx.x / LANES) * ROWS;
  const auto column = [](int piece) { return (piece * LANES + threadIdx.x % LANES) * VECTOR; };
  const auto exists = [&](int piece) { return column(piece) < WIDTH; };

  Values scales[PIECES], shifts[PIECES];
  const auto read_weights = [&](int piece) {
    scales[piece] = load<VECTOR>(scale + min(int(column(piece)), WIDTH - VECTOR));
    shifts[piece] = load<VECTOR>(shift + min(int(column(piece)), WIDTH - VECTOR));
  };
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece)
    if (HOLDS_WEIGHTS) read_weights(piece);
  await_predecessor();

  Values values[ROWS][PIECES] = {};
#pragma unroll
  for (int r = 0; r < ROWS; ++r)
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece)  // Idle lanes stay for the shuffles.
      if (exists(piece)) values[r][piece] = x(min(first + r, rows - 1) * WIDTH + column(piece));

#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    float sum = 0, squares = 0;
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece)
      for (float value : values[r][piece].at) sum += value;
    const float mean = across<fn::add, LANES>(sum) * (1.0f / WIDTH);
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece)
      if (exists(piece))
        for (float& value : values[r][piece].at) value -= mean, squares += value * value;
    const float gain = rsqrtf(across<fn::add, LANES>(squares) * (1.0f / WIDTH) + eps);

#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      if (!exists(piece) || first + r >= rows) break;
      if (!HOLDS_WEIGHTS) read_weights(piece);
      Values result = shifts[piece];
#pragma unroll
      for (int i = 0; i < VECTOR; ++i)
        result.at[i] += values[r][piece].at[i] * gain * scales[piece].at[i];
      store(y + (first + r) * WIDTH + column(piece), result);
    }
  }
}
