// Depthwise convolution with plain FMA. A thread has one small patch of a few channels. It holds
// their filters in registers before its predecessor ends, and reads each input once.
//
// IN, OUT              element types
// VECTOR               channels of a thread
// ROWS, COLUMNS        outputs of a thread
// WINDOW_H, WINDOW_W   the window
// DOWN, ACROSS         the strides
#include "patches.cuh"

constexpr int INPUT_ROWS = (ROWS - 1) * DOWN + WINDOW_H;
constexpr int INPUT_COLUMNS = (COLUMNS - 1) * ACROSS + WINDOW_W;

// A pixel's channels in whole words. The compiler would take a Pack apart to set it to zero.
struct Pixel {
  static constexpr bool PAIRED = sizeof(IN) == 2 && VECTOR > 1;
  Chunk<PAIRED ? VECTOR * 2 : VECTOR * 4> bits;

  DEVICE void read(const IN* at) {
    if constexpr (sizeof(bits) == VECTOR * sizeof(IN))
      bits = *reinterpret_cast<const decltype(bits)*>(at);
    else
      bits.words[0] = __float_as_uint(widen(*at));
  }

  DEVICE float operator[](int k) const {
    if constexpr (PAIRED)
      return widen(IN{static_cast<unsigned short>(bits.words[k / 2] >> k % 2 * 16)});
    return __uint_as_float(bits.words[k]);
  }
};

// filters: [WINDOW_H, WINDOW_W, channels]
extern "C" __global__ void __launch_bounds__(128, 1)
    depthwise_fma(Convolution c, const float* filters, Divisor vectors) {
  admit_successor();
  int item = global_thread();
  const int channel = vectors.split(item) * VECTOR;
  const int q = c.across.first_output(item), p = c.down.first_output(item);
  if (item >= c.items) return;
  const int top = c.down.first_input(p), left = c.across.first_input(q);
  const int row_gap = c.down.dilation.value, column_gap = c.across.dilation.value;

  Floats<VECTOR> weights[WINDOW_H * WINDOW_W], sums[ROWS][COLUMNS];
#pragma unroll
  for (int tap = 0; tap < WINDOW_H * WINDOW_W; ++tap)
    weights[tap] = load<VECTOR>(filters + tap * c.channels + channel);
  const Floats<VECTOR> bias = load<VECTOR>(c.bias + channel);
#pragma unroll
  for (int i = 0; i < ROWS * COLUMNS; ++i) sums[i / COLUMNS][i % COLUMNS] = bias;
  await_predecessor();

  Pixel pixels[INPUT_ROWS][INPUT_COLUMNS] = {};
  const long long column_step = column_gap * c.channels;
#pragma unroll
  for (int row = 0; row < INPUT_ROWS; ++row) {
    const int y = top + row * row_gap;
    const IN* at =
        c.x + (((item * c.down.length + y) * c.across.length + left) * c.channels + channel);
#pragma unroll
    for (int column = 0; column < INPUT_COLUMNS; ++column, at += column_step)
      if (unsigned(y) < c.down.length && unsigned(left + column * column_gap) < c.across.length)
        pixels[row][column].read(at);
  }

#pragma unroll
  for (int row = 0; row < INPUT_ROWS; ++row) {
    Floats<VECTOR> values[INPUT_COLUMNS];
#pragma unroll
    for (int i = 0; i < INPUT_COLUMNS * VECTOR; ++i)
      values[i / VECTOR].at[i % VECTOR] = pixels[row][i / VECTOR][i % VECTOR];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const int r = row - i * DOWN;
      if (r < 0 || r >= WINDOW_H) continue;
#pragma unroll
      for (int s = 0; s < WINDOW_W; ++s)
#pragma unroll
        for (int j = 0; j < COLUMNS; ++j)
#pragma unroll
          for (int k = 0; k < VECTOR; ++k)
            sums[i][j].at[k] += values[j * ACROSS + s].at[k] * weights[r * WINDOW_W + s].at[k];
    }
  }

#pragma unroll
  for (int i = 0; i < ROWS * COLUMNS; ++i) {
    const int y = p + i / COLUMNS * row_gap, x = q + i % COLUMNS * column_gap;
    if (y >= c.down.out_length || x >= c.across.out_length) continue;
    const int at =
        ((item * c.down.out_length + y) * c.across.out_length + x) * c.channels + channel;
    finish(c, at, sums[i / COLUMNS][i % COLUMNS]);
  }
}
