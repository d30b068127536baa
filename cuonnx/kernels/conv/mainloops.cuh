// The three mainloops of the implicit GEMM, each for one kind of MMA.
//
// In each, `load` starts to load the weights of a k-tile, and `multiply` adds a k-tile to `acc`, which is
// laid out like the results of mmas. Part way through, `multiply` calls `refill`, which starts the loads
// into the stage of the k-tile before.
#pragma once
#include "pipeline.cuh"
#include "wgmma_columns.cuh"

// The mainloop of Hopper. The pixels go through registers, where floats are rounded to TF32 instead
// of cut off. No barrier holds the warps in step, so that some multiply while others load.
struct WgmmaMainloop {
    static constexpr bool SPLITS_K = true;
    const TensorMap& weights;

    DEVICE void init(StageBarriers& barriers, int warps) const { if (threadIdx.x == 0) barriers.init(warps); }

    template <int Threads, class Weights>
    DEVICE void load(Weights& b, StageBarriers& barriers, unsigned phase, int row, int column) const {
        if (threadIdx.x != 0) return;
        barriers.acquire(phase, sizeof(b));
        tma_load(&b, weights, row, column, barriers.full);
    }

    template <int Steps, class Pixels, class T, int N, int K, class Refill>
    DEVICE void multiply(float (&acc)[N / 8][4], const Pixels& a, const Tile<T, N, K>& b, StageBarriers& barriers, int phase, Refill refill) const {
        unsigned pixels[Steps][4];
        __syncwarp();
#pragma unroll
        for (int step = 0; step < Steps; ++step) a.load_a(pixels[step], threadIdx.x / 32 * 16, step);
        barriers.full.wait(phase);
        wgmma_fence(acc, pixels);
#pragma unroll
        for (int step = 0; step < Steps; ++step) wgmma_columns<N>(T(), acc, pixels[step], &b, 32 * step);
        wgmma_commit();
        refill();
        wgmma_wait<0>(acc);
        if (threadIdx.x % 32 == 0) barriers.empty.arrive();
    }
};

// The other two mainloops load their weights with cp.async, and need no mbarriers.
template <class T>
struct CpAsyncMainloop {
    static constexpr bool SPLITS_K = false;
    Rows<const T> weights;

    DEVICE void init(StageBarriers&, int) const {}

    template <int Threads, class Weights>
    DEVICE void load(Weights& b, StageBarriers&, int, int row, int column) const {
        b.template load_async<Threads>(weights, row, column, weights.pitch);
    }
};

// The mainloop of the other GPUs that have tensor cores for the type.
template <class T>
struct MmaMainloop : CpAsyncMainloop<T> {
    template <int Steps, class Pixels, int N, int K, class Refill>
    DEVICE void multiply(float (&acc)[N / 8][4], const Pixels& a, const Tile<T, N, K>& b, StageBarriers&, int, Refill refill) const {
        __syncthreads();
        refill();
#pragma unroll
        for (int step = 0; step < Steps; ++step) {
            unsigned pixels[4], factors[4];
            a.load_a(pixels, threadIdx.x / 32 * 16, step);
#pragma unroll
            for (int n = 0; n < N / 8; n += 2) {
                b.load_b(factors, 8 * n, step);
                mma(T(), acc[n], pixels, factors[0], factors[1]);
                mma(T(), acc[n + 1], pixels, factors[2], factors[3]);
            }
        }
    }
};

// The mainloop without tensor cores: for doubles, for floats with TF32 off, and on older GPUs.
template <class T>
struct SimtMainloop : CpAsyncMainloop<T> {
    template <int Steps, class Acc, class Pixels, int N, int K, class Refill>
    DEVICE void multiply(Acc (&acc)[N / 8][4], const Pixels& a, const Tile<T, N, K>& b, StageBarriers&, int, Refill refill) const {
        using Unit = Pack<T, 16 / sizeof(T)>;
        const unsigned lane = threadIdx.x % 32, top = threadIdx.x / 32 * 16;
        __syncthreads();
        refill();
#pragma unroll 1
        for (int unit = 0; unit < 2 * Steps; ++unit) {
            const Unit pixels[2] = {Unit::load(a.at(top, lane / 4, unit)), Unit::load(a.at(top + 8, lane / 4, unit))};
#pragma unroll
            for (int n = 0; n < N / 8; ++n)
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const Unit factors = Unit::load(b.at(8 * n, lane % 4 * 2 + i % 2, unit));
#pragma unroll
                    for (int k = 0; k < 16 / sizeof(T); ++k)
                        acc[n][i] = fma(Acc(pixels[i / 2].lanes[k]), Acc(factors.lanes[k]), acc[n][i]);
                }
        }
    }
};
