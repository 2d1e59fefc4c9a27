// Pools the tokens of each sequence by MODE. A warp shares the tokens of VECTOR columns.
#include "functions.cuh"

enum class Mode { first, last, maximum, mean, sum_over_root, weighted_mean };
constexpr Mode POOL = Mode::MODE;

// x: [batch, length, vectors * VECTOR]. An item is one sequence with a `mask` [length], or else
// several with `spans` [sequences, 2]. `places` [length] may stand in for the tokens' numbers.
extern "C" __global__ void pool_tokens(const IN* x, const long long* mask, const long long* spans,
                                       const long long* places, OUT* y, int outputs, int length,
                                       int sequences, Divisor vectors) {
  begin_short_kernel();
  const int output = global_thread() / 32, lane = threadIdx.x % 32;
  if (output >= outputs) return;
  int sequence = output;
  const int vector = vectors.split(sequence), base = sequence / sequences * length;

  int start = length, end = 0;
  if (mask) {
    for (int token = lane; token < length; token += 32)
      if (mask[base + token]) start = min(start, token), end = token + 1;
    start = int(-lanes_max(-float(start))), end = int(lanes_max(float(end)));
  } else {
    start = int(spans[2 * sequence]), end = int(spans[2 * sequence + 1]);
  }
  if (POOL == Mode::first) end = min(end, start + 1);
  if (POOL == Mode::last) start = max(start, end - 1);

  Floats<VECTOR> total = filled<VECTOR>(POOL == Mode::maximum ? -INFINITE : 0.0f);
  float weights = 0;
  for (int token = start + lane; token < end; token += 32) {
    if (mask && !mask[base + token]) continue;
    float weight = 1;
    if (POOL == Mode::weighted_mean)
      weight += places ? int(places[base + token] - places[base + start]) : token - start;
    weights += weight;
    const auto values = load<VECTOR>(x + ((base + token) * vectors.value + vector) * VECTOR);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i)
      total.at[i] = POOL == Mode::maximum ? larger(total.at[i], values.at[i])
                                          : total.at[i] + weight * values.at[i];
  }

  weights = lanes_sum(weights);
  const float divisor = POOL == Mode::sum_over_root ? sqrtf(weights) : weights;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i)
    total.at[i] = POOL == Mode::maximum ? across<fn::maximum, 32>(total.at[i])
                                        : lanes_sum(total.at[i]) / divisor;
  if (lane == 0) store(y + output * VECTOR, weights > 0 ? total : filled<VECTOR>(NOT_A_NUMBER));
}
