// The two ways in which adjacent blocks that have split one reduction bring their results together.
#pragma once
#include "cluster_reduce.cuh"

// The blocks are a cluster, and read each other's shared memory.
struct ClusterSplit {
    static constexpr bool IN_CLUSTER = true;
};

// The blocks leave their results in global memory, and the one that finishes last goes on with all of them.
// It is for GPUs without clusters. See kernels/splits.py for the sizes.
template <int Groups>
struct MemorySplit {
    static constexpr bool IN_CLUSTER = false;
    unsigned* arrivals;  // of each group of blocks; between launches, all are 0

    template <class T>
    DEVICE T* results() const { return reinterpret_cast<T*>(arrivals + Groups); }

    // Tells all the threads of a block whether the others of its group have stored their results already.
    DEVICE bool is_last(int blocks) const {
        __threadfence();
        __syncthreads();
        const bool is_early = threadIdx.x > 0 || atomicInc(arrivals + blockIdx.x / blocks, blocks - 1) < blocks - 1;
        if (__syncthreads_and(is_early)) return false;
        __threadfence();
        return true;
    }

    // Gives the last block the sums of the accumulators, in the same order in every run. The others get false.
    template <class T, int N>
    DEVICE bool sum_in_last_block(T (&acc)[N][4], int blocks) const {
        const auto of_block = [&](unsigned block, int n) { return results<T>() + ((block * N + n) * blockDim.x + threadIdx.x) * 4; };
#pragma unroll
        for (int n = 0; n < N; ++n) {
            Pack<T, 4> own;
#pragma unroll
            for (int i = 0; i < 4; ++i) own.lanes[i] = acc[n][i], acc[n][i] = 0;
            own.store(of_block(blockIdx.x, n));
        }
        if (!is_last(blocks)) return false;
#pragma unroll 1
        for (int split = 0; split < blocks; ++split)
#pragma unroll
            for (int n = 0; n < N; ++n) {
                const auto part = Pack<T, 4>::load(of_block(blockIdx.x / blocks * blocks + split, n));
#pragma unroll
                for (int i = 0; i < 4; ++i) acc[n][i] += part.lanes[i];
            }
        return true;
    }
};
