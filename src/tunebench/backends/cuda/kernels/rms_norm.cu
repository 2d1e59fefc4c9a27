// Divides rows of WIDTH by their root mean square, scales them and adds a residual. Either of the
// two may be null. A warp holds a row in registers.
#include "decoder.cuh"

constexpr int PIECES = (WIDTH / VECTOR + 31) / 32;
static_assert(WIDTH % VECTOR == 0);

extern "C" __global__ void rms_norm(const IN* x, OUT* y, int rows, float eps, const float* scale,
                                    const IN* residual) {
  begin_short_kernel();
  const int row = global_thread() / 32;
  if (row >= rows) return;
  const auto column = [](int piece) { return (piece * 32 + threadIdx.x % 32) * VECTOR; };

  Pack<IN, VECTOR> held[PIECES];
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece)
    held[piece] = load_raw<VECTOR>(x + row * WIDTH + min(int(column(piece)), WIDTH - VECTOR));
  float squares = 0;
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece)
    if (column(piece) < WIDTH) squares += dot(widen(held[piece]), widen(held[piece]));
  const float gain = rsqrtf(lanes_sum(squares) / WIDTH + eps);
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) {
    if (column(piece) >= WIDTH) continue;
    Floats<VECTOR> normal = widen(held[piece]) * gain;
    if (scale) normal = normal * load<VECTOR>(scale + column(piece));
    if (residual) normal += load<VECTOR>(residual + row * WIDTH + column(piece));
    store(y + row * WIDTH + column(piece), normal);
  }
}
