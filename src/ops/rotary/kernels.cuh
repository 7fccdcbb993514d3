// Rotary position embedding.
#pragma once

#include "backend/cuda/include/common.cuh"

// A thread for each row and frequency, which turns that pair in every head.
struct Rotate {
    Span x, y;
    u64 steps, width, pairs, first;
    float sign, frequencies[256];

    template <class T> FN void run(u64 thread) const {
        u64 row = thread / pairs, pair = thread % pairs;
        float angle = (float)(first + row % steps) * frequencies[pair];
        float sine = sign * sinf(angle), cosine = cosf(angle);
        for (u64 at = row * width + pair; at < (row + 1) * width; at += 2 * pairs) {
            float low = get<T>(x, at), high = get<T>(x, at + pairs);
            put<T>(y, at, low * cosine - high * sine);
            put<T>(y, at + pairs, high * cosine + low * sine);
        }
    }
};
ENTRY(Rotate, typed)
