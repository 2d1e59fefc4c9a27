// Work on [batch, length, channels] whose second pass needs sums over a whole item from the first.
//
// A block takes one tile of an item in both: a chunk of its rows, and a slice of its channels. The
// grid is (batch, 1, tiles). The passes are two launches, unless they are CLUSTERED: the tiles of
// an item are then a cluster, and send each other their sums.
#pragma once
#include "columns.cuh"
#if CLUSTERED
#include "hopper.cuh"
#endif

using Values = Floats<VECTOR>;

// A vector as it is stored. Held as 16-bit elements, it would take a register for each.
struct Stored {
  Pack<unsigned, (VECTOR * sizeof(IN) + 3) / 4> words;

  static DEVICE Stored at(const IN* source) {
    if constexpr (VECTOR * sizeof(IN) < 4)
      return {{*reinterpret_cast<const unsigned short*>(source)}};
    else
      return *reinterpret_cast<const Stored*>(source);
  }

  DEVICE void store(IN* target) const {
    *reinterpret_cast<Pack<IN, VECTOR>*>(target) = *reinterpret_cast<const Pack<IN, VECTOR>*>(this);
  }

  DEVICE Values values() const { return load<VECTOR>(reinterpret_cast<const IN*>(this)); }
};

struct Tiling {
  int length, channels, chunk_rows, slice_channels;
  Divisor slices;
  int sums;         // That each tile shares, in whole vectors.
  float* partials;  // [batch, tiles, sums], between two launches
};

struct Tile {
  const Tiling& t;
  int slice, channel, width;  // Its first channel, and how many it has.
  int start;
  Columns own;

  static DEVICE Tile of_block(const Tiling& t) {
    int chunk = blockIdx.z;
    const int slice = t.slices.split(chunk), channel = slice * t.slice_channels;
    const int width = min(t.slice_channels, t.channels - channel), row = chunk * t.chunk_rows;
    const Columns own(min(t.chunk_rows, t.length - row), width / VECTOR);
    const int start = (blockIdx.x * t.length + row) * t.channels + channel + own.vector * VECTOR;
    return {t, slice, channel, width, start, own};
  }

  // Where this thread's vector of one of the tile's rows lies.
  DEVICE int at(int row) const { return start + row * t.channels; }

  // The second pass goes backwards, since the rows that were read last are still in the caches.
  DEVICE int from_the_end(int row) const { return at(own.rows - 1 - row); }

  // Shared memory in turn: [slice_channels] twice, [sums], in a cluster [tiles, sums], 16 bytes for
  // its barrier, and whatever else the work needs.
  DEVICE float* by_channel(int which) const { return spare_shared() + which * t.slice_channels; }
  DEVICE float* by_sum() const { return by_channel(2); }
  DEVICE float* received() const { return by_sum() + t.sums; }
  DEVICE float* rest() const {
    const int floats = 2 * t.slice_channels + (1 + CLUSTERED * gridDim.z) * t.sums;
    return spare_shared() + (floats + 3) / 4 * 4 + 4;
  }

#if CLUSTERED
  DEVICE Barrier& arrived() const { return *reinterpret_cast<Barrier*>(rest() - 4); }

  DEVICE void get_ready() const {
    if (threadIdx.x == 0) arrived().init(1), arrived().arrive_expecting(gridDim.z * t.sums * 4);
    cluster_sync();
  }
#endif

  // Each of the tile's `sums` must be shared once.
  DEVICE void share(int index, float sum) const {
#if CLUSTERED
#pragma unroll 1
    for (int rank = 0; rank < gridDim.z; ++rank)
      send(sum, received() + blockIdx.z * t.sums + index, arrived(), rank);
#else
    t.partials[(blockIdx.x * gridDim.z + blockIdx.z) * t.sums + index] = sum;
#endif
  }

  // Calls finish(index, total) with the totals over tiles first, first + step, ... of the item.
  template <typename Finish>
  DEVICE void add_up(int first, int step, Finish finish) const {
#if CLUSTERED
    arrived().await(0);
    for_each(t.sums, [&](int index) {
      const int start = first * t.sums + index;
      finish(index, strided<fn::add>(received(), start, step * t.sums, gridDim.z * t.sums));
    });
    __syncthreads();
#else
    const Columns others(gridDim.z / step, t.sums / VECTOR);
    const float* const sums =
        t.partials + (blockIdx.x * gridDim.z + first) * t.sums + others.vector * VECTOR;
    Values totals = {};
    others.for_rows<2>([&](int other) { return load<VECTOR>(sums + other * step * t.sums); },
                       [&](int, const Values& values) { totals += values; });
    others.combine(totals, finish);
#endif
  }
};

// Either pass or both. The work may read its weights while the predecessor ends.
template <bool FIRST, bool SECOND, typename Work>
DEVICE void run_passes(const Work& work) {
  admit_successor();
  const Tile tile = Tile::of_block(work.tiling);
  if (FIRST) work.before_first_pass(tile);
  if (SECOND) work.before_second_pass(tile);
#if CLUSTERED
  tile.get_ready();
#endif
  await_predecessor();
  if (FIRST) work.first_pass(tile);
  if (SECOND) work.second_pass(tile);
}

#define DEFINE_KERNEL(NAME, WORK, FIRST, SECOND)                       \
  extern "C" __global__ void __launch_bounds__(1024) NAME(WORK work) { \
    run_passes<FIRST, SECOND>(work);                                   \
  }
#if CLUSTERED
#define DEFINE_KERNELS(WORK) DEFINE_KERNEL(both_passes, WORK, true, true)
#else
#define DEFINE_KERNELS(WORK) \
  DEFINE_KERNEL(first_pass, WORK, true, false) DEFINE_KERNEL(second_pass, WORK, false, true)
#endif
