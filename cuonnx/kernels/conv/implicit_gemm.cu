// A convolution as an implicit GEMM, whose operand A is never stored: row `p` is the window of output pixel `p`.
//
// A block takes a tile of pixels by output channels, and goes along the windows in k-tiles. Where tiles
// are too few to fill the GPU, several blocks split K. The loader, the mainloop, the way of splitting,
// the prologue and the epilogue are plugged in. With no windows, it is a plain GEMM.
#pragma once
#include "conv/loaders.cuh"
#include "conv/mainloops.cuh"
#include "splits.cuh"

// The constants of a layer. Its channels are those of one group.
// An epilogue takes `Lanes` of them, and `Batch` pixels at once.
template <class Accumulator, class WeightType, int Groups, int Inputs, int Outputs, int Lanes, int Batch, bool ConstantWeights, bool MaySplit>
struct Layer {
    using Acc = Accumulator;
    using Weight = WeightType;
    static constexpr int GROUPS = Groups, INPUTS = Inputs, OUTPUTS = Outputs, LANES = Lanes, BATCH = Batch;
    static constexpr bool CONSTANT_WEIGHTS = ConstantWeights, MAY_SPLIT = MaySplit;
};

template <class Layer, class Loader, int BlockN, int Unrolled, class Copies, class Images, class Mainloop, class Split, class Prologue, class Epilogue>
DEVICE void implicit_gemm(const Images& images, const Mainloop& mainloop, int split_k, Split splits, const Prologue& prologue, const Epilogue& epilogue) {
    using T = typename Images::Element;
    using Acc = typename Layer::Acc;
    constexpr int BLOCK_M = Loader::BLOCK_M, STAGES = Loader::STAGES, THREADS = 2 * BLOCK_M, LANES = Layer::LANES;
    constexpr int ACROSS = (Layer::OUTPUTS + BlockN - 1) / BlockN, GRAIN = Loader::GRAIN, GRAINS = Loader::K_TILES / GRAIN;
    constexpr bool MAY_SPLIT = Layer::MAY_SPLIT && GRAINS > 1, IN_CLUSTER = MAY_SPLIT && Split::IN_CLUSTER;
    struct Stages {
        Tile<typename Layer::Weight, BlockN, 128 / sizeof(T)> weights[STAGES];
        typename Loader::Shared pixels;
    };
    struct Shared {
        union {
            Stages stages;
            Acc acc[BLOCK_M][BlockN + 8];
        };
        StageBarriers barriers[STAGES];
    };
    Shared& shared = *dynamic_shared_memory<Shared>();

    if (!MAY_SPLIT) split_k = 1;
    const unsigned tile = blockIdx.x / split_k, split = blockIdx.x - tile * split_k;
    const int left = tile % ACROSS * BlockN, group = tile / ACROSS % Layer::GROUPS;
    const int first_grain = GRAINS * split / split_k, grains = GRAINS * (split + 1) / split_k - first_grain;
    Loader loader(images, shared.stages.pixels, tile / ACROSS / Layer::GROUPS, first_grain, grains);
    if (loader.is_spare()) return;
    Copies of_pixels, of_weights;
    const auto load_weights = [&](int grain, int ahead, unsigned stage, unsigned phase) {
        const int column = loader.column(grain + ahead / GRAIN, ahead % GRAIN);
        mainloop.template load<THREADS>(shared.stages.weights[stage], shared.barriers[stage], phase, group * Layer::OUTPUTS + left, column, of_weights);
    };

    if (!Layer::CONSTANT_WEIGHTS) pdl_wait();
#pragma unroll 1
    for (int k_tile = 0; k_tile < STAGES && k_tile < grains * GRAIN; ++k_tile) {
        mainloop.init(shared.barriers[k_tile], THREADS / 32);
        load_weights(0, k_tile, k_tile, 0), of_weights.land();
    }
    loader.locate(group);
    if (Layer::CONSTANT_WEIGHTS) pdl_wait();
    loader.start(of_pixels);

    // In the epilogue a thread keeps to one vector of channels.
    constexpr int VECTORS = BlockN / LANES, ROWS = THREADS / VECTORS;
    const int column = threadIdx.x % VECTORS * LANES;
    const auto at_pixel = epilogue((group * Layer::OUTPUTS + lesser_of(left + column, Layer::OUTPUTS - LANES)) / LANES);

    Acc acc[BlockN / 8][4] = {};
    __syncthreads();  // The barriers are initialised.
    PipelineState<STAGES> state(0);
    unsigned previous = STAGES - 1;
#pragma unroll 1
    for (int grain = 0; grain < grains; ++grain) {
        loader.begin(grain);
#pragma unroll Unrolled
        for (int within = 0; within < GRAIN; ++within, state.advance()) {
            const auto refill = [&] {
                loader.refill(grain, previous, of_pixels);
                const int ahead = within + STAGES - 1;
                if (Loader::K_TILES > STAGES && (grain > 0 || within > 0) && grain + ahead / GRAIN < grains)
                    load_weights(grain, ahead, previous, state.phase + (state.stage > 0));
            };
            const auto& pixels = loader.operand(grain, within, state.stage, prologue);
            mainloop.template multiply<Loader::STEPS>(acc, pixels, shared.stages.weights[state.stage], shared.barriers[state.stage], state.phase, refill);
            of_pixels.land(), of_weights.land(), cp_async_commit();
            previous = state.stage;
        }
    }
    cp_async_wait<0>();
    if constexpr (MAY_SPLIT && !IN_CLUSTER)
        if (split_k > 1 && !splits.sum_in_last_block(acc, split_k)) return;
    __syncthreads();
    store_accumulators<BlockN, Mainloop::tall(BlockN)>(shared.acc, acc);
    if constexpr (IN_CLUSTER) split_k > 1 ? cluster_sync() : __syncthreads();
    else __syncthreads();

    // Each block of a cluster finishes a share of the rows.
    const auto share = [&](int n) { return IN_CLUSTER ? BLOCK_M * (split + n) / split_k : BLOCK_M * n; };
    const int first_row = share(0) + threadIdx.x / VECTORS, end_row = lesser_of<int>(share(1), loader.rows());
    if (threadIdx.x < ROWS * VECTORS && left + column < Layer::OUTPUTS) {
        if constexpr (IN_CLUSTER)
#pragma unroll 1
            for (int row = first_row; split_k > 1 && row < end_row; row += ROWS)
#pragma unroll 1
                for (int lane = 0; lane < LANES; lane += 4)
                    sum_in_cluster<(LANES < 4 ? LANES : 4)>(&shared.acc[row][column + lane], split_k);
        constexpr int BATCH = Layer::BATCH * ROWS < BLOCK_M ? Layer::BATCH : (BLOCK_M + ROWS - 1) / ROWS;
#pragma unroll 1
        for (int row = first_row; row < end_row; row += BATCH * ROWS) {
            const auto pixel = [&](int n) { return loader.pixel(row + n * ROWS, end_row); };
            store_pixels<BATCH>(at_pixel, pixel, [&](int n) { return Pack<Acc, LANES>::load(&shared.acc[row + n * ROWS][column]); });
        }
    }
    if constexpr (IN_CLUSTER)
        if (split_k > 1) cluster_sync();  // Shared memory must last until the other blocks have read it.
}
