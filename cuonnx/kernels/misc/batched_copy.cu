// Makes many copies in one launch. It is launched without PDL, so the previous kernel has ended.
#pragma once
#include "common.cuh"

// The fields are the kernel's arguments, as runtime/memory/batched_copy.py packs them.
template <int Room>
struct BatchedCopy {
    UInt64 blocks;  // for each copy
    const int* flags;  // of device asserts; if one is set, nothing is copied
    UInt64 flag_count;
    struct { unsigned char *to, *from; UInt64 size; } list[Room];

    DEVICE void run() const {
        int failed = 0;
        for (UInt64 n = threadIdx.x; n < flag_count; n += blockDim.x) failed |= flags[n];
        if (flag_count && !__syncthreads_and(!failed)) return;
        const auto copy = list[blockIdx.x / unsigned(blocks)];
        const UInt64 first = blockIdx.x % unsigned(blocks) * blockDim.x + threadIdx.x, step = blocks * blockDim.x;
        const bool aligned = (UInt64(copy.to) | UInt64(copy.from)) % 16 == 0;
        const UInt64 units = aligned ? copy.size / 16 : 0;
        for (UInt64 n = first; n < units; n += step)
            Pack<unsigned char, 16>::load(copy.from + 16 * n).store(copy.to + 16 * n);
        for (UInt64 n = 16 * units + first; n < copy.size; n += step) copy.to[n] = copy.from[n];
    }
};
