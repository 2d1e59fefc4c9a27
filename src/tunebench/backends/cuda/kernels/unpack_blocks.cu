// Unpacks rows of a quantised matrix, a thread for every 8 weights: all of them for a product, or
// those of some tokens. An id outside the vocabulary gives NaN.
//
// OUT     the element type
// BLOCK   the matrix's type
// TF32    whether to round as tensor cores need, which would otherwise cut bits off
#include "ggml_blocks.cuh"

constexpr int VECTOR = 8;

// scale: [width] or null. Without `ids`, row i of y is row i of the matrix.
// ids: [batch, length]. With `positions` [batch], each item has only the token at its position.
extern "C" __global__ void unpack_blocks(Blocks blocks, const float* scale, OUT* y, int count,
                                         Divisor vectors, const long long* ids,
                                         const long long* positions, int length, int rows) {
  await_predecessor();  // First, since the rest of a step reads its position without waiting.
  admit_successor();
  if (global_thread() >= count) return;
  int row = global_thread();
  const int vector = vectors.split(row), piece = vector / 4, second = vector / 2 % 2;
  const int column = BLOCK::start(piece) + second * BLOCK::GAP + vector % 2 * VECTOR;
  const long long id = ids ? ids[positions ? row * length + positions[row] : row] : row;

  Floats<VECTOR> values = filled<VECTOR>(NOT_A_NUMBER);
  if (id >= 0 && id < rows) {
    BLOCK held;
    held.fetch(blocks, id * (vectors.value / 4) + piece);
    const auto run = held.run(piece % 8, second);
    const Floats<VECTOR> factors = scale ? load<VECTOR>(scale + column) : filled<VECTOR>(1);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const unsigned word = vector % 2 ? run.bytes.words[2 + i / 4] : run.bytes.words[i / 4];
      values.at[i] =
          (run.scale * (run.lifted(word, i % 4) - run.LIFT) + run.offset) * factors.at[i];
#if TF32
      values.at[i] = __uint_as_float(round_to_tf32(__float_as_uint(values.at[i])));
#endif
    }
  }
  store(y + row * vectors.value * VECTOR + column, values);
}

// Products read their weights without waiting for their predecessor. This stands between the two,
// and is launched so that it starts only when the unpacking has ended.
extern "C" __global__ void after_unpacking() {}
