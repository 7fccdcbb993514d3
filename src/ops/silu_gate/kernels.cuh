// The SiLU gate.
#pragma once

#include "backend/cuda/include/common.cuh"

struct SiluGate {
    Span gate, up, y;

    template <class T, int N> FN void run(u64 thread) const {
        Pack<float, N> g = load<T, N>(gate, thread), u = load<T, N>(up, thread);
        EACH(lane, N) g[lane] = g[lane] * sigmoid(g[lane]) * u[lane];
        store<T, N>(y, thread, g);
    }
};
ENTRY(SiluGate, packed)

struct SiluGateGradient {
    Span gate, up, dy, dgate, dup;

    template <class T, int N> FN void run(u64 thread) const {
        Pack<float, N> g = load<T, N>(gate, thread), u = load<T, N>(up, thread), d = load<T, N>(dy, thread);
        EACH(lane, N) {
            float value = g[lane], open = sigmoid(value);
            g[lane] = d[lane] * u[lane] * open * (1 + value * (1 - open));
            u[lane] = d[lane] * value * open;
        }
        store<T, N>(dgate, thread, g);
        store<T, N>(dup, thread, u);
    }
};
ENTRY(SiluGateGradient, packed)
