// A hash of a buffer that depends on each value and its place, added to `total`.
// Reading a buffer larger than the L2 cache with it also evicts everything else.
#include "numbers.cuh"

// The buffer is `head` bytes up to the 16-byte grid, `count` whole chunks, and `tail` bytes.
extern "C" __global__ void checksum(const unsigned char* bytes, int head, int count, int tail,
                                    unsigned* total) {
  const auto* chunks = reinterpret_cast<const Chunk<16>*>(bytes + head);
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
  if (const unsigned i = global_thread(); i < head + tail)
    hash += bytes[i < head ? i : i + 16ull * count] * (2 * i + 1);
  hash = lanes_sum(hash);
  if (threadIdx.x % 32 == 0) atomicAdd(total, hash);
}
