// Stands in for the real ptx.cuh, and for what NVRTC builds in, so that g++ can compile a kernel.
// Each CUDA thread is a fiber that runs until it meets a barrier. Blocks run one after another.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define DEVICE inline
#define __global__
#define __launch_bounds__(...)
#define __maxnreg__(COUNT)

struct Dim3 {
  unsigned x, y, z;
};
static Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
struct Copy {
  void* target;
  char bytes[16];
  int size;
};
struct Fiber {
  ucontext_t start;
  jmp_buf place;
  bool begun, done;
  std::vector<std::vector<Copy>> copies;  // Groups in flight. They land only when awaited.
};
struct Meeting {
  unsigned present, arrived, round;
};

constexpr int STACK = 128 << 10;
static std::vector<Fiber> fibers;
static jmp_buf scheduler;
static Meeting block, warps[32];
static char* shared;
static std::function<void()> body;
static char mail[1024][32];

// These jump, since swapcontext makes a system call each time.
[[gnu::noinline]] static void yield(Fiber& fiber) {
  if (!_setjmp(fiber.place)) _longjmp(scheduler, 1);
}
[[gnu::noinline]] static void resume(Fiber& fiber) {
  if (_setjmp(scheduler)) return;
  if (std::exchange(fiber.begun, true)) _longjmp(fiber.place, 1);
  setcontext(&fiber.start);
}

inline void meet(Meeting& meeting) {
  const unsigned round = meeting.round, self = threadIdx.x;
  ++meeting.arrived;
  while (meeting.round == round) {
    if (meeting.arrived == meeting.present)
      meeting = {meeting.present, 0, round + 1};
    else
      yield(fibers[self]);
  }
}

// Shows `value` to the warp while `read(lane)` is used.
template <typename T, typename Use>
void exchange(const T& value, Use use) {
  static_assert(sizeof(T) <= sizeof(mail[0]));
  const unsigned first = threadIdx.x / 32 * 32;
  memcpy(mail[threadIdx.x], &value, sizeof(T));
  meet(warps[first / 32]);
  use([&](int lane) {
    T other;
    memcpy(&other, mail[first + lane], sizeof(T));
    return other;
  });
  meet(warps[first / 32]);
}

inline void run_block(int shared_bytes, char* stacks) {
  memset(shared, 0xff, shared_bytes);
  block = {blockDim.x, 0, 0};
  for (Meeting& warp : warps) warp = {};
  for (unsigned t = 0; t < blockDim.x; ++t) {
    ++warps[t / 32].present;
    Fiber& fiber = fibers[t] = {.copies = {{}}};
    getcontext(&fiber.start);
    fiber.start.uc_stack = {stacks + t * STACK, 0, STACK};
    makecontext(
        &fiber.start,
        [] {
          body();
          fibers[threadIdx.x].done = true;
          --block.present, --warps[threadIdx.x / 32].present;
          _longjmp(scheduler, 1);
        },
        0);
  }
  while (block.present)
    for (unsigned t = 0; t < blockDim.x; ++t)
      if (!fibers[t].done) threadIdx = {t, 0, 0}, resume(fibers[t]);
}

// Returns whether the kernel stayed within its shared memory.
template <typename... Arguments>
bool launch(void (*kernel)(Arguments...), const unsigned* sizes, void** pointers) {
  gridDim = {sizes[0], sizes[1], sizes[2]}, blockDim = {sizes[3], 1, 1};
  body = [&] {
    [&]<size_t... I>(std::index_sequence<I...>) {
      kernel(*static_cast<Arguments*>(pointers[I])...);
    }(std::index_sequence_for<Arguments...>{});
  };
  constexpr int MARGIN = 64 << 10;
  shared = static_cast<char*>(aligned_alloc(1024, (sizes[4] / 1024 + 1) * 1024 + MARGIN));
  memset(shared + sizes[4], 0xff, MARGIN);
  char* stacks = static_cast<char*>(malloc(size_t(blockDim.x) * STACK));
  fibers.resize(blockDim.x);
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block(sizes[4], stacks);
  bool within = true;
  for (int i = 0; i < MARGIN; ++i) within &= shared[sizes[4] + i] == char(0xff);
  free(stacks), free(shared);
  return within;
}

inline void check_aligned(const void* pointer, int bytes) {
  if (reinterpret_cast<uintptr_t>(pointer) % bytes) fputs("misaligned access\n", stderr), abort();
}
}  // namespace emulator

template <typename To, typename From>
To reinterpret(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline float __uint_as_float(unsigned x) { return reinterpret<float>(x); }
inline unsigned __float_as_uint(float x) { return reinterpret<unsigned>(x); }
inline double __longlong_as_double(long long x) { return reinterpret<double>(x); }
inline long long __double_as_longlong(double x) { return reinterpret<long long>(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
  unsigned chosen = 0;
  for (int i = 0; i < 4; ++i)
    chosen |= ((uint64_t(high) << 32 | low) >> 8 * (choices >> 4 * i & 7) & 255) << 8 * i;
  return chosen;
}
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf
inline void __threadfence() {}
inline void __syncthreads() { emulator::meet(emulator::block); }
inline void __syncwarp() { emulator::meet(emulator::warps[threadIdx.x / 32]); }
inline unsigned atomicAdd(unsigned* at, unsigned x) { return std::exchange(*at, *at + x); }
inline unsigned atomicInc(unsigned* at, unsigned top) {
  return std::exchange(*at, *at >= top ? 0 : *at + 1);
}

inline bool __syncthreads_or(bool vote) {
  static bool any;
  __syncthreads(), any = false, __syncthreads(), any |= vote, __syncthreads();
  return any;
}

template <typename T>
T __shfl_xor_sync(unsigned, T value, int step) {
  emulator::exchange(value, [&](auto of) { value = of(threadIdx.x % 32 ^ step); });
  return value;
}

template <typename T>
T __shfl_sync(unsigned, T value, int lane) {
  emulator::exchange(value, [&](auto of) { value = of(lane); });
  return value;
}

struct Half {
  unsigned short bits;
};
struct BFloat16 {
  unsigned short bits;
};
struct Int8 {
  signed char code;
};
struct Uint8 {
  unsigned char code;
};
struct Fp8 {
  unsigned char code;
};
inline float widen(Half x) { return reinterpret<_Float16>(x); }
inline void narrow(Half& y, float x) { y = reinterpret<Half>(_Float16(x)); }
inline void narrow(BFloat16& y, float x) {
  const unsigned bits = __float_as_uint(x);
  y.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline float widen(Fp8 x) {
  const int exponent = x.code >> 3 & 15, digits = x.code & 7;
  const float size = exponent ? ldexpf(8 + digits, exponent - 10) : ldexpf(digits, -9);
  return (x.code & 127) == 127 ? NAN : x.code >> 7 ? -size : size;
}
inline unsigned code_of(Int8, float x) {
  return x != x ? 0 : int(rintf(fminf(fmaxf(x, -128), 127))) & 255;
}
inline unsigned code_of(Uint8, float x) { return rintf(fminf(fmaxf(x, 0), 255)); }
inline unsigned code_of(Fp8, float x) {
  const float size = fminf(fabsf(x), 448);
  const int exponent = ilogbf(fmaxf(size, 1.0f / 64));
  const int code = 8 * (exponent + 6) + int(rintf(ldexpf(size, 3 - exponent)));
  return x != x ? 127 : code | std::signbit(x) << 7;
}
template <typename T>
unsigned push_codes(T, unsigned word, float low, float high) {
  return word << 16 | code_of(T{}, high) << 8 | code_of(T{}, low);
}
inline unsigned round_to_tf32(unsigned bits) { return (bits + 0x1000) & ~0x1fffu; }

inline char* dynamic_shared() { return emulator::shared; }
inline void await_predecessor() {}
inline void admit_successor() {}
inline float quick_exp2(float x) { return exp2f(x); }
inline float quick_reciprocal(float x) { return 1 / x; }
inline void prefetch_line(const void*) {}

template <int BYTES>
struct alignas(BYTES) Chunk {
  unsigned words[BYTES / 4];
};

inline Chunk<16> load_once(const void* global) { return *static_cast<const Chunk<16>*>(global); }

template <int BYTES>
void copy_async(void* shared, const void* global, bool valid) {
  emulator::check_aligned(shared, BYTES), emulator::check_aligned(global, BYTES);
  emulator::Copy copy = {shared, {}, BYTES};
  if (valid) memcpy(copy.bytes, global, BYTES);
  memset(shared, 0xff, BYTES);
  emulator::fibers[threadIdx.x].copies.back().push_back(copy);
}

inline Chunk<16> load_streaming(const void* global) { return load_once(global); }

struct StreamingCopy {
  Chunk<16>* shared;

  explicit StreamingCopy(Chunk<16>* shared) : shared(shared) {}
  void operator()(int index, const void* global) const {
    copy_async<16>(shared + index, global, true);
  }
};

inline void commit_copies() { emulator::fibers[threadIdx.x].copies.emplace_back(); }

template <int PENDING>
void await_copies() {
  auto& groups = emulator::fibers[threadIdx.x].copies;
  for (; groups.size() > PENDING + 1; groups.erase(groups.begin()))
    for (const emulator::Copy& copy : groups.front()) memcpy(copy.target, copy.bytes, copy.size);
}

inline void load_matrices(unsigned (&r)[4], const void* row) {
  emulator::check_aligned(row, 16);
  emulator::exchange(static_cast<const unsigned*>(row), [&](auto of) {
    for (int m = 0, lane = threadIdx.x % 32; m < 4; ++m) r[m] = of(8 * m + lane / 4)[lane % 4];
  });
}

inline void load_matrices_transposed(unsigned (&r)[4], const void* row) {
  emulator::check_aligned(row, 16);
  emulator::exchange(static_cast<const unsigned short*>(row), [&](auto of) {
    for (int m = 0, lane = threadIdx.x % 32; m < 4; ++m)
      r[m] = of(8 * m + lane % 4 * 2)[lane / 4] | of(8 * m + lane % 4 * 2 + 1)[lane / 4] << 16;
  });
}

inline float dot(float, unsigned a, unsigned b) {
  return __uint_as_float(a & ~0x1fffu) * __uint_as_float(b & ~0x1fffu);
}
inline float dot(BFloat16, unsigned a, unsigned b) {
  return __uint_as_float(a << 16) * __uint_as_float(b << 16) +
         __uint_as_float(a & ~0xffffu) * __uint_as_float(b & ~0xffffu);
}
inline float dot(Half, unsigned a, unsigned b) {
  const auto part = [](unsigned x, int shift) {
    return widen(Half{static_cast<unsigned short>(x >> shift)});
  };
  return part(a, 0) * part(b, 0) + part(a, 16) * part(b, 16);
}

inline float dot(Fp8, unsigned a, unsigned b) {
  float sum = 0;
  for (int shift = 0; shift < 32; shift += 8)
    sum += widen(Fp8{uint8_t(a >> shift)}) * widen(Fp8{uint8_t(b >> shift)});
  return sum;
}
template <typename Integer>
int dot(Integer, unsigned a, unsigned b) {
  int sum = 0;
  for (int shift = 0; shift < 32; shift += 8)
    sum += decltype(Integer::code)(a >> shift) * int8_t(b >> shift);
  return sum;
}

template <typename T, typename Sum>
void mma(Sum (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  struct Operands {
    unsigned a[4], b[2];
  };
  emulator::exchange(Operands{{a[0], a[1], a[2], a[3]}, {b0, b1}}, [&](auto of) {
    for (int i = 0, lane = threadIdx.x % 32; i < 4; ++i)
      for (int k = 0; k < 8; ++k)
        d[i] += dot(T{}, of(lane / 4 * 4 + k % 4).a[i / 2 + k / 4 * 2],
                    of((lane % 4 * 2 + i % 2) * 4 + k % 4).b[k / 4]);
  });
}

template <typename T>
void short_mma(float (&d)[4], const unsigned (&a)[2], unsigned b) {
  mma<T>(d, {a[0], a[1], 0, 0}, b, 0);
}
