// What surrounds a convolution's products: filters in channels-last order, and patches.
#pragma once

#include "backend/cuda/include/window.cuh"

// Where an element of `[O, cells, C]` lies in PyTorch's `[O, C, cells]`.
FN u64 in_weight(u64 element, u64 cells, u64 channels) {
    u64 line = element / channels;
    return (line / cells * channels + element % channels) * cells + line % cells;
}

struct PackFilters {
    Span weight, filters;
    u64 cells, channels;

    template <class T> FN void run(u64 element) const {
        put<T>(filters, element, weight.at<float>(in_weight(element, cells, channels)));
    }
};
ENTRY(PackFilters, typed)

struct AddFilters {
    Span filters, weight;
    u64 cells, channels;

    template <class T> FN void run(u64 element) const {
        weight.at<float>(in_weight(element, cells, channels)) += get<T>(filters, element);
    }
};
ENTRY(AddFilters, typed)

// Images to `[positions, cells, C]`. A thread writes one pack down one column of a window.
struct Unfold {
    Span x, patches;
    u64 depth;
    Sliding window;

    template <class T, int N> FN void run(u64 thread) const {
        u64 line = window.size * depth, position = thread / line, within = thread % line;
        u64 channel = within % depth, pixel;
        u32 column = within / depth;
        auto corner = window.corner(position);
        for (u32 row = 0; row < window.size; row++) {
            Pack<T, N> values = {};
            if (window.covers(corner, row, column, pixel)) values = x.at<Pack<T, N>>(pixel * depth + channel);
            patches.at<Pack<T, N>>((position * window.size + row) * line + within) = values;
        }
    }
};
ENTRY(Unfold, packed)

// The transpose of `Unfold`. A thread writes one pack of the images.
struct Fold {
    Span patches, dx;
    u64 depth;
    Sliding window;
    bool accumulate;

    template <class T, int N> FN void run(u64 thread) const {
        u64 channel = thread % depth;
        auto sum = accumulate ? load<T, N>(dx, thread) : Pack<float, N>{};
        window.each_over(thread / depth, [&](u64 position, u32 cell) {
            auto g = load<T, N>(patches, (position * window.size * window.size + cell) * depth + channel);
            EACH(lane, N) sum[lane] += g[lane];
        });
        store<T, N>(dx, thread, sum);
    }
};
ENTRY(Fold, packed)
