// Stands in for cuonnx/kernels/include/wgmma.cuh, and for wgmma_bytes.cuh.
#pragma once
#include "tma.cuh"

template <int> void setmaxnreg_dec() {}
template <int> void setmaxnreg_inc() {}
template <class... Registers> void wgmma_fence(Registers&...) {}
inline void wgmma_commit() {}
template <class Registers> void pin(Registers&) {}
template <int Pending, class... Results> void wgmma_wait(Results&...) { __syncwarp(); }

template <bool Adds = true, class T, class Acc, int N>
void wgmma(T, Acc (&c)[N][4], const void* a, const void* b, int a_offset = 0, int b_offset = 0) {
    const auto word = [](const void* tile, int row, int byte) { return *(const unsigned*)swizzled(tile, row, byte); };
    for (int n = 0; n < N; ++n)
        for (int i = 0; i < 4; ++i) {
            const int row = threadIdx.x / 32 % 4 * 16 + lane_id() / 4 + i / 2 * 8;
            const int column = 8 * n + lane_id() % 4 * 2 + i % 2;
            if (!Adds) c[n][i] = 0;
            for (int k = 0; k < 8; ++k) c[n][i] += dot(T(), word(a, row, a_offset + 4 * k), word(b, column, b_offset + 4 * k));
        }
}

template <int Width, bool Adds = true, int ToNext = 0, class T, class Acc>
void wgmma(T, Acc (*c)[4], const unsigned (&a)[4], const void* tile, int offset) {
    const auto half = [=](int row, int column) -> unsigned {
        return *(const unsigned short*)swizzled(tile, row, offset + column / 64 * ToNext + column % 64 * 2);
    };
    const auto word = [=](int column, int k) {
        return ToNext ? half(2 * k, column) | half(2 * k + 1, column) << 16 : *(const unsigned*)swizzled(tile, column, offset + 4 * k);
    };
    struct Registers { unsigned a[4]; };
    const Registers* lanes = from_lanes(Registers{{a[0], a[1], a[2], a[3]}});
    for (int n = 0; n < Width / 8; ++n)
        for (int i = 0; i < 4; ++i) {
            if (!Adds) c[n][i] = 0;
            for (int k = 0; k < 8; ++k)
                c[n][i] += dot(T(), lanes[lane_id() / 4 * 4 + k % 4].a[k / 4 * 2 + i / 2], word(8 * n + lane_id() % 4 * 2 + i % 2, k));
        }
}
