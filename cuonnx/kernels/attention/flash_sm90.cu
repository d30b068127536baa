// Flash attention for long sequences on Hopper, by the method of FlashAttention-3.
//
// A block stays on its SM and takes job after job, each of which is a tile of the queries of one group of
// heads. A producer warpgroup loads the operands, and each consumer warpgroup has 64 of the queries. In one
// step, a consumer starts the wgmmas for this tile's scores and for the last tile's values, and does the
// softmax while the latter run. The consumers take turns to start theirs, so the tensor cores stay busy.
//
// The producer uses cp.async and not TMA, because a TMA descriptor would tie a launch to one length.
#pragma once
#include "attention/rows.cuh"
#include "pipeline.cuh"
#include "wgmma_columns.cuh"

// Rows of any width in shared memory, as one Tile for each 128 bytes of them. They are stored in such an order that
// a thread gets `Adjacent` neighbours among the columns of a wgmma's result, where it would get two.
template <class T, int Count, int Width, int Adjacent = 2>
struct WideTile {
    static constexpr int STEPS = (Width + 15) / 16, LINES = (Width + 63) / 64, LINE_BYTES = 128 * Count;
    Tile<T, Count, 64> lines[LINES];

    // Gives the offset in bytes of the 16 columns of one step.
    DEVICE static constexpr int offset(int step) { return step / 4 * LINE_BYTES + step % 4 * 32; }

    // Gives the row that is stored at a position.
    DEVICE static constexpr unsigned row_at(unsigned n) { return n - n % (4 * Adjacent) + n % 8 / 2 * Adjacent + n % (4 * Adjacent) / 8 * 2 + n % 2; }

    // A warpgroup starts to load `count` rows from `top` on, or as many as fit. The rest become 0.
    template <class Matrix>
    DEVICE void load_async(const Matrix& from, Index top, Index count) {
        const unsigned unit = threadIdx.x % 8, own = threadIdx.x % WARPGROUP / 8;
#pragma unroll
        for (int first = 0; first < Count; first += 16) {
            const T* row = from[top + Index(row_at(own)) + int(row_at(first))] + 8 * unit;
#pragma unroll
            for (int line = 0; line < LINES; ++line)
                if (const unsigned column = 64 * line + 8 * unit; column < 16 * STEPS)
                    cp_async(lines[line].at(first, own, unit), row + 64 * line, int(row_at(first)) < count - Index(row_at(own)) && column < Width);
        }
    }
};

// Stages that the producer fills and the consumers read in turn. Both count the tiles that have passed.
template <class Stage, int Stages>
struct TileRing {
    Stage* stages;
    StageBarriers* barriers;

    DEVICE Stage& acquire(unsigned n) const { return barriers[n % Stages].empty.wait(n / Stages - 1), stages[n % Stages]; }
    DEVICE MBarrier& full(unsigned n) const { return barriers[n % Stages].full; }
    DEVICE const Stage& operator[](unsigned n) const { return stages[n % Stages]; }
    DEVICE void wait(unsigned n) const { full(n).wait(n / Stages); }

    DEVICE void release(unsigned n) const { barriers[n % Stages].empty.arrive(); }
};

// What the producer tells the consumers of one job. It visits the tiles of keys from `span.begin` to `span.end`.
struct AttentionJob {
    Index batch, group, first_query, keys;
    KeySpan span;
};

// Deals the jobs out to the blocks. If masks make them `Uneven`, the jobs of a few matrices at a time are
// sorted by their position, up and down in turn, and the blocks take them forwards and backwards in turn.
// That gives all blocks about the same work, and the keys of those matrices stay in L2.
template <bool Uneven>
struct JobOrder {
    static constexpr int TOGETHER = Uneven ? 16 : 1;
    Index matrices, tiles;

    DEVICE Index number(unsigned round) const { return round * gridDim.x + (Uneven && round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x); }
    DEVICE bool exists(unsigned round) const { return number(round) < matrices * tiles; }

    DEVICE void locate(unsigned round, Index& matrix, Index& tile) const {
        const Index first = quotient(number(round), TOGETHER * tiles) * TOGETHER, rest = number(round) - first * tiles;
        const Index together = Uneven ? lesser_of<Index>(TOGETHER, matrices - first) : 1;
        tile = quotient(rest, together), matrix = first + rest - tile * together;
        if (quotient(first, TOGETHER) % 2 == 0) tile = tiles - 1 - tile;
    }
};

// The running maximum and sum of a thread's two rows.
struct RowStatistics {
    float row_max[2] = {-INFINITE, -INFINITE}, row_sum[2] = {}, rescale[2];

    // Turns `factor` times the scores into weights, relative to the largest so far.
    template <int N>
    DEVICE void update(float (&scores)[N][4], float factor) {
        float offset[2];
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            float most[2] = {scores[0][2 * row], scores[0][2 * row + 1]};
#pragma unroll
            for (int n = 2; n < 2 * N; ++n) most[n % 2] = fmaxf(most[n % 2], scores[n / 2][2 * row + n % 2]);
            const float tile_max = across_row(fmaxf(most[0], most[1]), [](float a, float b) { return fmaxf(a, b); });
            const float new_max = fmaxf(row_max[row], tile_max * factor);
            rescale[row] = exp_of_difference(row_max[row], new_max);
            row_max[row] = new_max;
            offset[row] = new_max == -INFINITE ? 0.f : -new_max;
        }
        // One FMA scales a score and subtracts the maximum, unless that is so large that its rounding would show.
        if (fmaxf(fabs(offset[0]), fabs(offset[1])) > 512.f) {
#pragma unroll
            for (int n = 0; n < 4 * N; ++n) scores[n / 4][n % 4] = scores[n / 4][n % 4] * factor + offset[n % 4 / 2];
            factor = 1.f, offset[0] = offset[1] = 0.f;
        }
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            float sums[2] = {row_sum[row] * rescale[row], -0.f};
#pragma unroll
            for (int n = 0; n < 2 * N; ++n) {
                float& score = scores[n / 2][2 * row + n % 2];
                sums[n % 2] += score = quick_exp2(fmaf(score, factor * LOG2_E, offset[row] * LOG2_E));
            }
            row_sum[row] = sums[0] + sums[1];
        }
    }
};

// `Consumers` warpgroups take tiles of `Keys` keys. If they `HoldQueries` in registers, shared memory is read less.
// score_mod takes vectors of `Lanes` keys, which must divide the number of keys.
template <class T, int HeadDim, int ValueDim, int Keys, int Consumers, int Stages, bool HoldQueries, bool ZeroesNaN, bool Uneven, int Lanes>
struct PersistentAttention {
    static constexpr int QUERIES = 64 * Consumers, Q_STAGES = HoldQueries || HeadDim > 128 ? 1 : 2, JOBS = Q_STAGES + 2, ADJACENT = Lanes > 2 ? Lanes : 2;
    static constexpr int PRODUCER_REGISTERS = Consumers == 2 ? 40 : 32, CONSUMER_REGISTERS = Consumers == 2 ? 232 : 160;
    using QTile = WideTile<T, QUERIES, HeadDim>;
    using KTile = WideTile<T, Keys, HeadDim, ADJACENT>;
    using VTile = WideTile<T, Keys, ValueDim, ADJACENT>;
    using Result = float[2 * VTile::STEPS][4];

    struct Shared {
        QTile q[Q_STAGES];
        KTile k[Stages];
        VTile v[Stages];
        StageBarriers of_q[Q_STAGES], of_k[Stages], of_v[Stages];
        MBarrier turns[Consumers];
        AttentionJob jobs[JOBS];
    };

    Shared& shared = *dynamic_shared_memory<Shared>();
    const TileRing<QTile, Q_STAGES> q{shared.q, shared.of_q};
    const TileRing<KTile, Stages> k{shared.k, shared.of_k};
    const TileRing<VTile, Stages> v{shared.v, shared.of_v};

    // `heads_of(batch, group)` gives Heads. `scale` is all that their score_mod does to a plain score, or else 0.
    template <class HeadsOf>
    DEVICE void run(HeadsOf heads_of, Index batch, Index groups, Index rows, float scale) const {
        const JobOrder<Uneven> order{batch * groups, quotient(rows + QUERIES - 1, QUERIES)};
        if (threadIdx.x == 0) {
            for (StageBarriers& each : shared.of_q) each.full.init(WARPGROUP + 1), each.empty.init(WARPGROUP * Consumers);
            for (StageBarriers& each : shared.of_k) each.full.init(WARPGROUP), each.empty.init(4 * Consumers);
            for (StageBarriers& each : shared.of_v) each.full.init(WARPGROUP), each.empty.init(4 * Consumers);
            for (MBarrier& turn : shared.turns) turn.init(4);
        }
        __syncthreads();
        pdl_wait();
        if (!order.exists(0)) return;
        const unsigned warpgroup = __shfl_sync(~0u, threadIdx.x / WARPGROUP, 0);
        if (warpgroup == Consumers) {
            setmaxnreg_dec<PRODUCER_REGISTERS>();
            produce(heads_of, order, groups);
        } else {
            setmaxnreg_inc<CONSUMER_REGISTERS>();
            consume(heads_of, order, warpgroup, scale);
        }
    }

    // The values lag one step behind their keys, so the first step gets zeros.
    template <class HeadsOf>
    DEVICE void produce(HeadsOf heads_of, JobOrder<Uneven> order, Index groups) const {
        Rows<const T> values = heads_of(0, 0).v;
        Index values_top = values.count;
        const auto load_values = [&](unsigned step) {
            v.acquire(step).load_async(values, values_top, values.count - values_top);
            v.full(step).arrive_after_copies();
        };
        unsigned step = 0;
#pragma unroll 1
        for (unsigned round = 0; order.exists(round); ++round) {
            Index matrix, tile;
            order.locate(round, matrix, tile);
            const Index batch = quotient(matrix, groups), group = matrix - batch * groups, first_query = tile * QUERIES;
            const auto heads = heads_of(batch, group);
            KeySpan span = KeySpan::of_rows<Uneven ? QUERIES : 1>(heads.span_of, first_query, heads.q.count);
            if (span.begin >= span.end) span.begin = 0, span.end = 1;
            span.begin &= -16;

            q.acquire(round).load_async(heads.q, first_query, heads.q.count - first_query);
            q.full(round).arrive_after_copies();
            if (threadIdx.x % WARPGROUP == 0) {
                shared.jobs[round % JOBS] = {batch, group, first_query, heads.k.count, span};
                q.full(round).arrive();
            }
#pragma unroll 1
            for (Index top = span.begin; top < span.end; top += Keys, ++step) {
                k.acquire(step).load_async(heads.k, top, heads.k.count - top);
                k.full(step).arrive_after_copies();
                load_values(step);
                values = heads.v, values_top = top;
            }
        }
        load_values(step);
        cp_async_commit(), cp_async_wait<0>();
    }

    template <class HeadsOf>
    DEVICE void consume(HeadsOf heads_of, JobOrder<Uneven> order, unsigned warpgroup, float scale) const {
        Result result = {};
        unsigned weights[Keys / 16][4] = {}, queries[QTile::STEPS][4], step = 0, round = 0;
        RowStatistics rows;
        Index top = 0, end = 0;
        // Only wgmmas read the keys and values. Each thread reads the queries and the job, so it releases those itself.
        const bool speaks_for_warp = threadIdx.x % 32 == 0;
#pragma unroll 1
        for (;; ++step, top += Keys) {
            const bool begins_job = top >= end;
            if (begins_job) {
                if (!order.exists(round += step > 0)) break;
                q.wait(round);
                top = shared.jobs[round % JOBS].span.begin, end = shared.jobs[round % JOBS].span.end;
                if constexpr (HoldQueries) {
#pragma unroll
                    for (int n = 0; n < QTile::STEPS; ++n) q[round].lines[n / 4].load_a(queries[n], threadIdx.x / 32 * 16, n % 4);
                }
            }
            float scores[Keys / 8][4];
            k.wait(step);
            shared.turns[warpgroup].wait(step - (warpgroup == 0));
            start_scores(scores, queries, q[round].lines[0].at(64 * warpgroup, 0, 0), k[step]);
            v.wait(step);
            start_values(result, weights, v[step]);
            if (speaks_for_warp) shared.turns[(warpgroup + 1) % Consumers].arrive();
            wgmma_wait<1>(scores);
            if (speaks_for_warp) k.release(step);
            if (HoldQueries ? begins_job : top + Keys >= end) q.release(round);

            const float last_sums[2] = {rows.row_sum[0], rows.row_sum[1]};
            if (begins_job) rows = {};
            const AttentionJob& job = shared.jobs[round % JOBS];
            const bool is_plain = scale > 0.f && top >= job.span.plain_begin && top + Keys <= job.span.plain_end;
            if (!is_plain) modify(scores, heads_of(job.batch, job.group), job, top);
            rows.update(scores, is_plain ? scale : 1.f);

            pin(scores), pin(rows.row_sum);
            v.wait(step);  // It has ended, but its branch keeps the assembler from waiting before the softmax.
            wgmma_wait<0>(result);
            if (speaks_for_warp) v.release(step);
            if (begins_job && step > 0) store(result, last_sums, heads_of, round - 1);
#pragma unroll
            for (int n = 0; n < 8 * VTile::STEPS; ++n) result[n / 4][n % 4] *= rows.rescale[n % 4 / 2];
#pragma unroll
            for (int n = 0; n < Keys / 4; ++n) weights[n / 4][n % 4] = pair(T(), scores[n / 2][n % 2 * 2], scores[n / 2][n % 2 * 2 + 1]);
        }
        v.wait(step);
        start_values(result, weights, v[step]);
        wgmma_wait<0>(result);
        store(result, rows.row_sum, heads_of, round - 1);
    }

    DEVICE static void start_scores(float (&scores)[Keys / 8][4], unsigned (&held)[QTile::STEPS][4], const T* queries, const KTile& keys) {
        const auto start = [&](auto adds, int n) {
            constexpr bool ADDS = is_same<decltype(adds), Adds>;
            if constexpr (HoldQueries) wgmma_columns<Keys, ADDS>(T(), scores, held[n], &keys, KTile::offset(n));
            else wgmma<ADDS>(T(), scores, queries, &keys, QTile::offset(n), KTile::offset(n));
        };
        wgmma_fence();
        start(Overwrites(), 0);
#pragma unroll
        for (int n = 1; n < QTile::STEPS; ++n) start(Adds(), n);
        wgmma_commit();
    }
    struct Adds {};
    struct Overwrites {};

    DEVICE static void start_values(Result& result, unsigned (&weights)[Keys / 16][4], const VTile& values) {
        wgmma_fence(result, weights);
#pragma unroll
        for (int n = 0; n < Keys / 16; ++n) start_columns<0>(result, weights[n], values, 16 * 128 * n);
        wgmma_commit();
    }

    // Covers the columns from the step `First` on with the few widths that wgmma.cuh has instructions for.
    template <int First>
    DEVICE static void start_columns(Result& result, const unsigned (&weights)[4], const VTile& values, int offset) {
        constexpr int LEFT = VTile::STEPS - First, TAKEN = LEFT >= 8 ? 8 : LEFT >= 4 ? 4 : 1;
        wgmma<16 * TAKEN, true, VTile::LINE_BYTES>(T(), result + 2 * First, weights, &values, offset + VTile::offset(First));
        if constexpr (LEFT > TAKEN) start_columns<First + TAKEN>(result, weights, values, offset);
    }

    DEVICE static Index own_row(const AttentionJob& job, int half) { return job.first_query + Index(threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half); }

    // Applies score_mod to a tile that a mask touches, or that goes past the last key.
    template <class Heads>
    DEVICE static void modify(float (&scores)[Keys / 8][4], const Heads& heads, const AttentionJob& job, Index top) {
        const Index first = quotient(top, Lanes) + Index(threadIdx.x % 4 * (ADJACENT / Lanes));
        const Index vectors = quotient(job.keys, Lanes), last = greater_of<Index>(vectors - 1, 0);
        const Index rows[2] = {lesser_of(own_row(job, 0), heads.q.count - 1), lesser_of(own_row(job, 1), heads.q.count - 1)};
#pragma unroll
        for (int n = 0; n < Keys / 2 / Lanes; ++n) {
            const int half = n % 2, own = n / 2 * Lanes, ahead = KTile::row_at(own / 2 * 8 + own % 2) / Lanes;
            const auto score = [&](int lane) -> float& { return scores[(own + lane) / 2][2 * half + (own + lane) % 2]; };
            Pack<float, Lanes> vector;
#pragma unroll
            for (int lane = 0; lane < Lanes; ++lane) vector.lanes[lane] = score(lane);
            vector = heads.score_mod(vector, rows[half], lesser_of(first + ahead, last));
#pragma unroll
            for (int lane = 0; lane < Lanes; ++lane) score(lane) = ahead < vectors - first ? vector.lanes[lane] : -INFINITE;
        }
    }

    // Stores the result of a job, and clears it. Neighbouring threads swap halves, so that each has 8 adjacent bytes.
    template <class HeadsOf>
    DEVICE void store(Result& result, const float (&sums)[2], HeadsOf heads_of, unsigned round) const {
        const AttentionJob& job = shared.jobs[round % JOBS];
        const auto out = heads_of(job.batch, job.group).out;
        const unsigned is_odd = threadIdx.x % 2, first = threadIdx.x % 4 / 2 * 4 + 8 * is_odd;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const float sum = across_row(sums[half], [](float a, float b) { return a + b; }), inverse = quick_reciprocal(sum);
            const bool exists = own_row(job, half) < out.count, is_zero = ZeroesNaN && !(sum > 0.f);
            T* const to = out[own_row(job, half)] + first;
            const auto take = [&](int n) {
                float &low = result[n][2 * half], &high = result[n][2 * half + 1];
                const unsigned both = is_zero ? 0 : pair(T(), low * inverse, high * inverse);
                return low = high = 0.f, both;
            };
#pragma unroll
            for (int n = 0; n < VTile::STEPS; ++n) {
                const unsigned left = take(2 * n), right = take(2 * n + 1), other = __shfl_xor_sync(~0u, is_odd ? left : right, 1);
                Pack<unsigned, 2> four;
                four.lanes[0] = is_odd ? other : left, four.lanes[1] = is_odd ? right : other;
                if (exists && 16 * n + first < ValueDim) four.store(reinterpret_cast<unsigned*>(to + 16 * n));
            }
        }
    }
};
