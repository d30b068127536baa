// The two loaders of the implicit GEMM, which bring a block's pixels into shared memory in units of 16 bytes.
//
// A loader decides which pixels a tile has, and in which order K goes through taps and channels. K is cut into grains
// of `GRAIN` k-tiles, which no split divides. A k-tile is known by its grain, counted from the block's first, and its
// place within that. After `start`, a loader may load and wait as a grain `begin`s, or in each `operand` and `refill`.
#pragma once
#include "conv/window.cuh"
#include "smem_tile.cuh"

struct NoPrologue {};

// Gathers each k-tile on its own, so it takes any window. A tile is adjacent pixels, and may span images.
template <class Layer, class Images, int BlockM, int Stages>
struct GatherLoader {
    using T = typename Images::Element;
    static constexpr int BLOCK_M = BlockM, STAGES = Stages, UNIT = 16 / sizeof(T), GRAIN = 1;
    static constexpr int UNITS_IN_TAP = (Layer::INPUTS + UNIT - 1) / UNIT, UNITS = Images::TAPS * UNITS_IN_TAP;
    static constexpr int K_TILES = (UNITS + 7) / 8, STEPS = K_TILES > 1 ? 4 : (UNITS + 1) / 2;
    // These are the bytes in the last unit of a tap, if it must be cut short: its weights are 0, but a float may be NaN.
    static constexpr int SHORT_UNIT = is_float<typename Layer::Acc> ? Layer::INPUTS * sizeof(T) % 16 : 0;
    static constexpr bool WHOLE_K_TILES = UNITS_IN_TAP % 8 == 0 && SHORT_UNIT == 0;
    static constexpr int AHEAD = K_TILES > Stages ? Stages - 1 : Stages;  // k-tiles that are in flight
    using Shared = Tile<T, BlockM, 8 * UNIT>[Stages];

    const Images& images;
    Shared& shared;
    const Index top;
    const int first, count;  // of the block's grains
    // A warp copies its own rows, and a thread one unit of four of them. Spare rows repeat the last.
    const unsigned unit = threadIdx.x % 8, warp_top = threadIdx.x / 32 * 16, own_row = threadIdx.x % 32 / 8;
    Place corners[4];

    DEVICE GatherLoader(const Images& images, Shared& shared, Index tile, int first, int count)
        : images(images), shared(shared), top(tile * BlockM), first(first), count(count) {}

    DEVICE bool is_spare() const { return top >= images.pixels(); }
    DEVICE int column(int k_tile, int) const { return (first + k_tile) * 8 * UNIT; }  // of the weights

    DEVICE int rows() const { return lesser_of<Index>(BlockM, images.pixels() - top); }
    DEVICE Pixel pixel(int row, int end) const { return {top + lesser_of(row, end - 1), row < end}; }

    DEVICE Index own_pixel(int n) const { return lesser_of<Index>(top + warp_top + own_row + 4 * n, images.pixels() - 1); }

    DEVICE void locate(int group) {
#pragma unroll
        for (int n = 0; n < 4; ++n) {
            corners[n] = images.corner(own_pixel(n));
            corners[n].offset += group * Layer::INPUTS + (WHOLE_K_TILES ? unit * UNIT : 0);
        }
    }

    template <class Copies>
    DEVICE void start(Copies& copies) const {
#pragma unroll 1
        for (int k_tile = 0; k_tile < AHEAD; ++k_tile) {
            if (k_tile < count) load(k_tile, k_tile, copies);
            copies.land(), cp_async_commit();
        }
    }

    DEVICE void begin(int) const {}

    DEVICE const auto& operand(int, int, unsigned stage, NoPrologue) const {
        cp_async_wait<AHEAD - 1>();
        return shared[stage];
    }

    // A matrix may have a prologue (see codegen/prologue.py), which each thread applies to the units that it has copied.
    template <class Prologue>
    DEVICE const auto& operand(int k_tile, int, unsigned stage, const Prologue& prologue) const {
        const int vector = (first + k_tile) * 8 + unit;
        const auto at_row = prologue(lesser_of(vector, UNITS - 1));
        cp_async_wait<AHEAD - 1>();
#pragma unroll
        for (int n = 0; n < 4 && (UNITS % 8 == 0 || vector < UNITS); ++n) {
            T* const own = shared[stage].at(warp_top, own_row + 4 * n, unit);
            at_row(own_pixel(n), Pack<T, UNIT>::load(own)).store(own);
        }
        return shared[stage];
    }

    template <class Copies>
    DEVICE void refill(int k_tile, unsigned free_stage, Copies& copies) const { if (K_TILES > Stages) load(k_tile + AHEAD, free_stage, copies); }

    template <class Copies>
    DEVICE void load(int k_tile, unsigned stage, Copies& copies) const {
        // Where taps are whole k-tiles, the tap is the same for all threads, and the unit is in `corners`.
        const unsigned along = (first + k_tile) * 8 + (WHOLE_K_TILES ? 0 : unit);
        const unsigned channel = along % UNITS_IN_TAP * UNIT;
        const bool exists = (k_tile < count) & (UNITS % 8 == 0 || along < UNITS);
        const Place step = images.step(along / UNITS_IN_TAP);
        if (unit >= 2 * STEPS) return;
#pragma unroll
        for (int n = 0; n < 4; ++n) {
            const Place at = corners[n] + step;
            const bool present = exists & images.holds(at);
            T* to = shared[stage].at(warp_top, own_row + 4 * n, unit);
            const Index offset = at.offset + channel;
            if constexpr (SHORT_UNIT == 0) images.template copy<(Images::TAPS > 1)>(copies, n, to, offset, present);
            else cp_async_partial(to, images.first + offset, !present ? 0 : channel + UNIT > Layer::INPUTS ? SHORT_UNIT : 16);
        }
    }
};

// A tile is a box of one image. The inputs under it, its patch, are loaded once and serve all taps, which
// saves most of the traffic through L2 and shared memory. A grain is a patch with 128 bytes of the channels, or
// with all of them if that does not divide them. They must be a multiple of 32 bytes. With two `Buffers`, the
// next patch loads while this one is multiplied.
template <class Layer, class Images, int BlockM, int Stages, int Buffers, int Depth, int Height, int Width>
struct PatchLoader {
    using T = typename Images::Element;
    using Z = typename Images::Deep;
    using Y = typename Images::Down;
    using X = typename Images::Across;
    static constexpr int BLOCK_M = BlockM, STAGES = Stages, UNIT = 16 / sizeof(T), STEPS = 4;
    static constexpr int GRAINS = Layer::INPUTS % (8 * UNIT) ? 1 : Layer::INPUTS / (8 * UNIT), UNITS_IN_TAP = Layer::INPUTS / UNIT / GRAINS;
    static constexpr int UNITS = Images::TAPS * UNITS_IN_TAP, GRAIN = (UNITS + 7) / 8, K_TILES = GRAINS * GRAIN;
    static constexpr int COLUMNS = X::span(Width), LINES = Y::span(Height), PIXELS = Z::span(Depth) * LINES * COLUMNS;
    static constexpr int PITCH = UNITS_IN_TAP + 1;  // It is odd, so eight adjacent pixels lie in different banks.
    using Shared = T[Buffers][PIXELS * PITCH][UNIT];

    const Images& images;
    Shared& shared;
    const int first, count;  // of the block's grains
    Index image, z, y, x;    // of the first output
    Place corner;
    unsigned own;  // the unit of the patch at which this lane's row of an ldmatrix begins

    DEVICE PatchLoader(const Images& images, Shared& shared, Index tile, int first, int count)
        : images(images), shared(shared), first(first), count(count) {
        x = images.x.peel_tile(tile, Width), y = images.y.peel_tile(tile, Height), z = images.z.peel_tile(tile, Depth);
        image = tile;
    }

    DEVICE bool is_spare() const { return image >= images.count; }
    DEVICE int column(int grain, int within) const { return GRAINS == 1 ? within * 8 * UNIT : within * Layer::INPUTS + (first + grain) * 8 * UNIT; }
    DEVICE int rows() const { return Depth * Height * Width; }

    DEVICE Pixel pixel(int row, int end) const {
        const Place at = place(row) + Place{z, y, x, 0};
        const bool exists = (row < end) & (at.z < images.z.outputs) & (at.y < images.y.outputs) & (at.x < images.x.outputs);
        return {exists ? ((image * images.z.outputs + at.z) * images.y.outputs + at.y) * images.x.outputs + at.x : 0, exists};
    }

    DEVICE void locate(int group) {
        corner = images.placed(images.z.start + z * Z::STRIDE, images.y.start + y * Y::STRIDE, images.x.start + x * X::STRIDE);
        corner.offset += image * images.pitch + group * Layer::INPUTS;
        const Place at = place(lesser_of<int>(threadIdx.x / 32 * 16 + threadIdx.x % 16, rows() - 1));
        own = slot(at.z * Z::STRIDE, at.y * Y::STRIDE, at.x * X::STRIDE) + threadIdx.x % 32 / 16;
    }

    DEVICE void start(AsyncCopies) const { load(0); }

    struct Operand {
        const Images& images;
        const T (*own)[UNIT];
        int within;

        // The last k-tile of a patch may be short.
        DEVICE void load_a(unsigned (&to)[4], int, int step) const {
            const unsigned unit = 8 * within + 2 * step;
            const Place tap = images.step(unit / UNITS_IN_TAP);
            if (unit < UNITS) ldmatrix(to, own + slot(tap.z, tap.y, tap.x) + unit % UNITS_IN_TAP);
#pragma unroll
            for (unsigned& bits : to) bits = unit < UNITS ? ::operand<T>(bits) : 0;
        }
    };

    DEVICE void begin(int grain) const {
        if (Buffers == 1 && grain > 0) __syncthreads(), load(grain);
        cp_async_wait<0>(), __syncthreads();
        if (Buffers > 1 && grain + 1 < count) load(grain + 1);
    }

    DEVICE Operand operand(unsigned grain, int within, unsigned, NoPrologue) const { return {images, shared[grain % Buffers] + own, within}; }
    DEVICE void refill(int, unsigned, AsyncCopies) const {}

    // The block takes whole lines at a time if it can, so that a thread keeps to one column.
    DEVICE void load(unsigned grain) const {
        constexpr unsigned MOST = 2 * BlockM / UNITS_IN_TAP, AT_ONCE = MOST < COLUMNS ? MOST : MOST - MOST % COLUMNS;
        static_assert(AT_ONCE > 0);
        const unsigned mine = threadIdx.x / UNITS_IN_TAP, unit = threadIdx.x % UNITS_IN_TAP;
        AsyncCopies copies;
#pragma unroll 2
        for (unsigned n = mine < AT_ONCE ? mine : PIXELS; n < PIXELS; n += AT_ONCE) {
            const unsigned column = (AT_ONCE % COLUMNS ? n : mine) % COLUMNS, line = n / COLUMNS, plane = PIXELS > LINES * COLUMNS ? line / LINES : 0;
            const Place at = corner + images.placed(plane, LINES > 1 ? line - plane * LINES : 0, column);
            const bool present = images.z.has(at.z) & images.y.has(at.y) & images.x.has(at.x);
            images.template copy<false>(copies, 0, shared[grain % Buffers][n * PITCH + unit], at.offset + (8 * (first + grain) + unit) * UNIT, present);
        }
        cp_async_commit();
    }

    DEVICE static unsigned slot(unsigned z, unsigned y, unsigned x) { return ((z * LINES + y) * COLUMNS + x) * PITCH; }

    // Gives the coordinates of the n-th pixel of the box.
    DEVICE static Place place(unsigned n) { return {Index(n / (Height * Width)), Index(n / Width % Height), Index(n % Width), 0}; }
};
