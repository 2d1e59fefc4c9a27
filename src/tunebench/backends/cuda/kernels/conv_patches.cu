// Grouped, dilated or narrow convolution on the tensor cores. The input under a block's patches is
// read once, and every tap finds it in shared memory.
//
// The depth of the product is counted in vectors of 16 bytes, by tap and then by channel, and one
// mma takes two. A warp has channels of one group. Its filters come straight from global memory,
// already laid out as operands, a batch ahead of their use.
//
// IN, OUT            element types
// TILES_M, TILES_N   a warp's tiles of 16 pixels, and of 8 output channels
// BATCHES, STEPS     the depth, in batches of so many mma's
#include "patches.cuh"
#include "staging.cuh"

struct Filters {
  const Chunk<8>* operands;  // [warps of all slices, steps, TILES_N, 32 lanes]
  const int* offsets;        // [steps, 2]: of each vector from its window's corner, in bytes
  int group_vectors;
  Divisor block_warps, group_warps;  // Those that share the output channels of each.
};

// What a lane needs for STEPS steps along the depth.
struct Batch {
  Chunk<8> operands[STEPS][TILES_N];
  int offsets[STEPS];

  DEVICE void load(const Filters& f, int warp, int batch) {
    const int lane = threadIdx.x % 32;
    const Chunk<8>* own = f.operands + (warp * BATCHES + batch) * STEPS * TILES_N * 32 + lane;
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      offsets[step] = (f.offsets + 2 * STEPS * batch + lane / 16)[2 * step];
#pragma unroll
      for (int n = 0; n < TILES_N; ++n) operands[step][n] = own[32 * (step * TILES_N + n)];
    }
  }
};

extern "C" __global__ void __launch_bounds__(256) conv_patches(Convolution c, Block b, Filters f) {
  admit_successor();
  int tile = blockIdx.x, team = threadIdx.x / 32;
  const int first_warp = b.slices.split(tile) * f.block_warps.value;
  const int warp = f.block_warps.split(team), lane = threadIdx.x % 32;
  const int first_column = first_warp * TILES_N * 8, first_pixel = team * TILES_M * 16;
  const int own_column = warp * TILES_N * 8 + lane % 4 * 2;
  int first_group = first_warp, group = first_warp + warp;
  f.group_warps.split(first_group), f.group_warps.split(group);

  Batch next;
  next.load(f, first_warp + warp, 0);
  Floats<2> bias[TILES_N];
#pragma unroll
  for (int n = 0; n < TILES_N; ++n)
    bias[n] = load<2>(c.bias + min(first_column + own_column + 8 * n, c.columns - 2));

  // Pixels are numbered along the rows of each patch in turn. Those left over read the last patch.
  const char* windows[TILES_M];
#pragma unroll
  for (int m = 0; m < TILES_M; ++m) {
    int patch = first_pixel + 16 * m + lane % 16;
    const int column = c.across.outputs.split(patch), row = c.down.outputs.split(patch);
    windows[m] = b.inputs.at(min(patch, b.patches.value - 1), row * c.down.stride,
                             column * c.across.stride) +
                 (group - first_group) * f.group_vectors * b.inputs.vector_pitch;
  }
  load_patches(c, b, tile * b.patches.value, first_group * f.group_vectors * (16 / sizeof(IN)));

  float sums[TILES_M][TILES_N][4];
#pragma unroll
  for (int i = 0; i < TILES_M * TILES_N * 4; ++i)
    sums[i / 4 / TILES_N][i / 4 % TILES_N][i % 4] = bias[i / 4 % TILES_N].at[i % 2];
#pragma unroll 1
  for (int batch = 1; batch <= BATCHES; ++batch) {
    const Batch filters = next;
    if (batch < BATCHES) next.load(f, first_warp + warp, batch);
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      unsigned a[TILES_M][4];
#pragma unroll
      for (int m = 0; m < TILES_M; ++m) {
        load_matrices(a[m], windows[m] + filters.offsets[step]);
#pragma unroll
        for (unsigned& bits : a[m]) bits = as_operand(bits);
      }
#pragma unroll
      for (int i = 0; i < TILES_M * TILES_N; ++i) {
        const Chunk<8>& operand = filters.operands[step][i % TILES_N];
        mma<IN>(sums[i / TILES_N][i % TILES_N], a[i / TILES_N], operand.words[0], operand.words[1]);
      }
    }
  }

  __syncthreads();
  const int pixels = b.patches.value * c.down.outputs.value * c.across.outputs.value;
#pragma unroll
  for (int i = 0; i < 2 * TILES_M; ++i) {
    const int pixel = first_pixel + 8 * i + lane / 4;  // The staged rows have no padding.
    if (pixel >= pixels) continue;
#pragma unroll
    for (int n = 0; n < TILES_N; ++n) {
      const float* pair = sums[i / 2][n] + i % 2 * 2;
      stage(b.sums.at(0, 0, pixel), own_column + 8 * n, Floats<2>{{pair[0], pair[1]}});
    }
  }
  store_patches(c, b, tile * b.patches.value, first_column);
}
