// The scalar functions that ir/scalar/table.py names. Each matches its array function there.
#pragma once
#include "ptx.cuh"

#define INFINITE __uint_as_float(0x7f800000u)
#define NOT_A_NUMBER __uint_as_float(0x7fffffffu)

template <class T> constexpr bool is_float = T(0.5) != T(0);
template <class A, class B> constexpr bool is_same = false;
template <class T> constexpr bool is_same<T, T> = true;
template <class T> constexpr bool is_signed = T(-1) < T(0);

// Unlike fmax and fmin, these pass NaN on.
template <class T> DEVICE T greater_of(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T lesser_of(T a, T b) { return a < b || a != a ? a : b; }

template <class T> DEVICE T clamp(T x, T least, T most) { return x < least ? least : x > most ? most : x; }

// Converts an integer to a type whose arithmetic wraps. The compiler assumes that a signed one never does.
template <class T>
DEVICE auto wrapping(T x) {
    if constexpr (sizeof(T) == 8) return UInt64(x);
    else return unsigned(x);
}

template <class T>
DEVICE T magnitude(T x) {
    if constexpr (is_float<T>) return fabs(x);
    else return x < T(0) ? T(-wrapping(x)) : x;
}

// Computes exp for a result in half precision. It squares a root, because quick_exp2 gives no subnormals.
DEVICE float exp_for_halves(float x) {
    const float root = quick_exp2(x * 0.72134752f);
    return root * root;
}

// Computes erf for a result in half precision, in a third of the instructions. The polynomial is fitted
// to log2(erfc), so that the error is relative both to erf and to 1 - erf, which GELU's tail needs.
DEVICE float erf_for_halves(float x) {
    const float a = fabs(x);
    const float slope = fmaf(fmaf(fmaf(fmaf(-0.0023791508f, a, 0.02706599f), a, -0.14510423f), a, -0.9201391f), a, -1.627793f);
    const float far = copysignf(1.f - quick_exp2(slope * a), x);  // Inside the choice, it would be a branch.
    return a < 0.01f ? 1.1283792f * x : far;
}

template <class T>
DEVICE T multiply_add(T a, T b, T c) {
    if constexpr (is_float<T>) return fma(a, b, c);
    else return wrapping(a) * wrapping(b) + wrapping(c);
}

template <class T> DEVICE T sigmoid(T x) { return 1 / (1 + exp(-x)); }
DEVICE float sigmoid_for_halves(float x) { return quick_reciprocal(1.f + quick_exp2(x * -1.44269504f)); }

// Computes GELU in its tanh form, to the precision of the tensor-core GEMM that it follows.
DEVICE float tanh_gelu(float x) {
    // (1 + tanh(u)) / 2 is 1 / (1 + exp(-2u)).
    constexpr float SCALE = -2 * 0.7978845608 * 1.4426950409;
    return x * quick_reciprocal(1.f + quick_exp2(x * fmaf(x * x, 0.044715f * SCALE, SCALE)));
}

// The scale, bias and GELU that belong to a GEMM itself. A bias of -0 changes no value, so it is free.
template <class T>
DEVICE T gemm_epilogue(T acc, T alpha, T bias, bool gelu) {
    const T value = acc * alpha + bias;
    return gelu ? T(tanh_gelu(value)) : value;
}

// Checks an integer divisor. A 0 becomes 1, and leaves `number` in `assert_flag` for the host to find.
template <class T>
DEVICE T checked_divisor(T x, int* assert_flag, int number) {
    if (x != 0) return x;
    *assert_flag = number;
    return 1;
}

template <class T>
DEVICE T divide(T a, T b) {
    if constexpr (is_float<T>) return a / b;
    else return is_signed<T> && b == T(-1) ? T(-wrapping(a)) : T(a / b);  // The least integer would trap.
}

template <class T>
DEVICE T truncated_remainder(T a, T b) {
    if constexpr (is_float<T>) return fmod(a, b);
    else return is_signed<T> && b == T(-1) ? T(0) : T(a % b);
}

template <class T>
DEVICE T floored_remainder(T a, T b) {
    const T rest = truncated_remainder(a, b);
    return rest != 0 && (rest < T(0)) != (b < T(0)) ? T(rest + b) : rest;
}

template <class T> DEVICE T shift_left(T x, T n) { return UInt64(n) < 8 * sizeof(T) ? T(UInt64(x) << n) : 0; }
template <class T> DEVICE T shift_right(T x, T n) { return UInt64(n) < 8 * sizeof(T) ? x >> n : -(x < 0); }

template <class To, class From>
DEVICE To same_bits(From from) {
    union { From from; To to; } both{from};
    return both.to;
}

// Gives the code of the nearest finite float8_e4m3fn. Where ptx.cuh has an instruction, that is preferred.
template <class T>
DEVICE unsigned char to_float8(T x) {
    const float size = fminf(fabs(x), 448.f);
    const int exponent = greater_of<int>(same_bits<unsigned>(size) >> 23, 121);
    // The steps include the leading 1, so rounding up carries into the exponent.
    const int code = (exponent - 121) * 8 + int(rint(size * __uint_as_float(257 - exponent << 23)));
    return x != x ? 0x7f : code | same_bits<unsigned>(x) >> 24 & 0x80;
}

// A code's bits are those of a Half with a smaller exponent.
DEVICE float from_float8(unsigned char code) {
    const unsigned short bits = (code & 0x80) << 8 | (code & 0x7f) << 7;
    return (code & 0x7f) == 0x7f ? NOT_A_NUMBER : same_bits<Half>(bits) * 256.f;
}

template <class T>
DEVICE T power(T base, T exponent) {
    if constexpr (is_float<T>) {
        return pow(base, exponent);
    } else {
        if (exponent < T(0) && magnitude(base) != 1) return 0;
        unsigned long long result = 1, factor = base;
        for (unsigned long long n = magnitude(exponent); n; n /= 2, factor *= factor)
            if (n % 2) result *= factor;
        return T(result);
    }
}
