// Group norm with the channels last. A tile's slice holds whole groups.
//
// LANES        those that add up the channels of one group
// ACTIVATION   the function that follows
#include "two_passes.cuh"

struct GroupNorm {
  Tiling tiling;  // Its sums are, for each group of a slice, that of the values and of the squares.
  const IN* x;
  OUT* y;
  const float *scale, *shift;
  Divisor group_channels;
  float eps;

  DEVICE int group_of(int channel) const { return group_channels.split(channel), channel; }

  // Sums are taken about a group's first element, so that an offset does not cancel the variance.
  DEVICE Values origins_of(const Tile& tile) const {
    const IN* const first_row = x + blockIdx.x * tiling.length * tiling.channels + tile.channel;
    Values origins;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i)
      origins.at[i] =
          widen(first_row[group_of(tile.own.vector * VECTOR + i) * group_channels.value]);
    return origins;
  }

  DEVICE void share_groups(const Tile& tile, const float* sums, const float* squares) const {
    const int size = group_channels.value, lane = threadIdx.x % LANES;
#pragma unroll 1
    for (int first = 0; 2 * first < tiling.sums; first += blockDim.x / LANES) {
      const int group = first + threadIdx.x / LANES;  // Idle lanes stay for the shuffles.
      const int end = min((group + 1) * size, tile.width);
      float sum = 0, square = 0;
#pragma unroll 1
      for (int column = group * size + lane; column < end; column += LANES)
        sum += sums[column], square += squares[column];
      sum = lanes_sum<LANES>(sum), square = lanes_sum<LANES>(square);
      if (lane == 0 && 2 * group < tiling.sums)
        tile.share(2 * group, sum), tile.share(2 * group + 1, square);
    }
  }

  DEVICE void before_first_pass(const Tile&) const {}
  DEVICE void before_second_pass(const Tile&) const {}

  DEVICE void first_pass(const Tile& tile) const {
    const Values origins = origins_of(tile);
    Values sums = {}, squares = {};
    tile.own.for_rows<4>([&](int row) { return Stored::at(x + tile.at(row)); },
                         [&](int, const Stored& stored) {
                           const Values values = each<fn::subtract>(stored.values(), origins);
                           sums += values;
                           squares += each<fn::multiply>(values, values);
                         });
    tile.own.combine(sums, [&](int column, float sum) { tile.by_channel(0)[column] = sum; });
    tile.own.combine(squares, [&](int column, float sum) { tile.by_channel(1)[column] = sum; });
    share_groups(tile, tile.by_channel(0), tile.by_channel(1));
  }

  DEVICE void second_pass(const Tile& tile) const {
    const int column = tile.own.vector * VECTOR;
    Values mean = origins_of(tile), gain = load<VECTOR>(scale + tile.channel + column);
    const Values shifts = load<VECTOR>(shift + tile.channel + column);
    float* const moments = tile.by_sum();
    const float share = 1.0f / (tiling.length * group_channels.value);
    tile.add_up(tile.slice, tiling.slices.value,
                [&](int index, float total) { moments[index] = total * share; });
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const float* const own = moments + 2 * group_of(column + i);
      mean.at[i] += own[0];
      gain.at[i] *= rsqrtf(larger(own[1] - own[0] * own[0], 0) + eps);
    }

    tile.own.for_rows<4>([&](int row) { return Stored::at(x + tile.from_the_end(row)); },
                         [&](int row, const Stored& stored) {
                           Values result = shifts;
                           result +=
                               each<fn::multiply>(each<fn::subtract>(stored.values(), mean), gain);
                           store(y + tile.from_the_end(row), each<fn::ACTIVATION>(result));
                         });
  }
};

DEFINE_KERNELS(GroupNorm)
