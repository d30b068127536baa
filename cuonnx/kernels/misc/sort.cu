// A stable argsort of each row of keys, or the first few places of one (top-k).
//
// A block sorts a tile in shared memory. Longer rows then take up to three merges, each of as many
// runs as it needs to finish in three: an element finds its rank by a search in every other run.
// A run is cut to the places that are wanted, which makes a small k cheap. For such a k and many keys,
// a block reads a longer run, and sorts only those keys that beat the k-th best so far.
#pragma once
#include "common.cuh"
#include "grid_stride.cuh"

namespace sorting {

constexpr int TILE = 1024;  // a block has half as many threads
constexpr int ONE_MERGE = 6, TWO_MERGES = 36;  // the most tiles that they are used for
constexpr int SMALL_K = TILE / 4, ENOUGH_RUNS = 256, LONGEST_RUN = 64;  // The last counts tiles.

// Keys are known by their number among those of all rows.
template <class T>
struct Keys {
    const T* values;
    Index parts;
    bool descending;

    DEVICE T head(Index key) const { return values[key * parts]; }

    static DEVICE bool less(T a, T b) { return a < b || (b != b && a == a); }

    // `a` and `b` are the heads of the keys `i` and `j`.
    DEVICE bool precedes(T a, Index i, T b, Index j) const {
        for (Index part = 1;; ++part) {
            if (less(a, b)) return !descending;
            if (less(b, a)) return descending;
            if (part == parts) return i < j;
            a = values[i * parts + part], b = values[j * parts + part];
        }
    }
};

// A row of the result holds the wanted places, and two spare rows that the merges take turns in.
struct Plan {
    Index length, wanted, first_run, tiles;  // A tile gives the wanted places of a first run.
    int merges;

    DEVICE Plan(Index rows, Index length, Index wanted)
        : length(length), wanted(wanted),
          first_run(TILE * (wanted <= SMALL_K && length > TILE ? clamp<Index>(rows * length / (TILE * ENOUGH_RUNS), 1, LONGEST_RUN) : 1)),
          tiles(quotient(length + first_run - 1, first_run)),
          merges((tiles > 1) + (tiles > ONE_MERGE) + (tiles > TWO_MERGES)) {}

    // Gives the offset of a row after some merges.
    DEVICE Index start(Index row, int done) const {
        return row * (wanted + 2 * length) + (done == merges ? 0 : wanted + done % 2 * length);
    }

    DEVICE Index fan_in() const {
        if (merges == 1) return tiles;
        Index fan_in = 2;
        while (fan_in * fan_in * (merges == 3 ? fan_in : 1) < tiles) ++fan_in;
        return fan_in;
    }
};

template <class T>
struct KeyTile {
    T heads[TILE];
    Index numbers[TILE];  // -1 for padding, which comes last
    int count;            // of the keys that have asked for a slot

    // Sorts each `span` keys, a power of two, by a bitonic network.
    DEVICE void sort(const Keys<T>& keys, int span) {
        for (int size = 2; size <= span; size *= 2) {
            for (int step = size / 2; step > 0; step /= 2) {
                // Mirroring the first step lets every comparison have the same direction.
                const int low = 2 * threadIdx.x - (threadIdx.x & (step - 1));
                const int high = low ^ (2 * step == size ? size - 1 : step);
                const T a = heads[low], b = heads[high];
                const Index i = numbers[low], j = numbers[high];
                if (j >= 0 && (i < 0 || keys.precedes(b, j, a, i)))
                    heads[low] = b, heads[high] = a, numbers[low] = j, numbers[high] = i;
                __syncthreads();
            }
        }
    }

    // Leaves the first `wanted` of the keys from `first` to `end` in order. Whenever the tile is full, it drops the rest.
    DEVICE void select(const Keys<T>& keys, Index first, Index end, int wanted) {
        constexpr int LOADS = 4;
        T limit = {};
        Index limit_number = -1;
        if (threadIdx.x == 0) count = 0;
        __syncthreads();
        for (Index base = first; base < end; base += LOADS * TILE / 2) {
            const auto number = [&](int n) { return base + n * TILE / 2 + Index(threadIdx.x); };
            T own[LOADS];
            unsigned waiting = 0;
#pragma unroll
            for (int n = 0; n < LOADS; ++n) own[n] = keys.head(lesser_of(number(n), end - 1)), waiting |= (number(n) < end) << n;
            for (;;) {
#pragma unroll
                for (int n = 0; n < LOADS; ++n) {
                    const bool counts = waiting >> n & 1 && (limit_number < 0 || keys.precedes(own[n], number(n), limit, limit_number));
                    const int slot = counts ? atomicAdd(&count, 1) : -1;
                    if (slot >= TILE) continue;
                    if (counts) heads[slot] = own[n], numbers[slot] = number(n);
                    waiting &= ~(1 << n);
                }
                if (__syncthreads_and(!waiting)) break;
                sort(keys, TILE);
                limit = heads[wanted - 1], limit_number = numbers[wanted - 1];
                if (threadIdx.x == 0) count = wanted;
                __syncthreads();
            }
        }
        const int filled = count;
        for (int slot = filled + threadIdx.x; slot < TILE; slot += TILE / 2) numbers[slot] = -1;
        __syncthreads();
        sort(keys, power_of_two(filled));
    }
};

// Short rows share a tile, each padded to a power of two.
template <class T>
DEVICE void sort_tiles(Int64* out, const T* in, Index rows, Index length, Index parts, Index wanted, bool descending) {
    __shared__ KeyTile<T> tile;
    const Keys<T> keys{in, parts, descending};
    const Plan plan(rows, length, wanted);
    const int span = power_of_two(lesser_of<Index>(length, TILE)), rows_per_tile = TILE / span;
    const Index jobs = quotient(rows + rows_per_tile - 1, rows_per_tile) * plan.tiles;

    for (Index job = blockIdx.x; job < jobs; job += gridDim.x) {
        const Index group = quotient(job, plan.tiles), first = (job - group * plan.tiles) * plan.first_run;
        const auto each_slot = [&](auto work) {
            for (int slot = threadIdx.x; slot < TILE; slot += TILE / 2) {
                const Index row = group * rows_per_tile + slot / span, place = first + (slot & (span - 1));
                work(slot, row, place, row < rows && place < length);
            }
        };
        if (plan.first_run > TILE) {
            tile.select(keys, group * length + first, group * length + lesser_of(first + plan.first_run, length), wanted);
        } else {
            each_slot([&](int slot, Index row, Index place, bool real) {
                tile.numbers[slot] = real ? row * length + place : -1;
                tile.heads[slot] = keys.head(real ? tile.numbers[slot] : 0);
            });
            __syncthreads();
            tile.sort(keys, span);
        }
        each_slot([&](int slot, Index row, Index place, bool real) {
            if (real && place - first < wanted) out[plan.start(row, 0) + place] = tile.numbers[slot] - row * length;
        });
    }
}

template <class T>
DEVICE void merge_runs(
    Int64* out, const T* in, Index rows, Index length, Index parts, Index wanted, bool descending, int done
) {
    const Plan plan(rows, length, wanted);
    if (done >= plan.merges) return;
    const Keys<T> keys{in, parts, descending};
    const Index fan_in = plan.fan_in();
    Index run = plan.first_run;
    for (int n = 0; n < done; ++n) run *= fan_in;
    const Index runs = quotient(length + run - 1, run), live = lesser_of(run, wanted);
    const Index each_row = (runs - 1) * live + lesser_of(live, length - (runs - 1) * run);

    each_in_grid(rows * each_row, [&](Index n) {
        const Index row = quotient(n, each_row), own = quotient(n - row * each_row, live);
        const Index first_run = quotient(own, fan_in) * fan_in, base = row * length;
        const Int64* from = out + plan.start(row, done);
        Index rank = n - row * each_row - own * live;
        const Index key = base + Index(from[own * run + rank]);
        const T head = keys.head(key);
        for (Index other = first_run; other < lesser_of(first_run + fan_in, runs) && rank < wanted; ++other) {
            if (other == own) continue;
            rank += count_while(lesser_of(live, length - other * run), [&](Index at) {
                const Index other_key = base + Index(from[other * run + at]);
                return keys.precedes(keys.head(other_key), other_key, head, key);
            });
        }
        if (rank < wanted) out[plan.start(row, done + 1) + first_run * run + rank] = key - base;
    });
}

}  // namespace sorting
