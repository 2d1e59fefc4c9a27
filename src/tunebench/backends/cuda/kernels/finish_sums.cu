// The epilogue of a product in 8 bits, whose bare sums a library has written.
//
// IN               the element type of that product
// TILE_M, TILE_N   rows and columns of a block
#include "epilogue.cuh"

extern "C" __global__ void finish_sums(const Sum* sums, Epilogue e) {
  begin_short_kernel();
  const Tile tile(e, 0);
  constexpr int IN_A_ROW = TILE_N / 4;
  write_rows(e, tile, threadIdx.x / IN_A_ROW, blockDim.x / IN_A_ROW, [&](int row, int column) {
    const auto four = load_raw<4>(sums + (tile.row + row) * e.columns + tile.column + column);
    return Floats<4>{{float(four.at[0]), float(four.at[1]), float(four.at[2]), float(four.at[3])}};
  });
}
