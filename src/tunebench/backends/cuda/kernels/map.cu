// Stores the result of a chain of elementwise steps. A thread takes IN_FLIGHT vectors.
//
// ROWS, COLUMNS   the result as matrices of vectors, where a source is contiguous down the rows
// STRIP           threads go down strips of this many columns, so that a warp reads and writes
//                 whole sectors. With all three at 1, they take the vectors in order
#include "output.cuh"
#include "source.cuh"

static_assert(COLUMNS % STRIP == 0);

DEVICE unsigned place_of(unsigned turn) {
  const unsigned matrix = turn / (ROWS * COLUMNS), row = turn / STRIP % ROWS;
  const unsigned column = turn / (ROWS * STRIP) % (COLUMNS / STRIP) * STRIP + turn % STRIP;
  return ((matrix * ROWS + row) * COLUMNS + column) * VECTOR;
}

extern "C" __global__ void map(Source source, Output y, unsigned count) {
  begin_short_kernel();
  const auto turn = [](int i) { return (blockIdx.x * IN_FLIGHT + i) * blockDim.x + threadIdx.x; };
  decltype(source(0)) results[IN_FLIGHT];
#pragma unroll
  for (int i = 0; i < IN_FLIGHT; ++i)  // No load waits for a branch, or for an earlier store.
    results[i] = source(place_of(turn(i) < count ? turn(i) : 0));
#pragma unroll
  for (int i = 0; i < IN_FLIGHT; ++i)
    if (turn(i) < count) store(y + place_of(turn(i)), results[i]);
}
