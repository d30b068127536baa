// Stands in for cuonnx/kernels/hardware.cuh and for CUDA itself, so that g++ can run the kernels.
#pragma once
#include "fibers.h"

#define DEVICE inline
#define __global__
#define __shared__ static
#define __launch_bounds__(...)

#define LIBM(name)                                              \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); }
#define LIBM2(name)                                                         \
    inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
    inline double name(double x, double y) { return __builtin_##name(x, y); }
LIBM(exp) LIBM(expm1) LIBM(log) LIBM(log1p) LIBM(sqrt) LIBM(erf) LIBM(fabs) LIBM(floor) LIBM(ceil)
LIBM(rint) LIBM(sin) LIBM(cos) LIBM(tan) LIBM(asin) LIBM(acos) LIBM(atan) LIBM(sinh) LIBM(cosh)
LIBM(tanh) LIBM(asinh) LIBM(acosh) LIBM(atanh) LIBM2(pow) LIBM2(fmod)
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define quick_exp2 __builtin_exp2f

template <class To, class From>
To bits_as(From from) {
    To to{};
    __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}
inline unsigned to_tf32(float x) { return x != x ? 0x7fffe000 : bits_as<unsigned>(x) + 0x1000; }
inline float __uint_as_float(unsigned bits) { return bits_as<float>(bits); }

struct Half {
    unsigned short bits;
    Half() = default;
    Half(float x) : bits(bits_as<unsigned short>(_Float16(x))) {}
    operator float() const { return bits_as<_Float16>(bits); }
};

struct BFloat16 {
    unsigned short bits;
    BFloat16() = default;
    BFloat16(float x) {
        const unsigned word = bits_as<unsigned>(x);
        bits = x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
    }
    operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

inline void wait_for_previous_kernel() {}
template <class T> T* dynamic_shared_memory() { return static_cast<T*>(shared_memory(sizeof(T))); }
template <class T> unsigned pair(T, float low, float high) { return T(low).bits | unsigned(T(high).bits) << 16; }

template <class T> const T* in_block(const T* shared, int rank) { return (const T*)((const char*)shared + distance_to_block(rank)); }

inline void prefetch_to_l2(const void*) {}

// What every lane of the warp passed.
template <class T>
const T* from_lanes(const T& mine) { return static_cast<const T*>(exchange(&mine, sizeof(T))); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int mask) { return from_lanes(value)[lane_id() ^ mask]; }

template <int StillRunning> void wait_for_copy_groups() { complete_copies(StillRunning); }

inline void load_matrices(unsigned (&to)[4], const void* row) {
    const auto rows = from_lanes(static_cast<const unsigned*>(row));
    for (int m = 0; m < 4; ++m) to[m] = rows[8 * m + lane_id() / 4][lane_id() % 4];
}

inline void load_matrices_transposed(unsigned (&to)[4], const void* row) {
    const auto rows = from_lanes(static_cast<const unsigned short*>(row));
    for (int m = 0; m < 4; ++m) {
        const int first = 8 * m + lane_id() % 4 * 2, column = lane_id() / 4;
        to[m] = rows[first][column] | unsigned(rows[first + 1][column]) << 16;
    }
}

template <class T>
void mma(T, float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    constexpr int PER_WORD = 4 / sizeof(T);
    struct Operands { T a[4][PER_WORD], b[2][PER_WORD]; };
    struct Registers { unsigned words[6]; };
    Registers mine{{a[0], a[1], a[2], a[3], b0, b1}};
    if (sizeof(T) == 4)
        for (unsigned& word : mine.words) word &= ~0x1fffu;  // TF32 has no use for these bits
    const Operands* lanes = from_lanes(bits_as<Operands>(mine));
    for (int i = 0; i < 4; ++i) {
        const int row = lane_id() / 4, column = lane_id() % 4 * 2 + i % 2;
        for (int word = 0; word < 8; ++word)
            for (int part = 0; part < PER_WORD; ++part)
                c[i] += float(lanes[4 * row + word % 4].a[word / 4 * 2 + i / 2][part]) *
                        float(lanes[4 * column + word % 4].b[word / 4][part]);
    }
}

template <class... Words>
void call_with(void (*kernel)(Words...), void** next) {
    struct InOrder { InOrder(void (*kernel)(Words...), Words... words) { kernel(words...); } };
    InOrder{kernel, Words(*next++)...};
}
