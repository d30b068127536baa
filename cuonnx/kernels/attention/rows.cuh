// What all attention kernels know about the rows of the scores, each of which belongs to one query.
#pragma once
#include "smem_tile.cuh"

constexpr float LOG2_E = 1.44269504f;

// The queries or the results of a group of heads. Adjacent rows belong to the heads of one position.
template <class T, int Group>
struct PackedRows {
    T* first;
    Index pitch, head_pitch, count;
    DEVICE T* operator[](Index row) const { return first + quotient(row, Group) * pitch + Index(UIndex(row) % Group) * head_pitch; }
};

DEVICE float exp_of_difference(float x, float row_max) {
    // Subtract before scaling: a mask of the lowest float would overflow otherwise.
    return quick_exp2((x - (row_max == -INFINITE ? 0.f : row_max)) * LOG2_E);
}

// Combines the values of the four threads that share a row.
template <class Combine>
DEVICE float across_row(float value, Combine combine) {
    value = combine(value, __shfl_xor_sync(~0u, value, 1));
    return combine(value, __shfl_xor_sync(~0u, value, 2));
}

// The keys that matter to a row, or to all the rows of a tile. Masks hide those outside of `begin` to
// `end`. They leave the scores from `plain_begin` to `plain_end` as they are, so nothing is read for those.
struct KeySpan {
    Index begin, end, plain_begin, plain_end;

    DEVICE static KeySpan all(Index keys) { return {0, keys, 0, keys}; }

    // Applies a row of `attention_spans.py`: its first key, its end, and whether it has no gaps.
    DEVICE void within(Int64 packed) {
        begin = packed & 0x7fffffff, end = lesser_of<Index>(end, packed >> 31 & 0x7fffffff);
        plain_begin = begin, plain_end = packed >> 62 ? end : 0;
    }

    DEVICE void plain_before(Index limit) { plain_end = lesser_of(plain_end, limit); }
    DEVICE void hidden_from(Index limit) { end = lesser_of(end, limit); }

    // A finite fill hides a key only beside a score that has none.
    DEVICE void hide_nothing_unless_some_are_plain(Index keys) {
        if (plain_begin >= plain_end) begin = 0, end = keys;
    }

    DEVICE void join(const KeySpan& other) {
        begin = lesser_of(begin, other.begin), end = greater_of(end, other.end);
        plain_begin = greater_of(plain_begin, other.plain_begin), plain_end = lesser_of(plain_end, other.plain_end);
    }

    // Joins the spans of the rows from `first` on. The whole warp must call it.
    template <int Count, class SpanOf>
    DEVICE static KeySpan of_rows(SpanOf span_of, Index first, Index rows) {
        const auto own = [&](int n) { return span_of(lesser_of<Index>(first + n + threadIdx.x % (Count < 32 ? Count : 32), rows - 1)); };
        KeySpan span = own(0);
#pragma unroll
        for (int n = 32; n < Count; n += 32) span.join(own(n));
#pragma unroll
        for (int step = 1; step < 32 && step < Count; step *= 2) {
            const auto swapped = [=](Index x) { return __shfl_xor_sync(~0u, x, step); };
            span.join({swapped(span.begin), swapped(span.end), swapped(span.plain_begin), swapped(span.plain_end)});
        }
        return span;
    }
};

// The operands of one group of heads in one item of the batch. `score_mod(scores, row, vector)` scales
// and masks a vector of adjacent keys' scores, and `span_of(row)` gives a KeySpan.
template <class T, int Group, class ScoreMod, class SpanOf>
struct Heads {
    PackedRows<const T, Group> q;
    Rows<const T> k, v;
    PackedRows<T, Group> out;
    ScoreMod score_mod;
    SpanOf span_of;

    // This is for a kernel whose vectors have one lane.
    DEVICE float modified(float score, Index row, Index key) const {
        Pack<float, 1> one;
        one.lanes[0] = score;
        return score_mod(one, row, key).lanes[0];
    }
};

template <class T, int Group, class ScoreMod, class SpanOf>
DEVICE auto heads(PackedRows<const T, Group> q, Rows<const T> k, Rows<const T> v, PackedRows<T, Group> out, ScoreMod score_mod, SpanOf span_of) {
    return Heads<T, Group, ScoreMod, SpanOf>{q, k, v, out, score_mod, span_of};
}
