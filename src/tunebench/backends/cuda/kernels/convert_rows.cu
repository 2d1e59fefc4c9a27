// Turns weights from their file's type IN to OUT in place, with a factor for each column.
#include "decoder.cuh"

static_assert(sizeof(IN) == sizeof(OUT));

// A thread takes one of the `count` vectors, of which a row has `pieces`.
extern "C" __global__ void convert_rows(IN* rows, const float* factors, int count, Divisor pieces) {
  await_predecessor();
  if (global_thread() >= count) return;
  int row = global_thread();
  const int piece = pieces.split(row);
  IN* const own = rows + global_thread() * VECTOR;
  store(reinterpret_cast<OUT*>(own), load<VECTOR>(own) * load<VECTOR>(factors + piece * VECTOR));
}
