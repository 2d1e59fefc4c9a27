// Hopper's own instructions: clusters, transaction barriers, the tensor copy engine and wgmma.
#pragma once
#include "ptx.cuh"

struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.release;\nbarrier.cluster.wait.acquire;" ::: "memory");
}

// Lets the blocks of a cluster use each other's new barriers. It is cheaper than `cluster_sync`.
DEVICE void share_barriers() {
  asm volatile(
      "fence.mbarrier_init.release.cluster;\n"
      "barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::
          : "memory");
}

// True in one lane of the warp. Unlike a test of the lane's number, it tells the compiler so.
DEVICE bool is_first_lane() {
  int elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.b32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected;
}

// The reverse of `load_matrices`.
DEVICE void write_matrices(void* row, const unsigned (&r)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
      : "memory");
}

// Sets the registers of each thread of a warpgroup. More are to be had once others have fewer.
template <int COUNT>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// The same place in the shared memory of another block of the cluster.
template <typename T>
DEVICE const T* in_block(const T* local, int rank) {
  const T* remote;
  asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(local), "r"(rank));
  return remote;
}

// A barrier in shared memory that counts arrivals and copied bytes, in alternating phases.
struct Barrier {
  unsigned long long state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals));
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // At the same barrier in block `rank` of the cluster.
  DEVICE void arrive_in_block(int rank) {
    asm volatile(
        "{\n.reg .b32 remote;\nmapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote];\n}" ::"r"(shared_address(this)),
        "r"(rank)
        : "memory");
  }

  DEVICE void arrive_expecting(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  // Waits for the end of the phase with this number.
  DEVICE void await(int phase) {
    asm volatile(
        "{\n.reg .pred done;\nAGAIN:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra AGAIN;\n}" ::"r"(shared_address(this)),
        "r"(phase & 1)
        : "memory");
  }
};

// Stores to the same place in block `rank` of the cluster, whose barrier `done` counts the bytes.
DEVICE void send(float value, float* local, Barrier& done, int rank) {
  asm volatile(
      "{\n.reg .b32 target, barrier;\n"
      "mapa.shared::cluster.u32 target, %0, %3;\n"
      "mapa.shared::cluster.u32 barrier, %2, %3;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [target], %1, "
      "[barrier];\n}" ::"r"(shared_address(local)),
      "f"(value), "r"(shared_address(&done)), "r"(rank)
      : "memory");
}

#define BULK_COPY(RANK, MODE) \
  "cp.async.bulk.tensor." RANK ".shared::cluster.global" MODE ".mbarrier::complete_tx::bytes "
#define BULK_OPERANDS "r"(shared_address(target)), "l"(&map), "r"(shared_address(&done))

DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

DEVICE void copy_tile(void* target, const TensorMap& map, Barrier& done, int column, int row) {
  asm volatile(BULK_COPY("2d", "") "[%0], [%1, {%3, %4}], [%2];" ::BULK_OPERANDS, "r"(column),
               "r"(row)
               : "memory");
}

struct Position {
  int channel, column, row, item;
};

DEVICE void copy_tile(void* target, const TensorMap& map, Barrier& done, Position at) {
  asm volatile(BULK_COPY("4d", "") "[%0], [%1, {%3, %4, %5, %6}], [%2];" ::BULK_OPERANDS,
               "r"(at.channel), "r"(at.column), "r"(at.row), "r"(at.item)
               : "memory");
}

// `at` is the corner of the first output's window, and the tap is counted from there.
DEVICE void copy_im2col(void* target, const TensorMap& map, Barrier& done, Position at,
                        unsigned short tap_column, unsigned short tap_row) {
  asm volatile(
      BULK_COPY("4d", ".im2col") "[%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::BULK_OPERANDS,
      "r"(at.channel), "r"(at.column), "r"(at.row), "r"(at.item), "h"(tap_column), "h"(tap_row)
      : "memory");
}

// These copy to the same place in both blocks of a cluster of two, and count at both barriers.
#define MULTICAST(RANK, MODE)                                 \
  "cp.async.bulk.tensor." RANK ".shared::cluster.global" MODE \
  ".mbarrier::complete_tx::bytes.multicast::cluster "
constexpr unsigned short BOTH_BLOCKS = 0b11;

DEVICE void multicast_tile(void* target, const TensorMap& map, Barrier& done, int column, int row) {
  asm volatile(MULTICAST("2d", "") "[%0], [%1, {%3, %4}], [%2], %5;" ::BULK_OPERANDS, "r"(column),
               "r"(row), "h"(BOTH_BLOCKS)
               : "memory");
}

DEVICE void multicast_im2col(void* target, const TensorMap& map, Barrier& done, Position at,
                             unsigned short tap_column, unsigned short tap_row) {
  asm volatile(
      MULTICAST("4d",
                ".im2col") "[%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8}, %9;" ::BULK_OPERANDS,
      "r"(at.channel), "r"(at.column), "r"(at.row), "r"(at.item), "h"(tap_column), "h"(tap_row),
      "h"(BOTH_BLOCKS)
      : "memory");
}

// Each thread that wrote to shared memory calls this before the copy engine may read it.
DEVICE void publish_to_copy_engine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Starts to copy a box out of shared memory. What lies outside the tensor is dropped.
DEVICE void write_tile(const TensorMap& map, const void* source, int column, int row) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(shared_address(source)), "r"(column), "r"(row)
      : "memory");
}

// Waits until at most PENDING of this thread's `write_tile`s still read their source.
template <int PENDING>
DEVICE void await_tile_writes() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Describes to wgmma an operand with rows of ROW_BYTES, in groups of 8 rows. Adding n to the
// descriptor moves it by 16 n bytes. Rows of 16 bytes have no swizzle, and since wgmma reads 32,
// each runs on into the next.
template <int ROW_BYTES = 128>
DEVICE unsigned long long describe(const void* tile, int group_bytes = 8 * ROW_BYTES) {
  static_assert(ROW_BYTES == 128 || ROW_BYTES == 64 || ROW_BYTES == 32 || ROW_BYTES == 16);
  constexpr unsigned long long swizzle = ROW_BYTES == 16 ? 0 : 3 - ROW_BYTES / 64;
  const unsigned long long pitch = group_bytes / 16;
  return (shared_address(tile) & 0x3ffff) / 16 | 1 << 16 | pitch << 32 | swizzle << 62;
}

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wgmma_await() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from using accumulators on the wrong side of a wait.
template <int N>
DEVICE void pin(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

template <int N>
DEVICE void pin(int (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(d[i])::"memory");
}

// d[64 x N] += a[64 x 32 bytes] * b[N x 32 bytes]^T, by four warps. Each thread holds N / 2 sums,
// laid out as N / 8 results of `mma`. The first argument only chooses the element type. Without
// `adding`, what d held is ignored.
#define REGISTERS_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define REGISTERS_64 \
  REGISTERS_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define REGISTERS_96 \
  REGISTERS_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define REGISTERS_128 \
  REGISTERS_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define REGISTERS_160 \
  REGISTERS_128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define REGISTERS_192 \
  REGISTERS_160 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define REGISTERS_224                            \
  REGISTERS_192                                  \
  ", %96, %97, %98, %99, %100, %101, %102, %103" \
  ", %104, %105, %106, %107, %108, %109, %110, %111"
#define REGISTERS_256                                \
  REGISTERS_224                                      \
  ", %112, %113, %114, %115, %116, %117, %118, %119" \
  ", %120, %121, %122, %123, %124, %125, %126, %127"
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define SUMS_32 SIXTEEN(0)
#define SUMS_64 SUMS_32, SIXTEEN(16)
#define SUMS_96 SUMS_64, SIXTEEN(32)
#define SUMS_128 SUMS_96, SIXTEEN(48)
#define SUMS_160 SUMS_128, SIXTEEN(64)
#define SUMS_192 SUMS_160, SIXTEEN(80)
#define SUMS_224 SUMS_192, SIXTEEN(96)
#define SUMS_256 SUMS_224, SIXTEEN(112)

#define DEFINE_WGMMA(T, SUM, N, DESCRIPTORS, ADDING, TYPES, OPTIONS)               \
  DEVICE void wgmma(T, SUM(&d)[N / 2], unsigned long long a, unsigned long long b, \
                    bool adding = true) {                                          \
    asm volatile("{\n.reg .pred adding;\nsetp.ne.b32 adding, " ADDING              \
                 ", 0;\n"                                                          \
                 "wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" REGISTERS_##N   \
                 "}, " DESCRIPTORS ", adding" OPTIONS ";\n}"                       \
                 : SUMS_##N                                                        \
                 : "l"(a), "l"(b), "r"(int(adding)));                              \
  }
#define AT_EVERY_WIDTH(DEFINE)      \
  DEFINE(32, "%16, %17", "%18")     \
  DEFINE(64, "%32, %33", "%34")     \
  DEFINE(96, "%48, %49", "%50")     \
  DEFINE(128, "%64, %65", "%66")    \
  DEFINE(192, "%96, %97", "%98")    \
  DEFINE(256, "%128, %129", "%130")

// The integers of b are signed, whichever those of a are.
#define FOUR(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define INTEGER_WGMMAS(N, DESCRIPTORS, ADDING)                         \
  DEFINE_WGMMA(Int8, int, N, DESCRIPTORS, ADDING, "k32.s32.s8.s8", "") \
  DEFINE_WGMMA(Uint8, int, N, DESCRIPTORS, ADDING, "k32.s32.u8.s8", "")
AT_EVERY_WIDTH(INTEGER_WGMMAS)
#undef FOUR

#define FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define FLOAT_WGMMAS(N, DESCRIPTORS, ADDING)                                                 \
  DEFINE_WGMMA(Half, float, N, DESCRIPTORS, ADDING, "k16.f32.f16.f16", ", 1, 1, 0, 0")       \
  DEFINE_WGMMA(BFloat16, float, N, DESCRIPTORS, ADDING, "k16.f32.bf16.bf16", ", 1, 1, 0, 0") \
  DEFINE_WGMMA(float, float, N, DESCRIPTORS, ADDING, "k8.f32.tf32.tf32", ", 1, 1")           \
  DEFINE_WGMMA(Fp8, float, N, DESCRIPTORS, ADDING, "k32.f32.e4m3.e4m3", ", 1, 1")
AT_EVERY_WIDTH(FLOAT_WGMMAS)

// d += a * b^T over a depth of 128 bytes, and waits for it. The tensor cores keep only some 14 bits
// of a sum of fp8 products, so they start each such part anew, and it is added here in fp32.
template <typename T, typename Sum, int N>
DEVICE void promoted_wgmma(T, Sum (&d)[N], unsigned long long a, unsigned long long b) {
  Sum part[N];
  wgmma_begin();
#pragma unroll
  for (int byte = 0; byte < 128; byte += 32)
    wgmma(T{}, part, a + byte / 16, b + byte / 16, byte > 0);
  wgmma_commit();
  wgmma_await<0>();
  pin(part);
#pragma unroll
  for (int i = 0; i < N; ++i) d[i] += part[i];
}
