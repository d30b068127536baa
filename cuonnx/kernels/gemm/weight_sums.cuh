// The three ways in which a warp of the weight-only GEMM multiplies. Each has the sums of `Tiles` tiles of 16
// columns. `add` takes one Vector from each of a lane's two columns in each tile, which all begin at `k`.
#pragma once
#include "gemm/weights.cuh"
#include "smem_tile.cuh"

// The activations of one row that go with a Vector of weights.
template <class Weights>
struct ActivationVector {
    Pack<unsigned, 4> words[Weights::VECTOR / 8];

    DEVICE void load(const void* from) {
#pragma unroll
        for (int n = 0; n < Weights::VECTOR / 8; ++n) words[n] = Pack<unsigned, 4>::load(static_cast<const unsigned*>(from) + 4 * n);
    }

    DEVICE unsigned pair_at(int number) const { return Weights::matching_pair(words[0].lanes, number); }
};

// Dequantises the weights, which are the operand A of the mma. M is a multiple of 8.
template <class T, class Weights, int M, int Tiles>
struct TensorCoreSums {
    float acc[Tiles][M / 8][4] = {};

    struct Activations {
        ActivationVector<Weights> rows[M / 8];

        DEVICE void load(const Rows<const T>& a, int k) {
#pragma unroll
            for (int m = 0; m < M / 8; ++m) rows[m].load(a[lesser_of<Index>(8 * m + threadIdx.x % 32 / 4, a.count - 1)] + k);
        }
    };

    DEVICE void add(const Activations& a, const typename Weights::Vector (&weights)[Tiles][2], int k) {
#pragma unroll
        for (int n = 0; n < Weights::VECTOR / 2; n += 2)
#pragma unroll
            for (int tile = 0; tile < Tiles; ++tile) {
                const auto &upper = weights[tile][0], &lower = weights[tile][1];
                const unsigned fragment[4] = {upper.pair_at(k, n), lower.pair_at(k, n), upper.pair_at(k, n + 1), lower.pair_at(k, n + 1)};
#pragma unroll
                for (int m = 0; m < M / 8; ++m) mma(T(), acc[tile][m], fragment, a.rows[m].pair_at(n), a.rows[m].pair_at(n + 1));
            }
    }

    template <int Pitch>
    DEVICE void store(float (&to)[M][Pitch]) const {
#pragma unroll
        for (int n = 0; n < Tiles * M / 2; ++n) {
            const int i = n % 4, m = n / 4 % (M / 8), tile = n / (M / 2);
            to[8 * m + threadIdx.x % 4 * 2 + i % 2][16 * tile + i / 2 * 8 + threadIdx.x % 32 / 4] = acc[tile][m][i];
        }
    }
};

// Multiplies the codes themselves, and scales the sums, which takes half the instructions. M is 2.
//
// The four lanes of a column have different scales, so an mma must not add their products up. Each of them
// therefore gets two of the mma's eight rows to itself, in which the other lanes' activations are 0.
template <class T, class Weights, int M, int Tiles>
struct CodeSums {
    static constexpr int PAIRS = Weights::VECTOR / 2 / Weights::GROUPS;  // that share a scale
    float acc[Tiles][4] = {};

    struct Activations : ActivationVector<Weights> {
        DEVICE void load(const Rows<const T>& a, int k) {
            const unsigned row = threadIdx.x % 32 / 4;
            if (row / 2 == threadIdx.x % 4) ActivationVector<Weights>::load(a[lesser_of<Index>(row % 2, a.count - 1)] + k);
        }
    };

    DEVICE void add(const Activations& a, const typename Weights::Vector (&weights)[Tiles][2], int k) {
#pragma unroll
        for (int first = 0; first < Weights::VECTOR / 2; first += PAIRS) {
            // `common` has what raising the codes has added to each sum, and in its lower row the activations' own sum.
            float sums[Tiles][4] = {}, common[4] = {};
#pragma unroll
            for (int n = first; n < first + PAIRS; n += 2) {
                const unsigned left = a.pair_at(n), right = a.pair_at(n + 1);
                mma(T(), common, {Weights::raised(n, 0), Weights::ONES, Weights::raised(n + 1, 0), Weights::ONES}, left, right);
#pragma unroll
                for (int tile = 0; tile < Tiles; ++tile) {
                    const auto &upper = weights[tile][0], &lower = weights[tile][1];
                    mma(T(), sums[tile], {upper.raised_pair(n), lower.raised_pair(n), upper.raised_pair(n + 1), lower.raised_pair(n + 1)}, left, right);
                }
            }
#pragma unroll
            for (int n = 0; n < 4 * Tiles; ++n) {
                const auto& own = weights[n / 4][n % 4 / 2];
                const float excess = fmaf(own.zero(k, 2 * first), common[2 + n % 2], common[n % 2]);
                acc[n / 4][n % 4] = fmaf(sums[n / 4][n % 4] - excess, own.scale(2 * first), acc[n / 4][n % 4]);
            }
        }
    }

    template <int Pitch>
    DEVICE void store(float (&to)[M][Pitch]) const {
#pragma unroll
        for (int n = 0; n < 4 * Tiles; ++n) {
            const float sum = reduce_in_warp(acc[n / 4][n % 4], 4, [](float x, float y) { return x + y; });
            if (threadIdx.x % 4 == 0) to[n % 2][n / 2 * 8 + threadIdx.x % 32 / 4] = sum;
        }
    }
};

// Uses fused multiply-adds, for quantised weights and a type that has no tensor cores. M is 1.
template <class T, class Weights, int M, int Tiles>
struct SimtSums {
    static constexpr int LOAD = 16 / sizeof(T), SHARING = 16;  // weights that always have one scale
    float acc[Tiles][2] = {};

    struct Activations {
        Pack<T, LOAD> values[Weights::VECTOR / LOAD];

        DEVICE void load(const Rows<const T>& a, int k) {
#pragma unroll
            for (int n = 0; n < Weights::VECTOR / LOAD; ++n) values[n] = Pack<T, LOAD>::load(a[0] + k + n * LOAD);
        }
    };

    DEVICE void add(const Activations& a, const typename Weights::Vector (&weights)[Tiles][2], int k) {
#pragma unroll
        for (int first = 0; first < Weights::VECTOR; first += SHARING)
#pragma unroll
            for (int column = 0; column < 2 * Tiles; ++column) {
                const auto& own = weights[column / 2][column % 2];
                float sum = 0;
#pragma unroll
                for (int n = first; n < first + SHARING; ++n) sum = fmaf(a.values[n / LOAD].lanes[n % LOAD], own.steps(k, n), sum);
                acc[column / 2][column % 2] = fmaf(sum, own.scale(first), acc[column / 2][column % 2]);
            }
    }

    template <int Pitch>
    DEVICE void store(float (&to)[M][Pitch]) const {
#pragma unroll
        for (int column = 0; column < 2 * Tiles; ++column) {
            const float sum = reduce_in_warp(acc[column / 2][column % 2], 4, [](float x, float y) { return x + y; });
            if (threadIdx.x % 4 == 0) to[0][8 * column + threadIdx.x % 32 / 4] = sum;
        }
    }
};
