// Attention for a few queries and a KV cache, whose bytes take the time (flash-decoding).
//
// A block takes eight rows. Its warps split the keys, and so do several blocks if there are many.
// Keys and values go straight from global memory to registers, 16 bytes at a time. The order of a dot
// product's terms does not matter, nor that of the result's columns, so each lane multiplies what it has loaded.
#pragma once
#include "attention/partials.cuh"

constexpr int DECODE_WARPS = 8, DECODE_ROWS = 8;

// The state of one warp, which takes `Keys` keys at a time. A lane has the scores of row `lane / 4`. The
// result is transposed, so that it has no spare rows: a lane has some columns of two adjacent rows.
template <class T, int HeadDim, int ValueDim, int Keys>
struct DecodeWarp {
    using Words = Pack<unsigned, 4>;
    static constexpr int STEPS = (HeadDim + 31) / 32, LINES = (ValueDim + 63) / 64;
    const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    Words queries[STEPS], keys[Keys / 8][STEPS], values[Keys / 4][LINES];
    float result[4 * LINES][4] = {}, row_max = -INFINITE, row_sum = 0.f;

    // Loads a row's 16 bytes from `first` on, and again after each `Stride` columns. What does not exist is 0.
    template <int Stride, int Width, int N>
    DEVICE static void load(Words (&to)[N], const T* row, int first, bool exists) {
#pragma unroll
        for (int n = 0; n < N; ++n) {
            to[n] = {};
            if (exists && (Width % Stride == 0 || n * Stride + first < Width)) to[n] = Words::load(reinterpret_cast<const unsigned*>(row + n * Stride + first));
        }
    }

    DEVICE int key_of(int n) const { return n / 2 * 8 + 2 * member + n % 2; }  // for a lane's n-th score

    DEVICE void load_keys(const Rows<const T>& k, Index top, Index end) {
#pragma unroll
        for (int n = 0; n < Keys / 8; ++n) load<32, HeadDim>(keys[n], k[top + quad + 8 * n], 8 * member, top + quad + 8 * n < end);
    }

    DEVICE void load_values(const Rows<const T>& v, Index top, Index end) {
#pragma unroll
        for (int n = 0; n < Keys / 4; ++n) load<64, ValueDim>(values[n], v[top + key_of(n)], 8 * quad, top + key_of(n) < end);
    }

    DEVICE void score(float (&scores)[Keys / 4]) const {
#pragma unroll
        for (int n = 0; n < Keys / 8; ++n) {
            float sums[4] = {};
#pragma unroll
            for (int i = 0; i < 4 * STEPS; i += 2) {
                const unsigned *q = queries[i / 4].lanes + i % 4, *k = keys[n][i / 4].lanes + i % 4;
                mma(T(), sums, {q[0], 0, q[1], 0}, k[0], k[1]);
            }
            scores[2 * n] = sums[0], scores[2 * n + 1] = sums[1];
        }
    }

    // Does the online softmax, and adds the values.
    DEVICE void accumulate(float (&scores)[Keys / 4]) {
        float new_max = row_max;
#pragma unroll
        for (float score : scores) new_max = fmaxf(new_max, score);
        new_max = across_row(new_max, [](float a, float b) { return fmaxf(a, b); });
        const float rescale = exp_of_difference(row_max, new_max);
        const float of_own_rows[2] = {__shfl_sync(~0u, rescale, 8 * member), __shfl_sync(~0u, rescale, 8 * member + 4)};
        row_max = new_max, row_sum *= rescale;
#pragma unroll
        for (float& score : scores) row_sum += score = exp_of_difference(score, new_max);
#pragma unroll
        for (int n = 0; n < 16 * LINES; ++n) result[n / 4][n % 4] *= of_own_rows[n % 2];
#pragma unroll
        for (int first = 0; first < Keys / 4; first += 4)
#pragma unroll
            for (int n = 0; n < 4 * LINES; ++n) {
                const auto column = [&](int key, unsigned half) {
                    return __byte_perm(values[first + key][n / 4].lanes[n % 4], values[first + key + 1][n / 4].lanes[n % 4], half);
                };
                const float* weights = scores + first;
                mma(T(), result[n], {column(0, 0x5410), column(0, 0x7632), column(2, 0x5410), column(2, 0x7632)},
                    pair(T(), weights[0], weights[1]), pair(T(), weights[2], weights[3]));
            }
    }

    DEVICE void store(Partial<ValueDim>* rows) const {
        const float sum = across_row(row_sum, [](float a, float b) { return a + b; });
        if (member == 0) rows[quad].row_max = row_max, rows[quad].row_sum = sum;
#pragma unroll
        for (int n = 0; n < 16 * LINES; ++n)
            if (const int column = n / 16 * 64 + 8 * quad + n % 16 / 2; column < ValueDim) rows[2 * member + n % 2].result[column] = result[n / 4][n % 4];
    }
};

// `heads_of(batch, group)` gives Heads. `scale` is all that their score_mod does to a plain score, or else 0.
template <class T, int HeadDim, int ValueDim, int Keys, bool ZeroesNaN, class HeadsOf, class Split>
DEVICE void decode_attention(HeadsOf heads_of, Index batches, Index groups, Index rows, float scale, Split splits) {
    int kv_splits = gridDim.x & -gridDim.x;  // The grid is an odd number of such groups.
    const Index tiles = quotient(rows + DECODE_ROWS - 1, DECODE_ROWS), block = quotient(blockIdx.x, kv_splits);
    const Index matrix = quotient(block, tiles), batch = quotient(matrix, groups), first_row = (block - matrix * tiles) * DECODE_ROWS;
    const int split = blockIdx.x - block * kv_splits;
    if (batch >= batches) return;
    pdl_wait();

    const auto heads = heads_of(batch, matrix - batch * groups);
    DecodeWarp<T, HeadDim, ValueDim, Keys> warp;
    const Index row = lesser_of(first_row + warp.quad, rows - 1);
    warp.template load<32, HeadDim>(warp.queries, heads.q[row], 8 * warp.member, true);
    const KeySpan span = KeySpan::of_rows<DECODE_ROWS>(heads.span_of, first_row, rows);
    if (span.end - span.begin <= DECODE_WARPS * Keys) kv_splits = 1;  // So empty slots cost no barrier.
    if (split >= kv_splits) return;

    const Index stride = kv_splits * DECODE_WARPS * Keys;
    Index top = span.begin + Index(split * DECODE_WARPS + threadIdx.x / 32) * Keys;
    warp.load_keys(heads.k, top, span.end), warp.load_values(heads.v, top, span.end);
#pragma unroll 1
    for (; top < span.end; top += stride) {
        float scores[Keys / 4];
        warp.score(scores);
        warp.load_keys(heads.k, top + stride, span.end);
        if (scale > 0.f && top >= span.plain_begin && lesser_of(top + Keys, span.end) <= span.plain_end) {
#pragma unroll
            for (float& score : scores) score *= scale;
        } else {
#pragma unroll
            for (int n = 0; n < Keys / 4; ++n) scores[n] = heads.modified(scores[n], row, lesser_of(top + warp.key_of(n), span.end - 1));
        }
#pragma unroll
        for (int n = 0; n < Keys / 4; ++n) scores[n] = top + warp.key_of(n) < span.end ? scores[n] : -INFINITE;
        warp.accumulate(scores);
        warp.load_values(heads.v, top + stride, span.end);
    }

    auto& partials = *dynamic_shared_memory<Partials<ValueDim, DECODE_WARPS, DECODE_ROWS>>();
    warp.store(partials.of_warps + threadIdx.x / 32 * DECODE_ROWS);
    __syncthreads();
    partials.template merge<DECODE_WARPS, true, ZeroesNaN>(heads.out, first_row, split, kv_splits, splits);
}
