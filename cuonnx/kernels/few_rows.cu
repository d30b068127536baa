// result = a * weights^T * alpha + bias, then GELU if asked, for an `a` of few rows.
//
// Such a product has too few tiles to fill the GPU, and spends its time waiting for weights.
// So the blocks of a cluster share a tile, each taking a part of the inner axis, and they start
// to fetch their weights while the previous kernel still runs.
#pragma once
#include "tiles.cuh"

constexpr int MOST_PARTS = 8;

DEVICE float tanh_gelu(float x) {
    return 0.5f * x * (1.f + tanh(0.7978845608f * (x + 0.044715f * x * x * x)));
}

// A thread's share of copying `Count` rows into shared memory, 128 bytes of each at a time.
template <class T, int Count, int Threads>
struct Feeder {
    static constexpr int SLAB = 128 / sizeof(T), UNIT = 16 / sizeof(T), APART = Threads / 8;
    const T* sources[Count / APART];
    unsigned lengths[Count / APART];  // what is left of each row from there on; 0 for no row

    DEVICE Feeder(const Rows<const T>& from, Index first_row, Index begin, Index length) {
        const Index column = lesser_of<Index>(threadIdx.x % 8 * UNIT, length);
#pragma unroll
        for (int n = 0; n < Count / APART; ++n) {
            const Index row = first_row + threadIdx.x / 8 + n * APART;
            lengths[n] = row < from.count ? length - column : 0;
            sources[n] = lengths[n] ? from[row] + begin + column : from.first;
        }
    }

    DEVICE void fetch(Tile<T, Count, SLAB>& to, unsigned slab) const {
#pragma unroll
        for (int n = 0; n < Count / APART; ++n) {
            const bool present = slab * SLAB < lengths[n];
            T* place = to.at(n * APART, threadIdx.x / 8, threadIdx.x % 8);
            copy_async(place, sources[n] + (present ? slab * SLAB : 0), present);
        }
    }
};

// A warp computes 32 rows by half of the tile's columns. Groups of warps take turns along the inner axis.
template <class T, int Height, int Width, int Groups, int Stages>
DEVICE void multiply_few_rows(
    Rows<T> result, Rows<const T> a, Rows<const T> weights, const T* bias,
    Index inner, int parts, float alpha, bool gelu
) {
    constexpr int THREADS = 2 * Height * Groups, SLAB = 128 / sizeof(T), COLUMNS = Width / 16;
    struct Stage {
        Tile<T, Height, SLAB> a;
        Tile<T, Width, SLAB> weights;
    };
    union Shared {
        Stage stages[Stages];
        float sums[Height][Width + 8];
    };
    Shared& shared = *dynamic_shared_memory<Shared>();

    const Index tile = quotient(blockIdx.x, parts), part = blockIdx.x - tile * parts;
    const Index tiles_down = quotient(a.count + Height - 1, Height), across = quotient(tile, tiles_down);
    const Index top = (tile - across * tiles_down) * Height, left = across * Width;
    const Index all_slabs = quotient(inner + SLAB - 1, SLAB), first_slab = quotient(all_slabs * part, parts);
    const unsigned slabs = quotient(all_slabs * (part + 1), parts) - first_slab;
    const Index begin = first_slab * SLAB, length = lesser_of<Index>(slabs * SLAB, inner - begin);
    const Feeder<T, Height, THREADS> a_feeder(a, top, begin, length);
    const Feeder<T, Width, THREADS> weight_feeder(weights, left, begin, length);

#pragma unroll
    for (int slab = 0; slab < Stages - 1; ++slab)
        if (slab < slabs) weight_feeder.fetch(shared.stages[slab].weights, slab);
    constexpr int FETCHED = (Stages - 1) * SLAB;
    const Index width = lesser_of<Index>(Width, weights.count - left);
    if (top == 0 && threadIdx.x < width)
        for (Index at = FETCHED; at < length; at += SLAB) prefetch_to_l2(weights[left + threadIdx.x] + begin + at);
    if (bias && threadIdx.x < width) prefetch_to_l2(bias + left + threadIdx.x);
    wait_for_previous_kernel();
#pragma unroll
    for (int slab = 0; slab < Stages - 1; ++slab) {
        if (slab < slabs) a_feeder.fetch(shared.stages[slab].a, slab);
        close_copy_group();
    }

    const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32, group = warp / (Height / 16);
    const unsigned column = warp % 2 * (Width / 2), row = warp / 2 % (Height / 32) * 32;
    float sums[2][COLUMNS][4] = {};
    Stage* current = shared.stages;
    Stage* spare = shared.stages + Stages - 1;
#pragma unroll 1
    for (unsigned slab = 0; slab < slabs; ++slab) {
        wait_for_copy_groups<Stages - 2>();
        __syncthreads();
        if (slab + Stages - 1 < slabs) {
            weight_feeder.fetch(spare->weights, slab + Stages - 1);
            a_feeder.fetch(spare->a, slab + Stages - 1);
        }
        close_copy_group();
        const Stage& stage = *(spare = current);
        current = current == shared.stages + Stages - 1 ? shared.stages : current + 1;
#pragma unroll
        for (int turn = 0; turn < 4 / Groups; ++turn) {
            const int step = turn * Groups + group;
            unsigned x[2][4], w[COLUMNS / 2][4];
#pragma unroll
            for (int m = 0; m < 2; ++m) stage.a.load_left(x[m], row + 16 * m, step);
#pragma unroll
            for (int n = 0; n < COLUMNS / 2; ++n) stage.weights.load_right(w[n], column + 16 * n, step);
#pragma unroll
            for (int n = 0; n < COLUMNS; ++n)
#pragma unroll
                for (int m = 0; m < 2; ++m)
                    mma(T(), sums[m][n], x[m], w[n / 2][n % 2 * 2], w[n / 2][n % 2 * 2 + 1]);
        }
    }

    // The groups add up their sums in shared memory, one after another.
#pragma unroll
    for (int turn = 0; turn < Groups; ++turn) {
        __syncthreads();
        if (turn != group) continue;
#pragma unroll
        for (int i = 0; i < 4; ++i)
#pragma unroll
            for (int n = 0; n < COLUMNS; ++n) {
                float* place = &shared.sums[row + 8 * i + lane / 4][column + 8 * n + lane % 4 * 2];
                Pack<float, 2> two = turn ? Pack<float, 2>::load(place) : Pack<float, 2>{};
                two.lanes[0] += sums[i / 2][n][i % 2 * 2];
                two.lanes[1] += sums[i / 2][n][i % 2 * 2 + 1];
                two.store(place);
            }
    }
    parts > 1 ? sync_cluster() : __syncthreads();

    // Each block finishes a share of the tile. The parts are added in a fixed order.
    const int runs = lesser_of<Index>(Height, a.count - top) * (Width / 4);
    for (unsigned run = part * THREADS + threadIdx.x; run < runs; run += parts * THREADS) {
        const int y = run / (Width / 4), x = run % (Width / 4) * 4;
        if (x >= width) continue;
        Pack<T, 4> four = bias ? Pack<T, 4>::load(bias + left + x) : Pack<T, 4>{};
        Pack<float, 4> of_part[MOST_PARTS] = {};
#pragma unroll
        for (int n = 0; n < MOST_PARTS; ++n)
            if (n < parts) of_part[n] = Pack<float, 4>::load(in_block(&shared.sums[y][x], n));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            float sum = 0.f;
#pragma unroll
            for (int n = 0; n < MOST_PARTS; ++n) sum += of_part[n].lanes[i];
            sum = sum * alpha + four.lanes[i];
            four.lanes[i] = gelu ? tanh_gelu(sum) : sum;
        }
        four.store(result[top + y] + left + x);
    }
    if (parts > 1) sync_cluster();  // Shared memory must last until the others have read it.
}
