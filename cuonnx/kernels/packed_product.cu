// result = a * weights^T for an `a` of few rows, and weights that are quantised in blocks.
//
// Such a product waits for the bytes of its weights, so they are only expanded in registers.
#pragma once
#include "fused.cuh"

// A float of which the low bits count in ones. To set them is quicker than to convert an integer.
constexpr float COUNTS_ONES = 1 << 23;

// Field `n` of some bytes, from the lowest.
template <int Bits, class Word>
DEVICE unsigned field(const Word* words, unsigned n) {
    constexpr unsigned EACH = 8 * sizeof(Word) / Bits;
    return words[n / EACH] >> n % EACH * Bits & (1u << Bits) - 1;
}

// A warp takes one row and a few columns, and each lane a run of 16 along the inner axis at a time.
// `zero` gives the zero point of a column's block.
template <int Bits, int Block, int Inner, int Columns, class T, class Zero>
DEVICE void multiply_packed(
    const T* a, const unsigned char* codes, const T* scales, Zero zero, T* result, Index rows, Index width
) {
    constexpr int RUN = 16, LOAD = 16 / sizeof(T);
    using Codes = Pack<unsigned, RUN * Bits / 32>;
    // The rows come first, so that blocks which run together read the same weights.
    const Index group = quotient(blockIdx.x, rows), row = blockIdx.x - group * rows;
    const Index left = (group * (blockDim.x / 32) + threadIdx.x / 32) * Columns;
    if (left >= width) return;

    float sums[Columns] = {};
#pragma unroll 2
    for (int k = threadIdx.x % 32 * RUN; k < Inner; k += 32 * RUN) {
        Codes runs[Columns];
        float scale[Columns], point[Columns];
#pragma unroll
        for (int n = 0; n < Columns; ++n) {
            const Index column = lesser_of<Index>(left + n, width - 1);
            runs[n] = Codes::load(reinterpret_cast<const unsigned*>(codes + column * (Inner / 8 * Bits) + k / 8 * Bits));
            scale[n] = scales[column * (Inner / Block) + k / Block];
            point[n] = zero(column, k / Block);
        }
        float values[RUN];
#pragma unroll
        for (int first = 0; first < RUN; first += LOAD) {
            const auto some = Pack<T, LOAD>::load(a + row * Inner + k + first);
#pragma unroll
            for (int i = 0; i < LOAD; ++i) values[first + i] = some.lanes[i];
        }
#pragma unroll
        for (int n = 0; n < Columns; ++n) {
            float sum = 0;
#pragma unroll
            for (int i = 0; i < RUN; ++i) {
                const float raised = __uint_as_float(0x4b000000 | field<Bits>(runs[n].lanes, i));
                const bool whole = !is_float<decltype(zero(0, 0))>;
                sum = fmaf(values[i], whole ? raised - (COUNTS_ONES + point[n]) : raised - COUNTS_ONES - point[n], sum);
            }
            sums[n] = fmaf(sum, scale[n], sums[n]);
        }
    }
#pragma unroll
    for (int n = 0; n < Columns; ++n) {
#pragma unroll
        for (int step = 16; step > 0; step /= 2) sums[n] += __shfl_xor_sync(~0u, sums[n], step);
        if (threadIdx.x % 32 == 0 && left + n < width) result[row * width + left + n] = sums[n];
    }
}
