// Convolution and linear on Hopper, for many tiles. A block stays on its multiprocessor and walks
// over tiles. Two threads, the producers, keep a ring of stages filled by the tensor copy engine,
// and run on into the next tile. Teams of warpgroups take tiles in turn, so that one team's
// epilogue runs beside another's arithmetic. Results leave through the copy engine too.
//
// IN, OUT          element types. That of a residual is as wide as OUT
// TEAMS            1 is known as a cooperative kernel, and 2 as ping-pong
// GROUPS           warpgroups in a team
// TILE_M, TILE_N   pixels and filters of a team's tile
// ACTIVATION       a function in `activations`
// GATE             with one, the first half of a tile's filters gates the second
#include "chunks.cuh"
#include "decoder.cuh"
#include "functions.cuh"
#include "scaled.cuh"
#include "window.cuh"

constexpr int CONSUMERS = TEAMS * GROUPS, THREADS = 128 * (CONSUMERS + 1);
constexpr int PARTS = TILE_M / GROUPS / 64;  // A warpgroup multiplies 64 rows at a time.
constexpr int SLAB_BYTES = 128, SLAB = SLAB_BYTES / sizeof(IN);
constexpr int PIXEL_BYTES = TILE_M * SLAB_BYTES, FILTER_BYTES = TILE_N * SLAB_BYTES;
constexpr int STAGE_BYTES = PIXEL_BYTES + FILTER_BYTES, MOST_STAGES = 16;

// A warp writes its 16 rows of each part in chunks of equal width.
constexpr int OUT_N = GATE == NO_GATE ? TILE_N : TILE_N / 2;
constexpr int CHUNK_ROW_BYTES = OUT_N * sizeof(OUT) % 128 ? 64 : 128;
constexpr int CHUNK_N = CHUNK_ROW_BYTES / sizeof(OUT), CHUNK_BYTES = 16 * CHUNK_ROW_BYTES;
constexpr int CHUNKS = PARTS * OUT_N / CHUNK_N;
static_assert(TILE_M == 64 * GROUPS * PARTS && OUT_N % CHUNK_N == 0 && TILE_N <= 256);

// The producer's warpgroup gives most of its registers to the consumers, where they need them.
constexpr int FIRST_REGISTERS = 512 / (CONSUMERS + 1) / 8 * 8;
constexpr bool MOVES_REGISTERS = (PARTS + IS_FP8<IN>)*TILE_N / 2 + 72 > FIRST_REGISTERS;
constexpr int PRODUCER_REGISTERS = 24;
constexpr int CONSUMER_REGISTERS =
    (FIRST_REGISTERS * (CONSUMERS + 1) - PRODUCER_REGISTERS) / CONSUMERS / 8 * 8;

// Those of functions.cuh, but for some that have a shorter form here.
namespace activations {
using namespace fn;
DEVICE float gelu(float x) { return short_gelu(x); }
DEVICE float relu(float x) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}
}  // namespace activations

// What the two blocks of a cluster have in common. Each fetches half of it for both.
enum Sharing { NOTHING, PIXELS, FILTERS };

struct Tile {
  int row, column;
};

// The order of the tiles, or of the clusters' pairs of them: down each column of a band of rows,
// then the next band. Tiles that run at the same time then read the same data.
struct Schedule {
  int count;
  Sharing sharing;
  int last_band;
  Divisor band_size, band_height, last_band_height;

  DEVICE Tile operator[](int index) const {
    int band = index, column = band_size.split(band);
    int row = band == last_band ? last_band_height.split(column) : band_height.split(column);
    row += band * band_height.value;
    if (sharing == FILTERS) row = 2 * row + blockIdx.z;
    if (sharing == PIXELS) column = 2 * column + blockIdx.z;
    return {row * TILE_M, column * OUT_N};
  }
};

struct Maps {
  TensorMap x, filters, y, residual;
};

struct Arguments {
  const float* bias;  // [TABLES, channels], or twice the channels with a gate
  int channels, has_residual;
  Window window;
  Schedule schedule;
  Divisor stages;
  int buffers;       // Chunks that a warp has room for: 2, or all CHUNKS, as a residual needs.
  int filters_stay;  // Whether each stage always holds the same filters, which are fetched once.
};

// Shared memory is this, then the stages, then each warp's chunks.
struct alignas(1024) Header {
  Barrier filled[MOST_STAGES], drained[MOST_STAGES];
  Barrier turn[TEAMS], residual_filled[4 * CONSUMERS];
  float tables[CONSUMERS][TABLES][TILE_N];
};
constexpr int HEADER_BYTES = 3072 * TABLES;
static_assert(sizeof(Header) <= HEADER_BYTES);

DEVICE Header& header() { return *reinterpret_cast<Header*>(dynamic_shared()); }
DEVICE char* stage_at(int stage) { return dynamic_shared() + HEADER_BYTES + stage * STAGE_BYTES; }

// A place in the ring of stages.
struct Cursor {
  int stage, lap;

  DEVICE void advance(int stages) {
    if (++stage == stages) stage = 0, ++lap;
  }

  // In the first lap this returns at once: a new barrier counts as past the phase before its first.
  DEVICE void await_drained() const { header().drained[stage].await(lap - 1); }
};

// How far the second half of a tile's filters lies from the first.
DEVICE int second_half(const Arguments& a) { return GATE == NO_GATE ? TILE_N / 2 : a.channels; }

DEVICE void produce_pixels(const TensorMap& x, const Arguments& a) {
  const bool shared = a.schedule.sharing == PIXELS;
  const int own_row = shared ? blockIdx.z * TILE_M / 2 : 0;
  const int later_bytes = a.filters_stay ? PIXEL_BYTES : STAGE_BYTES;
  Cursor at = {};
  await_predecessor();
  for (int index = blockIdx.x; index < a.schedule.count; index += gridDim.x) {
    const Position corner = a.window.corner_of(a.schedule[index].row + own_row);
#pragma unroll 1
    for (int slab = 0; slab < a.window.slabs; ++slab, at.advance(a.stages.value)) {
      Barrier& filled = header().filled[at.stage];
      char* const target = stage_at(at.stage) + own_row * SLAB_BYTES;
      at.await_drained();
      filled.arrive_expecting(at.lap == 0 ? STAGE_BYTES : later_bytes);
      if (shared)
        a.window.copy<SLAB, true>(target, x, filled, corner, slab);
      else
        a.window.copy<SLAB>(target, x, filled, corner, slab);
    }
  }

  // A block must stay until its partner has made its last arrival here.
  if (a.schedule.sharing != NOTHING)
#pragma unroll 1
    for (int i = 0; i < a.stages.value; ++i, at.advance(a.stages.value)) at.await_drained();
}

// Filters do not depend on the previous kernel, so the first ones arrive while that one ends.
DEVICE void produce_filters(const TensorMap& filters, const Arguments& a) {
  Cursor at = {};
  for (int index = blockIdx.x; index < a.schedule.count; index += gridDim.x) {
    if (a.filters_stay && at.lap > 0) return;
    const int first = a.schedule[index].column;
#pragma unroll 1
    for (int slab = 0; slab < a.window.slabs; ++slab, at.advance(a.stages.value)) {
      Barrier& filled = header().filled[at.stage];
      char* const target = stage_at(at.stage) + PIXEL_BYTES;
      at.await_drained();
      if (a.schedule.sharing == FILTERS) {
        multicast_tile(target + blockIdx.z * FILTER_BYTES / 2, filters, filled, slab * SLAB,
                       first + blockIdx.z * second_half(a));
      } else {
        copy_tile(target, filters, filled, slab * SLAB, first);
        if (GATE != NO_GATE)
          copy_tile(target + FILTER_BYTES / 2, filters, filled, slab * SLAB, first + a.channels);
      }
    }
  }
}

// One warp of a team.
struct Consumer {
  const Maps& maps;
  const Arguments& a;
  const int warp, lane = threadIdx.x % 32, group = warp / 4, team = group / GROUPS;
  const int group_row = group % GROUPS * PARTS * 64, warp_row = group_row + warp % 4 * 16;
  char* const chunks = stage_at(a.stages.value) + warp * a.buffers * CHUNK_BYTES;
  int buffer = 0;  // The next of `chunks` to write.

  using Sums = Sum[PARTS][TILE_N / 2];
  using Entries = Pack<Floats<2>, TABLES>;

  // Into the very chunks that the results will leave from.
  DEVICE void fetch_residual(Tile tile) {
    if (!a.has_residual || !is_first_lane()) return;
    Barrier& filled = header().residual_filled[warp];
    await_tile_writes<0>();
    filled.arrive_expecting(CHUNKS * CHUNK_BYTES);
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk)
      copy_tile(chunks + chunk * CHUNK_BYTES, maps.residual, filled,
                tile.column + chunk / PARTS * CHUNK_N, tile.row + warp_row + chunk % PARTS * 64);
  }

  // Two of the tile's columns of each table, for each thread of the warpgroup.
  DEVICE Entries fetch_tables(Tile tile) const {
    const int own = threadIdx.x % 128 * 2, in_half = own % (TILE_N / 2);
    const int filter = tile.column + in_half + (own < TILE_N / 2 ? 0 : second_half(a));
    const int filters = GATE == NO_GATE ? a.channels : 2 * a.channels;
    Entries entries;
#pragma unroll
    for (int table = 0; table < TABLES; ++table)
      entries.at[table] = load<2>(a.bias + table * filters + min(filter, filters - 2));
    return entries;
  }

  DEVICE void share_tables(const Entries& entries) const {
    const int own = threadIdx.x % 128 * 2;
    asm volatile("bar.sync %0, 128;" ::"r"(1 + group) : "memory");  // The last one has been read.
#pragma unroll
    for (int table = 0; table < TABLES; ++table)
      if (own < TILE_N) store(header().tables[group][table] + own, entries.at[table]);
    asm volatile("bar.sync %0, 128;" ::"r"(1 + group) : "memory");
  }

  DEVICE void release(int stage) const {
    if (lane < gridDim.z) header().drained[stage].arrive_in_block(lane);
  }

  // The main loop for the block's tile of this number.
  DEVICE void multiply(Sums& d, Tile tile, int number) {
    const int slabs = a.window.slabs;
    const Entries entries = fetch_tables(tile);
    Cursor at = {0, number * slabs};
    at.stage = a.stages.split(at.lap);
    if (TEAMS > 1) {
      fetch_residual(tile);
      if (number > 0) header().turn[team].await((number - 1) / TEAMS);
    }

    int previous = 0;
#pragma unroll
    for (int i = 0; IS_FP8<IN> && i < PARTS * TILE_N / 2; ++i) d[i % PARTS][i / PARTS] = 0;
#pragma unroll 1
    for (int slab = 0; slab < slabs; ++slab, at.advance(a.stages.value)) {
      const auto pixels = describe(stage_at(at.stage) + group_row * SLAB_BYTES);
      const auto filters = describe(stage_at(at.stage) + PIXEL_BYTES);
      header().filled[at.stage].await(at.lap);
      if constexpr (IS_FP8<IN>) {
#pragma unroll
        for (int part = 0; part < PARTS; ++part)
          promoted_wgmma(IN{}, d[part], pixels + part * 64 * SLAB_BYTES / 16, filters);
        release(at.stage);
      } else {
        wgmma_begin();
#pragma unroll
        for (int byte = 0; byte < SLAB_BYTES; byte += 32)
#pragma unroll
          for (int part = 0; part < PARTS; ++part)
            wgmma(IN{}, d[part], pixels + (part * 64 * SLAB_BYTES + byte) / 16, filters + byte / 16,
                  slab > 0 || byte > 0);
        wgmma_commit();
        wgmma_await<1>();
        if (slab > 0) release(previous);
        previous = at.stage;
      }
      // A lone team cannot afford to wait for its last results to leave, so it asks only now.
      if (TEAMS == 1 && slab == slabs / 2) fetch_residual(tile);
    }
    if (TEAMS > 1 && lane == 0) header().turn[(team + 1) % TEAMS].arrive();
    share_tables(entries);
    if (IS_FP8<IN>) return;
    wgmma_await<0>();
#pragma unroll
    for (auto& part : d) pin(part);
    release(previous);
  }

  // A table's entry for each of this thread's sums in N columns.
  template <int N>
  DEVICE Floats<N / 2> from_table(Table table, int column) const {
    Floats<N / 2> found = filled<N / 2>(1);
#pragma unroll
    for (int n = 0; n < N && table < TABLES; n += 8) {
      const Floats<2> pair = load<2>(header().tables[group][table] + column + n + lane % 4 * 2);
#pragma unroll
      for (int i = 0; i < 4; ++i) found.at[n / 2 + i] = pair.at[i % 2];
    }
    return found;
  }

  // This thread's sums in a chunk's columns, with their bias.
  DEVICE Floats<CHUNK_N / 2> biased(const Sum (&sums)[TILE_N / 2], int column) const {
    Floats<CHUNK_N / 2> y;
#pragma unroll
    for (int n = 0; n < CHUNK_N; n += 8) {
      const auto bias = from_table<8>(BIAS, column + n), gain = from_table<8>(SUM_GAIN, column + n);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        y.at[n / 2 + i] = sums[(column + n) / 2 + i] * gain.at[i] + bias.at[i];
    }
    return y;
  }

  template <typename T>
  DEVICE void add_residual(Floats<CHUNK_N / 2>& y, const char* chunk, int column) const {
#pragma unroll
    for (int n = 0; n < CHUNK_N; n += 16)
      if constexpr (sizeof(T) > 1)
        add_square<T, CHUNK_ROW_BYTES>(y.at + n / 2, chunk, n / 16);
      else if (n % 32 == 0)
        add_two_squares<T, CHUNK_ROW_BYTES>(
            y.at + n / 2, from_table<32>(RESIDUAL_GAIN, column + n).at, chunk, n / 32);
  }

  template <typename T>
  DEVICE void write(const Floats<CHUNK_N / 2>& y, int column, int row) {
    char* const chunk = chunks + buffer * CHUNK_BYTES;
    if (is_first_lane()) {
      if (a.buffers == CHUNKS)
        await_tile_writes<CHUNKS - 1>();
      else
        await_tile_writes<1>();
    }
    __syncwarp();
#pragma unroll
    for (int n = 0; n < CHUNK_N; n += 16)
      if constexpr (sizeof(T) > 1)
        store_square<T, CHUNK_ROW_BYTES>(chunk, n / 16, y.at + n / 2);
      else if (n % 32 == 0)
        store_two_squares<T, CHUNK_ROW_BYTES>(chunk, n / 32, y.at + n / 2);
    publish_to_copy_engine();
    __syncwarp();
    if (is_first_lane()) write_tile(maps.y, chunk, column, row);
    if (++buffer == a.buffers) buffer = 0;
  }

  // The epilogue.
  DEVICE void finish(const Sums& d, Tile tile, int number) {
    if (a.has_residual) header().residual_filled[warp].await(number / TEAMS);
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const int part = chunk % PARTS, column = chunk / PARTS * CHUNK_N;
      auto y = biased(d[part], column);
      if constexpr (GATE == NO_GATE) {
        if (a.has_residual) add_residual<ADDED>(y, chunks + chunk * CHUNK_BYTES, column);
        y = each<activations::ACTIVATION>(y);
        if (TABLES > OUTPUT_GAIN) y = y * from_table<CHUNK_N>(OUTPUT_GAIN, column);
      } else {
        const auto values = biased(d[part], OUT_N + column);
#pragma unroll
        for (int i = 0; i < CHUNK_N / 2; ++i) y.at[i] = gated(GATE, y.at[i], values.at[i]);
      }
      write<OUT>(y, tile.column + column, tile.row + warp_row + part * 64);
    }
  }

  DEVICE void run() {
    await_predecessor();
    for (int number = team;; number += TEAMS) {
      const int index = blockIdx.x + number * gridDim.x;
      if (index >= a.schedule.count) break;
      const Tile tile = a.schedule[index];
      Sums d;
      multiply(d, tile, number);
      finish(d, tile, number);
    }
    if (is_first_lane()) await_tile_writes<0>();  // Shared memory goes when the block ends.
  }
};

// Each warp does its share, since barriers are set up one at a time.
DEVICE void prepare(const Maps& maps, const Arguments& a, int warp) {
  if (warp == 4 * CONSUMERS) prefetch(maps.x);
  if (warp == 4 * CONSUMERS + 1) prefetch(maps.filters);
  if (warp == 4 * CONSUMERS + 2) prefetch(maps.y);
  if (warp == 4 * CONSUMERS + 3 && a.has_residual) prefetch(maps.residual);
#pragma unroll 1
  for (int stage = warp; stage < a.stages.value; stage += THREADS / 32) {
    header().filled[stage].init(1);
    header().drained[stage].init(4 * GROUPS * gridDim.z);
  }
  if (warp < 4 * CONSUMERS && a.has_residual) header().residual_filled[warp].init(1);
  if (warp >= THREADS / 32 - TEAMS) header().turn[THREADS / 32 - 1 - warp].init(4 * GROUPS);
}

// The grid is (clusters, 1, blocks in a cluster).
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    conv_persistent(const __grid_constant__ Maps maps, const __grid_constant__ Arguments a) {
  const int warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0);  // Known to be uniform this way.
  if (is_first_lane()) prepare(maps, a, warp);
  __syncthreads();
  if (a.schedule.sharing != NOTHING) share_barriers();
  admit_successor();

  if (warp < 4 * CONSUMERS) {
    if constexpr (MOVES_REGISTERS) grow_registers<CONSUMER_REGISTERS>();
    Consumer{maps, a, warp}.run();
  } else {
    if constexpr (MOVES_REGISTERS) shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 4 * CONSUMERS && is_first_lane()) produce_pixels(maps.x, a);
    if (warp == 4 * CONSUMERS + 1 && is_first_lane()) produce_filters(maps.filters, a);
  }
}
