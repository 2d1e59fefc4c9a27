// Divides rows of WIDTH by their root mean square, scales them and adds a residual. Either of the
// two may be null. LANES lanes hold a row in registers.
#include "decoder.cuh"

constexpr int PIECES = (WIDTH / VECTOR + LANES - 1) / LANES;
static_assert(WIDTH % VECTOR == 0);

extern "C" __global__ void rms_norm(const IN* x, OUT* y, int rows, float eps, const float* scale,
                                    const IN* residual) {
  begin_short_kernel();
  const int row = global_thread() / LANES;
  const auto column = [](int piece) { return (piece * LANES + threadIdx.x % LANES) * VECTOR; };
  x += min(row, rows - 1) * WIDTH;  // Idle lanes stay for the shuffles.

  Pack<IN, VECTOR> held[PIECES];
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece)
    held[piece] = load_raw<VECTOR>(x + min(int(column(piece)), WIDTH - VECTOR));
  float squares = 0;
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece)
    if (column(piece) < WIDTH) squares += dot(widen(held[piece]), widen(held[piece]));
  const float gain = rsqrtf(lanes_sum<LANES>(squares) / WIDTH + eps);
  if (row >= rows) return;
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) {
    if (column(piece) >= WIDTH) continue;
    Floats<VECTOR> normal = widen(held[piece]) * gain;
    if (scale) normal = normal * load<VECTOR>(scale + column(piece));
    if (residual) normal += load<VECTOR>(residual + row * WIDTH + column(piece));
    store(y + row * WIDTH + column(piece), normal);
  }
}
