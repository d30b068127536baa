// A weight-only GEMM: result = a * weights^T, for an M so small that the weights' bytes take the time.
//
// The weights go straight from global memory to registers, where they are dequantised. They are the
// operand A of the mma, so that M is padded to 8 and not to 16. The order along K does not matter while
// both operands share it, so each lane multiplies the 16 bytes that it has loaded, and the weights keep
// the layout of the file. A block takes a few tiles of 16 columns, and its warps split K.
#pragma once
#include "gemm/weight_sums.cuh"

// A block takes M rows. The result is `Parts` matrices of N columns side by side, such as a gate's and
// an up projection's, and the epilogue gets the same element of each. In each turn, a lane reads `Loads`
// vectors of each of its columns. Those of the first turn are read before the previous kernel has ended.
// The prologue waits for that kernel, and may compute `a`.
template <int K, int N, int Parts, template <class, class, int, int> class Math, int M, int Tiles, int Warps, int Loads,
          class T, class Prologue, class Epilogue, class Weights, class... Siblings>
DEVICE void weight_only_gemm(Prologue prologue, Rows<const T> a, Epilogue epilogue, const Weights& weights, const Siblings&... siblings) {
    using Sums = Math<T, Weights, M, Tiles>;
    constexpr int VECTOR = Weights::VECTOR, TURN = Warps * Loads * 4 * VECTOR, WIDTH = 16 * Tiles / Parts, THREADS = 32 * Warps;
    __shared__ float partials[Warps][M][16 * Tiles + 4];

    // The rows come first, so that blocks which run together read the same weights.
    const Index down = gridDim.x / ((N + WIDTH - 1) / WIDTH), across = quotient(blockIdx.x, down);
    const Index top = (blockIdx.x - across * down) * M, left = across * WIDTH;

    Columns<Weights> columns[Tiles];
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile)
        columns[tile] = columns_from(left + 16 * tile / WIDTH * N + 16 * tile % WIDTH, weights, siblings...);

    // The warp's vectors of a turn begin at `first`. Past the end of K, both operands are 0.
    const auto position = [](int first, int load) { return first + (4 * load + int(threadIdx.x % 4)) * VECTOR; };
    const auto exists = [](int k) { return K % (Loads * 4 * VECTOR) == 0 || k < K; };
    typename Weights::Vector vectors[Loads][Tiles][2];
    const auto load_weights = [&](int first) {
#pragma unroll
        for (int column = 0; column < 2 * Tiles; ++column)
#pragma unroll
            for (int load = 0; load < Loads; ++load) {
                auto& vector = vectors[load][column / 2][column % 2] = {};
                if (const int k = position(first, load); exists(k)) vector = columns[column / 2].template load<N % WIDTH != 0>(column % 2 * 8 + threadIdx.x % 32 / 4, k);
            }
    };

    int first = threadIdx.x / 32 * (TURN / Warps);
    if (first < K) load_weights(first);
    if (top >= a.count) return;
    a = {a[top], a.pitch, lesser_of<Index>(M, a.count - top)};
    prologue();
    Sums sums;
#pragma unroll 1
    while (first < K) {
        typename Sums::Activations activations[Loads] = {};
#pragma unroll
        for (int load = 0; load < Loads; ++load)
            if (const int k = position(first, load); exists(k)) activations[load].load(a, k);
#pragma unroll
        for (int load = 0; load < Loads; ++load) sums.add(activations[load], vectors[load], position(first, load));
        first += TURN;
        if (K > TURN && first < K) load_weights(first);
        else break;
    }
    sums.store(partials[threadIdx.x / 32]);

#pragma unroll
    for (int turn = 0; turn * THREADS < M * WIDTH; ++turn) {
        const unsigned element = turn * THREADS + threadIdx.x, row = element / WIDTH, column = element % WIDTH;
        // The epilogue's own loads start before the barrier.
        const auto store = epilogue(lesser_of<Index>(left + column, N - 1))(top + lesser_of<Index>(row, a.count - 1));
        if (turn == 0) __syncthreads();
        if (row >= a.count || left + column >= N) continue;
        Pack<float, Parts> acc = {};
#pragma unroll
        for (int n = 0; n < Parts * Warps; ++n) acc.lanes[n % Parts] += partials[n / Parts][row][n % Parts * WIDTH + column];
        store(acc);
    }
}
