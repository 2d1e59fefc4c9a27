// Looks tokens up, a thread for each vector. An id outside the vocabulary gives NaN.
#include "numbers.cuh"

// ids: [batch, length]. With `positions` [batch], each item has only the token at its position.
extern "C" __global__ void word_embedding(const long long* ids, const long long* positions, OUT* y,
                                          int count, const OUT* __restrict__ words, Divisor pieces,
                                          int length, int vocabulary) {
  await_predecessor();  // First, since the rest of a step reads its position without waiting.
  admit_successor();
  if (global_thread() >= count) return;
  int token = global_thread();
  const int piece = pieces.split(token);
  const long long id = ids[positions ? token * length + positions[token] : token];
  const bool known = id >= 0 && id < vocabulary;
  store(y + global_thread() * VECTOR,
        known ? load<VECTOR>(words + (id * pieces.value + piece) * VECTOR)
              : filled<VECTOR>(NOT_A_NUMBER));
}
