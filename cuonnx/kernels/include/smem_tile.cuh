// Tiles in shared memory, through which operands pass from global memory to the tensor cores.
//
// One step of an mma covers 32 bytes of K. In its result, a thread holds rows
// `lane / 4` and 8 below, at columns `2 * (lane % 4)` and the next: elements 0, 1 (upper row)
// and 2, 3 (lower row) of a float[4].
#pragma once
#include "common.cuh"

// A matrix in global memory. Each row starts at a multiple of 16 bytes.
template <class T>
struct Rows {
    T* first;
    Index pitch;
    Index count;
    DEVICE T* operator[](Index row) const { return first + row * pitch; }
};

// Converts a register of T to what the tensor cores take.
template <class T>
DEVICE unsigned operand(unsigned bits) {
    return sizeof(T) == 4 ? to_tf32(__uint_as_float(bits)) : bits;
}

// Writes this thread's part of the upper (0) or lower (1) row of some mma results, side by side.
template <int Width, class T>
DEVICE void store_row(T* row, const T (*results)[4], int half) {
#pragma unroll
    for (int n = 0; n < Width / 8; ++n) {
        Pack<T, 2> two;
        two.lanes[0] = results[n][2 * half];
        two.lanes[1] = results[n][2 * half + 1];
        two.store(&row[n * 8 + threadIdx.x % 4 * 2]);
    }
}

// The part of a block's result that one warp has. `Tall` warps stand side by side, each with 16 * Tall rows.
template <int BlockN, int Tall>
struct WarpTile {
    static constexpr int TALL = Tall, WIDTH = BlockN / Tall, GROUPS = WIDTH / 8;
    DEVICE static unsigned top() { return threadIdx.x / 32 / Tall * Tall * 16; }
    DEVICE static unsigned left() { return threadIdx.x / 32 % Tall * WIDTH; }
};

// Writes the mma results of a block to a matrix in shared memory.
template <int Width, int Tall = 1, class T, int Pitch, int N>
DEVICE void store_accumulators(T (*to)[Pitch], const T (&acc)[N][4]) {
    using Warp = WarpTile<Width, Tall>;
#pragma unroll
    for (int n = 0; n < 2 * Tall; ++n)
        store_row<Warp::WIDTH>(to[Warp::top() + threadIdx.x % 32 / 4 + 8 * n] + Warp::left(), acc + n / 2 * Warp::GROUPS, n % 2);
}

// Copies of 16 bytes into shared memory, or of zeros if the source is not `present`. A thread numbers its own.
struct AsyncCopies {
    template <bool KeepInL1 = false>
    DEVICE void start(int, void* to, const void* from, bool present) const { cp_async<KeepInL1>(to, from, present); }
    DEVICE void land() const {}
};

// The same without cp.async. The copies wait in registers until they `land`, so that other work hides their latency.
template <int Most>
struct RegisterCopies {
    Pack<unsigned, 4> held[Most];
    unsigned* places[Most] = {};

    template <bool = false>
    DEVICE void start(int n, void* to, const void* from, bool present) {
        places[n] = static_cast<unsigned*>(to), held[n] = {};
        if (present) held[n] = Pack<unsigned, 4>::load(static_cast<const unsigned*>(from));
    }

    DEVICE void land() {
#pragma unroll
        for (int n = 0; n < Most; ++n) {
            if (places[n]) held[n].store(places[n]);
            places[n] = nullptr;
        }
    }
};

// Rows in shared memory, in lines of 128 bytes. Each row has the 16-byte units of a line in
// another order, which spreads a column over all the banks. This is the 128-byte swizzle that TMA
// writes and wgmma reads, and cp.async fills it faster than it fills padded rows.
template <class T, int Count, int Width>
struct Tile {
    static constexpr int UNIT = 16 / sizeof(T);
    static constexpr int PADDED = (Width + 15) / 16 * 16;
    T units[Count][(PADDED / UNIT + 7) / 8 * 8][UNIT];

    // The row is `eights + rest`. The first must be a multiple of 8, and is best a constant.
    DEVICE T* at(int eights, unsigned rest, unsigned unit) { return units[eights + rest][unit ^ rest % 8]; }
    DEVICE const T* at(int eights, unsigned rest, unsigned unit) const { return units[eights + rest][unit ^ rest % 8]; }

    // Starts to load the tile at (`top`, `left`) of a matrix of `columns`. Elements outside it become 0.
    template <int Threads, class Copies = AsyncCopies>
    DEVICE void load_async(const Rows<const T>& from, Index top, Index left = 0, Index columns = Width, Copies&& copies = {}) {
        constexpr unsigned PER_ROW = PADDED / UNIT, UNITS = Count * PER_ROW;
#pragma unroll
        for (unsigned first = 0; first < UNITS; first += Threads) {
            if (first + Threads > UNITS && first + threadIdx.x >= UNITS) break;
            // Where it can, a thread keeps to one column, and its addresses differ by constants.
            constexpr bool EVEN = Threads % (8 * PER_ROW) == 0;
            const unsigned n = EVEN ? threadIdx.x : first + threadIdx.x;
            const int eights = EVEN ? first / PER_ROW : 0, row = eights + n / PER_ROW, column = n % PER_ROW * UNIT;
            const bool present = row < from.count - top && column < columns - left;
            const T* source = present ? from[top] + left + row * from.pitch + column : from.first;
            copies.start(first / Threads, at(eights, n / PER_ROW, n % PER_ROW), source, present);
        }
    }

    // Loads 16 rows as the operand A of an mma.
    DEVICE void load_a(unsigned (&to)[4], int first_row, int step) const {
        const unsigned lane = threadIdx.x % 32;
        ldmatrix(to, at(first_row, lane % 16, 2 * step + lane / 16));
#pragma unroll
        for (int i = 0; i < 4; ++i) to[i] = operand<T>(to[i]);
    }

    // Loads 16 rows as the transposed operands B of two mmas, in to[0, 1] and to[2, 3].
    DEVICE void load_b(unsigned (&to)[4], int first_row, int step) const {
        const unsigned lane = threadIdx.x % 32;
        ldmatrix(to, at(first_row, lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
#pragma unroll
        for (int i = 0; i < 4; ++i) to[i] = operand<T>(to[i]);
    }
};
