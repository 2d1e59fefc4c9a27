// 3 x 3 convolution of few channels on Hopper, with stride 1 and padding 1.
//
// An im2col kernel would read each pixel nine times. Here the filters stay in shared memory, an
// 8 x 8 patch is copied once with its halo, and the nine taps are nine shifted views of it.
// Blocks persist; each warpgroup takes its own patches, so one's stores hide behind another's math.
//
// IN               element type
// CHANNELS         input channels
// COLUMNS          output channels: 32 or 64
// GROUPS, STAGES   warpgroups, and patches in flight for each
#include "hopper.cuh"
#include "numbers.cuh"

constexpr int PATCH = 8, HALO = PATCH + 2;
constexpr int PIXEL_BYTES = CHANNELS * sizeof(IN);
constexpr int ROW_BYTES = PIXEL_BYTES < 128 ? PIXEL_BYTES : 128;  // Wider pixels come in slabs.
constexpr int SLABS = PIXEL_BYTES / ROW_BYTES, SLAB = ROW_BYTES / sizeof(IN);
constexpr int FILTER_BYTES = COLUMNS * ROW_BYTES;                            // a tap's slab
constexpr int PATCH_BYTES = (HALO * HALO * ROW_BYTES + 1023) / 1024 * 1024;  // a patch's slab
constexpr int RUN =
    16 / sizeof(IN);  // The filters are ordered so that a thread gets runs of channels.
constexpr int RUNS = COLUMNS / 4 / RUN;
static_assert(PIXEL_BYTES % ROW_BYTES == 0 && COLUMNS % 32 == 0);

struct Image {
  IN* y;               // [batch, height, width, COLUMNS]
  const IN* residual;  // the same, or null
  const float* bias;
  int height, width, patches;
  Divisor across, down;
  Activation activation;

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
  char* const filters = dynamic_shared() + 1024;  // [9, SLABS, COLUMNS, ROW_BYTES]
  char* const patches = filters + 9 * SLABS * FILTER_BYTES + group * STAGES * SLABS * PATCH_BYTES;

  const auto patch_at = [&](int step) { return (step * GROUPS + group) * gridDim.x + blockIdx.x; };
  const auto copy_patch = [&](int step) {
    if (!leads || patch_at(step) >= image.patches) return;
    const Position corner = image.corner(patch_at(step));
    Barrier& filled = pipeline.filled[group][step % STAGES];
    filled.arrive_expecting(HALO * HALO * PIXEL_BYTES);
    for (int slab = 0; slab < SLABS; ++slab)
      copy_tile(patches + (step % STAGES * SLABS + slab) * PATCH_BYTES, x, filled,
                {slab * SLAB, corner.column - 1, corner.row - 1, corner.item});
  };

  if (leads)
    for (Barrier& filled : pipeline.filled[group]) filled.init(1);
  if (threadIdx.x == 0) {
    prefetch(x);
    pipeline.filters.init(1);
    pipeline.filters.arrive_expecting(9 * SLABS * FILTER_BYTES);
    for (int i = 0; i < 9 * SLABS; ++i)
      copy_tile(filters + i * FILTER_BYTES, weights, pipeline.filters, i * SLAB, 0);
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
    const auto a =
        describe<ROW_BYTES>(patches + step % STAGES * SLABS * PATCH_BYTES, HALO * ROW_BYTES);
    const auto b = describe<ROW_BYTES>(filters);
    pipeline.filled[group][step % STAGES].await(step / STAGES);
    pin(d);
    wgmma_begin();
#pragma unroll
    for (int tap = 0; tap < 9; ++tap)
#pragma unroll
      for (int byte = 0; byte < PIXEL_BYTES; byte += 32) {
        const int slab = byte / ROW_BYTES, shift = (tap / 3 * HALO + tap % 3) * ROW_BYTES;
        wgmma(IN{}, d, a + (slab * PATCH_BYTES + shift + byte % ROW_BYTES) / 16,
              b + ((tap * SLABS + slab) * FILTER_BYTES + byte % ROW_BYTES) / 16);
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
