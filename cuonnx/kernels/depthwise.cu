// Depthwise convolutions and pools, in which each channel is on its own.
//
// A thread takes a run of channels for a strip of pixels along x. Their windows overlap, so it
// loads each input once and hands it to all the pixels that need it.
#pragma once
#include "images.cuh"

// `weigh(tap, channel)` gives a function that takes a sum, an input and a lane to the next sum.
template <int Lanes, int Strip, class Sum, class Images, class Weigh, class Epilogue>
DEVICE void slide(const Images& images, Index channels, Sum nothing, const Weigh& weigh, const Epilogue& epilogue) {
    using Inputs = Pack<typename Images::Element, Lanes>;
    using X = typename Images::Across;
    constexpr int TOGETHER = X::TAPS <= 7 && X::DILATION == 1 ? X::TAPS : 1;  // taps that share their loads
    constexpr int SPAN = (Strip - 1) * X::STRIDE + TOGETHER;
    constexpr int UNROLLED = Images::TAPS <= 9 ? Images::TAPS : TOGETHER == 1 ? 4 : 1;

    const Index thread = Index(blockIdx.x) * blockDim.x + threadIdx.x, runs = quotient(channels, Lanes);
    const Index strips = quotient(images.x.outputs + Strip - 1, Strip);
    const Index strip = quotient(thread, runs), run = thread - strip * runs, line = quotient(strip, strips);
    const Index last = (line + 1) * images.x.outputs - 1;
    if (last >= images.pixels()) return;
    const Index first = line * images.x.outputs + (strip - line * strips) * Strip;
    const Place corner = images.corner(first);

    Inputs padding;
    Pack<Sum, Lanes> sums[Strip];
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane) {
        padding.lanes[lane] = nothing;
#pragma unroll
        for (int pixel = 0; pixel < Strip; ++pixel) sums[pixel].lanes[lane] = nothing;
    }
    wait_for_previous_kernel();
    const auto at_pixel = epilogue(run);

#pragma unroll UNROLLED
    for (int tap = 0; tap < Images::TAPS; tap += TOGETHER) {
        const Place left = corner + images.step(tap);
        Inputs inputs[SPAN];
#pragma unroll
        for (int n = 0; n < SPAN; ++n) {
            const Place at = left + Place{0, 0, n, n * images.x.pitch + run * Lanes};
            // The last strip of a line may overhang, even where there is no padding.
            const bool present = images.holds(at) & (n < TOGETHER || at.x < images.x.inputs);
            inputs[n] = padding;
            if (present) inputs[n] = Inputs::load(images.first + at.offset);
        }
#pragma unroll
        for (int n = 0; n < TOGETHER; ++n) {
            const auto combine = weigh(tap + n, run * Lanes);
#pragma unroll
            for (int pixel = 0; pixel < Strip; ++pixel)
#pragma unroll
                for (int lane = 0; lane < Lanes; ++lane) {
                    Sum& sum = sums[pixel].lanes[lane];
                    sum = combine(sum, Sum(inputs[pixel * X::STRIDE + n].lanes[lane]), lane);
                }
        }
    }
    finish_pixels<Strip>(at_pixel, first, 1, last, [&](int pixel) { return sums[pixel]; });
}

// The weights are [tap, channel].
template <int Lanes, int Strip, class Sum, class Images, class T, class Epilogue>
DEVICE void convolve_each_channel(const Images& images, Index channels, const T* weights, const Epilogue& epilogue) {
    const auto weigh = [=](int tap, Index channel) {
        const auto factors = Pack<T, Lanes>::load(weights + tap * channels + channel);
        return [=](Sum sum, Sum input, int lane) { return fma(input, Sum(factors.lanes[lane]), sum); };
    };
    slide<Lanes, Strip>(images, channels, Sum(0), weigh, epilogue);
}

template <int Lanes, int Strip, class Sum, class Images, class Combine, class Epilogue>
DEVICE void pool(const Images& images, Index channels, Sum nothing, Combine combine, const Epilogue& epilogue) {
    const auto weigh = [=](int, Index) { return [=](Sum sum, Sum input, int) { return combine(sum, input); }; };
    slide<Lanes, Strip>(images, channels, nothing, weigh, epilogue);
}
