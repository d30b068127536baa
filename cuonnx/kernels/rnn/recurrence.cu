// A persistent RNN kernel, which runs all the steps of a recurrent layer in one launch.
//
// A cluster takes a few rows of the batch, and each of its blocks a share of the units, whose weights
// it keeps in shared memory if they fit. Eight threads multiply a unit's weights by the first state,
// and then one of them for each row applies the cell's formula. Between steps, each block fetches the
// others' shares of that state.
#pragma once
#include "cluster.cuh"
#include "rnn/layer.cuh"

template <class T, int Units, int Gates, int States, int Owns, int Blocks, int SharedBytes, int MostRows>
struct Cells {
    static constexpr int UNIT_THREADS = 8, LANES = 4, PADDED = (Units + 31) / 32 * 32, SHARE = (Units + Blocks - 1) / Blocks;
    using Vector = Pack<T, LANES>;
    template <int Weights>
    struct SharedWith {
        alignas(16) T weights[Weights];
        alignas(16) T state[MostRows][PADDED];
        T shares[2][MostRows][SHARE];  // They take turns, so that one barrier a phase is enough.
    };
    static constexpr Int64 OWN_WEIGHTS = Int64(Gates) * SHARE * PADDED;
    static constexpr bool KeepsWeights = sizeof(SharedWith<LANES>) + OWN_WEIGHTS * sizeof(T) <= SharedBytes - 2048;
    using Shared = SharedWith<KeepsWeights ? OWN_WEIGHTS : LANES>;

    template <int Rows>
    struct Block {
        Recurrent<T> layer;
        Shared& shared;
        Index direction, first_row, time;
        int first_unit, turn;

        DEVICE const T* stored_weights(int gate, int local) const {
            const int unit = lesser_of(first_unit + local, Units - 1);
            return layer.weights + ((direction * Gates + gate) * Units + unit) * PADDED;
        }

        // Rows past the end repeat the last, and are not stored.
        DEVICE Index row(int n) const { return lesser_of<Index>(first_row + n, layer.batch - 1); }

        DEVICE void start() {
            for (int n = threadIdx.x * LANES; KeepsWeights && n < Gates * SHARE * PADDED; n += blockDim.x * LANES)
                Vector::load(stored_weights(n / PADDED / SHARE, n / PADDED % SHARE) + n % PADDED)
                    .store(shared.weights + n);
            for (int n = threadIdx.x; n < Rows * PADDED; n += blockDim.x) {
                const Index at = (direction * States * layer.batch + row(n / PADDED)) * Units + n % PADDED;
                shared.state[n / PADDED][n % PADDED] = n % PADDED < Units ? layer.initial[at] : T(0);
            }
            __syncthreads();
        }

        template <int First, int Count>
        DEVICE void multiply(T (&acc)[Count], int local, int member) const {
            T of_row[Rows][Count] = {};
#pragma unroll 8
            for (int k = member * LANES; k < PADDED; k += UNIT_THREADS * LANES)
#pragma unroll
                for (int g = 0; g < Count; ++g) {
                    const T* kept = shared.weights + ((First + g) * SHARE + local) * PADDED;
                    const Vector weights = Vector::load((KeepsWeights ? kept : stored_weights(First + g, local)) + k);
#pragma unroll
                    for (int r = 0; r < Rows; ++r) {
                        const Vector state = Vector::load(shared.state[r] + k);
#pragma unroll
                        for (int i = 0; i < LANES; ++i)
                            of_row[r][g] = fma(weights.lanes[i], state.lanes[i], of_row[r][g]);
                    }
                }
#pragma unroll
            for (int r = 0; r < Rows; ++r)
#pragma unroll
                for (int g = 0; g < Count; ++g) {
                    const T sum = reduce_along_x(of_row[r][g], UNIT_THREADS, [](T a, T b) { return a + b; });
                    if (r == 0 || r == member) acc[g] = sum;
                }
        }

        // `formula(inputs, acc, states, own)` changes the states.
        template <int First, int Count, class Formula>
        DEVICE void phase(Formula formula) {
            const int member = threadIdx.x % UNIT_THREADS;
            const Index pitch = layer.batch * Units, step = direction * layer.steps + time;
            T* const now = layer.result + step * States * pitch;
            const T* const initial = layer.initial + direction * States * pitch;
            const T* const before = First ? now : time ? now - States * pitch : initial;
            for (int first = 0; first < SHARE; first += blockDim.x / UNIT_THREADS) {
                const int local = first + threadIdx.x / UNIT_THREADS, unit = first_unit + local;
                const bool owns = local < SHARE && unit < Units && member < Rows && first_row + member < layer.batch;
                const Index at = (first_row + member) * Units + unit;
                Cell<T, Units, Gates, States, Owns, First, Count> cell;
                T acc[Count];
                // These arrive during the matmul. It was this thread that wrote the states.
                if (owns) cell.load(layer, direction, time, first_row + member, unit, before, pitch);
                multiply<First>(acc, lesser_of(local, SHARE - 1), member);
                if (owns) {
                    formula(cell.inputs, acc, cell.states, cell.own);
                    for (int n = 0; n < States; ++n) now[n * pitch + at] = cell.states[n];
                    shared.shares[turn][member][local] = cell.states[0];
                }
            }
            sync();
            for (int n = threadIdx.x; n < Rows * Units; n += blockDim.x) {
                const T* share = &shared.shares[turn][row(n / Units) - first_row][n % Units % SHARE];
                if constexpr (Blocks > 1) share = map_shared_rank(share, n % Units / SHARE);
                shared.state[n / Units][n % Units] = *share;
            }
            turn ^= 1;
            __syncthreads();
        }

        DEVICE void sync() const {
            if constexpr (Blocks > 1) cluster_sync();
            else __syncthreads();
        }
    };

    template <int Rows, class Step>
    static DEVICE void run(const Recurrent<T>& layer, Step step) {
        const Index tiles = quotient(layer.batch + Rows - 1, Rows), cluster = blockIdx.x / Blocks;
        const Index direction = quotient(cluster, tiles), first_row = (cluster - direction * tiles) * Rows;
        if (direction >= layer.directions) return;
        const int first_unit = blockIdx.x % Blocks * SHARE;
        Block<Rows> block{layer, *dynamic_shared_memory<Shared>(), direction, first_row, 0, first_unit};
        pdl_wait();
        for (block.start(); block.time < layer.steps; ++block.time) step(block);
        block.sync();  // Shared memory must last until the other blocks have read it.
    }
};
