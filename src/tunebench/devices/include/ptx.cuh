// The inline assembly that every tier shares. Kernels include no CUDA header, so they compile fast.
#pragma once

#define DEVICE __device__ __forceinline__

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
struct Fp8 {  // E4M3
  unsigned char code;
};

DEVICE float widen(Half x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}

DEVICE void narrow(Half& y, float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); }

#if TIER >= 80
DEVICE void narrow(BFloat16& y, float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); }

DEVICE unsigned round_to_tf32(unsigned bits) {
  unsigned rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
  return rounded;
}
#endif

// Moves `word` up by two bytes, and puts the codes of two values below it.
#define DEFINE_PUSH_CODES(T, TYPE)                                                       \
  DEVICE unsigned push_codes(T, unsigned word, float low, float high) {                  \
    asm("{\n.reg .s32 low, high;\ncvt.rni.s32.f32 low, %1;\ncvt.rni.s32.f32 high, %2;\n" \
        "cvt.pack.sat." TYPE ".s32.b32 %0, high, low, %0;\n}"                            \
        : "+r"(word)                                                                     \
        : "f"(low), "f"(high));                                                          \
    return word;                                                                         \
  }
DEFINE_PUSH_CODES(Int8, "s8")
DEFINE_PUSH_CODES(Uint8, "u8")

// These two, and fp8's `mma`, assemble from sm89 on.
DEVICE unsigned push_codes(Fp8, unsigned word, float low, float high) {
  unsigned short both;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(both) : "f"(high), "f"(low));
  return __byte_perm(both, word, 0x5410);
}

DEVICE float widen(Fp8 x) {
  unsigned both;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(both) : "h"(static_cast<unsigned short>(x.code)));
  return widen(Half{static_cast<unsigned short>(both)});
}

// One instruction each, good to two units in the last place. Tiny results become zero.
DEVICE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE char* dynamic_shared() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

DEVICE unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// From sm90 on, a kernel starts while its predecessor ends. It may read weights at once, but must
// wait before it touches an activation. Pointers to activations are never const __restrict__,
// which would let the compiler move their loads above the wait.
DEVICE void await_predecessor() {
#if TIER >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void admit_successor() {
#if TIER >= 90
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <int BYTES>
struct alignas(BYTES) Chunk {
  unsigned words[BYTES / 4];
};

// For what is read once. It leaves the L1 cache to the rest.
DEVICE Chunk<16> load_once(const void* global) {
  Chunk<16> c;
  asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(c.words[0]), "=r"(c.words[1]), "=r"(c.words[2]), "=r"(c.words[3])
               : "l"(global));
  return c;
}

// Copies BYTES from global to shared memory, or zeros where the source is not `valid`.
template <int BYTES>
DEVICE void copy_async(void* shared, const void* global, bool valid) {
#if TIER >= 80
  const unsigned target = shared_address(shared), size = valid ? BYTES : 0;
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(global),
                 "r"(size));
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(global),
                 "n"(BYTES), "r"(size));
#else
  Chunk<BYTES> chunk = {};
  if (valid) chunk = *static_cast<const Chunk<BYTES>*>(global);
  *static_cast<Chunk<BYTES>*>(shared) = chunk;
#endif
}

#if TIER >= 80
DEVICE unsigned long long evict_first() {
  unsigned long long policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// As `load_once`, and L2 evicts it first.
DEVICE Chunk<16> load_streaming(const void* global) {
  Chunk<16> c;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(c.words[0]), "=r"(c.words[1]), "=r"(c.words[2]), "=r"(c.words[3])
               : "l"(global), "l"(evict_first()));
  return c;
}

// As `copy_async<16>`, and L2 evicts the source first. All lanes of a warp make it together.
struct StreamingCopy {
  unsigned start;

  // The shuffle hides what the lanes' addresses have in common. Where ptxas 13.0 finds such a part,
  // it drops the policy, and the copy is an illegal instruction.
  DEVICE explicit StreamingCopy(Chunk<16>* shared)
      : start(__shfl_sync(0xffffffffu, shared_address(shared), threadIdx.x % 32)) {}

  // To `shared[index]`.
  DEVICE void operator()(int index, const void* global) const {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;"
                 :
                 : "r"(start + 16 * index), "l"(global), "l"(evict_first())
                 : "memory");
  }
};
#endif

DEVICE void commit_copies() {
#if TIER >= 80
  asm volatile("cp.async.commit_group;");
#endif
}

// Waits until at most PENDING committed groups are still in flight.
template <int PENDING>
DEVICE void await_copies() {
#if TIER >= 80
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// Loads four matrices of 8 rows by 16 bytes. Lane l names row l % 8 of matrix l / 8.
DEVICE void load_matrices(unsigned (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(row)));
}

DEVICE void load_matrices_transposed(unsigned (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(row)));
}

// d[16 x 8] += a[16 x 32 bytes] * b[8 x 32 bytes]^T on the tensor cores. For float that is tf32.
template <typename T>
DEVICE void mma(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1);

#if TIER >= 80
#define DEFINE_MMA(T, SHAPE, TYPE)                                                      \
  template <>                                                                           \
  DEVICE void mma<T>(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { \
    asm("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE                         \
        ".f32 "                                                                         \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"               \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                \
  }
DEFINE_MMA(Half, "m16n8k16", "f16")
DEFINE_MMA(BFloat16, "m16n8k16", "bf16")
DEFINE_MMA(float, "m16n8k8", "tf32")
#else
template <>
DEVICE void mma<Half>(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#pragma unroll
  for (int half = 0; half < 2; ++half)  // sm75 has only the shorter instruction.
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
}
#endif

// The tensor cores keep too few digits of a sum of fp8 products, so each is added here.
template <>
DEVICE void mma<Fp8>(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  float part[4];
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %10, %10, %10};"
      : "=f"(part[0]), "=f"(part[1]), "=f"(part[2]), "=f"(part[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "f"(0.0f));
#pragma unroll
  for (int i = 0; i < 4; ++i) d[i] += part[i];
}

// For integers. Those of b are signed, whichever those of a are.
template <typename T>
DEVICE void mma(int (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1);

#if TIER >= 80
#define INTEGER_MMA(TYPE)                                               \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." TYPE                     \
      ".s8.s32 "                                                        \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#else  // sm75 has only a quarter of that instruction.
#define INTEGER_MMA(TYPE)                                                                      \
  _Pragma("unroll") for (int i = 0; i < 4; ++i) asm(                                           \
      "mma.sync.aligned.m8n8k16.row.col.s32." TYPE ".s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};" : \
      "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1]) : "r"(a[i]), "r"(i / 2 ? b1 : b0))
#endif

template <>
DEVICE void mma<Int8>(int (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  INTEGER_MMA("s8");
}

template <>
DEVICE void mma<Uint8>(int (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  INTEGER_MMA("u8");
}

// As `mma`, over a depth of 16 bytes, for the 16-bit types.
template <typename T>
DEVICE void short_mma(float (&d)[4], const unsigned (&a)[2], unsigned b);

#define DEFINE_SHORT_MMA(T, TYPE)                                               \
  template <>                                                                   \
  DEVICE void short_mma<T>(float (&d)[4], const unsigned (&a)[2], unsigned b) { \
    asm("mma.sync.aligned.m16n8k8.row.col.f32." TYPE "." TYPE                   \
        ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"              \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                        \
        : "r"(a[0]), "r"(a[1]), "r"(b));                                        \
  }
DEFINE_SHORT_MMA(Half, "f16")
#if TIER >= 80
DEFINE_SHORT_MMA(BFloat16, "bf16")
#endif

DEVICE void prefetch_line(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}
