// Fills a matrix with an identity, and then combines rows into it, in whatever order they arrive.
#pragma once
#include "atomics.cuh"
#include "fused.cuh"
#include "grid.cuh"

namespace scattering {

template <class T>
DEVICE void fill(T* out, Index count, T value) {
    each_in_grid(count, [&](Index n) { out[n] = value; });
}

template <class T, class Atomic>
DEVICE void scatter(T* out, const T* rows, const Int64* places, Index count, Index width, Atomic combine) {
    each_in_grid(count * width, [&](Index n) {
        const Index row = quotient(n, width);
        combine(out + Index(places[row]) * width + (n - row * width), rows[n]);
    });
}

}  // namespace scattering
