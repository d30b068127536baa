// The three mainloops of the implicit GEMM, each for one kind of MMA. `Operands` names their types to that.
//
// In each, `load` starts to load the weights of a k-tile, and `multiply` adds a k-tile to `acc`, which is
// laid out like the results of mmas. Part way through, `multiply` calls `refill`, which starts the loads
// into the stage of the k-tile before. `tall` is as in WarpTile.
#pragma once
#include "pipeline.cuh"
#include "wgmma_columns.cuh"

// The mainloop of Hopper. The pixels go through registers, where floats are rounded to TF32 instead
// of cut off. No barrier holds the warps in step, so that some multiply while others load.
template <class Operands>
struct WgmmaMainloop {
    const TensorMap& weights;

    DEVICE static constexpr int tall(int) { return 1; }
    DEVICE void init(StageBarriers& barriers, int warps) const { if (threadIdx.x == 0) barriers.init(warps); }

    template <int Threads, class Weights>
    DEVICE void load(Weights& b, StageBarriers& barriers, unsigned phase, int row, int column, AsyncCopies) const {
        if (threadIdx.x != 0) return;
        barriers.acquire(phase, sizeof(b));
        tma_load(&b, weights, row, column, barriers.full);
    }

    template <int Steps, class Acc, class Pixels, class T, int N, int K, class Refill>
    DEVICE void multiply(Acc (&acc)[N / 8][4], const Pixels& a, const Tile<T, N, K>& b, StageBarriers& barriers, int phase, Refill refill) const {
        unsigned pixels[Steps][4];
        __syncwarp();
#pragma unroll
        for (int step = 0; step < Steps; ++step) a.load_a(pixels[step], threadIdx.x / 32 * 16, step);
        barriers.full.wait(phase);
        wgmma_fence(acc, pixels);
#pragma unroll
        for (int step = 0; step < Steps; ++step) wgmma_columns<N>(Operands(), acc, pixels[step], &b, 32 * step);
        wgmma_commit();
        refill();
        wgmma_wait<0>(acc);
        if (threadIdx.x % 32 == 0) barriers.empty.arrive();
    }
};

// The other two mainloops copy their weights as they do pixels, and need no mbarriers. Each warp reads its own
// operands from shared memory, and a part that is nearer to a square needs fewer.
template <class Weight>
struct CopyingMainloop {
    Rows<const Weight> weights;

    DEVICE static constexpr int tall(int block_n) { return block_n % 32 ? 1 : 2; }
    DEVICE void init(StageBarriers&, int) const {}

    template <int Threads, class Weights, class Copies>
    DEVICE void load(Weights& b, StageBarriers&, int, int row, int column, Copies& copies) const {
        b.template load_async<Threads>(weights, row, column, weights.pitch, copies);
    }
};

// The mainloop of the other GPUs that have tensor cores for the type.
template <class Operands, class Weight>
struct MmaMainloop : CopyingMainloop<Weight> {
    template <int Steps, class Acc, class Pixels, int N, int K, class Refill>
    DEVICE void multiply(Acc (&acc)[N / 8][4], const Pixels& a, const Tile<Weight, N, K>& b, StageBarriers&, int, Refill refill) const {
        using Warp = WarpTile<N, MmaMainloop::tall(N)>;
        __syncthreads();
        refill();
#pragma unroll
        for (int step = 0; step < Steps; ++step) {
            unsigned pixels[Warp::TALL][4], factors[4];
#pragma unroll
            for (int m = 0; m < Warp::TALL; ++m) a.load_a(pixels[m], Warp::top() + 16 * m, step);
#pragma unroll
            for (int n = 0; n < Warp::GROUPS; n += 2) {
                b.load_b(factors, Warp::left() + 8 * n, step);
#pragma unroll
                for (int m = 0; m < Warp::TALL; ++m) {
                    mma(Operands(), acc[m * Warp::GROUPS + n], pixels[m], factors[0], factors[1]);
                    mma(Operands(), acc[m * Warp::GROUPS + n + 1], pixels[m], factors[2], factors[3]);
                }
            }
        }
    }
};

// The mainloop without tensor cores: for doubles, for floats with TF32 off, and on older GPUs.
template <class, class Weight>
struct SimtMainloop : CopyingMainloop<Weight> {
    template <int Steps, class Acc, class T, int M, int N, int K, class Refill>
    DEVICE void multiply(Acc (&acc)[N / 8][4], const Tile<T, M, K>& a, const Tile<Weight, N, K>& b, StageBarriers&, int, Refill refill) const {
        using Warp = WarpTile<N, SimtMainloop::tall(N)>;
        constexpr int UNIT = 16 / sizeof(T);
        const unsigned lane = threadIdx.x % 32;
        __syncthreads();
        refill();
#pragma unroll 1
        for (int unit = 0; unit < 2 * Steps; ++unit) {
            Pack<T, UNIT> pixels[2 * Warp::TALL];
#pragma unroll
            for (int m = 0; m < 2 * Warp::TALL; ++m) pixels[m] = Pack<T, UNIT>::load(a.at(Warp::top() + 8 * m, lane / 4, unit));
#pragma unroll
            for (int n = 0; n < 2 * Warp::GROUPS; ++n) {
                const auto factors = Pack<Weight, UNIT>::load(b.at(Warp::left() + n / 2 * 8, lane % 4 * 2 + n % 2, unit));
#pragma unroll
                for (int m = 0; m < 2 * Warp::TALL; ++m) {
                    Acc& sum = acc[m / 2 * Warp::GROUPS + n / 2][m % 2 * 2 + n % 2];
#pragma unroll
                    for (int k = 0; k < UNIT; ++k) sum = multiply_add(Acc(pixels[m].lanes[k]), Acc(factors.lanes[k]), sum);
                }
            }
        }
    }
};
