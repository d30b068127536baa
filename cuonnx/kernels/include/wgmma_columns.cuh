// A wgmma of any width, from the few widths that wgmma.cuh has instructions for.
#pragma once
#include "wgmma.cuh"

// Takes `a` in registers, and the first N rows of the Tile `b`. N is a multiple of 16.
template <int N, bool Adds = true, class T, class Acc>
DEVICE void wgmma_columns(T, Acc (*c)[4], const unsigned (&a)[4], const void* b, int offset) {
    constexpr int FIRST = N >= 128 ? 128 : N == 96 ? 96 : N >= 64 ? 64 : N == 48 ? 48 : N >= 32 ? 32 : 16;
    wgmma<FIRST, Adds>(T(), c, a, b, offset);
    if constexpr (N > FIRST) wgmma_columns<N - FIRST, Adds>(T(), c + FIRST / 8, a, b, offset + 128 * FIRST);
}
