// Fills a matrix with an identity, and then combines rows into it, in whatever order they arrive.
// Where that order must not vary, each element of the matrix collects its own rows instead.
#pragma once
#include "atomics.cuh"
#include "common.cuh"
#include "grid_stride.cuh"

namespace scattering {

template <class T>
DEVICE void fill(T* out, Index count, T value) {
    each_in_grid(count, [&](Index n) { out[n] = value; });
}

// `rows` and `places` are prologues; see codegen/prologue.py. Only a sum of floats may have several lanes.
template <int Lanes, class T, class Rows, class Places, class Atomic>
DEVICE void scatter(T* out, Rows rows, Places places, Index count, Index width, Atomic combine) {
    const Index vectors = quotient(width, Lanes);
    each_in_grid(count * vectors, [&](Index n) {
        const Index row = quotient(n, vectors), vector = n - row * vectors;
        T* const at = out + Index(places(0)(row).lanes[0]) * width + vector * Lanes;
        if constexpr (Lanes > 1) atomic_add(at, rows(vector)(row).lanes);
        else combine(at, rows(vector)(row).lanes[0]);
    });
}

template <class T, class Combine>
DEVICE void collect(
    T* out, const T* rows, const Int64* places, const Int64* order, Index count, Index width, Index height,
    T identity, Combine combine
) {
    const auto count_before = [&](Index place) {
        return count_while(count, [&](Index at) { return places[order[at]] < place; });
    };
    each_in_grid(height * width, [&](Index n) {
        const Index place = quotient(n, width), column = n - place * width, end = count_before(place + 1);
        T total = identity;
        for (Index at = count_before(place); at < end; ++at)
            total = combine(total, rows[Index(order[at]) * width + column]);
        out[n] = total;
    });
}

}  // namespace scattering
