// RMS norm, product, and gate or residual in one kernel, for the few rows of a decoder's step.
// Weights are read into registers while the predecessor still runs, so that after it ends only the
// input is left to wait for. The grid is (column groups, row groups).
//
// IN, OUT       element types
// DEPTH         the length of a row
// VECTOR        elements that a lane loads at once
// LANES         lanes that share an output column
// ROWS          rows that share each load of the weights
// NORM, GATE    whether to normalise the input, and the output's `Gate`
// RESIDUAL      whether to add one
#include "decoder.cuh"

constexpr int MATRICES = GATE ? 2 : 1, STRIDE = LANES * VECTOR;
constexpr int ALL_PIECES = (DEPTH + STRIDE - 1) / STRIDE;
// More would save passes, but leave the next kernel no registers to start in.
constexpr int MOST_HELD = GATE || ALL_PIECES <= 12 ? 12 : 8;
constexpr int PASSES = (ALL_PIECES * MATRICES + MOST_HELD - 1) / MOST_HELD;
constexpr int PIECES = (ALL_PIECES + PASSES - 1) / PASSES;
static_assert(DEPTH % VECTOR == 0 && ROWS <= LANES);

// The dot products of two vectors with a third, which lanes hold in pieces. `share` is this lane's
// part of one of them.
template <typename T, bool TENSOR_CORES>
struct Dots {
  using Piece = Pack<T, VECTOR>;
  float sums[2] = {};

  static DEVICE Piece weights_at(const T* at) { return load_raw<VECTOR>(at); }
  DEVICE float share(int which) const { return sums[which]; }

  DEVICE void add(const Piece& a, const Piece& b, const Piece& x) {
    sums[0] += dot(widen(a), widen(x)), sums[1] += dot(widen(b), widen(x));
  }
};

// Widening halves takes long enough to leave the memory idle. An mma needs none, and the diagonals
// of its result hold these very sums, each over four lanes.
template <typename T>
struct Dots<T, true> {
  static constexpr int CHAINS = ROWS == 1 ? 2 : 1;
  using Piece = Chunk<16>;
  float sums[CHAINS][4] = {};

  static DEVICE Piece weights_at(const T* at) { return load_once(at); }

  DEVICE float share(int which) const {
    float own = 0;
#pragma unroll
    for (const auto& d : sums) own += threadIdx.x & 4 ? d[2 * which + 1] : d[2 * which];
    return threadIdx.x % 4 == threadIdx.x % 32 / 8 ? own : 0;
  }

  DEVICE void add(const Piece& a, const Piece& b, const Piece& x) {
#pragma unroll
    for (int i = 0; i < 4; i += 2)
      mma<T>(sums[i / 2 % CHAINS], {a.words[i], b.words[i], a.words[i + 1], b.words[i + 1]},
             x.words[i], x.words[i + 1]);
  }
};
using Products = Dots<IN, sizeof(IN) == 2 && VECTOR == 8>;
using Piece = Products::Piece;

// x: [rows, DEPTH], weights: [MATRICES, columns, DEPTH], bias: [MATRICES, columns] or null.
// The weights are not __restrict__, which would let the compiler move their loads below the wait.
extern "C" __global__ void __launch_bounds__(256, 1)
    projection_rows(const IN* x, const IN* residual, const IN* weights, const float* bias, OUT* y,
                    int rows, int columns, float eps) {
  admit_successor();
  const int lane = threadIdx.x % LANES, first = blockIdx.y * ROWS, own_row = first + lane;
  const int column = min(int(global_thread() / LANES), columns - 1);  // Idle lanes must shuffle.
  const bool writes = global_thread() / LANES < columns && lane < ROWS && own_row < rows;
  const auto depth = [&](int pass, int piece) {
    return (pass * PIECES + piece) * STRIDE + lane * VECTOR;
  };

  Piece held[MATRICES][PIECES];
  const auto fetch = [&](int pass) {
#pragma unroll
    for (int m = 0; m < MATRICES; ++m)
#pragma unroll
      for (int piece = 0; piece < PIECES; ++piece)
        held[m][piece] = Products::weights_at(weights + (m * columns + column) * DEPTH +
                                              min(depth(pass, piece), DEPTH - VECTOR));
  };
  fetch(0);
  float shift[MATRICES] = {};
#pragma unroll
  for (int m = 0; m < MATRICES; ++m)
    if (bias) shift[m] = bias[m * columns + column];

  await_predecessor();
  const float carried = RESIDUAL ? widen(residual[min(own_row, rows - 1) * columns + column]) : 0;
  Products products[ROWS], squares[ROWS];  // With no gate, the first have room for the squares.
#pragma unroll 1
  for (int pass = 0; pass < PASSES; ++pass) {
    if (pass) fetch(pass);
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      Piece given[PIECES];
#pragma unroll
      for (int piece = 0; piece < PIECES; ++piece)
        given[piece] = *reinterpret_cast<const Piece*>(x + min(first + i, rows - 1) * DEPTH +
                                                       min(depth(pass, piece), DEPTH - VECTOR));
      __syncwarp();  // Keeps the loads together. Spread among their uses, they wait in turn.
#pragma unroll
      for (int piece = 0; piece < PIECES; ++piece) {
        const bool may_overrun = ((PASSES - 1) * PIECES + piece + 1) * STRIDE > DEPTH;
        const Piece value = may_overrun && depth(pass, piece) >= DEPTH ? Piece{} : given[piece];
        products[i].add(held[0][piece], GATE ? held[MATRICES - 1][piece] : value, value);
        if (GATE && NORM) squares[i].add(value, value, value);
      }
    }
  }

  float own[MATRICES] = {};  // Lane i finishes row i.
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    const float square = (GATE ? squares : products)[i].share(1);
    const float gain = NORM ? rsqrtf(lanes_sum<LANES>(square) * (1.0f / DEPTH) + eps) : 1;
#pragma unroll
    for (int m = 0; m < MATRICES; ++m) {
      const float sum = lanes_sum<LANES>(products[i].share(m));
      if (lane == i) own[m] = sum * gain + shift[m];
    }
  }
  const float result = GATE ? gated(GATE, own[0], own[MATRICES - 1]) : own[0];
  if (writes) narrow(y[own_row * columns + column], result + carried);
}
