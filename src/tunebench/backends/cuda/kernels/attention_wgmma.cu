// Fused attention on Hopper. A block works through many tasks. One warp, the producer, drives the
// tensor copy engine and runs ahead into the next task. Each warpgroup of consumers takes 64 of a
// task's queries, and scores never leave its registers.
//
// GROUPS                 warpgroups of consumers
// STAGES, QUERY_STAGES   tiles in flight: of keys and of values, and of queries
// BLOCKS                 how many blocks should share a multiprocessor, which caps the registers
// TURNS                  whether the warpgroups start their products in turn
#include "attention_hopper.cuh"
#include "attention_softmax.cuh"

constexpr int TASK_QUERIES = 64 * GROUPS, CONSUMERS = 128 * GROUPS;
static_assert(sizeof(IN) == 2 && sizeof(OUT) <= 2 && STAGES > 1);

// Registers are handed over between whole warpgroups, so a producer that gives some up has one.
constexpr bool HANDS_OVER = GROUPS > 1;
constexpr int THREADS = CONSUMERS + (HANDS_OVER ? 128 : 32);
constexpr int POOL = 65536 / BLOCKS / THREADS / 8 * 8 * (GROUPS + 1);
constexpr int PRODUCER_REGISTERS = 32;
constexpr int CONSUMER_REGISTERS = (POOL - PRODUCER_REGISTERS) / GROUPS / 8 * 8;

// A head is cut into panels, whose rows are as long as the copy engine can swizzle.
constexpr int PANEL = HEAD > 32 ? 64 : 32, PANELS = (HEAD + PANEL - 1) / PANEL;
constexpr int ROW_BYTES = PANEL * sizeof(IN);

template <int ROWS>
struct alignas(1024) Tile {
  IN panels[PANELS][ROWS][PANEL];

  // How far a descriptor of the first panel must move to reach a column.
  static DEVICE constexpr int distance(int column) {
    return (column / PANEL * ROWS * PANEL + column % PANEL) / 8;
  }

  // For wgmma to read it with its rows as the depth, which needs the distance between panels.
  DEVICE unsigned long long describe_transposed() const {
    return describe<ROW_BYTES>(panels) + (distance(PANEL) - 1 << 16);
  }

  DEVICE IN* swizzled(int row, int column) {
    const int mixer = row * ROW_BYTES / 128 % (PANEL / 8) * 8;
    return &panels[column / PANEL][row][column % PANEL ^ mixer];
  }
};

template <int N>
DEVICE void await_filled(Barrier (&filled)[N], unsigned step) {
  filled[step % N].await(step / N);
}

// The barriers of N tiles that are filled and drained in turn. A step counts the tiles so far.
// One lane speaks for its warp, unless lanes write and read part of a tile themselves.
template <int N, bool EVERY_LANE = false>
struct Ring {
  Barrier filled[N], drained[N];

  DEVICE void init() {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      set_up(filled[i], EVERY_LANE ? 1 + 32 : 1);
      set_up(drained[i], EVERY_LANE ? CONSUMERS : CONSUMERS / 32);
    }
  }

  // Starts to copy the rows from `first` on, once there is room. Called by the whole producer.
  template <int ROWS>
  DEVICE void request(unsigned step, Tile<ROWS> (&tiles)[N], const TensorMap& map, const Rows& rows,
                      int first) {
    drained[step % N].await(step / N + 1);  // A new barrier passes for the phase before its first.
    __syncwarp();
    if (!is_first_lane()) return;
    filled[step % N].arrive_expecting(sizeof(Tile<ROWS>));
#pragma unroll
    for (int i = 0; i < PANELS; ++i)
      copy_rows(tiles[step % N].panels[i], map, filled[step % N], i * PANEL, first,
                rows.offset / 8);
  }

  DEVICE void await(unsigned step) { await_filled(filled, step); }

  DEVICE void release(unsigned step) {
    EVERY_LANE ? drained[step % N].arrive() : arrive_as_warp(drained[step % N]);
  }
};

struct Shared {
  Tile<TASK_QUERIES> queries[QUERY_STAGES];
  Tile<KEYS> keys[STAGES], values[STAGES];
  Tile<16> results[CONSUMERS / 32];
  KeyBiases biases[STAGES];  // They come and go with the keys.
  Ring<QUERY_STAGES> query_ring;
  Ring<STAGES, HAS_KEY_BIASES> key_ring;
  Ring<STAGES> value_ring;
};

struct Maps {
  const TensorMap &queries, &keys, &values, &output;
};

// Blocks take tasks in turn. Causal ones get ever shorter, so every other round goes backwards.
DEVICE unsigned task_in(unsigned round) {
  return round * gridDim.x + (CAUSAL && round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

struct Task {
  Attention a;
  int top, first_key, tiles;  // Its first query, and the keys that its queries see.

  DEVICE Task(const Attention& whole, int number) : a(whole) {
    a.locate(number);
    top = a.tile * TASK_QUERIES;
    const Span seen = seen_by(top, TASK_QUERIES);
    first_key = seen.start;
    tiles = max(1, (seen.end - seen.start + KEYS - 1) / KEYS);
  }

  DEVICE Span seen_by(int first, int count) const {
    const Span seen = a.span(first, count);
    return HAS_SPANS ? Span{uniform(seen.start), uniform(seen.end)} : seen;
  }
};

DEVICE void produce(const Attention& whole, int tasks, Maps maps, Shared& shared) {
  for (unsigned round = 0, step = 0; task_in(round) < tasks; ++round) {
    const Task task(whole, task_in(round));
    const auto& tensors = task.a.tensors;
    shared.query_ring.request(round, shared.queries, maps.queries, tensors[QUERIES], task.top);
#pragma unroll 1
    for (int tile = 0; tile < task.tiles; ++tile, ++step) {
      const int first = task.first_key + tile * KEYS;
      shared.key_ring.request(step, shared.keys, maps.keys, tensors[KEY_ROWS], first);
      if (HAS_KEY_BIASES) {
        shared.biases[step % STAGES].fill(task.a, first);
        shared.key_ring.filled[step % STAGES].arrive();
        __syncwarp();
      }
      shared.value_ring.request(step, shared.values, maps.values, tensors[VALUE_ROWS], first);
    }
  }
}

// Warpgroups start their products in turn, so that one's softmax overlaps another's products.
DEVICE void await_turn(int group) {
  if (TURNS) await_signal(1 + group);
}

DEVICE void pass_turn(int group) {
  if (TURNS) signal(group == GROUPS - 1 ? 1 : 2 + group);
}

// Starts scores = queries * keys^T.
DEVICE void start_scores(Scores& scores, const void* queries, const Tile<KEYS>& keys) {
  const auto left = describe<ROW_BYTES>(queries), right = describe<ROW_BYTES>(&keys);
  wgmma_begin();
  wgmma_shared<false>(IN{}, scores, left, right);
#pragma unroll
  for (int k = 16; k < HEAD; k += 16)
    wgmma_shared<true>(IN{}, scores, left + Tile<TASK_QUERIES>::distance(k),
                       right + Tile<KEYS>::distance(k));
  wgmma_commit();
}

using Weights = unsigned[KEYS / 16][4];

// Starts mixed += weights * values.
DEVICE void start_mixing(Mixed& mixed, const Weights& weights, const Tile<KEYS>& values) {
  const auto right = values.describe_transposed();
  pin(mixed);
  wgmma_begin();
#pragma unroll
  for (int k = 0; k < KEYS / 16; ++k)
    wgmma_registers(IN{}, mixed, weights[k], right + k * ROW_BYTES);
  wgmma_commit();
}

DEVICE void pack_weights(Weights& weights, const Scores& scores) {
#pragma unroll
  for (int k = 0; k < KEYS / 16; ++k) pack_operand<IN>(weights[k], scores + 2 * k);
}

#ifdef CODES
// A warp's codes go through shared memory, so that each lane then writes 16 neighbours.
DEVICE void write_codes(const Mixed& mixed, Tile<16>& staged, const Attention& a, int top) {
  constexpr int PIECES = HEAD / 16;
  const int lane = threadIdx.x % 32;
  const auto rows = reinterpret_cast<CODES(*)[HEAD + 16]>(staged.panels);
  const float* const gains = a.output_at(0).own_gains() + lane % 4 * 2;
#pragma unroll
  for (int n = 0; n < HEAD / 8; ++n) {
    const Floats<2> gain = load<2>(gains + 8 * n);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      store(&rows[lane / 4 + 8 * half][8 * n + lane % 4 * 2],
            Floats<2>{{mixed[n][2 * half] * gain.at[0], mixed[n][2 * half + 1] * gain.at[1]}});
  }
  __syncwarp();
#pragma unroll
  for (int first = 0; first < 16 * PIECES; first += 32) {
    const int row = (first + lane) / PIECES, column = (first + lane) % PIECES * 16;
    if (row < 16 && top + row < a.length)
      *reinterpret_cast<Chunk<16>*>(a.tensors[OUTPUT].at<CODES>(top + row) + column) =
          *reinterpret_cast<const Chunk<16>*>(&rows[row][column]);
  }
  __syncwarp();
}
#endif

// A warp's results go through shared memory, from where the copy engine writes whole rows.
DEVICE void write_results(const Mixed& mixed, Tile<16>& staged, const TensorMap& map,
                          const Rows& rows, int top) {
  const int lane = threadIdx.x % 32;
  await_tile_writes<0>();
  __syncwarp();
#pragma unroll
  for (int n = 0; n < HEAD / 16; ++n) {
    unsigned words[4];
    pack_operand<IN>(words, mixed + 2 * n);
    write_matrices(staged.swizzled(lane % 16, 16 * n + lane / 16 * 8), words);
  }
  publish_to_copy_engine();
  __syncwarp();
  if (is_first_lane())
#pragma unroll
    for (int i = 0; i < PANELS; ++i)
      write_rows(map, staged.panels[i], i * PANEL, top, rows.offset / 8);
  __syncwarp();
}

// One warpgroup's part of a task: the tiles from `begin` to `end`. The task's first is at `base`.
DEVICE void attend(const Task& task, int begin, int end, unsigned base, unsigned round, int warp,
                   Maps maps, Shared& shared) {
  const int group = warp / 4, top = task.top + 16 * warp, query = top + threadIdx.x % 32 / 4;
  const Span own[2] = {task.a.span(query), task.a.span(query + 8)};
  const void* queries = shared.queries[round % QUERY_STAGES].panels[0][64 * group];
  Softmax softmax;
  Mixed mixed = {};
  Weights weights;

  const auto start_mixing_of = [&](unsigned step) {
    softmax.rescale(mixed);
    shared.value_ring.await(step);
    start_mixing(mixed, weights, shared.values[step % STAGES]);
  };
  const auto finish_mixing_of = [&](unsigned step) {
    wgmma_await<0>();
    pin(mixed);
    shared.value_ring.release(step);
  };

  // Finds a tile's weights, while the tensor cores mix the values of the one before it. That is
  // awaited only after the next barrier, or the assembler would move the wait above the softmax.
  const auto weigh = [&](int tile, bool follows) {
    const unsigned step = base + tile;
    const int first = task.first_key + tile * KEYS;
    const Biases biases(task.a, shared.biases[step % STAGES], top, first);
    Scores scores;
    await_turn(group);
    start_scores(scores, queries, shared.keys[step % STAGES]);
    if (follows) start_mixing_of(step - 1);
    pass_turn(group);
    follows ? wgmma_await<1>() : wgmma_await<0>();
    pin(scores);
    softmax.weigh(scores, task.a, own, first, biases);
    shared.key_ring.release(step);
    pin(scores);
    const bool is_last = tile == end - 1;
    await_filled(is_last ? shared.value_ring.filled : shared.key_ring.filled, step + !is_last);
    if (follows) finish_mixing_of(step - 1);
    pack_weights(weights, scores);
  };

  shared.key_ring.await(base + begin);
  weigh(begin, false);
#pragma unroll 1
  for (int tile = begin + 1; tile < end; ++tile) weigh(tile, true);
  shared.query_ring.release(round);
  start_mixing_of(base + end - 1);
  finish_mixing_of(base + end - 1);

  softmax.normalise(mixed);
#ifdef CODES
  write_codes(mixed, shared.results[warp], task.a, top);
#else
  write_results(mixed, shared.results[warp], maps.output, task.a.tensors[OUTPUT], top);
#endif
}

DEVICE void consume(const Attention& whole, int tasks, int warp, Maps maps, Shared& shared) {
  const int group = warp / 4;
  if (group == GROUPS - 1) pass_turn(group);

  // Tiles that only other warpgroups need.
  const auto skip = [&](unsigned step, unsigned end) {
#pragma unroll 1
    for (; step != end; ++step) {
      shared.key_ring.await(step);
      await_turn(group);
      pass_turn(group);
      shared.key_ring.release(step);
      shared.value_ring.await(step);
      shared.value_ring.release(step);
    }
  };

  for (unsigned round = 0, step = 0; task_in(round) < tasks; ++round) {
    const Task task(whole, task_in(round));
    const int top = task.top + 64 * group;
    int begin = 0, end = task.tiles;
    if (GROUPS > 1 && HAS_SPANS) {
      const Span seen = task.seen_by(top, 64);
      begin = min(max(0, seen.start - task.first_key) / KEYS, end - 1);
      end = max(min((seen.end - task.first_key + KEYS - 1) / KEYS, end), begin + 1);
    }

    shared.query_ring.await(round);
    if (GROUPS == 1 || top < whole.length) {
      skip(step, step + begin);
      attend(task, begin, end, step, round, warp, maps, shared);
    } else {
      shared.query_ring.release(round);
      end = 0;
    }
    skip(step + end, step + task.tiles);
    step += task.tiles;
  }
  await_tile_writes<0>();
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    attention_wgmma(const __grid_constant__ TensorMap queries,
                    const __grid_constant__ TensorMap keys,
                    const __grid_constant__ TensorMap values,
                    const __grid_constant__ TensorMap output, const Attention a, int tasks) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const Maps maps = {queries, keys, values, output};
  const int warp = uniform(threadIdx.x / 32);
  if (warp == 1) prefetch(queries), prefetch(keys), prefetch(values), prefetch(output);
  if (warp == 0 && is_first_lane()) {
    shared.query_ring.init(), shared.key_ring.init(), shared.value_ring.init();
    publish_to_copy_engine();
  }
  __syncthreads();
  admit_successor();

  if (warp < 4 * GROUPS) {
    if constexpr (HANDS_OVER) grow_registers<CONSUMER_REGISTERS>();
    await_predecessor();
    consume(a, tasks, warp, maps, shared);
  } else {
    if constexpr (HANDS_OVER) shrink_registers<PRODUCER_REGISTERS>();
    await_predecessor();
    if (warp == 4 * GROUPS) produce(a, tasks, maps, shared);
  }
}
