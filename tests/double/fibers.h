// The threads of a block as fibers, which take turns at barriers.
#pragma once

struct Coordinates { unsigned x, y; };
extern Coordinates threadIdx, blockIdx, blockDim, gridDim;
extern float half_values[1 << 16];  // by their bits; converting is slow without hardware

int lane_id();
void let_others_run();
void note_progress();
int __syncthreads_and(int condition);
inline void __syncthreads() { __syncthreads_and(1); }
void cluster_sync();
long distance_to_block(int rank);
const void* exchange(const void* mine, unsigned long size);
void* shared_memory(unsigned long size);
void cp_async_partial(void* shared, const void* global, int bytes);
void cp_async_commit();
void complete_copies(unsigned long groups_left);

template <class T>
T __shfl_sync(unsigned, T value, int lane) { return static_cast<const T*>(exchange(&value, sizeof(T)))[lane]; }

// Fibers are never interrupted, so plain code is atomic.
template <class T> T swap_for(T* at, T value) { const T old = *at; *at = value; return old; }
template <class T> T atomicAdd(T* at, T value) { return swap_for(at, *at + value); }
inline unsigned atomicInc(unsigned* at, unsigned most) { return swap_for(at, *at >= most ? 0 : *at + 1); }
inline void __threadfence() {}
template <class T> T atomicMax(T* at, T value) { return swap_for(at, *at > value ? *at : value); }
template <class T> T atomicMin(T* at, T value) { return swap_for(at, *at < value ? *at : value); }
template <class T> T atomicCAS(T* at, T expected, T value) { return swap_for(at, *at == expected ? value : *at); }
