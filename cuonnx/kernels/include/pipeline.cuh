// The ring of stages in shared memory through which the k-tiles of a GEMM's operands pass.
#pragma once
#include "smem_tile.cuh"
#include "tma.cuh"

constexpr int WARPGROUP = 128;  // threads

// One k-tile of both operands, which is 128 bytes along K.
template <class A, class B, int BlockM, int BlockN>
struct GemmStage {
    static constexpr int BLOCK_K = 128 / sizeof(A);
    Tile<A, BlockM, BLOCK_K> a;
    Tile<B, BlockN, BLOCK_K> b;
};

// The stage that a block's n-th k-tile passes through, and how many k-tiles went there before it.
template <int Stages>
struct PipelineState {
    unsigned stage, phase;
    DEVICE PipelineState(unsigned n) : stage(n % Stages), phase(n / Stages) {}
    DEVICE void advance() { if (++stage == Stages) stage = 0, ++phase; }
};

// Hands a stage back and forth between the thread that issues TMA loads and the warps that consume them.
struct StageBarriers {
    MBarrier full, empty;
    DEVICE void init(int consumers) { full.init(), empty.init(consumers); }

    // Waits until the consumers have released the stage, and announces the loads that will fill it.
    DEVICE void acquire(unsigned phase, unsigned bytes) { empty.wait(phase - 1), full.expect_tx(bytes); }
};
