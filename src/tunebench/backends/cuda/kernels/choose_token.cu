// Chooses each sequence's next token as ir/sampling.py does, appends it and moves the position on.
// So a decoder's steps can follow each other without the host. The grid is (sequences, 1, BLOCKS).
//
// THREADS   of a block
// BLOCKS    of the cluster that takes one sequence. More than one needs sm90
#include "functions.cuh"
#if BLOCKS > 1
#include "hopper.cuh"
#endif

// The threads of one sequence.
struct Team {
  static constexpr int SIZE = THREADS * BLOCKS;
  int turn = 0;

  static DEVICE int rank() { return blockIdx.z * THREADS + threadIdx.x; }

#if BLOCKS > 1
  static DEVICE void sync() { cluster_sync(); }

  // A block shows its part in one of two places, since another may still read the last one.
  template <auto F>
  DEVICE float combined(float x) {
    float* const shown = reinterpret_cast<float*>(dynamic_shared()) + THREADS / 32 + turn++ % 2;
    x = across<F, THREADS>(x);
    if (threadIdx.x == 0) *shown = x;
    sync();
    return across<F, BLOCKS>(*in_block(shown, threadIdx.x % BLOCKS));
  }
#else
  static DEVICE void sync() { __syncthreads(); }

  template <auto F>
  DEVICE float combined(float x) {
    return across<F, THREADS>(x);
  }
#endif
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
      float total = 0, above = high, below = low;
      each([&](int, float score) {
        if (score >= middle)
          total += weight(score), above = fminf(above, score);
        else
          below = fmaxf(below, score);
      });
      if (team.combined<fn::add>(total) >= wanted)
        low = team.combined<fn::minimum>(above);
      else
        high = team.combined<fn::maximum>(below);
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

  DEVICE Best of(Team& team) const {
    const float highest = team.combined<fn::maximum>(value);
    return {highest, int(team.combined<fn::minimum>(value == highest ? token : 1 << 24))};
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
  if (broken) likeliest.value = NOT_A_NUMBER;
  likeliest = likeliest.of(team);
  if (likeliest.value != likeliest.value) return -1;
  if (s.temperature == 0) return likeliest.token;

  const float peak = likeliest.value;
  const auto scaled = [&](float score) { return (score - peak) / s.temperature; };
  const auto mass = [&](float score) { return expf(scaled(score)); };
  lowest = team.combined<fn::minimum>(lowest);
  if (s.top_k) lowest = scores.cut(team, lowest, peak, s.top_k, [](float) { return 1.0f; });
  if (s.top_p < 1) {
    float total = 0;
    scores.each([&](int, float score) { total += score >= lowest ? mass(score) : 0; });
    lowest = scores.cut(team, lowest, peak, s.top_p * team.combined<fn::add>(total), mass);
  }
  Best drawn;
  scores.each([&](int token, float score) {
    if (score >= lowest) drawn.offer(token, scaled(score) + gumbel_noise(s.seed, position, token));
  });
  return drawn.of(team).token;
}

// logits, penalised: [batch, vocabulary], tokens: [batch, capacity], chosen: [capacity, batch]
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    choose_token(const float* logits, const Sampling* sampling, long long* tokens,
                 long long* positions, long long* chosen, float* penalised, int vocabulary,
                 int capacity) {
  await_predecessor();
  const int item = blockIdx.x, position = positions[item];
  const Sampling s = sampling[item];
  logits += item * vocabulary, penalised += item * vocabulary, tokens += item * capacity;

  Team team;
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
  team.sync();  // No block may end while another reads its shared memory.
  if (team.rank()) return;
  chosen[(position + 1 - s.prompt_length) * gridDim.x + item] = token;
  if (position + 1 < capacity) tokens[position + 1] = token;
  positions[item] = position + 1;
}
