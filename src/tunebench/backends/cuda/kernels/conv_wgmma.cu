// Convolution and linear on Hopper. One thread drives the tensor copy engine, which also does the
// im2col; each warpgroup multiplies 64 rows of the tile straight from shared memory.
//
// IN, OUT          element types
// TILE_M, TILE_N   pixels and output channels of a block
// STAGES           slabs in flight
// BLOCKS           how many blocks should share a multiprocessor, which caps the registers
#include "epilogue.cuh"
#include "window.cuh"

constexpr int GROUPS = TILE_M / 64, WORKERS = 128 * GROUPS;
constexpr int PART_N = TILE_N < 128 ? TILE_N : 128, PARTS = TILE_N / PART_N;
constexpr int SLAB = SLAB_BYTES / sizeof(IN);
constexpr int STAGE_BYTES = (TILE_M + TILE_N) * SLAB_BYTES;  // pixels, then filters
static_assert(TILE_M % 64 == 0 && TILE_N % PART_N == 0 && STAGES >= 2);

// Lies at the start of shared memory, in 1024 bytes of its own, so the tiles stay aligned.
struct Pipeline {
  Barrier filled[STAGES], drained[STAGES];
};

DEVICE void produce(const TensorMap& x, const TensorMap& filters, const Window& w, const Tile& tile,
                    Pipeline& pipeline, char* stages) {
  const Position corner = w.corner_of(tile.row);
  const auto copy_filters = [&](int step) {
    Barrier& filled = pipeline.filled[step % STAGES];
    filled.arrive_expecting(STAGE_BYTES);
    copy_tile(stages + step % STAGES * STAGE_BYTES + TILE_M * SLAB_BYTES, filters, filled,
              (tile.first_slab + step) * SLAB, tile.column);
  };

  // The first filters do not depend on the previous kernel.
  prefetch(x);
  for (int step = 0; step < min(STAGES, tile.slabs); ++step) copy_filters(step);
  await_predecessor();

  for (int step = 0; step < tile.slabs; ++step) {
    const int stage = step % STAGES;
    if (step >= STAGES) {
      pipeline.drained[stage].await(step / STAGES - 1);
      copy_filters(step);
    }
    w.copy<SLAB>(stages + stage * STAGE_BYTES, x, pipeline.filled[stage], corner,
                 tile.first_slab + step);
  }
}

DEVICE void consume(const Tile& tile, Pipeline& pipeline, char* stages) {
  Sum d[PARTS][PART_N / 2] = {};
  for (auto& part : d) pin(part);

  for (int step = 0; step < tile.slabs; ++step) {
    const char* stage = stages + step % STAGES * STAGE_BYTES;
    const auto pixels = describe(stage + threadIdx.x / 128 * 64 * SLAB_BYTES);
    const auto filters = describe(stage + TILE_M * SLAB_BYTES);
    pipeline.filled[step % STAGES].await(step / STAGES);
    if constexpr (IS_FP8<IN>) {
#pragma unroll
      for (int part = 0; part < PARTS; ++part)
        promoted_wgmma(IN{}, d[part], pixels, filters + part * PART_N * SLAB_BYTES / 16);
      if (threadIdx.x % 32 == 0) pipeline.drained[step % STAGES].arrive();
      continue;
    }
    wgmma_begin();
#pragma unroll
    for (int byte = 0; byte < SLAB_BYTES; byte += 32)
#pragma unroll
      for (int part = 0; part < PARTS; ++part)
        wgmma(IN{}, d[part], pixels + byte / 16,
              filters + (part * PART_N * SLAB_BYTES + byte) / 16);
    wgmma_commit();
    wgmma_await<1>();
    if (step > 0 && threadIdx.x % 32 == 0) pipeline.drained[(step - 1) % STAGES].arrive();
  }
  wgmma_await<0>();
  for (auto& part : d) pin(part);
  admit_successor();

  // The sums take the stages' place, once every warpgroup has read them.
  asm volatile("bar.sync 1, %0;" ::"n"(WORKERS) : "memory");
#pragma unroll
  for (int part = 0; part < PARTS; ++part)
#pragma unroll
    for (int n = 0; n < PART_N / 8; ++n)
      stage_fragment(reinterpret_cast<float*>(stages), threadIdx.x / 32 * 16, part * PART_N + n * 8,
                     d[part] + 4 * n);
}

extern "C" __global__ void __launch_bounds__(WORKERS + 32, BLOCKS)
    conv_wgmma(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap filters,
               Window w, Epilogue e) {
  Pipeline& pipeline = *reinterpret_cast<Pipeline*>(dynamic_shared());
  char* const stages = dynamic_shared() + 1024;
  const Tile tile(e, w.slabs);

  if (threadIdx.x < STAGES) {
    pipeline.filled[threadIdx.x].init(1);
    pipeline.drained[threadIdx.x].init(WORKERS / 32);
  }
  __syncthreads();

  if (threadIdx.x < WORKERS) {
    consume(tile, pipeline, stages);
  } else {
    if (threadIdx.x == WORKERS) produce(x, filters, w, tile, pipeline, stages);
    __syncwarp();
    admit_successor();
  }
  await_predecessor();
  finish_tile<WORKERS>(e, tile, reinterpret_cast<float*>(stages));
}
