// Word plus position embedding, a warp for each token. An id outside the vocabulary gives NaN.
#include "numbers.cuh"

// ids: [batch, length]. With `padding_id` at -1, a token's position is its place in the sequence.
extern "C" __global__ void token_embedding(const long long* ids, OUT* y, int tokens,
                                           const OUT* __restrict__ words,
                                           const float* __restrict__ positions, int length,
                                           int width, int vocabulary, int padding_id) {
  begin_short_kernel();
  const int token = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (token >= tokens) return;
  const long long id = ids[token];

  int position = token % length;
  if (padding_id >= 0) {
    int real = 0;
    for (int back = lane; back <= position; back += 32) real += ids[token - back] != padding_id;
    position = padding_id + lanes_sum(real) * (id != padding_id);
  }

  const bool known = id >= 0 && id < vocabulary;
#pragma unroll 4
  for (int i = lane * VECTOR; i < width; i += 32 * VECTOR) {
    Floats<VECTOR> sum =
        known ? load<VECTOR>(words + id * width + i) : filled<VECTOR>(NOT_A_NUMBER);
    sum += load<VECTOR>(positions + position * width + i);
    store(y + token * width + i, sum);
  }
}
