// What the kernels for the few rows of a decoder's step share: an RMS norm, a product, and a gate
// or a residual. Some lanes take an output column together, in passes over its weights.
//
// IN, OUT       element types
// DEPTH         the length of a row
// VECTOR        elements that a lane loads at once: a piece
// LANES         lanes that share an output column
// PASSES        over a column
// ROWS          rows that share each load of the weights
// NORM, GATE    whether to normalise the input, and the output's `Gate`
// BIASED        whether to add a bias
// RESIDUAL      whether to add one
// SHARED_INPUT  whether the input is read from shared memory
// REGISTERS     the most that a thread may have
#pragma once
#include "decoder.cuh"

constexpr int MATRICES = GATE ? 2 : 1, STRIDE = LANES * VECTOR;
constexpr int PIECES = (DEPTH + PASSES * STRIDE - 1) / (PASSES * STRIDE);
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
using Weights = Piece[MATRICES][PIECES];  // A lane's, for one pass.

DEVICE int own_lane() { return threadIdx.x % LANES; }

// Whether this lane's piece lies past the end of a row.
DEVICE bool overruns(int pass, int piece) {
  const bool may = ((PASSES - 1) * PIECES + piece + 1) * STRIDE > DEPTH;
  return may && (pass * PIECES + piece) * STRIDE + own_lane() * VECTOR >= DEPTH;
}

// Where in a row this lane reads its piece.
DEVICE const IN* piece_in(const IN* row, int pass, int piece) {
  if (overruns(pass, piece)) return row + DEPTH - VECTOR;
  return row + (pass * PIECES * STRIDE + own_lane() * VECTOR) + piece * STRIDE;
}

// A column's bias for each matrix.
struct Bias {
  float at[MATRICES] = {};

  DEVICE Bias(const float* bias, int column, int columns) {
#pragma unroll
    for (int m = 0; m < MATRICES; ++m)
      if (BIASED) at[m] = bias[m * columns + column];
  }
};

// A lane's pieces of one row of the input, for one pass.
struct Input {
  Piece at[PIECES];

  DEVICE Input(const IN* row, int pass) {
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece)
      at[piece] = *reinterpret_cast<const Piece*>(piece_in(row, pass, piece));
    // Keeps the loads together. Spread among their uses, they wait in turn.
    if (!SHARED_INPUT) __syncwarp();
  }
};

// Of one column.
struct Sums {
  Products products[ROWS], squares[ROWS];  // With no gate, the first have room for the squares.

  DEVICE void add(int row, int pass, const Weights& held, const Input& given) {
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      const Piece value = overruns(pass, piece) ? Piece{} : given.at[piece];
      products[row].add(held[0][piece], GATE ? held[MATRICES - 1][piece] : value, value);
      if (GATE && NORM) squares[row].add(value, value, value);
    }
  }

  // Lane i gets that of row i.
  DEVICE float result(const Bias& bias, float eps) const {
    float own[MATRICES] = {};
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const float square = (GATE ? squares : products)[i].share(1);
      const float gain = NORM ? rsqrtf(lanes_sum<LANES>(square) * (1.0f / DEPTH) + eps) : 1;
#pragma unroll
      for (int m = 0; m < MATRICES; ++m) {
        const float sum = lanes_sum<LANES>(products[i].share(m));
        if (own_lane() == i) own[m] = sum * gain + bias.at[m];
      }
    }
    return GATE ? gated(GATE, own[0], own[MATRICES - 1]) : own[0];
  }
};
