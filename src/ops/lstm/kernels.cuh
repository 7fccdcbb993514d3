// An LSTM's gates. A thread for each element of the state.
#pragma once

#include "backend/cuda/include/common.cuh"

// What both directions read.
struct Memory {
    Span gates, cell, mask;
    u64 width;

    FN bool live(u64 thread) const { return !mask.present() || mask.at<u32>(thread / width); }
    // Where one of a thread's four gates lies.
    FN u64 at(u64 thread, int gate) const { return thread + (3 * (thread / width) + gate) * width; }
};

struct Lstm {
    Memory of;
    Span input, hidden, state, next, next_cell;

    template <class T> FN void run(u64 thread) const {
        float g[4], old = get<T>(of.cell, thread);
        EACH(gate, 4) {
            u64 at = of.at(thread, gate);
            float sum = get<T>(input, at) + get<T>(hidden, at);
            g[gate] = gate == 2 ? tanhf(sum) : sigmoid(sum);
            put<T>(of.gates, at, g[gate]);
        }
        float cell = g[1] * old + g[0] * g[2];
        put<T>(next, thread, of.live(thread) ? g[3] * tanhf(cell) : get<T>(state, thread));
        put<T>(next_cell, thread, of.live(thread) ? cell : old);
    }
};
ENTRY(Lstm, typed)

struct LstmGradient {
    Memory of;
    Span dnext, dnext_cell, dgates, dstate, dcell;

    template <class T> FN void run(u64 thread) const {
        float d[4] = {}, dh = get<T>(dnext, thread), dc = get<T>(dnext_cell, thread);
        if (of.live(thread)) {
            float g[4], old = get<T>(of.cell, thread);
            EACH(gate, 4) g[gate] = get<T>(of.gates, of.at(thread, gate));
            float squashed = tanhf(g[1] * old + g[0] * g[2]);
            dc += dh * g[3] * (1 - squashed * squashed);
            d[0] = dc * g[2] * g[0] * (1 - g[0]);
            d[1] = dc * old * g[1] * (1 - g[1]);
            d[2] = dc * g[0] * (1 - g[2] * g[2]);
            d[3] = dh * squashed * g[3] * (1 - g[3]);
            dh = 0;
            dc *= g[1];
        }
        EACH(gate, 4) put<T>(dgates, of.at(thread, gate), d[gate]);
        put<T>(dstate, thread, dh);
        put<T>(dcell, thread, dc);
    }
};
ENTRY(LstmGradient, typed)
