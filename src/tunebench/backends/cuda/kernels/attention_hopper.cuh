// The instructions of Hopper that attention needs beside those of hopper.cuh.
#pragma once
#include "hopper.cuh"

// A number that all lanes of a warp agree on. Knowing that, the compiler keeps what follows from it
// in the uniform registers, from which wgmma and the copy engine take their operands.
DEVICE int uniform(int x) { return __shfl_sync(0xffffffffu, x, 0); }

// One arrival for a whole warp, with no branch.
DEVICE void arrive_as_warp(Barrier& barrier) {
  asm volatile(
      "{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\n@p mbarrier.arrive.shared::cta.b64 _, "
      "[%0];\n}" ::"r"(shared_address(&barrier))
      : "memory");
}

// As `Barrier::init`, which has a slow fence. One `publish_to_copy_engine` serves for many of
// these.
DEVICE void set_up(Barrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(arrivals)
               : "memory");
}

// Copies a box of a `row_map`. `origin` is where its head starts, in units of 16 bytes.
DEVICE void copy_rows(void* target, const TensorMap& map, Barrier& done, int column, int row,
                      int origin) {
  asm volatile(BULK_COPY("3d", "") "[%0], [%1, {%3, %4, %5}], [%2];" ::BULK_OPERANDS, "r"(column),
               "r"(row), "r"(origin)
               : "memory");
}

// The other way, as `write_tile`.
DEVICE void write_rows(const TensorMap& map, const void* source, int column, int row, int origin) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(shared_address(source)), "r"(column), "r"(row), "r"(origin)
      : "memory");
}

// The two sides of a numbered barrier at which one warpgroup waits for another.
DEVICE void await_signal(int number) { asm volatile("bar.sync %0, 256;" ::"r"(number) : "memory"); }
DEVICE void signal(int number) { asm volatile("bar.arrive %0, 256;" ::"r"(number) : "memory"); }

template <int N>
DEVICE void pin(float (&d)[N][4]) {
#pragma unroll
  for (auto& each : d) pin(each);
}

// Two forms of wgmma, whose results are those of N / 8 `mma`. The first argument only chooses the
// element type.
//
// wgmma_shared      d[64 x N] = a[64 x 16] * b[N x 16]^T, plus d if it is to ADD
// wgmma_registers   d[64 x N] += a[64 x 16] * b[16 x N], where `a` is laid out as for `mma`
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_48 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_64 NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_80 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_96 NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_112 NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_128 NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define RESULTS(n) "+f"(d[n][0]), "+f"(d[n][1]), "+f"(d[n][2]), "+f"(d[n][3])
#define RESULTS_16 RESULTS(0), RESULTS(1)
#define RESULTS_32 RESULTS_16, RESULTS(2), RESULTS(3)
#define RESULTS_48 RESULTS_32, RESULTS(4), RESULTS(5)
#define RESULTS_64 RESULTS_48, RESULTS(6), RESULTS(7)
#define RESULTS_80 RESULTS_64, RESULTS(8), RESULTS(9)
#define RESULTS_96 RESULTS_80, RESULTS(10), RESULTS(11)
#define RESULTS_112 RESULTS_96, RESULTS(12), RESULTS(13)
#define RESULTS_128 RESULTS_112, RESULTS(14), RESULTS(15)

// A to E are the numbers of the operands that follow the results.
#define WGMMA_OF(N, TYPE) \
  "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" NAMES_##N "}, "
#define DEFINE_FORMS(T, TYPE, N, A, B, C, D, E)                                                   \
  template <bool ADD>                                                                             \
  DEVICE void wgmma_shared(T, float (&d)[N / 8][4], unsigned long long a, unsigned long long b) { \
    asm volatile(WGMMA_OF(N, TYPE) "%" #A ", %" #B ", %" #C ", 1, 1, 0, 0;"                       \
                 : RESULTS_##N                                                                    \
                 : "l"(a), "l"(b), "n"(int(ADD)));                                                \
  }                                                                                               \
  DEVICE void wgmma_registers(T, float (&d)[N / 8][4], const unsigned (&a)[4],                    \
                              unsigned long long b) {                                             \
    asm volatile(WGMMA_OF(N, TYPE) "{%" #A ", %" #B ", %" #C ", %" #D "}, %" #E ", 1, 1, 1, 1;"   \
                 : RESULTS_##N                                                                    \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                           \
  }
#define DEFINE_WIDTH(...)                \
  DEFINE_FORMS(Half, "f16", __VA_ARGS__) \
  DEFINE_FORMS(BFloat16, "bf16", __VA_ARGS__)
DEFINE_WIDTH(16, 8, 9, 10, 11, 12)
DEFINE_WIDTH(32, 16, 17, 18, 19, 20)
DEFINE_WIDTH(48, 24, 25, 26, 27, 28)
DEFINE_WIDTH(64, 32, 33, 34, 35, 36)
DEFINE_WIDTH(80, 40, 41, 42, 43, 44)
DEFINE_WIDTH(96, 48, 49, 50, 51, 52)
DEFINE_WIDTH(112, 56, 57, 58, 59, 60)
DEFINE_WIDTH(128, 64, 65, 66, 67, 68)
