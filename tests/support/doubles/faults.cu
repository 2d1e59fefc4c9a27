// Kernels that misbehave for real.

extern "C" __global__ void illegal_access(volatile int* null) { null[threadIdx.x] = 1; }

// Bounded, so that even a worker that is not killed frees the card in the end.
extern "C" __global__ void spin(int kilocycles) {
  const long long start = clock64();
  while (clock64() - start < 1000ll * kilocycles) {}
}

extern "C" __global__ void clear(char* target, int count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) target[i] = 0;
}

extern "C" __global__ void copy(char* target, const char* source, int count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) target[i] = source[i];
}

// Reads what another warp writes, with no barrier between them.
extern "C" __global__ void race(int* y) {
  __shared__ int values[64];
  values[threadIdx.x] = threadIdx.x;
  y[threadIdx.x] = values[63 - threadIdx.x];
}
