// The instructions that only sm_90a has: clusters, the tensor copy engine and wide mmas.
#pragma once
#include "hardware.cuh"

// The blocks of a cluster can read each other's shared memory.

// A barrier that orders shared memory only, which spares it a wait for global writes.
DEVICE void sync_cluster() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1208
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#else
    asm volatile(
        "fence.release.sync_restrict::shared::cta.cluster;"
        "barrier.cluster.arrive.relaxed;"
        "barrier.cluster.wait;"
        ::: "memory");
#endif
}

// The address in block `rank` of the cluster of what lies at `shared` in this one.
template <class T>
DEVICE const T* in_block(const T* shared, int rank) {
    asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
    return shared;
}

// A matrix as the driver has described it for the copy engine; see Device.tensor_map.
struct alignas(64) TensorMap {
    UInt64 opaque[16];
    DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }
};

// Tells when the copies that one thread started have arrived, or else a number of threads.
struct Arrival {
    UInt64 state;

    DEVICE void create(int threads = 1) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
                     ::"r"(address_of(this)), "r"(threads) : "memory");
    }

    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address_of(this)) : "memory");
    }

    DEVICE void expect(unsigned bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     ::"r"(address_of(this)), "r"(bytes) : "memory");
    }

    // One box of the matrix, into a Tile. What lies outside becomes 0, and floats round to TF32.
    DEVICE void copy(void* tile, const TensorMap& from, int row, int column) {
        asm volatile(
            "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
            " [%0], [%1, {%2, %3}], [%4];"
            ::"r"(address_of(tile)), "l"(&from), "r"(column), "r"(row), "r"(address_of(this))
            : "memory");
    }

    // `round` counts from 0 the times that all have arrived.
    DEVICE void wait(unsigned round) {
        for (int arrived = 0; !arrived;)
            asm volatile(
                "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                : "=r"(arrived) : "r"(address_of(this)), "r"(round % 2) : "memory");
    }
};

// A wide mma is c += a * b^T for four warps, each with 16 rows of c. It runs in the background,
// and reads 32 bytes from each row of two Tiles whose rows are 128 bytes long.

DEVICE void begin_wide_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void close_wide_mma_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

#define FOUR(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define EIGHT(n) FOUR(n), FOUR(n + 1), FOUR(n + 2), FOUR(n + 3), FOUR(n + 4), FOUR(n + 5), FOUR(n + 6), FOUR(n + 7)
#define FIRST_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
                 "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NEXT_16 "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"

// Begins them only once the operands that lie in registers are ready.
template <int N, int Steps>
DEVICE void begin_wide_mmas(float (&c)[N][4], unsigned (&a)[Steps][4]) {
#pragma unroll
    for (int n = 0; n < N; ++n) asm volatile("" : FOUR(n));
#pragma unroll
    for (int n = 0; n < Steps; ++n) asm volatile("" : "+r"(a[n][0]), "+r"(a[n][1]), "+r"(a[n][2]), "+r"(a[n][3]));
    begin_wide_mmas();
}

template <int StillRunning, int N>
DEVICE void wait_for_wide_mma_groups(float (&c)[N][4]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(StillRunning) : "memory");
    if constexpr (StillRunning == 0) {  // Keep the compiler from reading the results too soon.
#pragma unroll
        for (int n = 0; n < N; ++n) asm volatile("" : FOUR(n));
    }
}

// Its address, then 1024 bytes from one group of 8 rows to the next, then the 128-byte swizzle.
DEVICE UInt64 describe(const void* tile, unsigned offset = 0) {
    return (address_of(tile) % (1 << 18) / 16 + offset / 16 + (1 << 16)) | 64ull << 32 | 1ull << 62;
}

#define WGMMA64(TYPE, OPERANDS, OPTIONS)                                                        \
    DEVICE void start_wide_mma(TYPE, float (&c)[8][4], const void* a, const void* b) {          \
        asm volatile(                                                                           \
            "wgmma.mma_async.sync.aligned.m64n64" OPERANDS " {" FIRST_32 "}, "                  \
            "%32, %33, 1, 1, 1" OPTIONS ";"                                                     \
            : EIGHT(0)                                                                          \
            : "l"(describe(a)), "l"(describe(b)));                                              \
    }
WGMMA64(Half, "k16.f32.f16.f16", ", 0, 0")
WGMMA64(BFloat16, "k16.f32.bf16.bf16", ", 0, 0")
WGMMA64(float, "k8.f32.tf32.tf32", "")

#define WGMMA96(TYPE, OPERANDS, OPTIONS)                                                        \
    DEVICE void start_wide_mma(TYPE, float (&c)[12][4], const void* a, const void* b) {         \
        asm volatile(                                                                           \
            "wgmma.mma_async.sync.aligned.m64n96" OPERANDS " {" FIRST_32 "," NEXT_16 "}, "      \
            "%48, %49, 1, 1, 1" OPTIONS ";"                                                     \
            : EIGHT(0), FOUR(8), FOUR(9), FOUR(10), FOUR(11)                                    \
            : "l"(describe(a)), "l"(describe(b)));                                              \
    }
WGMMA96(Half, "k16.f32.f16.f16", ", 0, 0")
WGMMA96(BFloat16, "k16.f32.bf16.bf16", ", 0, 0")
WGMMA96(float, "k8.f32.tf32.tf32", "")

// With `a` in registers as for a narrow mma, and 16, 64 or 128 rows of `b` from `offset` bytes on.
#define WGMMA_FROM_REGISTERS(TYPE, OPERANDS, OPTIONS)                                           \
    template <int Width>                                                                        \
    DEVICE void start_wide_mma(TYPE, float (*c)[4], const unsigned (&a)[4], const void* b, int offset) { \
        if constexpr (Width == 16)                                                              \
            asm volatile(                                                                       \
                "wgmma.mma_async.sync.aligned.m64n16" OPERANDS " "                              \
                "{%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, %12, 1, 1, 1" OPTIONS ";"          \
                : FOUR(0), FOUR(1)                                                              \
                : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(describe(b, offset)));        \
        else if constexpr (Width == 64)                                                         \
            asm volatile(                                                                       \
                "wgmma.mma_async.sync.aligned.m64n64" OPERANDS " {" FIRST_32 "}, "              \
                "{%32,%33,%34,%35}, %36, 1, 1, 1" OPTIONS ";"                                   \
                : EIGHT(0)                                                                      \
                : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(describe(b, offset)));        \
        else                                                                                    \
            asm volatile(                                                                       \
                "wgmma.mma_async.sync.aligned.m64n128" OPERANDS " {" FIRST_32 "," NEXT_16 ","   \
                "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, "            \
                "{%64,%65,%66,%67}, %68, 1, 1, 1" OPTIONS ";"                                   \
                : EIGHT(0), EIGHT(8)                                                            \
                : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(describe(b, offset)));        \
    }
WGMMA_FROM_REGISTERS(Half, "k16.f32.f16.f16", ", 0")
WGMMA_FROM_REGISTERS(BFloat16, "k16.f32.bf16.bf16", ", 0")
WGMMA_FROM_REGISTERS(float, "k8.f32.tf32.tf32", "")
