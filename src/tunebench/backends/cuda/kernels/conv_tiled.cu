// Convolution and linear as a tiled matrix product, for every tier.
//
// A row of the product is an output pixel. Its depth is one run of neighbouring input elements for
// each filter row, so few channels copy as well as many. Where the window has gaps along a row,
// each tap is a run. A linear is a 1 x 1 convolution.
//
// IN, OUT            element types
// TENSOR_CORES       1 for mma (tf32 on float), 0 for fp32 FMA
// TILE_M, TILE_N     pixels and output channels of a block
// WARPS_M, WARPS_N   how its warps share them
// STAGES             slabs in flight
// COPY_BYTES         the widest aligned piece of a run: 16, 8 or 4
#include "epilogue.cuh"

constexpr int THREADS = 32 * WARPS_M * WARPS_N;
constexpr int WARP_M = TILE_M / WARPS_M, WARP_N = TILE_N / WARPS_N;
constexpr int SLAB = SLAB_BYTES / sizeof(IN);
constexpr int STAGE_BYTES = (TILE_M + TILE_N) * SLAB_BYTES;  // pixels, then filters
static_assert(WARP_M % 16 == 0 && WARP_N % 16 == 0 && STAGES >= 2);
static_assert(TENSOR_CORES || sizeof(IN) == 4);

struct Window {
  const IN* x;        // [batch, height, row_length], where row_length = width * channels
  const IN* filters;  // [columns, slabs * SLAB], padded to whole tiles
  int height, row_length, filter_rows, slabs;
  int row_step, row_start;  // Output (p, q) reads from input row p * row_step + row_start,
  int run_step, run_start;  // and within that row from element q * run_step + run_start.
  int row_gap, run_gap;     // From one filter row to the next, and from one of its runs.
  Divisor run, row_runs, out_width, out_height;
};

// Where a byte of a tile's row lives. The swizzle spreads eight rows over all banks.
DEVICE int swizzled(int row, int byte) { return row * SLAB_BYTES + (byte ^ row % 8 * 16); }

// Each thread copies the same piece of several rows.
struct PixelLoader {
  static constexpr int PIECES = SLAB_BYTES / COPY_BYTES, ROW_STEP = THREADS / PIECES;
  static constexpr int ROWS = TILE_M / ROW_STEP;
  static_assert(TILE_M % ROW_STEP == 0);
  int offset[ROWS], top[ROWS], left[ROWS];

  DEVICE PixelLoader(const Window& w, const Tile& tile) {
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const int row = threadIdx.x / PIECES + i * ROW_STEP;
      int item = tile.row + min(row, tile.rows - 1);
      left[i] = w.out_width.split(item) * w.run_step + w.run_start;
      top[i] = w.out_height.split(item) * w.row_step + w.row_start;
      offset[i] = (item * w.height + top[i]) * w.row_length + left[i];
    }
  }

  DEVICE void copy(char* target, const Window& w, int slab) const {
    const int byte = threadIdx.x % PIECES * COPY_BYTES;
    int filter_row = slab * SLAB + byte / sizeof(IN);
    const int within = w.run.split(filter_row);
    const int along = w.row_runs.split(filter_row) * w.run_gap + within;
    const int below = filter_row * w.row_gap;
    const unsigned height = filter_row < w.filter_rows ? w.height : 0, length = w.row_length;
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const bool inside = unsigned(top[i] + below) < height && unsigned(left[i] + along) < length;
      const int element = inside ? offset[i] + below * w.row_length + along : 0;
      copy_async<COPY_BYTES>(target + swizzled(threadIdx.x / PIECES + i * ROW_STEP, byte),
                             w.x + element, inside);
    }
  }
};

DEVICE void copy_filters(char* target, const Window& w, const Tile& tile, int slab) {
  static_assert(TILE_N % (THREADS / 8) == 0);
  const int byte = threadIdx.x % 8 * 16;
#pragma unroll
  for (int i = 0; i < TILE_N; i += THREADS / 8) {
    const int row = i + threadIdx.x / 8;
    const IN* source =
        w.filters + ((tile.column + row) * w.slabs + slab) * SLAB + byte / sizeof(IN);
    copy_async<16>(target + swizzled(row, byte), source, true);
  }
}

#if TENSOR_CORES
struct Accumulator {
  Sum d[WARP_M / 16][WARP_N / 8][4] = {};

  DEVICE void add(const char* pixels, const char* filters) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int byte = 0; byte < SLAB_BYTES; byte += 32) {
      unsigned a[WARP_M / 16][4];
#pragma unroll
      for (int m = 0; m < WARP_M / 16; ++m) {
        load_matrices(a[m], pixels + swizzled(m * 16 + lane % 16, byte + lane / 16 * 16));
#if TIER >= 80
        if constexpr (sizeof(IN) == 4)
          for (unsigned& bits : a[m]) bits = round_to_tf32(bits);
#endif
      }
#pragma unroll
      for (int n = 0; n < WARP_N / 16; ++n) {
        unsigned b[4];
        load_matrices(
            b, filters + swizzled(n * 16 + lane / 16 * 8 + lane % 8, byte + lane / 8 % 2 * 16));
#pragma unroll
        for (int m = 0; m < WARP_M / 16; ++m) {
          mma<IN>(d[m][2 * n], a[m], b[0], b[1]);
          mma<IN>(d[m][2 * n + 1], a[m], b[2], b[3]);
        }
      }
    }
  }

  DEVICE void stage(float* sums) const {
#pragma unroll
    for (int m = 0; m < WARP_M / 16; ++m)
#pragma unroll
      for (int n = 0; n < WARP_N / 8; ++n) stage_fragment(sums, m * 16, n * 8, d[m][n]);
  }
};
#else
// The lanes form a 4 x 8 grid, repeated over the warp's part of the tile.
struct Accumulator {
  float d[WARP_M / 4][WARP_N / 8] = {};

  DEVICE void add(const char* pixels, const char* filters) {
    const int lane = threadIdx.x % 32;
#pragma unroll 2
    for (int byte = 0; byte < SLAB_BYTES; byte += 16) {
      Floats<4> b[WARP_N / 8];
#pragma unroll
      for (int n = 0; n < WARP_N / 8; ++n)
        b[n] = load<4>(reinterpret_cast<const float*>(filters + swizzled(n * 8 + lane % 8, byte)));
#pragma unroll
      for (int m = 0; m < WARP_M / 4; ++m) {
        const Floats<4> a =
            load<4>(reinterpret_cast<const float*>(pixels + swizzled(m * 4 + lane / 8, byte)));
#pragma unroll
        for (int k = 0; k < 4; ++k)
#pragma unroll
          for (int n = 0; n < WARP_N / 8; ++n) d[m][n] += a.at[k] * b[n].at[k];
      }
    }
  }

  DEVICE void stage(float* sums) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int m = 0; m < WARP_M / 4; ++m)
#pragma unroll
      for (int n = 0; n < WARP_N / 8; ++n)
        sums[(m * 4 + lane / 8) * SUMS_PITCH + n * 8 + lane % 8] = d[m][n];
  }
};
#endif

extern "C" __global__ void __launch_bounds__(THREADS) conv_tiled(Window w, Epilogue e) {
  char* const stages = dynamic_shared();
  const Tile tile(e, w.slabs);
  const PixelLoader loader(w, tile);
  const int warp_row = threadIdx.x / 32 / WARPS_N * WARP_M,
            warp_column = threadIdx.x / 32 % WARPS_N * WARP_N;
  const auto pixels = [&](int step) { return stages + step % STAGES * STAGE_BYTES; };
  const auto filters = [&](int step) { return pixels(step) + TILE_M * SLAB_BYTES; };

  // The first filters do not depend on the previous kernel.
  for (int step = 0; step < min(STAGES - 1, tile.slabs); ++step)
    copy_filters(filters(step), w, tile, tile.first_slab + step);
  await_predecessor();
#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) {
    if (step < tile.slabs) loader.copy(pixels(step), w, tile.first_slab + step);
    commit_copies();
  }

  Accumulator accumulator;
#pragma unroll 1
  for (int step = 0; step < tile.slabs; ++step) {
    await_copies<STAGES - 2>();
    __syncthreads();
    if (const int ahead = step + STAGES - 1; ahead < tile.slabs) {
      loader.copy(pixels(ahead), w, tile.first_slab + ahead);
      copy_filters(filters(ahead), w, tile, tile.first_slab + ahead);
    }
    commit_copies();
    accumulator.add(pixels(step) + warp_row * SLAB_BYTES, filters(step) + warp_column * SLAB_BYTES);
  }
  admit_successor();

  __syncthreads();
  float* const sums = reinterpret_cast<float*>(stages);
  accumulator.stage(sums + warp_row * SUMS_PITCH + warp_column);
  finish_tile<THREADS>(e, tile, sums);
}
