// A projection of one row, with more weights than the registers hold. All blocks are resident, and
// a warp takes column after column. Its first pass waits in registers and the next ones in a ring
// in shared memory, so the memory has work while the short kernels before this one wait for each
// other.
//
// STAGES    passes in a warp's ring
#include "projection.cuh"

static_assert(ROWS == 1 && LANES == 32 && VECTOR == 8 && sizeof(IN) == 2);

// A warp's weights on their way. Each lane reads back only what it copied, so none waits for
// another.
struct Ring {
  const IN* weights;
  int columns, column, stride, pass = 0, stage = 0;

  // [MATRICES, PIECES, LANES], from this lane's first piece.
  DEVICE Piece* pieces() const {
    Piece* const rings = reinterpret_cast<Piece*>(dynamic_shared()) + SHARED_INPUT * DEPTH / VECTOR;
    return rings + (threadIdx.x / LANES * STAGES + stage) * MATRICES * PIECES * LANES + own_lane();
  }

  // With the source of each of the next pass's pieces. Past the end, those are the last column's.
  template <typename Visit>
  DEVICE void visit_pass(Visit visit) {
#pragma unroll
    for (int m = 0; m < MATRICES; ++m) {
      const IN* const row = weights + (m * columns + min(column, columns - 1)) * DEPTH;
#pragma unroll
      for (int piece = 0; piece < PIECES; ++piece) visit(m, piece, piece_in(row, pass, piece));
    }
    if (++pass == PASSES) pass = 0, column += stride;
  }

  DEVICE void refill() {
    const StreamingCopy copy(pieces());
    if (column < columns)
      visit_pass(
          [&](int m, int piece, const IN* from) { copy((m * PIECES + piece) * LANES, from); });
    commit_copies();
    if (++stage == STAGES) stage = 0;
  }

  DEVICE void start(Weights& held) {
    visit_pass([&](int m, int piece, const IN* from) { held[m][piece] = load_streaming(from); });
#pragma unroll 1
    for (int i = 0; i < STAGES; ++i) refill();
  }

  DEVICE void take(Weights& held) {
    await_copies<STAGES - 1>();
#pragma unroll
    for (int m = 0; m < MATRICES; ++m)
#pragma unroll
      for (int piece = 0; piece < PIECES; ++piece)
        held[m][piece] = pieces()[(m * PIECES + piece) * LANES];
    __syncwarp();  // Without it, ptxas reorders the pieces here and spills them.
    refill();
  }
};

// It spares registers, and the L1 cache.
DEVICE const IN* in_shared_memory(const IN* x) {
  IN* const row = reinterpret_cast<IN*>(dynamic_shared());
  constexpr int COPIED = 8 / sizeof(IN);  // Wider copies pass by L1, and all blocks want the same.
#pragma unroll 1
  for (int i = threadIdx.x * COPIED; i < DEPTH; i += blockDim.x * COPIED)
    copy_async<8>(row + i, x + i, true);
  commit_copies();
  await_copies<0>();
  __syncthreads();
  return row;
}

// The arguments are those of projection_rows.cu.
extern "C" __global__ void __maxnreg__(REGISTERS)
    projection_ring(const IN* x, const IN* residual, const IN* weights, const float* bias, OUT* y,
                    int, int columns, float eps) {
  if (!SHARED_INPUT) admit_successor();
  const int first = global_thread() / LANES, stride = gridDim.x * blockDim.x / LANES;
  Weights held;
  Ring ring = {weights, columns, first, stride};
  ring.start(held);

  await_predecessor();
  if (SHARED_INPUT) {
    x = in_shared_memory(x);
    admit_successor();  // Only now, so that its loads are not ahead of the input.
  }
  bool is_held = true;
#pragma unroll 1
  for (int column = first; column < columns; column += stride) {
    const float carried = RESIDUAL ? widen(residual[column]) : 0;
    const Bias shift(bias, column, columns);
    Sums sums;
#pragma unroll 1
    for (int pass = 0; pass < PASSES; ++pass) {
      // Loads from global memory go ahead of the next copies, which they would else queue behind.
      if (SHARED_INPUT && !is_held) ring.take(held);
      const Input given(x, pass);
      if (!SHARED_INPUT && !is_held) ring.take(held);
      sums.add(0, pass, held, given);
      is_held = false;
    }
    const float result = sums.result(shift, eps);
    if (own_lane() == 0) narrow(y[column], result + carried);
  }
}
