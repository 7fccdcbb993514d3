// RMS norm.
#pragma once

#include "backend/cuda/include/rows.cuh"

// The sums of `x * x`, and of `x * dy * weight` if there is a `dy`.
struct RmsSums {
    Figures figures;
    Span x, dy, weight;

    template <class T> FN void run(u64 thread) const {
        u64 first = thread / figures.parts * figures.width;
        Total squares = {figures.width > SHORT_ROW}, products = squares;
        for (u64 column = thread % figures.parts; column < figures.width; column += figures.parts) {
            float value = get<T>(x, first + column);
            squares.add(value * value);
            if (dy.present()) products.add(value * get<T>(dy, first + column) * weight.at<float>(column));
        }
        figures.part(thread) = {{squares.value(), products.value()}};
    }
};
ENTRY(RmsSums, typed)

struct RmsNorm {
    Figures figures;
    Span x, weight, y;
    float epsilon;

    template <class T> FN void run(u64 element) const {
        float unit = get<T>(x, element) * figures.gain(element, epsilon);
        put<T>(y, element, unit * weight.at<float>(element % figures.width));
    }
};
ENTRY(RmsNorm, typed)

struct RmsWeightGradient {
    Columns columns;
    Figures figures;
    Span x, dy;
    float epsilon;

    template <class T> FN void run(u64 thread) const {
        auto terms = [&](u64 element, float &sum, float &) {
            sum += get<T>(x, element) * figures.gain(element, epsilon) * get<T>(dy, element);
        };
        columns.report(thread, 1, columns.sum(thread, terms));
    }
};
ENTRY(RmsWeightGradient, typed)

struct RmsGradient {
    Figures figures;
    Span x, dy, weight, dx;
    float epsilon;

    template <class T> FN void run(u64 element) const {
        float gain = figures.gain(element, epsilon), mean = figures.whole(element)[1] * gain / figures.width;
        float dunit = get<T>(dy, element) * weight.at<float>(element % figures.width);
        put<T>(dx, element, gain * (dunit - get<T>(x, element) * gain * mean));
    }
};
ENTRY(RmsGradient, typed)
