// A GEMM with quantised weights for a middling M, at which the tensor cores take the time.
//
// As in weight_only.cu, the weights are dequantised in registers and are the operand A, 16 columns to a warp.
// But the activations pass through shared memory, so that all warps share them. Where tiles are too few to
// fill the GPU, several blocks split K.
#pragma once
#include "gemm/weights.cuh"
#include "smem_tile.cuh"
#include "splits.cuh"
#include "wgmma_columns.cuh"

// A block takes M rows. `Parts` is as in weight_only.cu.
template <int K, int N, int Parts, int M, bool UsesWgmma, class Split, class T, class Epilogue, class Weights, class... Siblings>
DEVICE void dequantizing_gemm(int split_k, Split splits, Rows<const T> a, Epilogue epilogue, const Weights& weights, const Siblings&... siblings) {
    constexpr int THREADS = 256, COLUMNS = 128, WIDTH = COLUMNS / Parts, STAGES = 4;
    constexpr int BLOCK_K = 64, K_TILES = (K + BLOCK_K - 1) / BLOCK_K, VECTOR = Weights::VECTOR, VECTORS = BLOCK_K / VECTOR;
    union Shared {
        Tile<T, M, BLOCK_K> stages[STAGES];
        float acc[M][COLUMNS + 4];
    };
    Shared& shared = *dynamic_shared_memory<Shared>();

    // The rows come first, so that blocks which run together read the same weights.
    const unsigned tile = blockIdx.x / split_k, split = blockIdx.x - tile * split_k;
    const unsigned down = gridDim.x / split_k / ((N + WIDTH - 1) / WIDTH), own = threadIdx.x / 32 * 16, quad = threadIdx.x % 32 / 4;
    const Index top = tile % down * M, left = tile / down * WIDTH;
    const int first = K_TILES * split / split_k, end = K_TILES * (split + 1) / split_k;
    if (top >= a.count) return;

    // The four lanes of a column load the same vectors, and each takes its own pairs of them.
    const auto columns = columns_from(lesser_of<Index>(left + own % WIDTH, (N - 1) / 16 * 16) + own / WIDTH * N, weights, siblings...);
    typename Weights::Vector vectors[VECTORS][2];
    const auto load_weights = [&](int k_tile) {
#pragma unroll
        for (int n = 0; n < 2 * VECTORS; ++n) {
            const int k = k_tile * BLOCK_K + n / 2 * VECTOR;
            vectors[n / 2][n % 2] = {};
            if (K % BLOCK_K == 0 || k < K) vectors[n / 2][n % 2] = columns.template load<N % 16 != 0>(n % 2 * 8 + quad, k);
        }
    };
    const auto load_activations = [&](int k_tile) {
        if (k_tile < end) shared.stages[unsigned(k_tile) % STAGES].template load_async<THREADS>(a, top, k_tile * BLOCK_K, K);
        cp_async_commit();
    };
    load_weights(first);
    pdl_wait();
#pragma unroll
    for (int n = 0; n < STAGES - 1; ++n) load_activations(first + n);

    float acc[M / 8][4] = {};
#pragma unroll 1
    for (int k_tile = first; k_tile < end; ++k_tile) {
        unsigned fragments[4][4];
#pragma unroll
        for (int n = 0; n < 16; ++n) {
            const int k = n / 2 * 8;
            fragments[n / 4][n % 4] = vectors[k / VECTOR][n % 2].pair_of_lane(k_tile * BLOCK_K + k / VECTOR * VECTOR, k % VECTOR);
        }
        load_weights(lesser_of(k_tile + 1, end - 1));
        cp_async_wait<STAGES - 2>();
        __syncthreads();
        const auto& stage = shared.stages[unsigned(k_tile) % STAGES];
        if constexpr (UsesWgmma) {
            wgmma_fence(acc, fragments);
#pragma unroll
            for (int step = 0; step < 4; ++step) wgmma_columns<M>(T(), acc, fragments[step], &stage, 32 * step);
            wgmma_commit();
            load_activations(k_tile + STAGES - 1);
            wgmma_wait<0>(acc);
        } else {
            load_activations(k_tile + STAGES - 1);
#pragma unroll
            for (int n = 0; n < M / 4; ++n) {
                const int step = n / (M / 16), m = n % (M / 16) * 2;
                unsigned b[4];
                stage.load_b(b, 8 * m, step);
                mma(T(), acc[m], fragments[step], b[0], b[1]), mma(T(), acc[m + 1], fragments[step], b[2], b[3]);
            }
        }
    }
    if constexpr (!Split::IN_CLUSTER)
        if (split_k > 1 && !splits.sum_in_last_block(acc, split_k)) return;
    __syncthreads();
#pragma unroll
    for (int n = 0; n < M / 2; ++n) shared.acc[n / 4 * 8 + threadIdx.x % 4 * 2 + n % 2][own + n % 4 / 2 * 8 + quad] = acc[n / 4][n % 4];
    if constexpr (Split::IN_CLUSTER) split_k > 1 ? cluster_sync() : __syncthreads();
    else __syncthreads();

    // Each block of a cluster finishes a share of the rows.
    const int rows = lesser_of<Index>(M, a.count - top);
    const int first_row = Split::IN_CLUSTER ? rows * split / split_k : 0, end_row = Split::IN_CLUSTER ? rows * (split + 1) / split_k : rows;
    if constexpr (Split::IN_CLUSTER)
        if (split_k > 1) {
            for (int row = first_row + threadIdx.x / 32; row < end_row; row += THREADS / 32) sum_in_cluster<4>(&shared.acc[row][threadIdx.x % 32 * 4], split_k);
            cluster_sync();  // Shared memory must also last until the other blocks have read it.
        }
    const unsigned column = threadIdx.x % WIDTH;
    if (left + column >= N) return;
    const auto at_row = epilogue(left + column);
#pragma unroll 4
    for (int row = first_row + threadIdx.x / WIDTH; row < end_row; row += THREADS / WIDTH) {
        Pack<float, Parts> parts;
#pragma unroll
        for (int part = 0; part < Parts; ++part) parts.lanes[part] = shared.acc[row][part * WIDTH + column];
        at_row(top + row)(parts);
    }
}
