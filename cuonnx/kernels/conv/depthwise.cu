// Depthwise convolutions and pools, in which each channel is on its own or in a very small group.
//
// A thread takes a vector of channels for a strip of pixels along x. Their windows overlap, so it
// loads each input once and hands it to all the pixels that need it.
#pragma once
#include "conv/window.cuh"

// `weigh(tap, channel)` gives a function from an accumulator, the inputs and a lane to the next accumulator.
template <int Lanes, int Strip, class Acc, class Images, class Weigh, class Epilogue>
DEVICE void slide(const Images& images, Index channels, Acc identity, const Weigh& weigh, const Epilogue& epilogue) {
    using Inputs = Pack<typename Images::Element, Lanes>;
    using X = typename Images::Across;
    constexpr int TOGETHER = X::TAPS <= 7 && X::DILATION == 1 ? X::TAPS : 1;  // taps that share their loads
    constexpr int SPAN = (Strip - 1) * X::STRIDE + TOGETHER;
    constexpr int UNROLLED = Images::TAPS <= 9 ? Images::TAPS : TOGETHER == 1 ? 4 : 1;

    const Index thread = Index(blockIdx.x) * blockDim.x + threadIdx.x, vectors = quotient(channels, Lanes);
    const Index strips = quotient(images.x.outputs + Strip - 1, Strip);
    const Index strip = quotient(thread, vectors), vector = thread - strip * vectors, line = quotient(strip, strips);
    const Index last = (line + 1) * images.x.outputs - 1;
    if (last >= images.pixels()) return;
    const Index first = line * images.x.outputs + (strip - line * strips) * Strip;
    const Place corner = images.corner(first);

    Inputs padding;
    Pack<Acc, Lanes> acc[Strip];
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane) {
        padding.lanes[lane] = identity;
#pragma unroll
        for (int pixel = 0; pixel < Strip; ++pixel) acc[pixel].lanes[lane] = identity;
    }
    pdl_wait();
    const auto at_pixel = epilogue(vector);
    if (Images::FILLED) padding = Inputs::load(images.padding);

#pragma unroll UNROLLED
    for (int tap = 0; tap < Images::TAPS; tap += TOGETHER) {
        const Place left = corner + images.step(tap);
        Inputs inputs[SPAN];
#pragma unroll
        for (int n = 0; n < SPAN; ++n) {
            const Place at = left + Place{0, 0, n, n * images.x.pitch + vector * Lanes};
            // The last strip of a line may overhang, even where there is no padding.
            const bool present = images.holds(at) & (n < TOGETHER || at.x < images.x.inputs);
            inputs[n] = padding;
            if (present) inputs[n] = Inputs::load(images.first + at.offset);
        }
#pragma unroll
        for (int n = 0; n < TOGETHER; ++n) {
            const auto combine = weigh(tap + n, vector * Lanes);
#pragma unroll
            for (int pixel = 0; pixel < Strip; ++pixel)
#pragma unroll
                for (int lane = 0; lane < Lanes; ++lane) {
                    Acc& sum = acc[pixel].lanes[lane];
                    sum = combine(sum, inputs[pixel * X::STRIDE + n], lane);
                }
        }
    }
    const auto pixel = [&](int n) { return Pixel{lesser_of<Index>(first + n, last), first + n <= last}; };
    store_pixels<Strip>(at_pixel, pixel, [&](int n) { return acc[n]; });
}

// The weights are [tap, input of the group, channel]. A vector holds whole groups.
template <int Lanes, int Strip, class Acc, int Group, class Images, class T, class Epilogue>
DEVICE void depthwise_conv(const Images& images, Index channels, const T* weights, const Epilogue& epilogue) {
    const auto weigh = [=](int tap, Index channel) {
        Pack<T, Lanes> factors[Group];
#pragma unroll
        for (int n = 0; n < Group; ++n)
            factors[n] = Pack<T, Lanes>::load(weights + (tap * Group + n) * channels + channel);
        return [=](Acc sum, const auto& inputs, int lane) {
#pragma unroll
            for (int n = 0; n < Group; ++n)
                sum = multiply_add(Acc(inputs.lanes[lane / Group * Group + n]), Acc(factors[n].lanes[lane]), sum);
            return sum;
        };
    };
    slide<Lanes, Strip>(images, channels, Acc(0), weigh, epilogue);
}

template <int Lanes, int Strip, class Acc, class Images, class Combine, class Epilogue>
DEVICE void pool(const Images& images, Index channels, Acc identity, Combine combine, const Epilogue& epilogue) {
    const auto next = [=](Acc sum, const auto& inputs, int lane) { return combine(sum, Acc(inputs.lanes[lane])); };
    slide<Lanes, Strip>(images, channels, identity, [=](int, Index) { return next; }, epilogue);
}
