// Chooses each sequence's next token as ir/sampling.py does, appends it and moves the position on.
// So a decoder's steps can follow each other without the host. The grid is (sequences, 1, BLOCKS).
//
// THREADS   of a block
// BLOCKS    of the cluster that takes one sequence. More than one needs sm90
#include "functions.cuh"
#if BLOCKS > 1
#include "hopper.cuh"
#endif

// What a pass over the scores finds. The highest keeps NaN.
struct Tally {
  float total = 0, lowest = INFINITE, highest = -INFINITE;

  DEVICE void add(const Tally& other) {
    total += other.total, lowest = fminf(lowest, other.lowest);
    highest = larger(highest, other.highest);
  }

  DEVICE Tally of_warp() const {
    return {lanes_sum(total), -lanes_max(-lowest), across<fn::maximum, 32>(highest)};
  }
};

// The threads of one sequence.
struct Team {
  static constexpr int SIZE = THREADS * BLOCKS, WARPS = SIZE / 32;
  int turn = 0;

  // Each warp shows its tally in one of two places, since another may still read the last one.
  struct Shared {
    Tally shown[2][WARPS];
#if BLOCKS > 1
    Barrier arrived[2];
#endif
  };
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());

  static DEVICE int rank() { return blockIdx.z * THREADS + threadIdx.x; }

#if BLOCKS > 1
  DEVICE Team() {
    if (threadIdx.x < 2) shared.arrived[threadIdx.x].init(1);
    share_barriers();
  }

  static DEVICE void sync() { cluster_sync(); }

  // Unlike `sync`, this leaves the scores in the L1 cache.
  DEVICE void show(const Tally& own, Tally& place) {
    Barrier& arrived = shared.arrived[turn % 2];
    if (const int block = threadIdx.x % 32; block < BLOCKS) {
      send(own.total, &place.total, arrived, block);
      send(own.lowest, &place.lowest, arrived, block);
      send(own.highest, &place.highest, arrived, block);
    }
    if (threadIdx.x == 0) arrived.arrive_expecting(WARPS * sizeof(Tally));
    arrived.await(turn / 2);
  }
#else
  static DEVICE void sync() { __syncthreads(); }

  DEVICE void show(const Tally& own, Tally& place) {
    if (threadIdx.x % 32 == 0) place = own;
    sync();
  }
#endif

  DEVICE Tally combined(const Tally& own) {
    Tally *const shown = shared.shown[turn % 2], all;
    show(own.of_warp(), shown[rank() / 32]);
    ++turn;
#pragma unroll
    for (int first = 0; first < WARPS; first += 32)
      if (const int warp = first + threadIdx.x % 32; warp < WARPS) all.add(shown[warp]);
    return all.of_warp();
  }
};

struct Sampling {
  unsigned long long seed;
  int prompt_length, top_k;
  float top_p, temperature, repetition_penalty;
};

struct Scores {
  const float* at;
  int count;

  template <typename Visit>
  DEVICE void each(Visit visit) const {
#pragma unroll 8
    for (int token = Team::rank(); token < count; token += Team::SIZE) visit(token, at[token]);
  }

  // The highest score such that those from it up weigh at least `wanted`. It bisects between two
  // scores, and moves each end on to the nearest score, so it takes few passes.
  template <typename Weight>
  DEVICE float cut(Team& team, float low, float high, float wanted, Weight weight) const {
    while (low < high) {
      const float halfway = low / 2 + high / 2, middle = halfway > low ? halfway : high;
      Tally own;  // Of the lowest score from the middle up, and the highest below it.
      each([&](int, float score) {
        if (score >= middle)
          own.total += weight(score), own.lowest = fminf(own.lowest, score);
        else
          own.highest = fmaxf(own.highest, score);
      });
      const Tally all = team.combined(own);
      all.total >= wanted ? low = all.lowest : high = all.highest;
    }
    return low;
  }
};

// The first token of the highest value that any thread has offered.
struct Best {
  float value = -INFINITE;
  int token = 0;

  DEVICE void offer(int own_token, float own_value) {
    if (own_value > value) value = own_value, token = own_token;
  }

  DEVICE int first_at(Team& team, float highest) const {
    return team.combined({0, value == highest ? token : INFINITE}).lowest;
  }
};

DEVICE float gumbel_noise(unsigned long long seed, unsigned long long position, int token) {
  unsigned long long bits = (token + (position << 32)) * 0x9E3779B97F4A7C15ull + seed;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
  return -logf(-log1pf(-(int(bits >> 41) + 0.5f) / (1 << 23)));
}

DEVICE int choose(Team& team, const Scores& scores, const Sampling& s, int position) {
  Best likeliest;
  float lowest = INFINITE;
  bool broken = false;
  scores.each([&](int token, float score) {
    likeliest.offer(token, score);
    lowest = fminf(lowest, score), broken |= !(fabsf(score) < INFINITE);
  });
  const Tally all = team.combined({0, lowest, broken ? NOT_A_NUMBER : likeliest.value});
  const float peak = all.highest;
  if (peak != peak) return -1;
  if (s.temperature == 0) return likeliest.first_at(team, peak);

  const auto scaled = [&](float score) { return (score - peak) / s.temperature; };
  const auto mass = [&](float score) { return expf(scaled(score)); };
  lowest = all.lowest;
  if (s.top_k) lowest = scores.cut(team, lowest, peak, s.top_k, [](float) { return 1.0f; });
  if (s.top_p < 1) {
    float total = 0;
    scores.each([&](int, float score) { total += score >= lowest ? mass(score) : 0; });
    lowest = scores.cut(team, lowest, peak, s.top_p * team.combined({total}).total, mass);
  }
  Best drawn;
  scores.each([&](int token, float score) {
    if (score >= lowest) drawn.offer(token, scaled(score) + gumbel_noise(s.seed, position, token));
  });
  return drawn.first_at(team, team.combined({0, 0, drawn.value}).highest);
}

// logits, penalised: [batch, vocabulary], tokens: [batch, capacity], chosen: [capacity, batch]
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    choose_token(const float* logits, const Sampling* sampling, long long* tokens,
                 long long* positions, long long* chosen, float* penalised, int vocabulary,
                 int capacity) {
  admit_successor();
  // Only the host and the step before write these, and a step's embedding waits for both.
  const int item = blockIdx.x, position = positions[item];
  const Sampling s = sampling[item];
  logits += item * vocabulary, penalised += item * vocabulary, tokens += item * capacity;

  Team team;
  await_predecessor();
  Scores scores = {logits, vocabulary};
  if (const float penalty = s.repetition_penalty; penalty != 1) {
    scores.each([&](int token, float score) { penalised[token] = score; });
    team.sync();
    for (int i = team.rank(); i <= position; i += team.SIZE)  // A repeat gets the same again.
      if (const long long seen = tokens[i]; seen >= 0)
        penalised[seen] = logits[seen] < 0 ? logits[seen] * penalty : logits[seen] / penalty;
    team.sync();
    scores.at = penalised;
  }

  const int token = choose(team, scores, s, position);
  if (team.rank()) return;
  chosen[(position + 1 - s.prompt_length) * gridDim.x + item] = token;
  if (position + 1 < capacity) tokens[position + 1] = token;
  positions[item] = position + 1;
}
