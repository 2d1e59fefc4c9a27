// The rotary embedding of a prompt. Queries go to a tensor of their own, and keys and values to the
// cache. That and `turns` are given from the prompt's first position on. With NORM, queries and
// keys are RMS-normed first.
#include "decoder.cuh"

// qkv: [batch, length, heads + 2 groups, head], turns: [length, head], gains: [2, head],
// queries: [batch, length, heads, head], cache: [batch, 2, groups, capacity, head]
extern "C" __global__ void rotate_into_cache(const IN* qkv, const float* __restrict__ turns,
                                             IN* queries, IN* cache, int count, Divisor pieces,
                                             Divisor slots, Divisor length, int heads,
                                             int capacity, const float* __restrict__ gains,
                                             float eps) {
  admit_successor();
  int item = min(int(global_thread()), count - 1);
  const int at = pieces.split(item) * VECTOR, slot = slots.split(item), token = length.split(item);
  const int head = pieces.value * VECTOR, cached = slots.value - heads;
  const Floats<VECTOR> turn = load<VECTOR>(turns + token * head + at);

  await_predecessor();
  if (global_thread() >= count) return;
  Floats<VECTOR> x = load<VECTOR>(qkv + global_thread() * VECTOR);
  const bool is_value = slot >= heads + cached / 2;
  if (NORM && !is_value) {
    float squares = 0;  // A head's threads may lie in two warps, so each reads all of it.
    for (int i = 0; i < head; i += VECTOR) {
      const Floats<VECTOR> piece = load<VECTOR>(qkv + global_thread() * VECTOR - at + i);
      squares += dot(piece, piece);
    }
    x = x * rsqrtf(squares / head + eps) * load<VECTOR>(gains + (slot >= heads) * head + at);
  }
  IN* const target = slot < heads
                         ? queries + ((item * length.value + token) * heads + slot) * head
                         : cache + ((item * cached + slot - heads) * capacity + token) * head;
  store(target + at, is_value ? x : rotated(x, turn));
}
