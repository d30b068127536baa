// Stands in for cuonnx/kernels/include/ptx.cuh and for CUDA itself, so that g++ can run the kernels.
#pragma once
#include "fibers.h"

#define DEVICE inline
#define __device__
#define __forceinline__ inline
#define __global__
#define __grid_constant__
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
#define copysignf __builtin_copysignf
#define fmaf __builtin_fmaf
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
#define quick_reciprocal(x) (1.f / (x))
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
    operator float() const { return half_values[bits]; }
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

inline void pdl_wait() {}
template <class T> T* dynamic_shared_memory() { return static_cast<T*>(shared_memory(sizeof(T))); }
template <class T> unsigned pair(T, float low, float high) { return T(low).bits | unsigned(T(high).bits) << 16; }

template <class T>
unsigned fma_pairs(T, unsigned a, unsigned b, unsigned c) {
    const auto one = [=](int shift) { return fmaf(bits_as<T>(a >> shift), bits_as<T>(b >> shift), bits_as<T>(c >> shift)); };
    return pair(T(), one(0), one(16));
}

inline unsigned and_or(unsigned x, unsigned mask, unsigned bits) { return x & mask | bits; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
    unsigned result = 0;
    for (int n = 0; n < 4; ++n) result |= ((choice >> 4 * n & 4 ? high : low) >> 8 * (choice >> 4 * n & 3) & 255) << 8 * n;
    return result;
}

inline void load_once(unsigned (&to)[4], const void* global) {
    if (reinterpret_cast<unsigned long>(global) % 16) __builtin_trap();
    __builtin_memcpy(to, global, 16);
}

// What every lane of the warp passed.
template <class T>
const T* from_lanes(const T& mine) { return static_cast<const T*>(exchange(&mine, sizeof(T))); }

inline void atomic_add(float* at, const float (&x)[4]) {
    if (reinterpret_cast<unsigned long>(at) % 16) __builtin_trap();
    for (int n = 0; n < 4; ++n) at[n] += x[n];
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int mask) { return from_lanes(value)[lane_id() ^ mask]; }

inline void __syncwarp() { from_lanes(0); }

template <bool KeepInL1 = false>
void cp_async(void* to, const void* from, bool present) { cp_async_partial(to, from, 16 * present); }
template <int Pending> void cp_async_wait() { complete_copies(Pending); }

inline void ldmatrix(unsigned (&to)[4], const void* row) {
    const auto rows = from_lanes(static_cast<const unsigned*>(row));
    for (int m = 0; m < 4; ++m) to[m] = rows[8 * m + lane_id() / 4][lane_id() % 4];
}

inline void ldmatrix_trans(unsigned (&to)[4], const void* row) {
    const auto rows = from_lanes(static_cast<const unsigned short*>(row));
    for (int m = 0; m < 4; ++m) {
        const int first = 8 * m + lane_id() % 4 * 2, column = lane_id() / 4;
        to[m] = rows[first][column] | unsigned(rows[first + 1][column]) << 16;
    }
}

// Multiplies the elements of two registers, and adds them up. TF32 has no use for the last 13 bits of a float.
template <class A, class B> struct Bytes {};
struct Float8 {};

template <class A, class B>
int dot(Bytes<A, B>, unsigned a, unsigned b) {
    int sum = 0;
    for (int shift = 0; shift < 32; shift += 8) sum += A(a >> shift) * B(b >> shift);
    return sum;
}

inline float dot(Float8, unsigned a, unsigned b) {
    const auto value = [](unsigned code) { return (code & 127) == 127 ? __builtin_nanf("") : half_values[(code & 128) << 8 | (code & 127) << 7] * 256; };
    float sum = 0;
    for (int shift = 0; shift < 32; shift += 8) sum += value(a >> shift) * value(b >> shift);
    return sum;
}

template <class T>
float dot(T, unsigned a, unsigned b) {
    if constexpr (sizeof(T) == 4) return __uint_as_float(a & ~0x1fffu) * __uint_as_float(b & ~0x1fffu);
    else return float(bits_as<T>(a)) * float(bits_as<T>(b)) + float(bits_as<T>(a >> 16)) * float(bits_as<T>(b >> 16));
}

template <class T, class Acc>
void mma(T, Acc (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    struct Registers { unsigned a[4], b[2]; };
    const Registers* lanes = from_lanes(Registers{{a[0], a[1], a[2], a[3]}, {b0, b1}});
    for (int i = 0; i < 4; ++i) {
        const int row = lane_id() / 4, column = lane_id() % 4 * 2 + i % 2;
        for (int k = 0; k < 8; ++k)
            c[i] += dot(T(), lanes[4 * row + k % 4].a[k / 4 * 2 + i / 2], lanes[4 * column + k % 4].b[k / 4]);
    }
}

template <class... Parameters>
void call_with(void (*kernel)(Parameters...), void** next) {
    struct InOrder { InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); } };
    InOrder{kernel, *static_cast<Parameters*>(*next++)...};
}
