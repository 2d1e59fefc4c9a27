// Convolution of few channels on Hopper.
//
// An im2col kernel would read each pixel once for every tap. Here the filters stay in shared
// memory, the input of an 8 x 8 patch is copied once, and the taps are shifted views of it. As many
// pixels as the stride skips count as one cell, so that neighbouring outputs lie one cell apart.
// Blocks persist; each warpgroup takes its own patches, so one's stores hide behind another's math.
//
// IN                      element type
// CELL_BYTES              16, 32, 64 or a multiple of 128
// FIRST_BYTE, RUN_BYTES   what a filter's row covers, counted from the start of its first cell
// FILTER_ROWS, DOWN       the filter's height, and the stride along it
// COLUMNS                 output channels: 32 or 64
// CURVE                   of the activation
// GROUPS, STAGES          warpgroups, and patches in flight for each
#include "hopper.cuh"
#include "numbers.cuh"

constexpr int PATCH = 8;
constexpr int HALO_ROWS = (PATCH - 1) * DOWN + FILTER_ROWS;
constexpr int HALO_CELLS = PATCH + (FIRST_BYTE + RUN_BYTES - 1) / CELL_BYTES;
constexpr int ROW_BYTES = CELL_BYTES < 128 ? CELL_BYTES : 128;  // Wider cells come in slabs.
constexpr int SLABS = CELL_BYTES / ROW_BYTES, SLAB = ROW_BYTES / sizeof(IN);
constexpr int PATCH_BYTES = (HALO_ROWS * HALO_CELLS * ROW_BYTES + 1023) / 1024 * 1024;  // a slab
constexpr int FILTER_SLABS = (FILTER_ROWS * RUN_BYTES + 127) / 128, FILTER_BYTES = COLUMNS * 128;
// The filters are ordered so that a thread gets runs of channels.
constexpr int RUN = 16 / sizeof(IN);
constexpr int RUNS = COLUMNS / 4 / RUN;
static_assert(CELL_BYTES % ROW_BYTES == 0 && FIRST_BYTE % 32 == 0 && RUN_BYTES % 32 == 0);
static_assert(COLUMNS % 32 == 0);

struct Image {
  IN* y;               // [batch, height, width, COLUMNS]
  const IN* residual;  // the same, or null
  const float* bias;
  int height, width, patches;
  int top, left;  // The padding, in rows and cells.
  Divisor across, down;
  FixedActivation<Curve(CURVE)> activation;

  DEVICE Position corner(int patch) const {
    const int column = across.split(patch) * PATCH, row = down.split(patch) * PATCH;
    return {0, column, row, patch};
  }
};

struct Pipeline {
  Barrier filters, filled[GROUPS][STAGES];
};

extern "C" __global__ void __launch_bounds__(128 * GROUPS, 1)
    conv_halo(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weights,
              Image image) {
  const int group = threadIdx.x / 128, lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
  const bool leads = threadIdx.x % 128 == 0;
  Pipeline& pipeline = *reinterpret_cast<Pipeline*>(dynamic_shared());
  char* const filters = dynamic_shared() + 1024;  // [FILTER_SLABS, COLUMNS, 128]
  char* const patches =
      filters + FILTER_SLABS * FILTER_BYTES + group * STAGES * SLABS * PATCH_BYTES;

  const auto patch_at = [&](int step) { return (step * GROUPS + group) * gridDim.x + blockIdx.x; };
  const auto copy_patch = [&](int step) {
    if (!leads || patch_at(step) >= image.patches) return;
    const Position corner = image.corner(patch_at(step));
    Barrier& filled = pipeline.filled[group][step % STAGES];
    filled.arrive_expecting(HALO_ROWS * HALO_CELLS * CELL_BYTES);
    const int cell = corner.column - image.left, row = corner.row * DOWN - image.top;
    // The narrowest cells need no swizzle, so a whole row of them copies as one.
    for (int slab = 0; slab < SLABS; ++slab)
      copy_tile(patches + (step % STAGES * SLABS + slab) * PATCH_BYTES, x, filled,
                CELL_BYTES == 16 ? Position{cell * SLAB, 0, row, corner.item}
                                 : Position{slab * SLAB, cell, row, corner.item});
  };

  if (leads)
    for (Barrier& filled : pipeline.filled[group]) filled.init(1);
  if (threadIdx.x == 0) {
    prefetch(x);
    pipeline.filters.init(1);
    pipeline.filters.arrive_expecting(FILTER_SLABS * FILTER_BYTES);
    for (int i = 0; i < FILTER_SLABS; ++i)
      copy_tile(filters + i * FILTER_BYTES, weights, pipeline.filters, i * 128 / sizeof(IN), 0);
  }
  Floats<RUN> bias[RUNS];
#pragma unroll
  for (int run = 0; run < RUNS; ++run)
    bias[run] = load<RUN>(image.bias + (4 * run + lane % 4) * RUN);
  __syncthreads();
  await_predecessor();
  for (int step = 0; step < STAGES; ++step) copy_patch(step);
  pipeline.filters.await(0);

  for (int step = 0; patch_at(step) < image.patches; ++step) {
    if (patch_at(step + 1) >= image.patches) admit_successor();

    // A thread holds two pixels, one above the other. Their residuals load during the math.
    const Position corner = image.corner(patch_at(step));
    const int row = corner.row + 2 * warp, column = corner.column + lane / 4;
    const auto inside = [&](int half) { return row + half < image.height && column < image.width; };
    const auto element = [&](int half, int run) {
      return ((corner.item * image.height + row + half) * image.width + column) * COLUMNS +
             (4 * run + lane % 4) * RUN;
    };
    Pack<IN, RUN> residual[2][RUNS] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
      for (int run = 0; run < RUNS; ++run)
        if (image.residual && inside(half))
          residual[half][run] = load_raw<RUN>(image.residual + element(half, run));

    float d[COLUMNS / 2];
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; ++i) {
      const int own = i / 4 * 2 + i % 2;
      d[i] = bias[own / RUN].at[own % RUN];
    }
    const auto a = describe<ROW_BYTES>(patches + step % STAGES * SLABS * PATCH_BYTES,
                                       DOWN * HALO_CELLS * ROW_BYTES);
    const auto b = describe(filters);
    pipeline.filled[group][step % STAGES].await(step / STAGES);
    pin(d);
    wgmma_begin();
#pragma unroll
    for (int depth = 0; depth < FILTER_ROWS * RUN_BYTES; depth += 32) {
      const int byte = FIRST_BYTE + depth % RUN_BYTES, slab = byte % CELL_BYTES / ROW_BYTES;
      const int cell = depth / RUN_BYTES * HALO_CELLS + byte / CELL_BYTES;
      wgmma(IN{}, d, a + (slab * PATCH_BYTES + cell * ROW_BYTES + byte % ROW_BYTES) / 16,
            b + (depth / 128 * FILTER_BYTES + depth % 128) / 16);
    }
    wgmma_commit();
    wgmma_await<0>();
    pin(d);
    asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory");
    copy_patch(step + STAGES);

#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
      for (int run = 0; run < RUNS; ++run) {
        Floats<RUN> y = widen(residual[half][run]);
#pragma unroll
        for (int i = 0, own = run * RUN; i < RUN; ++i, ++own)
          y.at[i] += d[own / 2 * 4 + 2 * half + own % 2];
        if (inside(half)) store(image.y + element(half, run), image.activation(y));
      }
  }
}
