// A persistent, warp-specialised GEMM for Hopper: epilogue(a * weights^T), for a large M.
//
// A block stays on its SM and takes tile after tile. One producer thread loads their k-tiles with
// TMA. Two consumer warpgroups take turns (ping-pong): while one has the tensor cores, the other
// runs the epilogue of its last tile, which then costs no time. The blocks of a cluster lie along
// M, and each multicasts a share of the weights to all.
#pragma once
#include "cluster.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

constexpr int PINGPONG_BLOCK_M = 128;

// TMA has interleaved the rows of the weights, so a thread holds `Lanes` adjacent columns.
template <int Lanes, int N, int Parts, class Acc, int Groups, class Epilogue>
DEVICE void store_tile(const Acc (&acc)[2][Groups][4], Index top, int left, Index last_row, const Epilogue& epilogue) {
    const Index first_row = top + threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4;
    const auto row = [&](int n) { return first_row + n / 2 * 64 + n % 2 * 8; };
#pragma unroll
    for (int group = 0; group < Groups / Parts; group += Lanes / 2) {
        if (N % (8 * Groups / Parts) && left + 8 * group >= N) break;
        const auto at_row = epilogue((left + 8 * group) / Lanes + threadIdx.x % 4);
        const auto loaded = [&](int n) { return at_row(lesser_of(row(n), last_row)); };
        const decltype(loaded(0)) stores[] = {loaded(0), loaded(1), loaded(2), loaded(3)};
#pragma unroll
        for (int n = 0; n < 4; ++n) {
            Pack<Acc, Parts * Lanes> vector;
#pragma unroll
            for (int i = 0; i < Parts * Lanes; ++i) vector.lanes[i] = acc[n / 2][i / Lanes * Groups / Parts + group + i % Lanes / 2][n % 2 * 2 + i % 2];
            if (row(n) <= last_row) stores[n](vector);
        }
    }
}

// The result is `Parts` matrices of N columns side by side, of which the epilogue gets the same vector together.
template <class Operands, class T, class Acc, int K, int N, int Parts, int Lanes, int BlockN, int SharedBytes, int Cluster, class Epilogue>
DEVICE void pingpong_gemm(const TensorMap& a, const TensorMap& weights, Index M, const Epilogue& epilogue) {
    using Stage = GemmStage<T, T, PINGPONG_BLOCK_M, BlockN>;
    constexpr int BLOCK_K = Stage::BLOCK_K, K_TILES = (K + BLOCK_K - 1) / BLOCK_K;
    constexpr int WIDTH = BlockN / Parts, ACROSS = (N + WIDTH - 1) / WIDTH, SHARE = Parts > 1 ? WIDTH : BlockN / Cluster;
    constexpr int STAGES = (SharedBytes - 2048) / (sizeof(Stage) + sizeof(StageBarriers));
    struct Shared {
        Stage stages[STAGES];
        StageBarriers barriers[STAGES];
        MBarrier turns[2];
    };
    Shared& shared = *dynamic_shared_memory<Shared>();

    const unsigned rank = blockIdx.x % Cluster, first_tile = blockIdx.x / Cluster, stride = gridDim.x / Cluster;
    const unsigned tiles = quotient(M + Cluster * PINGPONG_BLOCK_M - 1, Cluster * PINGPONG_BLOCK_M) * ACROSS;
    const auto top = [&](unsigned tile) { return Index(tile / ACROSS * Cluster + rank) * PINGPONG_BLOCK_M; };
    const auto left = [&](unsigned tile) { return int(tile % ACROSS) * WIDTH; };
    if (threadIdx.x == 0) {
        a.prefetch(), weights.prefetch();
        for (StageBarriers& barriers : shared.barriers) barriers.init(4 * Cluster);
        for (MBarrier& turn : shared.turns) turn.init(4);
    }
    Cluster > 1 ? cluster_sync() : __syncthreads();
    pdl_wait();

    const unsigned warpgroup = __shfl_sync(~0u, threadIdx.x / WARPGROUP, 0), lane = threadIdx.x % 32;
    if (warpgroup == 2) {
        setmaxnreg_dec<24>();
        PipelineState<STAGES> state(0);
        for (unsigned tile = first_tile; tile < tiles && threadIdx.x == 2 * WARPGROUP; tile += stride)
#pragma unroll 1
            for (int k_tile = 0; k_tile < K_TILES; ++k_tile, state.advance()) {
                Stage& stage = shared.stages[state.stage];
                StageBarriers& barriers = shared.barriers[state.stage];
                barriers.acquire(state.phase, sizeof(Stage));
                tma_load(&stage.a, a, top(tile), k_tile * BLOCK_K, barriers.full);
#pragma unroll
                for (int n = 0; n < BlockN; n += Cluster * SHARE) {
                    const unsigned own = n + rank * SHARE, first_set = (own / WIDTH * N + left(tile) + own % WIDTH) / (4 * Lanes);
                    tma_load_multicast<Cluster>(stage.b.at(own, 0, 0), weights, first_set, k_tile * BLOCK_K, barriers.full);
                }
            }
    } else {
        setmaxnreg_inc<240>();
        const auto release = [&](unsigned stage) {
            if (lane < Cluster) Cluster > 1 ? shared.barriers[stage].empty.arrive_remote(lane) : shared.barriers[stage].empty.arrive();
        };
#pragma unroll 1
        for (unsigned turn = warpgroup, tile; (tile = first_tile + turn * stride) < tiles; turn += 2) {
            Acc acc[2][BlockN / 8][4] = {};
            PipelineState<STAGES> state(turn * K_TILES);
            unsigned previous = 0;
            wgmma_fence(acc[0]), wgmma_fence(acc[1]);
            shared.turns[warpgroup].wait((turn + 1) / 2 - 1);
#pragma unroll 1
            for (int k_tile = 0; k_tile < K_TILES; ++k_tile, state.advance()) {
                const Stage& stage = shared.stages[state.stage];
                shared.barriers[state.stage].full.wait(state.phase);
                wgmma_fence();
#pragma unroll
                for (int unit = 0; unit < 8; unit += 2)
#pragma unroll
                    for (int half = 0; half < 2; ++half)
                        wgmma(Operands(), acc[half], stage.a.at(64 * half, 0, unit), stage.b.at(0, 0, unit));
                wgmma_commit();
                wgmma_wait<1>();
                if (k_tile > 0) release(previous);
                previous = state.stage;
            }
            if (lane == 0) shared.turns[1 - warpgroup].arrive();
            wgmma_wait<0>(acc[0]), wgmma_wait<0>(acc[1]);
            release(previous);
            store_tile<Lanes, N, Parts>(acc, top(tile), left(tile), M - 1, epilogue);
        }
    }
    if (Cluster > 1) cluster_sync();  // The other blocks may still arrive at this one's barriers.
}
