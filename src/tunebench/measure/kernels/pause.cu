// Waits, and touches no memory.
extern "C" __global__ void pause(int cycles) {
  const long long start = clock64();
  while (clock64() - start < cycles) {}
}
