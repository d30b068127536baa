// The code that convolutions and pools share. It locates each window, and applies an epilogue
// (see codegen/epilogue.py), whose rows are the pixels of all the images.
#pragma once
#include "common.cuh"

// Output `i` reads the inputs at `start + i * Stride + tap * Dilation`.
template <int Taps, int Stride, int Dilation, bool Padded>
struct Axis {
    static constexpr int TAPS = Taps, STRIDE = Stride, DILATION = Dilation;
    Index inputs, outputs, start, pitch;

    DEVICE static constexpr int span(int outputs) { return (outputs - 1) * Stride + (Taps - 1) * Dilation + 1; }
    DEVICE bool has(Index position) const { return UIndex(position) < UIndex(inputs); }
    DEVICE bool holds(Index position) const { return !Padded || has(position); }  // for the tap of an output

    // Removes this axis's coordinate from the flat index of a pixel, and gives its first input.
    DEVICE Index peel(Index& pixel) const {
        const Index outer = quotient(pixel, outputs), own = pixel - outer * outputs;
        pixel = outer;
        return start + own * Stride;
    }

    // Does the same for the flat index of a tile of `size` outputs, and gives its first output.
    DEVICE Index peel_tile(Index& tile, int size) const {
        const Index tiles = quotient(outputs + size - 1, size), outer = quotient(tile, tiles), own = tile - outer * tiles;
        tile = outer;
        return own * size;
    }
};

// A position in an image, and its distance in memory from the first element of all.
struct Place {
    Index z, y, x, offset;
    DEVICE Place operator+(const Place& b) const { return {z + b.z, y + b.y, x + b.x, offset + b.offset}; }
};

// Channels-last images of three axes. Those with fewer have axes of length 1 in front.
// If they are `Filled`, their padding is not 0 but the zero point of their integers.
template <class T, class Z, class Y, class X, bool Filled>
struct Images {
    using Element = T;
    using Deep = Z;
    using Down = Y;
    using Across = X;
    static constexpr int LINES = Z::TAPS * Y::TAPS, TAPS = LINES * X::TAPS;
    static constexpr bool FILLED = Filled;
    const T* first;
    Index count, pitch;
    Z z;
    Y y;
    X x;
    const T* padding;  // 16 bytes of it, if they are filled

    DEVICE Index pixels() const { return count * z.outputs * y.outputs * x.outputs; }
    DEVICE bool holds(const Place& at) const { return z.holds(at.z) & y.holds(at.y) & x.holds(at.x); }

    DEVICE Place placed(Index deep, Index down, Index across) const {
        return {deep, down, across, deep * z.pitch + down * y.pitch + across * x.pitch};
    }

    // Starts the n-th of a thread's `copies`, which takes 16 bytes from `offset` on, or else padding.
    template <bool KeepInL1, class Copies>
    DEVICE void copy(Copies& copies, int n, T* to, Index offset, bool present) const {
        copies.template start<KeepInL1>(n, to, Filled && !present ? padding : first + offset, Filled || present);
    }

    // Gives the place where the window of an output pixel begins.
    DEVICE Place corner(Index pixel) const {
        const Index across = x.peel(pixel), down = y.peel(pixel), deep = z.peel(pixel);
        return placed(deep, down, across) + Place{0, 0, 0, pixel * pitch};
    }

    // Gives the distance from a window's corner to one of its taps.
    DEVICE Place step(unsigned tap) const {
        const Index across = tap % X::TAPS * X::DILATION, down = tap / X::TAPS % Y::TAPS * Y::DILATION;
        const Index deep = Z::TAPS == 1 ? 0 : tap / (X::TAPS * Y::TAPS) * Z::DILATION;
        return placed(deep, down, across);
    }
};

// An output pixel for an epilogue. One that does not exist has the number of one that does.
struct Pixel {
    Index number;
    bool exists;
};

// Runs the epilogue for `Count` Pixels. The recursion puts all the loads before the first store, where the
// compiler may not move them itself.
template <int Count, int N = 0, class Epilogue, class Pixels, class Accumulators>
DEVICE void store_pixels(const Epilogue& at_pixel, const Pixels& pixels, const Accumulators& acc) {
    const Pixel pixel = pixels(N);
    const auto store = at_pixel(pixel.number);
    if constexpr (N + 1 < Count) store_pixels<Count, N + 1>(at_pixel, pixels, acc);
    if (pixel.exists) store(acc(N));
}
