// Layer norm.
//
// Each part of a row is centred on its own mean before it is squared, so a large mean costs no precision.
#pragma once

#include "backend/cuda/include/reduce.cuh"

// Of some of a row, where `g` is `dy * weight`: the mean, and the sums of `(x - mean)²`, `g` and `g * (x - mean)`.
struct alignas(16) PartMoments {
    float mean, squares, gradient, along;
};

// Of a whole row, where `unit` is `(x - mean) * gain`: also the means of `g` and of `g * unit`.
struct alignas(16) WholeMoments {
    float mean, gain, gradient, along;

    FN float unit(float x) const { return (x - mean) * gain; }
};

struct RowMoments {
    Span figures;  // `[parts, rows]`. The whole rows' take the place of the first part's.
    u64 rows, width, parts;

    FN PartMoments &part(u64 row, u64 part) const { return figures.at<PartMoments>(part * rows + row); }
    FN WholeMoments &whole(u64 row) const { return figures.at<WholeMoments>(row); }
    FN float columns_of(u64 part) const { return (width - part + parts - 1) / parts; }
};

// `parts` threads for each row. There may be no `dy`.
struct LayerSums {
    RowMoments moments;
    Span x, dy, weight;

    template <class T> FN void run(u64 thread) const {
        u64 row = thread / moments.parts, part = thread % moments.parts, first = row * moments.width;
        Total sum = {moments.width > SHORT_ROW}, squares = sum, gradient = sum, along = sum;
        for (u64 column = part; column < moments.width; column += moments.parts) sum.add(get<T>(x, first + column));
        float mean = sum.value() / moments.columns_of(part);
        for (u64 column = part; column < moments.width; column += moments.parts) {
            float centred = get<T>(x, first + column) - mean;
            squares.add(centred * centred);
            if (!dy.present()) continue;
            float g = get<T>(dy, first + column) * weight.at<float>(column);
            gradient.add(g);
            along.add(g * centred);
        }
        moments.part(row, part) = {mean, squares.value(), gradient.value(), along.value()};
    }
};
ENTRY(LayerSums, typed)

// A thread for each row.
struct LayerJoin {
    RowMoments moments;
    float epsilon;

    FN void run(u64 row) const {
        float mean = 0, squares = 0, gradient = 0, along = 0, width = moments.width;
        for (u64 part = 0; part < moments.parts; part++) mean += moments.part(row, part).mean * moments.columns_of(part);
        mean /= width;
        for (u64 part = 0; part < moments.parts; part++) {
            PartMoments next = moments.part(row, part);
            float shift = next.mean - mean;
            squares += next.squares + shift * shift * moments.columns_of(part);
            gradient += next.gradient;
            along += next.along + shift * next.gradient;
        }
        float gain = 1 / sqrtf(squares / width + epsilon);
        moments.whole(row) = {mean, gain, gradient / width, along * gain / width};
    }
};
ENTRY(LayerJoin, untyped)

// A thread for each pack.
struct LayerNorm {
    RowMoments moments;
    Span x, weight, bias, y;

    template <class T, int N> FN void run(u64 thread) const {
        u64 packs = moments.width / N, column = thread % packs;
        WholeMoments row = moments.whole(thread / packs);
        auto values = load<T, N>(x, thread), scale = load<float, N>(weight, column), shift = load<float, N>(bias, column);
        EACH(lane, N) values[lane] = row.unit(values[lane]) * scale[lane] + shift[lane];
        store<T, N>(y, thread, values);
    }
};
ENTRY(LayerNorm, packed)

// The weight's, or with no `x` the bias's.
struct LayerParameterGradient {
    Columns columns;
    RowMoments moments;
    Span x, dy;

    template <class T> FN void run(u64 thread) const {
        auto terms = [&](u64 element, float &sum, float &) {
            float factor = x.present() ? moments.whole(element / moments.width).unit(get<T>(x, element)) : 1;
            sum += get<T>(dy, element) * factor;
        };
        columns.report(thread, 1, columns.sum(thread, terms));
    }
};
ENTRY(LayerParameterGradient, typed)

// A thread for each pack.
struct LayerGradient {
    RowMoments moments;
    Span x, dy, weight, dx;

    template <class T, int N> FN void run(u64 thread) const {
        u64 packs = moments.width / N;
        WholeMoments row = moments.whole(thread / packs);
        auto values = load<T, N>(x, thread), g = load<T, N>(dy, thread), scale = load<float, N>(weight, thread % packs);
        EACH(lane, N) g[lane] = row.gain * (g[lane] * scale[lane] - row.gradient - row.unit(values[lane]) * row.along);
        store<T, N>(dx, thread, g);
    }
};
ENTRY(LayerGradient, packed)
