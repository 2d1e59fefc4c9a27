// The product of two activations, with plain FMA. A block of 16 x 16 threads takes a square tile,
// and a thread PATCH x PATCH of it.
#include "numbers.cuh"

constexpr int SIDE = 16, TILE = SIDE * PATCH, SLAB = 16;
constexpr int PITCH = TILE + 4;  // Keeps the vectors aligned, and spreads a column over the banks.

// a: [batch, height, depth], b: [batch, depth, width]
extern "C" __global__ void __launch_bounds__(SIDE* SIDE)
    matmul(const IN* a, const IN* b, OUT* y, int height, int depth, int width, Divisor tiles_across,
           Divisor tiles_down) {
  begin_short_kernel();
  float* a_slab = reinterpret_cast<float*>(dynamic_shared());  // [SLAB, PITCH], transposed
  float* b_slab = a_slab + SLAB * PITCH;                       // [SLAB, PITCH]
  int item = blockIdx.x;
  const int left = tiles_across.split(item) * TILE, top = tiles_down.split(item) * TILE;
  const int own_row = threadIdx.x / SIDE * PATCH, own_column = threadIdx.x % SIDE * PATCH;
  a += item * height * depth;
  b += item * depth * width;

  Floats<PATCH> sums[PATCH] = {};
  for (int start = 0; start < depth; start += SLAB) {
    for (int i = threadIdx.x; i < SLAB * TILE; i += SIDE * SIDE) {
      const int row = top + i / SLAB, a_k = start + i % SLAB;
      const int column = left + i % TILE, b_k = start + i / TILE;
      a_slab[i % SLAB * PITCH + i / SLAB] =
          row < height && a_k < depth ? widen(a[row * depth + a_k]) : 0.0f;
      b_slab[i / TILE * PITCH + i % TILE] =
          column < width && b_k < depth ? widen(b[b_k * width + column]) : 0.0f;
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < SLAB; ++k) {
      const Floats<PATCH> down = load<PATCH>(a_slab + k * PITCH + own_row);
      const Floats<PATCH> across = load<PATCH>(b_slab + k * PITCH + own_column);
#pragma unroll
      for (int i = 0; i < PATCH * PATCH; ++i)
        sums[i / PATCH].at[i % PATCH] += down.at[i / PATCH] * across.at[i % PATCH];
    }
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < PATCH * PATCH; ++i) {
    const int row = top + own_row + i / PATCH, column = left + own_column + i % PATCH;
    if (row < height && column < width)
      narrow(y[(item * height + row) * width + column], sums[i / PATCH].at[i % PATCH]);
  }
}
