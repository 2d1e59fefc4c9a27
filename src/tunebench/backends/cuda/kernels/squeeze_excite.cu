// Squeeze-and-excitation. The first product is linear, so each block applies it to the sums of its
// own tile, and the blocks share only its few results.
//
// BETWEEN, GATE   statements that return a function of `v0`
// RESIDUAL        whether there is one
// ACTIVATION      the function that follows it
// HOLDS_WEIGHTS   whether a tile's share of both matrices is first copied to shared memory
#include "two_passes.cuh"

DEVICE float between(float v0) { BETWEEN; }
DEVICE float gate(float v0) { GATE; }

struct Matrix {
  const IN* first;
  int rows, columns, pitch;

  DEVICE Columns share() const { return Columns(rows, columns / VECTOR); }
  DEVICE Stored at(int row, int vector) const {
    return Stored::at(first + row * pitch + vector * VECTOR);
  }

  DEVICE Matrix copied_to(const IN* target) const { return {target, rows, columns, columns}; }

  DEVICE void copy(IN* target) const {
    const Columns own = share();
    own.for_rows<8>([&](int row) { return at(row, own.vector); },
                    [&](int row, const Stored& weights) {
                      weights.store(target + row * columns + own.vector * VECTOR);
                    });
  }

  // Calls finish(column, sum) for each column of factors [rows] times this.
  template <typename Finish>
  DEVICE void product(const float* factors, Finish finish) const {
    const Columns own = share();
    Values sums = {};
    own.for_rows<HOLDS_WEIGHTS ? 2 : 8>([&](int row) { return at(row, own.vector); },
                                        [&](int row, const Stored& weights) {
                                          sums += each<fn::multiply>(weights.values(),
                                                                     filled<VECTOR>(factors[row]));
                                        });
    own.combine(sums, finish);
  }
};

struct SqueezeExcite {
  Tiling tiling;  // Its sums are the hidden units.
  const IN *x, *residual;
  OUT* y;
  const IN *squeeze, *excite;  // [channels, sums], [hidden, channels]
  const float *squeeze_bias, *excite_bias;
  int hidden;

  DEVICE Matrix squeezing(const Tile& tile) const {
    return {squeeze + tile.channel * tiling.sums, tile.width, tiling.sums, tiling.sums};
  }
  DEVICE Matrix exciting(const Tile& tile) const {
    return {excite + tile.channel, hidden, tile.width, tiling.channels};
  }

  // Two launches hold one matrix each, in the same place.
  DEVICE IN* held(const Tile& tile, int which) const {
    const int size = tiling.slice_channels * tiling.sums;
    return reinterpret_cast<IN*>(tile.rest()) + CLUSTERED * which * size;
  }

  DEVICE void before_first_pass(const Tile& tile) const {
    if (HOLDS_WEIGHTS) squeezing(tile).copy(held(tile, 0));
  }

  // The biases wait where the units and the gains will be.
  DEVICE void before_second_pass(const Tile& tile) const {
    if (HOLDS_WEIGHTS) exciting(tile).copy(held(tile, 1));
    const float* const own_bias = excite_bias + tile.channel;
    for_each(hidden, [&](int unit) { tile.by_sum()[unit] = squeeze_bias[unit]; });
    for_each(tile.width, [&](int column) { tile.by_channel(1)[column] = own_bias[column]; });
    __syncthreads();
  }

  DEVICE void first_pass(const Tile& tile) const {
    float* const means = tile.by_channel(0);  // As far as this chunk makes them.
    const float share = 1.0f / tiling.length;
    Values sums = {};
    tile.own.for_rows<8>([&](int row) { return Stored::at(x + tile.at(row)); },
                         [&](int, const Stored& stored) { sums += stored.values(); });
    tile.own.combine(sums, [&](int column, float sum) { means[column] = sum * share; });
    const Matrix matrix =
        HOLDS_WEIGHTS ? squeezing(tile).copied_to(held(tile, 0)) : squeezing(tile);
    matrix.product(means, [&](int unit, float sum) { tile.share(unit, sum); });
  }

  DEVICE void second_pass(const Tile& tile) const {
    float *const units = tile.by_sum(), *const gains = tile.by_channel(1);
    tile.add_up(0, 1, [&](int unit, float sum) {
      if (unit < hidden) units[unit] = between(units[unit] + sum);
    });
    const Matrix matrix = HOLDS_WEIGHTS ? exciting(tile).copied_to(held(tile, 1)) : exciting(tile);
    matrix.product(units,
                   [&](int column, float sum) { gains[column] = gate(gains[column] + sum); });

    const Values gain = load<VECTOR>(gains + tile.own.vector * VECTOR);
    tile.own.for_rows<4>(
        [&](int row) {
          const int at = tile.from_the_end(row);
          return Pack<Stored, 2>{Stored::at(x + at),
                                 RESIDUAL ? Stored::at(residual + at) : Stored{}};
        },
        [&](int row, const Pack<Stored, 2>& read) {
          Values result = each<fn::multiply>(read.at[0].values(), gain);
          if (RESIDUAL) result += read.at[1].values();
          store(y + tile.from_the_end(row), each<fn::ACTIVATION>(result));
        });
  }
};

DEFINE_KERNELS(SqueezeExcite)
