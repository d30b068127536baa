// The operands of a recurrent layer, which both of its kernels take.
#pragma once
#include "common.cuh"

template <class T>
struct Recurrent {
    const T *inputs, *weights, *initial, *own;  // as in ir/extern/rnn.py
    T* result;
    Index directions, steps, batch;
};

// What the cell of one unit and one row needs in a phase of `Count` gates, besides its matmul.
template <class T, int Units, int Gates, int States, int Owns, int First, int Count>
struct Cell {
    T inputs[Count], states[States], own[Owns];

    // The states lie `pitch` apart.
    DEVICE void load(const Recurrent<T>& layer, Index direction, Index time, Index row, int unit, const T* before, Index pitch) {
        const T* gates = layer.inputs + ((direction * layer.steps + time) * layer.batch + row) * Gates * Units + unit;
        for (int n = 0; n < Count; ++n) inputs[n] = gates[(First + n) * Units];
        for (int n = 0; n < States; ++n) states[n] = before[n * pitch + row * Units + unit];
        for (int n = 0; n < Owns; ++n) own[n] = layer.own[(direction * Owns + n) * Units + unit];
    }
};
