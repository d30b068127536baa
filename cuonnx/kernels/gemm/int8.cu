// An int8 GEMM on the tensor cores: result = a * b^T, in int32.
#pragma once
#include "pipeline.cuh"

// A block takes a square of the result, and each of its warps a quarter of that. The matrices of a
// batch follow one another without gaps. It starts to read `b` before it waits for the previous kernel.
template <int Side, int Stages, class A, class B>
DEVICE void int8_gemm(Rows<const A> a, Rows<const B> b, int* result, Index batch) {
    using Stage = GemmStage<A, B, Side, Side>;
    constexpr int THREADS = 128, QUARTER = Side / 2, BLOCK_K = Stage::BLOCK_K;
    struct Shared { Stage stages[Stages]; };
    Stage* const stages = dynamic_shared_memory<Shared>()->stages;

    const Index down = quotient(a.count + Side - 1, Side), across = quotient(b.count + Side - 1, Side);
    const Index strip = quotient(blockIdx.x, across), which = quotient(strip, down);
    if (which >= batch) return;
    const Index top = (strip - which * down) * Side, left = (blockIdx.x - strip * across) * Side;
    a.first = a[which * a.count];
    b.first = b[which * b.count];
    const Rows<int> out{result + which * a.count * b.count, b.count, a.count};

    const Index k_tiles = quotient(a.pitch + BLOCK_K - 1, BLOCK_K);
    const auto stage_of = [&](Index k_tile) -> Stage& { return stages[PipelineState<Stages>(k_tile).stage]; };
    const auto load_b = [&](Index k_tile) {
        if (k_tile < k_tiles) stage_of(k_tile).b.template load_async<THREADS>(b, left, k_tile * BLOCK_K, b.pitch);
    };
    const auto load_a = [&](Index k_tile) {
        if (k_tile < k_tiles) stage_of(k_tile).a.template load_async<THREADS>(a, top, k_tile * BLOCK_K, a.pitch);
        cp_async_commit();
    };
    for (int k_tile = 0; k_tile < Stages - 1; ++k_tile) load_b(k_tile);
    pdl_wait();
    for (int k_tile = 0; k_tile < Stages - 1; ++k_tile) load_a(k_tile);

    const unsigned lane = threadIdx.x % 32;
    const int own_top = threadIdx.x / 64 * QUARTER, own_left = threadIdx.x / 32 % 2 * QUARTER;
    int acc[QUARTER / 16][QUARTER / 8][4] = {};
#pragma unroll 1
    for (Index k_tile = 0; k_tile < k_tiles; ++k_tile) {
        cp_async_wait<Stages - 2>();
        __syncthreads();  // This k-tile has arrived, and every warp has finished with the one before.
        load_b(k_tile + Stages - 1);
        load_a(k_tile + Stages - 1);
        const Stage& stage = stage_of(k_tile);
#pragma unroll
        for (int step = 0; step < BLOCK_K / 32; ++step) {
            unsigned a_fragments[QUARTER / 16][4], b_fragment[4];
#pragma unroll
            for (int m = 0; m < QUARTER / 16; ++m) stage.a.load_a(a_fragments[m], own_top + 16 * m, step);
#pragma unroll
            for (int n = 0; n < QUARTER / 8; n += 2) {
                stage.b.load_b(b_fragment, own_left + 8 * n, step);
#pragma unroll
                for (int m = 0; m < QUARTER / 16; ++m) {
                    mma(Bytes<A, B>(), acc[m][n], a_fragments[m], b_fragment[0], b_fragment[1]);
                    mma(Bytes<A, B>(), acc[m][n + 1], a_fragments[m], b_fragment[2], b_fragment[3]);
                }
            }
        }
    }

    const bool whole = b.count % 2 == 0 && left + own_left + QUARTER <= b.count;
#pragma unroll
    for (int eighth = 0; eighth < QUARTER / 8; ++eighth) {
        const Index row = top + own_top + 8 * eighth + lane / 4;
        if (row >= out.count) continue;
        if (whole) {
            store_row<QUARTER>(out[row] + left + own_left, acc[eighth / 2], eighth % 2);
            continue;
        }
#pragma unroll
        for (int i = 0; i < QUARTER / 4; ++i) {
            const Index column = left + own_left + i / 2 * 8 + lane % 4 * 2 + i % 2;
            if (column < b.count) out[row][column] = acc[eighth / 2][i / 2][eighth % 2 * 2 + i % 2];
        }
    }
}
