// Flash attention on the tensor cores, for any lengths, without storing the scores.
//
// A block takes some queries of one head, 16 to a warp, and streams tiles of keys and values
// through two buffers in shared memory. Its online softmax keeps a running maximum and sum for each
// query, and rescales what it has accumulated whenever the maximum grows.
//
// Heads that share their keys and values are packed into the rows of one matrix of queries, so that a
// KV cache is read once and not once for each of them.
//
// A small call would leave most of the GPU idle. There, a block takes fewer queries, its warps
// split the keys of each tile, and their results are merged at the end. Several
// blocks also split the tiles of a long KV cache (flash-decoding).
#pragma once
#include "attention/partials.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS;

// The running state of a warp's 16 queries. A thread has a part of two of them.
template <class T, int HeadDim, int ValueDim>
struct OnlineSoftmax {
    static constexpr int UNIT = 16 / sizeof(T), STEPS = (HeadDim + 2 * UNIT - 1) / (2 * UNIT);
    static constexpr int GROUPS = (ValueDim + 15) / 16 * 2;
    unsigned queries[STEPS][4];
    float result[GROUPS][4] = {}, row_max[2] = {-INFINITE, -INFINITE}, row_sum[2] = {};

    DEVICE OnlineSoftmax(const T* upper, const T* lower) {
#pragma unroll
        for (int step = 0; step < STEPS; ++step)
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const int column = (2 * step + i / 2) * UNIT;
                const auto words = reinterpret_cast<const unsigned*>((i % 2 ? lower : upper) + column);
                queries[step][i] = column < HeadDim ? operand<T>(words[threadIdx.x % 4]) : 0;
            }
    }

    // Computes scores = queries * keys^T, for 8 * N keys from `first` on
    template <int N, class Keys>
    DEVICE void score(float (&scores)[N][4], const Keys& keys, int first) const {
#pragma unroll
        for (int step = 0; step < STEPS; ++step)
#pragma unroll
            for (int n = 0; n < N; n += 2) {
                unsigned b[4];
                keys.load_b(b, first + n * 8, step);
                mma(T(), scores[n], queries[step], b[0], b[1]);
                mma(T(), scores[n + 1], queries[step], b[2], b[3]);
            }
    }

    // Turns scores into weights, relative to the largest score so far.
    template <int N>
    DEVICE void update(float (&scores)[N][4]) {
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            float new_max = row_max[row];
#pragma unroll
            for (int n = 0; n < N; ++n) new_max = fmaxf(new_max, fmaxf(scores[n][2 * row], scores[n][2 * row + 1]));
            new_max = across_row(new_max, [](float a, float b) { return fmaxf(a, b); });
            const float rescale = exp_of_difference(row_max[row], new_max);
            row_max[row] = new_max;
            row_sum[row] *= rescale;
#pragma unroll
            for (int i = 2 * row; i < 2 * row + 2; ++i) {
#pragma unroll
                for (int n = 0; n < N; ++n) row_sum[row] += scores[n][i] = exp_of_difference(scores[n][i], new_max);
#pragma unroll
                for (int n = 0; n < GROUPS; ++n) result[n][i] *= rescale;
            }
        }
    }

    // Computes result += weights * values
    template <int N, class Values>
    DEVICE void accumulate(const float (&weights)[N][4], const Values& values, int first) {
        const unsigned lane = threadIdx.x % 32;
        if constexpr (sizeof(T) == 2) {
#pragma unroll
            for (int k = 0; k < N; k += 2) {
                const float(&left)[4] = weights[k], (&right)[4] = weights[k + 1];
                const unsigned a[4] = {pair(T(), left[0], left[1]), pair(T(), left[2], left[3]),
                                       pair(T(), right[0], right[1]), pair(T(), right[2], right[3])};
#pragma unroll
                for (int n = 0; n < GROUPS; n += 2) {
                    unsigned b[4];
                    ldmatrix_trans(b, values.at(first + k * 8, lane % 16, n + lane / 16));
                    mma(T(), result[n], a, b[0], b[1]);
                    mma(T(), result[n + 1], a, b[2], b[3]);
                }
            }
        } else {
            // A TF32 operand wants columns c and c + 4 in a thread, which holds 2c and 2c + 1.
            // The order of the keys is free, so the values are read in that order instead.
#pragma unroll
            for (int k = 0; k < N; ++k) {
                const float(&w)[4] = weights[k];
                const unsigned a[4] = {to_tf32(w[0]), to_tf32(w[2]), to_tf32(w[1]), to_tf32(w[3])};
                const auto value = [&](int row, int n) {
                    return to_tf32(values.at(first + k * 8, lane % 4 * 2 + row, 2 * n + lane / 16)[lane / 4 % 4]);
                };
#pragma unroll
                for (int n = 0; n < GROUPS; ++n) mma(T(), result[n], a, value(0, n), value(1, n));
            }
        }
    }

    DEVICE void store(Partial<ValueDim>* rows) const {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            auto& row = rows[half * 8 + threadIdx.x % 32 / 4];
            const float sum = across_row(row_sum[half], [](float a, float b) { return a + b; });
            if (threadIdx.x % 4 == 0) row.row_max = row_max[half], row.row_sum = sum;
            store_row<ValueDim>(row.result, result, half);
        }
    }
};

// `KvWarps` warps take the same queries. The keys from `kv_end` on are hidden from this block, so it skips
// them once each of its rows has seen a score above `hidden`. If it `MaySplit`, it takes every
// `kv_splits`-th tile from `split` on; `kv_splits` is a power of two.
template <class T, int HeadDim, int ValueDim, int Keys, bool ZeroesNaN, int KvWarps, bool MaySplit, class Heads, class Split>
DEVICE void attend(const Heads& heads, Index kv_end, float hidden, Split splits, Index first_query, int split = 0, int kv_splits = 1) {
    const auto& q = heads.q;
    const Rows<const T>&k = heads.k, &v = heads.v;
    struct Buffer {
        Tile<T, Keys, HeadDim> keys;
        Tile<T, Keys, ValueDim> values;
    };
    union Shared {
        Buffer buffers[2];
        Partials<ValueDim, WARPS, 16> partials;
    };
    Shared& shared = *dynamic_shared_memory<Shared>();
    const Index first_key = split * Keys, stride = kv_splits * Keys;
    const auto fetch = [&](Index start) {
        if (start < k.count) {
            Buffer& buffer = shared.buffers[(start & stride) != 0];
            buffer.keys.template load_async<THREADS>(k, start);
            buffer.values.template load_async<THREADS>(v, start);
        }
        cp_async_commit();
    };
    constexpr int OWN_KEYS = Keys / KvWarps;
    const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int first_own = KvWarps == 1 ? 0 : warp / (WARPS / KvWarps) * OWN_KEYS;
    const Index upper = first_query + warp % (WARPS / KvWarps) * 16 + lane / 4;
    // Rows past the end repeat the last query, and are not stored.
    const Index query[2] = {lesser_of(upper, q.count - 1), lesser_of(upper + 8, q.count - 1)};
    const bool is_spare = upper - Index(lane / 4) >= q.count;  // The whole warp only helps to fetch.

    pdl_wait();
    fetch(first_key);
    fetch(first_key + stride);
    OnlineSoftmax<T, HeadDim, ValueDim> softmax(q[query[0]], q[query[1]]);
#pragma unroll 1
    for (Index start = first_key; !MaySplit || start < k.count; start += stride) {
        cp_async_wait<1>();
        __syncthreads();
        const Buffer& buffer = shared.buffers[(start & stride) != 0];
        const auto take = [&](auto& scores, int first, bool all_exist) {
            softmax.score(scores, buffer.keys, first);
#pragma unroll
            for (int n = 0; n < sizeof(scores) / sizeof(scores[0]); ++n)
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const Index key = start + first + Index(lane % 4 * 2) + (n * 8 + i % 2);
                    const Index safe = all_exist ? key : lesser_of(key, k.count - 1);
                    const float score = heads.modified(scores[n][i], query[i / 2], safe);
                    scores[n][i] = key == safe ? score : -INFINITE;
                }
            softmax.update(scores);
            softmax.accumulate(scores, buffer.values, first);
        };
        if (KvWarps == 1 && !is_spare && start + Keys <= k.count) {
            float scores[Keys / 8][4] = {};
            take(scores, 0, true);
        } else if (!is_spare) {  // The last tile goes in steps, and ends with the keys.
#pragma unroll 1
            for (int first = first_own; first < first_own + OWN_KEYS && start + first < k.count; first += 16) {
                float scores[2][4] = {};
                take(scores, first, false);
            }
        }

        if (start + stride >= k.count) break;
        const bool rest_is_hidden =
            start + stride >= kv_end && (is_spare || fminf(softmax.row_max[0], softmax.row_max[1]) > hidden);
        if (__syncthreads_and(rest_is_hidden)) break;
        fetch(start + 2 * stride);
    }

    cp_async_wait<0>();
    __syncthreads();
    softmax.store(shared.partials.of_warps + 16 * warp);
    __syncthreads();
    shared.partials.template merge<KvWarps, MaySplit, ZeroesNaN>(heads.out, first_query, split, kv_splits, splits);
}

// The work of one block: a tile of the queries of one group of heads. `is_small` is for a call with few
// such tiles, or with few queries.
template <class T, int HeadDim, int ValueDim, int Keys, bool ZeroesNaN, bool MaySplit>
struct AttentionBlock {
    static constexpr int KV_WARPS = Keys / 16;
    bool is_small;
    int kv_splits;
    Index height, split, first_query, batch, group;

    DEVICE AttentionBlock(bool is_small, Index groups, Index queries) : is_small(is_small) {
        height = is_small ? 16 * WARPS / KV_WARPS : 16 * WARPS;
        const Index tiles = quotient(queries - 1 + height, height);
        kv_splits = MaySplit ? gridDim.x & -gridDim.x : 1;  // The grid is an odd number of such groups.
        const Index block = quotient(blockIdx.x, kv_splits), matrix = quotient(block, tiles);
        split = blockIdx.x - block * kv_splits;
        // The last tile comes first, because a causal mask leaves it the most work.
        first_query = (tiles - 1 - (block - matrix * tiles)) * height;
        batch = quotient(matrix, groups), group = matrix - batch * groups;
    }

    template <class... Arguments>
    DEVICE void run(const Arguments&... arguments) const {
        if (is_small) attend<T, HeadDim, ValueDim, Keys, ZeroesNaN, KV_WARPS, MaySplit>(arguments..., first_query, split, kv_splits);
        else attend<T, HeadDim, ValueDim, Keys, ZeroesNaN, 1, false>(arguments..., first_query);
    }
};
