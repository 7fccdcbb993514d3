// Pooling. A thread writes one pack of channels, and `depth` counts a pixel's packs.
#pragma once

#include "backend/cuda/include/window.cuh"

struct MaxPool {
    Span x, signs, y, choice;
    u64 depth;
    Sliding window;

    template <class T, int N> FN void run(u64 thread) const {
        auto corner = window.corner(thread / depth);
        u64 channel = thread % depth, pixel;
        Pack<float, N> best = {}, sign;
        EACH(lane, N) sign[lane] = signs.present() && signs.at<float>(channel * N + lane) < 0 ? -1 : 1;
        Pack<u8, N> chosen = {};
        bool first = true;
        for (u32 row = 0; row < window.size; row++) {
            for (u32 column = 0; column < window.size; column++) {
                if (!window.covers(corner, row, column, pixel)) continue;
                auto values = load<T, N>(x, pixel * depth + channel);
                EACH(lane, N) {
                    if (first || sign[lane] * values[lane] > sign[lane] * best[lane] || values[lane] != values[lane]) {
                        best[lane] = values[lane];
                        chosen[lane] = row * window.size + column;
                    }
                }
                first = false;
            }
        }
        store<T, N>(y, thread, best);
        choice.at<Pack<u8, N>>(thread) = chosen;
    }
};
ENTRY(MaxPool, packed)

// Each pixel collects from the windows that chose it, so no two threads add to one place.
struct MaxPoolGradient {
    Span dy, choice, dx;
    u64 depth;
    Sliding window;

    template <class T, int N> FN void run(u64 thread) const {
        u64 channel = thread % depth;
        Pack<float, N> sum = {};
        window.each_over(thread / depth, [&](u64 position, u32 cell) {
            auto chosen = choice.at<Pack<u8, N>>(position * depth + channel);
            auto g = load<T, N>(dy, position * depth + channel);
            EACH(lane, N) sum[lane] += chosen[lane] == cell ? g[lane] : 0;
        });
        store<T, N>(dx, thread, sum);
    }
};
ENTRY(MaxPoolGradient, packed)

struct MeanPool {
    Span x, y;
    u64 depth, area;

    template <class T, int N> FN void run(u64 thread) const {
        u64 first = thread / depth * area * depth + thread % depth;
        Total sums[N];
        EACH(lane, N) sums[lane].is_long = area > SHORT_SUM;
        for (u64 pixel = 0; pixel < area; pixel++) {
            auto values = load<T, N>(x, first + pixel * depth);
            EACH(lane, N) sums[lane].add(values[lane]);
        }
        Pack<float, N> means;
        EACH(lane, N) means[lane] = sums[lane].value() / area;
        store<T, N>(y, thread, means);
    }
};
ENTRY(MeanPool, packed)

struct MeanPoolGradient {
    Span dy, dx;
    u64 depth, area;

    template <class T, int N> FN void run(u64 thread) const {
        auto g = load<T, N>(dy, thread / (area * depth) * depth + thread % depth);
        EACH(lane, N) g[lane] /= area;
        store<T, N>(dx, thread, g);
    }
};
ENTRY(MeanPoolGradient, packed)
