// The statistics of a group norm on channels-last images, in one pass over them.
//
// The first kernel cuts each image's pixels into parts, and finds the moments of each channel in each part.
// The second merges those of a group, and gives each channel the factor and the shift that normalise it.
#pragma once
#include "common.cuh"

namespace norms {

struct alignas(8) Moments {
    float mean, squares;  // The squares are those of the distances from the mean.
};

// Adds values up by their distances from a pivot. That is close to their mean, so that little cancels.
struct Sums {
    float pivot = 0, distances = 0, squares = 0;

    DEVICE void add(float x) { distances += x - pivot, squares = fmaf(x - pivot, x - pivot, squares); }

    DEVICE void add(const Moments& part, float count) {
        const float distance = part.mean - pivot;
        distances += count * distance, squares += part.squares + count * distance * distance;
    }

    DEVICE Moments of(float count) const {
        const float offset = distances / count;
        return {pivot + offset, greater_of(squares - distances * offset, 0.f)};
    }
};

// The parts of an image. All images together have no more than `images + spare`.
struct Parts {
    Index pixels, each, count;

    DEVICE Parts(Index images, Index pixels, Index spare) : pixels(pixels) {
        each = greater_of<Index>(quotient(pixels - 1, greater_of<Index>(quotient(spare, images), 1)) + 1, 16);
        count = quotient(pixels - 1, each) + 1;
    }

    DEVICE Index length(Index part) const { return lesser_of(each, pixels - part * each); }
};

// The result has the factors of all images, then their shifts, and then the Moments of their parts.
template <int Channels>
DEVICE Moments* moments_in(float* result, Index images) { return reinterpret_cast<Moments*>(result + 2 * images * Channels); }

// A thread keeps to one vector of channels, and takes every ROWS-th pixel of its block's part.
template <int Channels, int Lanes, int Threads, class T>
DEVICE void channel_moments(float* result, Index images, Index pixels, Index spare, const T* image, Index offset, Index image_pitch, Index pitch) {
    constexpr int WIDTH = Channels < Threads * Lanes ? Channels : Threads * Lanes, ROWS = Threads * Lanes / WIDTH, LOADS = 4;
    __shared__ Moments of_row[ROWS][WIDTH];
    const Parts parts(images, pixels, spare);
    const int row = threadIdx.x / (WIDTH / Lanes), column = threadIdx.x % (WIDTH / Lanes) * Lanes;
    for (Index block = blockIdx.x; block < images * parts.count; block += gridDim.x) {
        const Index item = quotient(block, parts.count), part = block - item * parts.count, length = parts.length(part);
        const auto count_of = [=](int row) { return float(quotient(length - row + ROWS - 1, ROWS)); };
        for (int left = 0; left < Channels; left += WIDTH) {
            if (row < ROWS && row < length && left + column < Channels) {
                const T* from = image + offset + item * image_pitch + part * parts.each * pitch + left + column;
                Sums sums[Lanes];
                for (Index first = row; first < length; first += LOADS * ROWS) {
                    Pack<T, Lanes> values[LOADS];
#pragma unroll
                    for (int n = 0; n < LOADS; ++n) values[n] = Pack<T, Lanes>::load(from + lesser_of<Index>(first + n * ROWS, length - 1) * pitch);
#pragma unroll
                    for (int lane = 0; lane < Lanes; ++lane) {
                        if (first == row) sums[lane].pivot = values[0].lanes[lane];
#pragma unroll
                        for (int n = 0; n < LOADS; ++n) sums[lane].add(first + n * ROWS < length ? float(values[n].lanes[lane]) : sums[lane].pivot);
                    }
                }
#pragma unroll
                for (int lane = 0; lane < Lanes; ++lane) of_row[row][column + lane] = sums[lane].of(count_of(row));
            }
            __syncthreads();
            for (int channel = threadIdx.x; channel < WIDTH && left + channel < Channels; channel += Threads) {
                Sums sums{of_row[0][channel].mean};
#pragma unroll 8
                for (int n = 0; n < lesser_of<Index>(ROWS, length); ++n) sums.add(of_row[n][channel], count_of(n));
                moments_in<Channels>(result, images)[block * Channels + left + channel] = sums.of(length);
            }
            __syncthreads();
        }
    }
}

// A block takes one group of one image. Its first pass finds the mean, which is the pivot of the second.
template <int Channels, int Groups, int Threads>
DEVICE void norm_factors(float* result, Index images, Index pixels, Index spare, const float* scale, const float* shift, float epsilon) {
    constexpr int EACH = Channels / Groups;
    const Parts parts(images, pixels, spare);
    const auto total = [](float x) { return reduce_along_x(x, Threads, [](float a, float b) { return a + b; }); };
    for (Index block = blockIdx.x; block < images * Groups; block += gridDim.x) {
        const Index item = quotient(block, Groups), left = (block - item * Groups) * EACH;
        const Moments* from = moments_in<Channels>(result, images) + item * parts.count * Channels + left;
        const float count = float(pixels) * EACH;
        Moments group = {};
#pragma unroll
        for (int pass = 0; pass < 2; ++pass) {
            Sums sums{group.mean};
#pragma unroll 4
            for (Index n = threadIdx.x; n < parts.count * EACH; n += Threads) {
                const Index part = quotient(n, EACH);
                sums.add(from[part * Channels + n - part * EACH], parts.length(part));
            }
            group = Sums{sums.pivot, total(sums.distances), pass ? total(sums.squares) : 0}.of(count);
        }
        for (Index channel = left + threadIdx.x; channel < left + EACH; channel += Threads) {
            const float factor = scale[channel] / sqrt(group.squares / count + epsilon);
            result[item * Channels + channel] = factor;
            result[(images + item) * Channels + channel] = fmaf(-group.mean, factor, shift[channel]);
        }
    }
}

}  // namespace norms
