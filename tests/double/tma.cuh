// Stands in for cuonnx/kernels/include/tma.cuh.
#pragma once
#include "cluster.cuh"

// The hardware swizzles by the bits of each address.
inline char* swizzled(const void* tile, int row, int byte) {
    const unsigned long address = (unsigned long)tile + 128 * row + byte;
    return (char*)(address ^ (address >> 3 & 0x70));
}

struct TensorMap {
    const char* first;
    long element, rows, columns, pitch, height, interleave;
    void prefetch() const {}
};

struct MBarrier {
    unsigned char phase, threads, missing;
    int bytes;  // Some may come before they are expected.

    void init(int count = 1) { phase = bytes = 0, missing = threads = count; }
    void arrive() { --missing, settle(); }
    void arrive_after_copies() { cp_async_commit(), complete_copies(0), arrive(); }
    MBarrier& remote(int rank) { return *const_cast<MBarrier*>(map_shared_rank(this, rank)); }
    void arrive_remote(int rank) { remote(rank).arrive(); }
    void expect_tx(unsigned more) { bytes += more, arrive(); }
    void settle() {
        if (missing == 0 && bytes == 0) ++phase, missing = threads;
        note_progress();
    }

    void wait(unsigned awaited) {
        while (phase % 2 == awaited % 2) let_others_run();
    }
};

inline void tma_load(void* tile, const TensorMap& from, int row, int column, MBarrier& barrier) {
    for (int y = 0; y < from.height; ++y) {
        const long set = 4 * from.interleave;
        const long own = row + (set ? y - y % set + y % 8 / 2 * from.interleave + y % set / 8 * 2 + y % 2 : y);
        for (int x = 0; x < 128 / from.element; ++x) {
            unsigned bits = 0;
            const char* source = from.first + (own * from.pitch + column + x) * from.element;
            if (own < from.rows && column + x < from.columns) __builtin_memcpy(&bits, source, from.element);
            if (from.element == 4) bits = to_tf32(__uint_as_float(bits));
            __builtin_memcpy(swizzled(tile, y, x * from.element), &bits, from.element);
        }
    }
    barrier.bytes -= 128 * from.height, barrier.settle();
}

template <int Blocks>
void tma_load_multicast(void* tile, const TensorMap& from, int first, int column, MBarrier& barrier) {
    for (int rank = 0; rank < Blocks; ++rank)
        tma_load((void*)map_shared_rank(tile, rank), from, 4 * from.interleave * first, column, barrier.remote(rank));
}
