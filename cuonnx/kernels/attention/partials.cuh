// Merges the results of the warps and the blocks that have split the keys of the same queries.
#pragma once
#include "attention/rows.cuh"
#include "splits.cuh"

// The unnormalised result of one query over some of the keys.
template <int ValueDim>
struct Partial {
    float result[ValueDim], row_max, row_sum, padding[6];
};

// 16 bytes of the output, merged from the first `count` of at most `Most` partial results.
template <class T>
struct Merged {
    static constexpr int UNIT = 16 / sizeof(T);
    float row_max = -INFINITE, row_sum = 0.f;
    Pack<float, UNIT> acc;

    template <int Most, class Locate>
    static DEVICE Merged of(int count, unsigned column, Locate partial) {
        SplitResults<Merged, Most> splits;
        splits.count = count;
        splits.for_each([&](Merged& each, int n) {
            const auto* from = partial(n);
            each = {from->row_max, from->row_sum, Pack<float, UNIT>::load(from->result + column)};
        });
        Merged all{};
        splits.for_each([&](const Merged& each, int) { all.row_max = fmaxf(all.row_max, each.row_max); });
        splits.for_each([&](const Merged& each, int) {
            const float share = exp_of_difference(each.row_max, all.row_max);
            all.row_sum += share * each.row_sum;
#pragma unroll
            for (int i = 0; i < UNIT; ++i) all.acc.lanes[i] += share * each.acc.lanes[i];
        });
        return Most == 1 ? splits.values[0] : all;
    }

    template <bool ZeroesNaN>
    DEVICE void finish(T* to) const {
        const float inverse = 1.f / row_sum;
        Pack<T, UNIT> vector;
#pragma unroll
        for (int i = 0; i < UNIT; ++i) vector.lanes[i] = ZeroesNaN && !(row_sum > 0.f) ? 0.f : acc.lanes[i] * inverse;
        vector.store(to);
    }
};

// Holds the `Height` rows of each warp in shared memory, until they are merged and stored 16 bytes at a time.
template <int ValueDim, int Warps, int Height>
struct Partials {
    Partial<ValueDim> of_warps[Height * Warps], of_block[Height * Warps / 2];

    // The `kv_splits` blocks of a group all take part, or else only the first.
    template <int KvWarps, bool MaySplit, bool ZeroesNaN, class T, int Group, class Split>
    DEVICE void merge(const PackedRows<T, Group>& out, Index first_query, int split, int kv_splits, Split splits) {
        constexpr unsigned QUERIES = Height * Warps / KvWarps, UNIT = 16 / sizeof(T), PER_ROW = ValueDim / UNIT;
        Partial<ValueDim>* merged = of_block;
        if constexpr (!Split::IN_CLUSTER) merged = splits.template results<Partial<ValueDim>>() + blockIdx.x * QUERIES;
        const auto each_vector = [&](auto work) {
#pragma unroll
            for (unsigned first = 0; first < QUERIES * PER_ROW; first += 32 * Warps) {
                const unsigned query = (first + threadIdx.x) / PER_ROW, column = (first + threadIdx.x) % PER_ROW * UNIT;
                if (query >= QUERIES || first_query + query >= out.count) break;
                work(query, column);
            }
        };
        each_vector([&](unsigned query, unsigned column) {
            const auto of_warp = [&](int n) { return &of_warps[n * QUERIES + query]; };
            const auto own = Merged<T>::template of<KvWarps>(KvWarps, column, of_warp);
            if (!MaySplit || kv_splits == 1) return own.template finish<ZeroesNaN>(out[first_query + query] + column);
            own.acc.store(merged[query].result + column);
            if (column == 0) merged[query].row_max = own.row_max, merged[query].row_sum = own.row_sum;
        });
        if constexpr (MaySplit) {
            static_assert(KvWarps >= 2, "of_block has room for half of the queries");
            if (kv_splits == 1) return;
            const auto finish = [&](auto of_split) {
                each_vector([&](unsigned query, unsigned column) {
                    const auto all = Merged<T>::template of<MAX_CLUSTER>(kv_splits, column, [&](int n) { return of_split(n) + query; });
                    all.template finish<ZeroesNaN>(out[first_query + query] + column);
                });
            };
            if constexpr (Split::IN_CLUSTER) {
                cluster_sync();
                if (split == 0) finish([&](int n) { return map_shared_rank(merged, n); });
                cluster_sync();  // Shared memory must last until the first block has read it.
            } else if (splits.is_last(kv_splits)) {
                finish([&](int n) { return merged + (n - split) * int(QUERIES); });
            }
        }
    }
};
