// The Tensor Memory Accelerator (TMA), which loads whole tiles, and the mbarriers that it signals.
#pragma once
#include "ptx.cuh"

// The driver's encoding of a TmaDescriptor; see Backend.tensor_map.
struct alignas(64) TensorMap {
    UInt64 opaque[16];
    DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }
};

// A barrier in shared memory. A phase ends when its threads have arrived and its expected bytes have landed.
struct MBarrier {
    UInt64 state;

    DEVICE void init(int threads = 1) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
                     ::"r"(smem_address(this)), "r"(threads) : "memory");
    }

    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(smem_address(this)) : "memory");
    }

    // Arrives once this thread's copies by cp.async have landed, without waiting for them.
    DEVICE void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(smem_address(this)) : "memory");
    }

    // Arrives at the same barrier of block `rank` of the cluster.
    DEVICE void arrive_remote(int rank) {
        asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
                     ::"r"(smem_address(this)), "r"(rank) : "memory");
    }

    // Arrives, and makes this phase wait for `bytes` from TMA.
    DEVICE void expect_tx(unsigned bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     ::"r"(smem_address(this)), "r"(bytes) : "memory");
    }

    // Waits for the end of a phase. Phases count from 0, and phase -1 has always ended.
    DEVICE void wait(unsigned phase) {
        for (int arrived = 0; !arrived;)
            asm volatile(
                "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                : "=r"(arrived) : "r"(smem_address(this)), "r"(phase % 2) : "memory");
    }
};

// Starts to load one box of a matrix into a Tile. Elements outside the matrix become 0, and floats round to TF32.
DEVICE void tma_load(void* tile, const TensorMap& from, int row, int column, MBarrier& barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(smem_address(tile)), "l"(&from), "r"(column), "r"(row), "r"(smem_address(&barrier)) : "memory");
}

// Does the same for a matrix with a `row_interleave`, whose rows come in sets of four groups. The box
// begins at the set `first`, and goes to the same place in all the `Blocks` of the cluster.
template <int Blocks>
DEVICE void tma_load_multicast(void* tile, const TensorMap& from, int first, int column, MBarrier& barrier) {
#define LOAD_5D(OPTION, BLOCKS)                                                                        \
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes" OPTION  \
                 " [%0], [%1, {%2, 0, 0, 0, %3}], [%4]" BLOCKS ";"                                     \
                 ::"r"(smem_address(tile)), "l"(&from), "r"(column), "r"(first),                       \
                 "r"(smem_address(&barrier)), "h"((unsigned short)((1 << Blocks) - 1)) : "memory")
    if constexpr (Blocks > 1) LOAD_5D(".multicast::cluster", ", %5");
    else LOAD_5D("", "");
}
