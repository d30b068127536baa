// A convolution as a matrix product whose left operand is never stored: row `p` is the window of
// output pixel `p`, tap after tap, and is gathered from the images in units of 16 bytes.
//
// A block takes a tile of pixels by output channels, and goes along the windows in slabs of 128
// bytes. Where tiles are too few to fill the GPU, the blocks of a cluster share the slabs of one.
#pragma once
#include "hopper.cuh"
#include "images.cuh"
#include "tiles.cuh"

// The channels are those of one group. An epilogue takes `Lanes` of them, and `Batch` pixels at once.
template <class SumType, int Groups, int Inputs, int Outputs, int Lanes, int Batch, bool FixedWeights>
struct Layer {
    using Sum = SumType;
    static constexpr int GROUPS = Groups, INPUTS = Inputs, OUTPUTS = Outputs, LANES = Lanes, BATCH = Batch;
    static constexpr bool FIXED_WEIGHTS = FixedWeights;
};

// Each warp has 16 rows of the tile.
template <class T, int Height, int Width>
struct Slab {
    static constexpr int THREADS = 2 * Height, LENGTH = 128 / sizeof(T), UNIT = 16 / sizeof(T);
    Tile<T, Height, LENGTH> pixels;
    Tile<T, Width, LENGTH> weights;
};

// The three ways to multiply. Each fetches the weights of a slab, and adds the slab's products to
// `sums`, which are laid out like the results of mmas. Meanwhile it calls `fetch_next`.

// On sm_90. The pixels go through registers, where floats are rounded to TF32 instead of cut off.
struct WideMmas {
    static constexpr bool SHARES_TILES = true;
    const TensorMap& weights;

    template <class Slab>
    DEVICE void fetch(Slab& slab, Arrival& arrival, int row, int column, bool first_round) const {
        if (threadIdx.x != 0) return;
        if (first_round) arrival.create();
        arrival.expect(sizeof(slab.weights));
        arrival.copy(&slab.weights, weights, row, column);
    }

    template <int Steps, class T, int Height, int Width, class Next>
    DEVICE void multiply(
        float (&sums)[Width / 8][4], const Slab<T, Height, Width>& slab, Arrival& arrival, int round, Next fetch_next
    ) const {
        unsigned pixels[Steps][4];
#pragma unroll
        for (int step = 0; step < Steps; ++step) slab.pixels.load_left(pixels[step], step);
        arrival.wait(round);
        begin_wide_mmas(sums, pixels);
#pragma unroll
        for (int step = 0; step < Steps; ++step)
#pragma unroll
            for (int row = 0; row < Width; row += row + 64 <= Width ? 64 : 16) {
                const T* factors = slab.weights.at(row, 0, 2 * step);
                if (row + 64 <= Width) start_wide_mma_64(T(), sums + row / 8, pixels[step], factors);
                else start_wide_mma_16(T(), sums + row / 8, pixels[step], factors);
            }
        close_wide_mma_group();
        fetch_next();
        wait_for_wide_mma_groups<0>(sums);
    }
};

template <class T>
struct CopiedWeights {
    static constexpr bool SHARES_TILES = false;
    Rows<const T> weights;

    template <int Height, int Width>
    DEVICE void fetch(Slab<T, Height, Width>& slab, Arrival&, int top, int left, bool) const {
        const int unit = threadIdx.x % 8, column = left + unit * slab.UNIT;
        for (int row = threadIdx.x / 8; row < Width; row += slab.THREADS / 8) {
            const bool present = top + row < weights.count && column < weights.pitch;
            copy_async(slab.weights.at(0, row, unit), present ? weights[top + row] + column : weights.first, present);
        }
    }
};

// On the other cards from sm_80 on.
template <class T>
struct Mmas : CopiedWeights<T> {
    template <int Steps, int Height, int Width, class Next>
    DEVICE void multiply(
        float (&sums)[Width / 8][4], const Slab<T, Height, Width>& slab, Arrival&, int, Next fetch_next
    ) const {
        fetch_next();
#pragma unroll
        for (int step = 0; step < Steps; ++step) {
            unsigned pixels[4], factors[4];
            slab.pixels.load_left(pixels, step);
#pragma unroll
            for (int n = 0; n < Width / 8; n += 2) {
                slab.weights.load_right(factors, 8 * n, step);
                mma(T(), sums[n], pixels, factors[0], factors[1]);
                mma(T(), sums[n + 1], pixels, factors[2], factors[3]);
            }
        }
    }
};

// Without the tensor cores: for doubles, for floats with TF32 off, and on older cards.
template <class T>
struct Fmas : CopiedWeights<T> {
    template <int Steps, class Sum, int Height, int Width, class Next>
    DEVICE void multiply(
        Sum (&sums)[Width / 8][4], const Slab<T, Height, Width>& slab, Arrival&, int, Next fetch_next
    ) const {
        using Unit = Pack<T, 16 / sizeof(T)>;
        const unsigned lane = threadIdx.x % 32, top = threadIdx.x / 32 * 16;
        fetch_next();
#pragma unroll 1
        for (int unit = 0; unit < 2 * Steps; ++unit) {
            const Unit pixels[2] = {
                Unit::load(slab.pixels.at(top, lane / 4, unit)), Unit::load(slab.pixels.at(top + 8, lane / 4, unit))};
#pragma unroll
            for (int n = 0; n < Width / 8; ++n)
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const Unit factors = Unit::load(slab.weights.at(8 * n, lane % 4 * 2 + i % 2, unit));
#pragma unroll
                    for (int k = 0; k < slab.UNIT; ++k)
                        sums[n][i] = fma(Sum(pixels[i / 2].lanes[k]), Sum(factors.lanes[k]), sums[n][i]);
                }
        }
    }
};

// Adds to some of this block's sums those of the others in its cluster, in a fixed order.
template <int Lanes, class Sum>
DEVICE void gather_sums(Sum* own, int parts) {
    constexpr int MOST_PARTS = 8;
    Pack<Sum, Lanes> of_part[MOST_PARTS];  // All the loads go first: a far block is slow to answer.
#pragma unroll
    for (int part = 0; part < MOST_PARTS; ++part)
        if (part < parts) of_part[part] = Pack<Sum, Lanes>::load(in_block(own, part));
#pragma unroll
    for (int part = 1; part < MOST_PARTS; ++part)
#pragma unroll
        for (int lane = 0; lane < Lanes; ++lane)
            if (part < parts) of_part[0].lanes[lane] += of_part[part].lanes[lane];
    of_part[0].store(own);
}

template <class Layer, int Height, int Width, int Stages, class Images, class Multiplier, class Epilogue>
DEVICE void convolve(const Images& images, const Multiplier& multiplier, int parts, const Epilogue& epilogue) {
    using T = typename Images::Element;
    using Sum = typename Layer::Sum;
    using Stage = Slab<T, Height, Width>;
    constexpr int THREADS = Stage::THREADS, LANES = Layer::LANES;
    constexpr int UNITS_IN_TAP = Layer::INPUTS / Stage::UNIT, UNITS = Images::TAPS * UNITS_IN_TAP;
    constexpr int SLABS = (UNITS + 7) / 8, STEPS = SLABS > 1 ? 4 : (UNITS + 1) / 2;
    constexpr int ACROSS = (Layer::OUTPUTS + Width - 1) / Width;
    constexpr bool MAY_SHARE = Multiplier::SHARES_TILES && SLABS > 1;
    struct Shared {
        union {
            Stage stages[Stages];
            Sum sums[Height][Width + 8];
        };
        Arrival arrivals[Stages];
    };
    Shared& shared = *dynamic_shared_memory<Shared>();

    if (!MAY_SHARE) parts = 1;
    const unsigned tile = blockIdx.x / parts, part = blockIdx.x - tile * parts;
    const int left = tile % ACROSS * Width, group = tile / ACROSS % Layer::GROUPS;
    const Index top = Index(tile / ACROSS / Layer::GROUPS) * Height, last_pixel = images.pixels() - 1;
    if (top > last_pixel) return;
    const int first_slab = SLABS * part / parts, slabs = SLABS * (part + 1) / parts - first_slab;

    // A thread copies one unit for each of four pixels. Spare rows repeat the last pixel.
    const unsigned unit = threadIdx.x % 8;
    Place corners[4];
    const auto fetch_pixels = [&](int slab, int stage) {
        const unsigned along = (first_slab + slab) * 8 + unit;
        Place step = images.step(along / UNITS_IN_TAP);
        step.offset += group * Layer::INPUTS + along % UNITS_IN_TAP * Stage::UNIT;
        if (unit >= 2 * STEPS) return;
#pragma unroll
        for (int n = 0; n < 4; ++n) {
            const Place at = corners[n] + step;
            const bool present = (UNITS % 8 == 0 || along < UNITS) & images.holds(at);
            T* to = shared.stages[stage].pixels.at(n * THREADS / 8, threadIdx.x / 8, unit);
            copy_async(to, images.first + (present ? at.offset : 0), present);
        }
    };
    const auto fetch_weights = [&](int slab, int stage) {
        const int row = group * Layer::OUTPUTS + left, column = (first_slab + slab) * Stage::LENGTH;
        multiplier.fetch(shared.stages[stage], shared.arrivals[stage], row, column, slab < Stages);
    };

    if (!Layer::FIXED_WEIGHTS) wait_for_previous_kernel();
#pragma unroll 1
    for (int slab = 0; slab < Stages && slab < slabs; ++slab) fetch_weights(slab, slab);
#pragma unroll
    for (int n = 0; n < 4; ++n)
        corners[n] = images.corner(lesser_of<Index>(top + n * THREADS / 8 + threadIdx.x / 8, last_pixel));
    if (Layer::FIXED_WEIGHTS) wait_for_previous_kernel();
#pragma unroll 1
    for (int slab = 0; slab < Stages; ++slab) {
        if (slab < slabs) fetch_pixels(slab, slab);
        close_copy_group();
    }

    // In the epilogue a thread keeps to one run of channels.
    constexpr int RUNS = Width / LANES, ROWS = THREADS / RUNS;
    const int column = threadIdx.x % RUNS * LANES;
    const auto at_pixel = epilogue((group * Layer::OUTPUTS + lesser_of(left + column, Layer::OUTPUTS - LANES)) / LANES);

    Sum sums[Width / 8][4] = {};
    wait_for_copy_groups<Stages - 1>();
#pragma unroll 1
    for (int slab = 0; slab < slabs; ++slab) {
        __syncthreads();  // This slab has arrived, and every warp has finished with the one before it.
        const unsigned stage = unsigned(slab) % Stages;
        multiplier.template multiply<STEPS>(sums, shared.stages[stage], shared.arrivals[stage], slab / Stages, [&] {
            if (const int next = slab - 1 + Stages; SLABS > Stages && slab > 0 && next < slabs) {
                fetch_weights(next, unsigned(next) % Stages);
                fetch_pixels(next, unsigned(next) % Stages);
            }
            if (slab > 0) close_copy_group();
        });
        wait_for_copy_groups<(Stages > 1 ? Stages - 2 : 0)>();
    }
    __syncthreads();
#pragma unroll
    for (int half = 0; half < 2; ++half)
        store_row<Width>(shared.sums[threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half], sums, half);
    if constexpr (MAY_SHARE) parts > 1 ? sync_cluster() : __syncthreads();
    else __syncthreads();

    // Each block of the cluster finishes a share of the rows.
    const int first_row = Height * part / parts + threadIdx.x / RUNS;
    const int last_row = lesser_of<Index>(Height * (part + 1) / parts - 1, last_pixel - top);
    if (threadIdx.x < ROWS * RUNS && left + column < Layer::OUTPUTS) {
        if constexpr (MAY_SHARE)
#pragma unroll 1
            for (int row = first_row; parts > 1 && row <= last_row; row += ROWS)
                gather_sums<LANES>(&shared.sums[row][column], parts);
        constexpr int BATCH = Layer::BATCH * ROWS < Height ? Layer::BATCH : (Height + ROWS - 1) / ROWS;
#pragma unroll 1
        for (int row = first_row; row <= last_row; row += BATCH * ROWS)
            finish_pixels<BATCH>(at_pixel, top + row, ROWS, top + last_row, [&](int n) {
                return Pack<Sum, LANES>::load(&shared.sums[row + n * ROWS][column]);
            });
    }
    if constexpr (MAY_SHARE)
        if (parts > 1) sync_cluster();  // Shared memory must last until the other blocks have read it.
}
