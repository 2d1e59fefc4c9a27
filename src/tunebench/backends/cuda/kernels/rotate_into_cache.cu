// The rotary embedding of a prompt. Queries go to a tensor of their own, and keys and values to the
// start of the cache.
#include "decoder.cuh"

// qkv: [batch, length, heads + 2 groups, head], turns: [length, head],
// queries: [batch, length, heads, head], cache: [batch, 2, groups, capacity, head]
extern "C" __global__ void rotate_into_cache(const IN* qkv, const float* __restrict__ turns,
                                             IN* queries, IN* cache, int count, Divisor pieces,
                                             Divisor slots, Divisor length, int heads,
                                             int capacity) {
  admit_successor();
  int item = min(int(global_thread()), count - 1);
  const int at = pieces.split(item) * VECTOR, slot = slots.split(item), token = length.split(item);
  const int head = pieces.value * VECTOR, cached = slots.value - heads;
  const Floats<VECTOR> turn = load<VECTOR>(turns + token * head + at);

  await_predecessor();
  if (global_thread() >= count) return;
  const Floats<VECTOR> x = load<VECTOR>(qkv + global_thread() * VECTOR);
  IN* const target = slot < heads
                         ? queries + ((item * length.value + token) * heads + slot) * head
                         : cache + ((item * cached + slot - heads) * capacity + token) * head;
  store(target + at, slot < heads + cached / 2 ? rotated(x, turn) : x);
}
