// The causal softmax.
#pragma once

#include <float.h>

#include "backend/cuda/include/rows.cuh"

struct SoftmaxSums {
    Figures figures;
    Span scores;
    u64 group;
    float scale;

    FN void run(u64 thread) const {
        u64 row = thread / figures.parts, first = row * figures.width + thread % figures.parts;
        u64 end = row * figures.width + figures.seen(row, group);
        // A finite start, so that a part that sees nothing sums to zero.
        Pair pair = {{-FLT_MAX, 0}};
        for (u64 at = first; at < end; at += figures.parts) pair[0] = fmaxf(pair[0], scores.at<float>(at) * scale);
        Total sum = {figures.width > SHORT_ROW};
        for (u64 at = first; at < end; at += figures.parts) sum.add(expf(scores.at<float>(at) * scale - pair[0]));
        pair[1] = sum.value();
        figures.part(thread) = pair;
    }
};
ENTRY(SoftmaxSums, untyped)

struct CausalSoftmax {
    Figures figures;
    Span scores, weights;
    u64 group;
    float scale;

    template <class T> FN void run(u64 element) const {
        Pair whole = figures.whole(element);
        bool seen = element % figures.width < figures.seen(element / figures.width, group);
        put<T>(weights, element, seen ? expf(scores.at<float>(element) * scale - whole[0]) / whole[1] : 0);
    }
};
ENTRY(CausalSoftmax, typed)

struct SoftmaxGradientSums {
    Figures figures;
    Span weights, dweights;

    template <class T> FN void run(u64 thread) const {
        u64 first = thread / figures.parts * figures.width;
        Total sum = {figures.width > SHORT_ROW};
        for (u64 at = first + thread % figures.parts; at < first + figures.width; at += figures.parts) {
            sum.add(get<T>(weights, at) * dweights.at<float>(at));
        }
        figures.part(thread) = {{sum.value(), 0}};
    }
};
ENTRY(SoftmaxGradientSums, typed)

struct SoftmaxGradient {
    Figures figures;
    Span weights, dweights, dscores;
    float scale;

    template <class T> FN void run(u64 element) const {
        float centred = dweights.at<float>(element) - figures.whole(element)[0];
        put<T>(dscores, element, get<T>(weights, element) * (scale * centred));
    }
};
ENTRY(SoftmaxGradient, typed)
