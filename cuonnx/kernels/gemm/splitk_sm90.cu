// A skinny GEMM for Hopper: result = a * weights^T * alpha + bias, then GELU if asked, for a small M.
//
// Such a GEMM has too few tiles to fill the GPU, and spends its time waiting for weights. So the
// blocks of a cluster split K, and they start to load their weights while the previous kernel still runs.
#pragma once
#include "cluster_reduce.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

// The fields are the kernel's arguments, as splitk_sm90.py packs them.
template <class T, int BlockN, int Stages>
struct SplitKGemm {
    TensorMap a, weights;
    const T* bias;
    T* result;
    Int64 m, n, k, splits, alpha_bits, has_gelu;

    static constexpr unsigned BLOCK_M = 64, THREADS = 128;
    using Stage = GemmStage<T, T, BLOCK_M, BlockN>;
    struct Shared {
        union {
            Stage stages[Stages];
            float acc[BLOCK_M][BlockN + 8];
        };
        T bias[BlockN];
        MBarrier full[Stages];
    };

    // Each block of the cluster adds up a share of the tile's vectors, and stores them.
    template <int SplitK>
    static DEVICE void store_tile(const Shared& shared, Rows<T> out, Index width, int split, float alpha, bool gelu) {
        constexpr unsigned PER_ROW = BlockN / 4, TURNS = (BLOCK_M * PER_ROW + SplitK * THREADS - 1) / (SplitK * THREADS);
        struct { unsigned y, x; bool exists; } places[TURNS];
        SplitResults<Pack<float, 4>, SplitK> partials[TURNS];
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) {
            const unsigned vector = (turn * SplitK + split) * THREADS + threadIdx.x, y = vector / PER_ROW, x = vector % PER_ROW * 4;
            places[turn] = {y, x, y < out.count && x < width};
            if (places[turn].exists) partials[turn].load(&shared.acc[y][x]);
        }
        const auto store = [&](bool with_gelu) {
#pragma unroll
            for (int turn = 0; turn < TURNS; ++turn) {
                const auto [y, x, exists] = places[turn];
                if (!exists) continue;
                Pack<T, 4> four = Pack<T, 4>::load(shared.bias + x);
                const Pack<float, 4> acc = partials[turn].sum();
#pragma unroll
                for (int i = 0; i < 4; ++i) four.lanes[i] = gemm_epilogue<float>(acc.lanes[i], alpha, four.lanes[i], with_gelu);
                four.store(out[y] + x);
            }
        };
        gelu ? store(true) : store(false);  // A branch inside the loop would serialise its work.
    }

    DEVICE void run() const {
        Shared& shared = *dynamic_shared_memory<Shared>();
        const Index M = m, N = n, K = k;
        const int split_k = splits;
        const float alpha = __uint_as_float(alpha_bits);
        const bool gelu = has_gelu;
        const Index tile = quotient(blockIdx.x, split_k), split = blockIdx.x - tile * split_k;
        const Index tiles_down = quotient(M + BLOCK_M - 1, BLOCK_M), across = quotient(tile, tiles_down);
        const Index top = (tile - across * tiles_down) * BLOCK_M, left = across * BlockN;
        const Index width = lesser_of<Index>(BlockN, N - left);
        const Index all_k_tiles = quotient(K + Stage::BLOCK_K - 1, Stage::BLOCK_K), first = quotient(all_k_tiles * split, split_k);
        const unsigned k_tiles = quotient(all_k_tiles * (split + 1), split_k) - first;
        const auto load_weights = [&](unsigned k_tile) {
            const unsigned stage = PipelineState<Stages>(k_tile).stage;
            shared.full[stage].expect_tx(sizeof(Stage));
            tma_load(&shared.stages[stage].b, weights, left, (first + k_tile) * Stage::BLOCK_K, shared.full[stage]);
        };
        const auto load_a = [&](unsigned k_tile) {
            const unsigned stage = PipelineState<Stages>(k_tile).stage;
            tma_load(&shared.stages[stage].a, a, top, (first + k_tile) * Stage::BLOCK_K, shared.full[stage]);
        };

        if (threadIdx.x == 0) {
            a.prefetch();
            for (MBarrier& full : shared.full) full.init();
            for (unsigned k_tile = 0; k_tile < Stages && k_tile < k_tiles; ++k_tile) load_weights(k_tile);
        }
        __syncthreads();
        pdl_wait();
        if (threadIdx.x == 0)
            for (unsigned k_tile = 0; k_tile < Stages && k_tile < k_tiles; ++k_tile) load_a(k_tile);
        const T own_bias = bias && threadIdx.x < width ? bias[left + threadIdx.x] : T(0.f);

        float acc[BlockN / 8][4] = {};
#pragma unroll 1
        for (unsigned k_tile = 0; k_tile < k_tiles; ++k_tile) {
            const PipelineState<Stages> state(k_tile);
            const Stage& stage = shared.stages[state.stage];
            shared.full[state.stage].wait(state.phase);
            wgmma_fence();
#pragma unroll
            for (int unit = 0; unit < 8; unit += 2) wgmma(T(), acc, stage.a.at(0, 0, unit), stage.b.at(0, 0, unit));
            wgmma_commit();
            if (const unsigned next = k_tile - 1 + Stages; k_tile > 0 && next < k_tiles) {
                wgmma_wait<1>();
                __syncthreads();  // Every warp has finished with the k-tile before this one.
                if (threadIdx.x == 0) load_weights(next), load_a(next);
            }
        }
        wgmma_wait<0>(acc);
        __syncthreads();

        store_accumulators<BlockN>(shared.acc, acc);
        if (threadIdx.x < BlockN) shared.bias[threadIdx.x] = own_bias;
        split_k > 1 ? cluster_sync() : __syncthreads();

        const Rows<T> out{result + top * N + left, N, lesser_of<Index>(BLOCK_M, M - top)};
        // A switch would become a jump table, whose load misses the constant cache.
        if (split_k < 2) return store_tile<1>(shared, out, width, split, alpha, gelu);
        if (split_k < 3) store_tile<2>(shared, out, width, split, alpha, gelu);
        else if (split_k < 4) store_tile<3>(shared, out, width, split, alpha, gelu);
        else if (split_k < 6) store_tile<4>(shared, out, width, split, alpha, gelu);
        else if (split_k < 8) store_tile<6>(shared, out, width, split, alpha, gelu);
        else store_tile<8>(shared, out, width, split, alpha, gelu);
        cluster_sync();  // Shared memory must last until the other blocks have read it.
    }
};
