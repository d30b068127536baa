// Attention on the tensor cores, for any lengths, without storing the scores.
//
// A block takes 64 queries of one head, 16 to a warp, and streams tiles of keys and values
// through two buffers in shared memory. It keeps a running maximum and sum for each query, and
// rescales what it has accumulated whenever the maximum grows.
//
// In an mma result, a thread holds rows `lane / 4` and 8 below, at columns `2 * (lane % 4)` and
// the next. Those are elements 0, 1 (upper row) and 2, 3 (lower row) of each float[4] here.
#pragma once
#include "fused.cuh"

constexpr int THREADS = 128;
constexpr int QUERY_TILE = 64;

// The vectors of one head, one for each position. Each starts at a multiple of 16 bytes.
template <class T>
struct Rows {
    T* first;
    Index pitch;
    Index count;
    DEVICE T* operator[](Index position) const { return first + position * pitch; }
};

// Rows in shared memory. The 16 spare bytes spread a column over all the banks.
template <class T, int Count, int Width>
struct Tile {
    static constexpr int UNIT = 16 / sizeof(T);
    static constexpr int PADDED = (Width + 15) / 16 * 16;
    T rows[Count][PADDED + UNIT];

    // What lies past the last row or the width becomes zero.
    DEVICE void fetch(const Rows<const T>& from, Index start) {
        constexpr int PER_ROW = PADDED / UNIT;
#pragma unroll
        for (int first = 0; first < Count * PER_ROW; first += THREADS) {
            const int unit = first + threadIdx.x;
            if (first + THREADS > Count * PER_ROW && unit >= Count * PER_ROW) break;
            const int row = unit / PER_ROW, column = unit % PER_ROW * UNIT;
            const bool present = start + row < from.count && column < Width;
            copy_async(&rows[row][column], present ? from[start + row] + column : from.first, present);
        }
    }
};

template <class T>
DEVICE unsigned operand(unsigned bits) {
    return sizeof(T) == 4 ? to_tf32(__uint_as_float(bits)) : bits;
}

// Combines the values of the four threads that share a row.
template <class Combine>
DEVICE float across_row(float value, Combine combine) {
    value = combine(value, __shfl_xor_sync(~0u, value, 1));
    return combine(value, __shfl_xor_sync(~0u, value, 2));
}

// scores = queries * keys^T
template <class T, int Keys, int Width, int Steps>
DEVICE void multiply_keys(
    float (&scores)[Keys / 8][4], const unsigned (&queries)[Steps][4], const Tile<T, Keys, Width>& keys
) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int step = 0; step < Steps; ++step)
#pragma unroll
        for (int n = 0; n < Keys / 8; n += 2) {
            unsigned b[4];
            const int row = n * 8 + lane / 16 * 8 + lane % 8;
            load_matrices(b, &keys.rows[row][(2 * step + lane / 8 % 2) * keys.UNIT]);
            mma(T(), scores[n], queries[step], operand<T>(b[0]), operand<T>(b[1]));
            mma(T(), scores[n + 1], queries[step], operand<T>(b[2]), operand<T>(b[3]));
        }
}

// result += weights * values
template <class T, int Keys, int Width, int Groups>
DEVICE void multiply_values(
    float (&result)[Groups][4], const float (&weights)[Keys / 8][4], const Tile<T, Keys, Width>& values
) {
    const int lane = threadIdx.x % 32;
    if constexpr (sizeof(T) == 2) {
#pragma unroll
        for (int k = 0; k < Keys / 8; k += 2) {
            const float(&left)[4] = weights[k], (&right)[4] = weights[k + 1];
            const unsigned a[4] = {pair(T(), left[0], left[1]), pair(T(), left[2], left[3]),
                                   pair(T(), right[0], right[1]), pair(T(), right[2], right[3])};
#pragma unroll
            for (int n = 0; n < Groups; n += 2) {
                unsigned b[4];
                load_matrices_transposed(b, &values.rows[k * 8 + lane % 16][(n + lane / 16) * 8]);
                mma(T(), result[n], a, b[0], b[1]);
                mma(T(), result[n + 1], a, b[2], b[3]);
            }
        }
    } else {
        // A TF32 operand wants columns c and c + 4 in a thread, which holds 2c and 2c + 1.
        // The order of the keys is free, so the values are read in that order instead.
#pragma unroll
        for (int k = 0; k < Keys / 8; ++k) {
            const float(&w)[4] = weights[k];
            const unsigned a[4] = {to_tf32(w[0]), to_tf32(w[2]), to_tf32(w[1]), to_tf32(w[3])};
            const int row = k * 8 + lane % 4 * 2;
#pragma unroll
            for (int n = 0; n < Groups; ++n) {
                const int column = n * 8 + lane / 4;
                mma(T(), result[n], a, to_tf32(values.rows[row][column]), to_tf32(values.rows[row + 1][column]));
            }
        }
    }
}

// `adjust(score, query, key)` scales and masks. The keys from `horizon` on are hidden from this
// block, so it skips them once each of its rows has seen a score above `hidden`.
template <class T, int Width, int ValueWidth, int Keys, bool ZeroesNaN, class Adjust>
DEVICE void attend(
    Rows<const T> q, Rows<const T> k, Rows<const T> v, Rows<T> out,
    Index first_query, Index horizon, float hidden, Adjust adjust
) {
    struct Buffer {
        Tile<T, Keys, Width> keys;
        Tile<T, Keys, ValueWidth> values;
    };
    constexpr int UNIT = 16 / sizeof(T), STEPS = (Width + 2 * UNIT - 1) / (2 * UNIT);
    constexpr int GROUPS = Tile<T, Keys, ValueWidth>::PADDED / 8;
    constexpr float LOG2_E = 1.44269504f;

    Buffer* const buffers = dynamic_shared_memory<Buffer>();
    const auto fetch = [&](Index start) {
        if (start < k.count) {
            buffers[start / Keys % 2].keys.fetch(k, start);
            buffers[start / Keys % 2].values.fetch(v, start);
        }
        close_copy_group();
    };
    const int lane = threadIdx.x % 32;
    const Index upper = first_query + threadIdx.x / 32 * 16 + lane / 4;
    // Rows past the end repeat the last query, and are not stored.
    const Index query[2] = {lesser_of(upper, q.count - 1), lesser_of(upper + 8, q.count - 1)};

    wait_for_previous_kernel();
    fetch(0);
    unsigned queries[STEPS][4];
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int column = (2 * step + i / 2) * UNIT;
            const auto words = reinterpret_cast<const unsigned*>(q[query[i % 2]] + column);
            queries[step][i] = column < Width ? operand<T>(words[lane % 4]) : 0;
        }

    float result[GROUPS][4] = {}, largest[2] = {-INFINITE, -INFINITE}, total[2] = {};
    for (Index start = 0;; start += Keys) {
        fetch(start + Keys);
        wait_for_copy_groups<1>();
        __syncthreads();
        const Buffer& buffer = buffers[start / Keys % 2];

        float scores[Keys / 8][4] = {};
        multiply_keys(scores, queries, buffer.keys);
        const auto adjust_all = [&](bool whole_tile) {
#pragma unroll
            for (int n = 0; n < Keys / 8; ++n)
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const Index key = start + lane % 4 * 2 + (n * 8 + i % 2);
                    const Index safe = whole_tile ? key : lesser_of(key, k.count - 1);
                    const float score = adjust(scores[n][i], query[i / 2], safe);
                    scores[n][i] = key == safe ? score : -INFINITE;
                }
        };
        if (start + Keys <= k.count) adjust_all(true);
        else adjust_all(false);

#pragma unroll
        for (int row = 0; row < 2; ++row) {
            float most = largest[row];
#pragma unroll
            for (int n = 0; n < Keys / 8; ++n)
                most = fmaxf(most, fmaxf(scores[n][2 * row], scores[n][2 * row + 1]));
            most = across_row(most, [](float a, float b) { return fmaxf(a, b); });
            // Subtract before scaling: a mask of the lowest float would overflow otherwise.
            const float shift = most == -INFINITE ? 0.f : most;
            const float rescale = quick_exp2((largest[row] - shift) * LOG2_E);
            largest[row] = most;
            total[row] *= rescale;
#pragma unroll
            for (int i = 2 * row; i < 2 * row + 2; ++i) {
#pragma unroll
                for (int n = 0; n < Keys / 8; ++n)
                    total[row] += scores[n][i] = quick_exp2((scores[n][i] - shift) * LOG2_E);
#pragma unroll
                for (int n = 0; n < GROUPS; ++n) result[n][i] *= rescale;
            }
        }
        multiply_values(result, scores, buffer.values);

        if (start + Keys >= k.count) break;
        // This is also the barrier after which the buffer may be filled again.
        if (__syncthreads_and(start + Keys >= horizon && fminf(largest[0], largest[1]) > hidden)) break;
    }
    wait_for_copy_groups<0>();

#pragma unroll
    for (int row = 0; row < 2; ++row) {
        const float sum = across_row(total[row], [](float a, float b) { return a + b; });
        const float inverse = 1.f / sum;
        const bool zero = ZeroesNaN && !(sum > 0.f);
        if (upper + 8 * row < q.count) {
#pragma unroll
            for (int n = 0; n < ValueWidth / 8; ++n) {
                Pack<T, 2> two;
                two.lanes[0] = zero ? 0.f : result[n][2 * row] * inverse;
                two.lanes[1] = zero ? 0.f : result[n][2 * row + 1] * inverse;
                two.store(out[query[row]] + n * 8 + lane % 4 * 2);
            }
        }
    }
}
