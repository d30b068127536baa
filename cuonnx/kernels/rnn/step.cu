// One time step of a recurrent layer, for weights or a batch that need the whole GPU.
//
// A block takes all gates of eight units for some rows, and its warps split K. The weights stay in L2 from
// step to step, and are loaded into registers while the step before still runs. As in gemm/weight_only.cu,
// the order along K does not matter, so each lane multiplies the 16 bytes that it has loaded.
#pragma once
#include "rnn/layer.cuh"
#include "smem_tile.cuh"

// With `Rows` a multiple of 16 it takes the tensor cores, and otherwise fused multiply-adds.
template <int Units, int Gates, int States, int Owns, int Rows, bool ConstantWeights>
struct RecurrentStep {
    static constexpr int WARPS = 8, WIDTH = 8, PADDED = (Units + 31) / 32 * 32, ACROSS = (Units + WIDTH - 1) / WIDTH;
    static constexpr int SPAN = 16 * WARPS, LOADS = PADDED > 3 * SPAN ? 4 : (PADDED + SPAN - 1) / SPAN;  // of a lane in one turn
    static constexpr bool USES_MMA = Rows % 16 == 0;
    static constexpr int HELD = USES_MMA ? Rows / 8 : Rows;  // rows of which a lane loads the state
    using Vector = Pack<float, 4>;

    Recurrent<float> layer;
    Index time;

    DEVICE static void multiply(float (&acc)[(HELD + 1) / 2][1][4], const Vector (&states)[HELD], const Vector& weights) {
        const auto bits = [](const Vector& x, int k) { return to_tf32(x.lanes[k]); };
#pragma unroll
        for (int n = 0; n < HELD; n += 1 + USES_MMA)
#pragma unroll
            for (int k = 0; k < 4; k += 1 + USES_MMA) {
                if constexpr (USES_MMA)
                    mma(0.f, acc[n / 2][0], {bits(states[n], k), bits(states[n + 1], k), bits(states[n], k + 1), bits(states[n + 1], k + 1)}, bits(weights, k), bits(weights, k + 1));
                else acc[n / 2][0][n % 2] = fmaf(states[n].lanes[k], weights.lanes[k], acc[n / 2][0][n % 2]);
            }
    }

    // `formula(inputs, acc, states, own)` changes the states.
    template <int, int, class Formula>
    DEVICE void phase(Formula formula) const {
        alignas(8) __shared__ float partials[WARPS][Gates][Rows][WIDTH];
        const Index down = quotient(layer.batch + Rows - 1, Rows), tile = blockIdx.x / ACROSS, direction = quotient(tile, down);
        const Index top = (tile - direction * down) * Rows, pitch = layer.batch * Units;
        const int left = blockIdx.x % ACROSS * WIDTH, warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4, first = warp * 16 + threadIdx.x % 4 * 4;
        if (direction >= layer.directions) return;
        if (!ConstantWeights || time >= layer.steps) pdl_wait();
        if (time >= layer.steps) return;

        // Past the end of K, both operands are 0.
        const auto load = [](const float* row, int k) { return k < Units ? Vector::load(row + k) : Vector{}; };
        Vector weights[LOADS][Gates];
        const auto load_weights = [&](int k) {
#pragma unroll
            for (int n = 0; n < LOADS * Gates; ++n)
                weights[n / Gates][n % Gates] = load(layer.weights + ((direction * Gates + n % Gates) * Units + lesser_of(left + quad, Units - 1)) * PADDED, k + n / Gates * SPAN);
        };
        load_weights(first);
        if (ConstantWeights) pdl_wait();

        float* const now = layer.result + (direction * layer.steps + time) * States * pitch;
        const float* const before = time ? now - States * pitch : layer.initial + direction * States * pitch;
        const int row = threadIdx.x / WIDTH, column = threadIdx.x % WIDTH;
        const bool owns = row < Rows && top + row < layer.batch && left + column < Units;
        Cell<float, Units, Gates, States, Owns, 0, Gates> cell;
        if (owns) cell.load(layer, direction, time, top + row, left + column, before, pitch);

        float acc[Gates][(HELD + 1) / 2][1][4] = {};
#pragma unroll 1
        for (int turn = 0; turn < Units; turn += LOADS * SPAN) {
            if (turn) load_weights(turn + first);
            Vector states[LOADS][HELD];
#pragma unroll
            for (int n = 0; n < LOADS * HELD; ++n) {
                const Index own = top + (USES_MMA ? n % HELD * 8 + quad : n % HELD);
                states[n / HELD][n % HELD] = load(before + lesser_of<Index>(own, layer.batch - 1) * Units, turn + first + n / HELD * SPAN);
            }
#pragma unroll
            for (int n = 0; n < LOADS * Gates; ++n) multiply(acc[n % Gates], states[n / Gates], weights[n / Gates][n % Gates]);
        }
#pragma unroll
        for (int n = 0; n < Gates * HELD; ++n) {
            const int gate = n / HELD, held = n % HELD;
            if constexpr (USES_MMA) store_row<WIDTH>(partials[warp][gate][8 * held + quad], acc[gate][held / 2], held % 2);
            else if (const float sum = reduce_in_warp(acc[gate][held / 2][0][held % 2], 4, [](float a, float b) { return a + b; }); threadIdx.x % 4 == 0)
                partials[warp][gate][held][quad] = sum;
        }
        __syncthreads();
        if (!owns) return;
        float sums[Gates] = {};
#pragma unroll
        for (int n = 0; n < WARPS * Gates; ++n) sums[n % Gates] += partials[n / Gates][n % Gates][row][column];
        formula(cell.inputs, sums, cell.states, cell.own);
        for (int n = 0; n < States; ++n) now[n * pitch + (top + row) * Units + left + column] = cell.states[n];
    }
};
