// A hash of a buffer that depends on each value and its place, added to `total`.
// Reading a buffer larger than the L2 cache with it also evicts everything else.
#include "numbers.cuh"

extern "C" __global__ void checksum(const Chunk<16>* chunks, int count, int tail_bytes, unsigned* total) {
  unsigned hash = 0;
#pragma unroll 4
  for (unsigned i = global_thread(); i < count; i += gridDim.x * blockDim.x) {
    const Chunk<16> chunk = chunks[i];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const unsigned mixed = (chunk.words[j] + 4 * i + j) * 0x9e3779b1u;
      hash += (mixed ^ mixed >> 15) * 0x85ebca6bu;
    }
  }
  if (global_thread() < tail_bytes)
    hash += reinterpret_cast<const unsigned char*>(chunks + count)[global_thread()] * (2 * global_thread() + 1);
  hash = lanes_sum(hash);
  if (threadIdx.x % 32 == 0) atomicAdd(total, hash);
}
