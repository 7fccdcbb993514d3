// Element-wise functions, and dropout.
#pragma once

#include "backend/cuda/include/common.cuh"

struct Activate {
    Span x, y;
    bool is_relu;

    template <class T, int N> FN void run(u64 thread) const {
        auto values = load<T, N>(x, thread);
        EACH(lane, N) values[lane] = is_relu ? relu(values[lane]) : tanhf(values[lane]);
        store<T, N>(y, thread, values);
    }
};
ENTRY(Activate, packed)

struct ActivateGradient {
    Span y, dy, dx;
    bool is_relu;

    template <class T, int N> FN void run(u64 thread) const {
        auto out = load<T, N>(y, thread), g = load<T, N>(dy, thread);
        EACH(lane, N) {
            g[lane] = is_relu ? (out[lane] > 0 ? g[lane] : 0) : g[lane] * (1 - out[lane] * out[lane]);
        }
        store<T, N>(dx, thread, g);
    }
};
ENTRY(ActivateGradient, packed)

// `Key::uniform`, bit for bit.
FN float uniform(u64 key, u64 index) {
    u64 z = key + (index + 1) * 0x9e3779b97f4a7c15ull;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ull;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebull;
    return (u32)((z ^ (z >> 31)) >> 40) * 0x1p-24f;
}

struct Dropout {
    Span x, y;
    u64 key;
    float rate, gain;

    template <class T, int N> FN void run(u64 thread) const {
        auto values = load<T, N>(x, thread);
        EACH(lane, N) values[lane] = uniform(key, thread * N + lane) < rate ? 0 : values[lane] * gain;
        store<T, N>(y, thread, values);
    }
};
ENTRY(Dropout, packed)
