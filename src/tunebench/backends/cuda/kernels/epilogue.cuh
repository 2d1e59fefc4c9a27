// What follows a tiled matrix product: the sum over splits of the depth, bias, residual,
// activation, max-pool and the store. The sums pass through shared memory, so that this one piece
// serves every engine and all global accesses are coalesced.
//
// Needs IN, OUT, TILE_M, TILE_N and the activation's CURVE. The grid is (tiles, 1, splits).
#pragma once
#include "scaled.cuh"
#if TIER == 90
#include "hopper.cuh"
#endif

constexpr int SLAB_BYTES = 128;  // How much of the depth a tile holds at a time.
constexpr int WIDEST_TILE = 256;
constexpr int SUMS_PITCH =
    TILE_N + 8;  // Padded, so that a warp's fragments miss each other's banks.

struct Epilogue {
  OUT* y;                 // [rows / pool, columns]
  const ADDED* residual;  // [rows, columns], or null
  const float* bias;      // [TABLES, columns], each padded to the widest tile
  float* partials;        // [tiles, splits, TILE_M, TILE_N], where blocks cannot share memory
  unsigned* arrivals;     // [tiles], zero between launches
  int rows, columns, pool;
  Divisor column_tiles;
  FixedActivation<Curve(CURVE)> activation;
};

// This block's part of the output and of the depth.
struct Tile {
  int row, column, rows;
  int first_slab, slabs;

  DEVICE Tile(const Epilogue& e, int total_slabs) {
    int index = blockIdx.x;
    column = e.column_tiles.split(index) * TILE_N;
    const int whole_windows = e.pool == 1 ? TILE_M : TILE_M / e.pool * e.pool;
    row = index * whole_windows;
    rows = min(whole_windows, e.rows - row);
    first_slab = total_slabs * blockIdx.z / gridDim.z;
    slabs = total_slabs * (blockIdx.z + 1) / gridDim.z - first_slab;
  }
};

// Puts the four sums that a thread holds of a 16 x 8 tensor-core result into shared memory.
DEVICE void stage_fragment(float* sums, int row, int column, const Sum* d) {
  const int lane = threadIdx.x % 32;
  float* target = sums + (row + lane / 4) * SUMS_PITCH + column + lane % 4 * 2;
  store(target, Floats<2>{{float(d[0]), float(d[1])}});
  store(target + 8 * SUMS_PITCH, Floats<2>{{float(d[2]), float(d[3])}});
}

// Four columns of a table, or ones where there is none.
struct Gains {
  Floats<4> own;

  DEVICE Gains(const Epilogue& e, Table table, int column) {
    const int pitch = (e.columns + WIDEST_TILE - 1) / WIDEST_TILE * WIDEST_TILE;
    own = table < TABLES ? load<4>(e.bias + table * pitch + column) : filled<4>(1);
  }

  DEVICE Floats<4> operator()(Floats<4> x) const {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (TABLES > 1) x.at[i] *= own.at[i];
    return x;
  }
};

// Writes rows first, first + step, ... of the tile. `sum(row, column)` gives four finished sums.
template <typename Sums>
DEVICE void write_rows(const Epilogue& e, const Tile& tile, int first, int step, Sums sum) {
  const int local = threadIdx.x % (TILE_N / 4) * 4, column = tile.column + local;
  if (column >= e.columns) return;
  const Floats<4> bias = load<4>(e.bias + column);

  if (TABLES > 1 || (e.pool == 1 && e.columns % 4 == 0)) {
    const Gains of_sum(e, SUM_GAIN, column), of_residual(e, RESIDUAL_GAIN, column),
        of_output(e, OUTPUT_GAIN, column);
    constexpr int IN_FLIGHT = 4;  // Residual loads that wait for memory together.
    for (int base = first; base < tile.rows; base += IN_FLIGHT * step) {
      Pack<ADDED, 4> residual[IN_FLIGHT] = {};
#pragma unroll
      for (int i = 0, row = base; i < IN_FLIGHT; ++i, row += step)
        if (e.residual && row < tile.rows)
          residual[i] = load_raw<4>(e.residual + (tile.row + row) * e.columns + column);
#pragma unroll
      for (int i = 0, row = base; i < IN_FLIGHT; ++i, row += step) {
        if (row >= tile.rows) break;
        Floats<4> y = of_sum(sum(row, local));
        y += bias;
        y += of_residual(widen(residual[i]));
        store(e.y + (tile.row + row) * e.columns + column, of_output(e.activation(y)));
      }
    }
    return;
  }

  const int present = min(4, e.columns - column), first_window = tile.row / e.pool;
  for (int window = first; window * e.pool < tile.rows; window += step) {
    Floats<4> best = filled<4>(-INFINITE);
#pragma unroll 1
    for (int row = window * e.pool; row < (window + 1) * e.pool; ++row) {
      Floats<4> y = sum(row, local);
      y += bias;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (e.residual && i < present)
          y.at[i] += widen(e.residual[(tile.row + row) * e.columns + column + i]);
      best = larger(best, e.activation(y));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (i < present)
        store(e.y + ((first_window + window) * e.columns + column + i), Floats<1>{{best.at[i]}});
  }
}

// Called by the whole block once `sums` [TILE_M, SUMS_PITCH] is written; WORKERS threads work.
// Splits are added in a fixed order, so the result does not depend on scheduling.
template <int WORKERS>
DEVICE void finish_tile(const Epilogue& e, const Tile& tile, float* sums) {
  static_assert(WORKERS % (TILE_N / 4) == 0, "a thread keeps its four columns");
  constexpr int ROWS_AT_ONCE = WORKERS / (TILE_N / 4);
  const int splits = gridDim.z, own_row = threadIdx.x / (TILE_N / 4);
  const bool works = threadIdx.x < WORKERS;

  if (splits == 1) {
    __syncthreads();
    if (works)
      write_rows(e, tile, own_row, ROWS_AT_ONCE,
                 [&](int row, int column) { return load<4>(sums + row * SUMS_PITCH + column); });
    return;
  }

#if TIER == 90
  // The splits form a cluster. Each finishes a share of the rows from everyone's shared memory.
  cluster_sync();
  if (works)
    write_rows(e, tile, blockIdx.z * ROWS_AT_ONCE + own_row, splits * ROWS_AT_ONCE,
               [&](int row, int column) {
                 Floats<4> total = {};
#pragma unroll 4
                 for (int split = 0; split < splits; ++split)
                   total += load<4>(in_block(sums + row * SUMS_PITCH + column, split));
                 return total;
               });
  cluster_sync();
#else
  // The splits meet in global memory, and the last to arrive finishes the tile.
  float* partials = e.partials + blockIdx.x * splits * TILE_M * TILE_N;
  const int own_column = threadIdx.x % (TILE_N / 4) * 4;
  __syncthreads();
  for (int row = own_row; row < tile.rows; row += ROWS_AT_ONCE)
    store(partials + (blockIdx.z * TILE_M + row) * TILE_N + own_column,
          load<4>(sums + row * SUMS_PITCH + own_column));
  __threadfence();
  __syncthreads();
  const bool last =
      threadIdx.x == 0 && atomicInc(e.arrivals + blockIdx.x, splits - 1) == splits - 1;
  if (!__syncthreads_or(last)) return;
  __threadfence();
  write_rows(e, tile, own_row, ROWS_AT_ONCE, [&](int row, int column) {
    Floats<4> total = {};
#pragma unroll 4
    for (int split = 0; split < splits; ++split)
      total += load<4>(partials + (split * TILE_M + row) * TILE_N + column);
    return total;
  });
#endif
}
