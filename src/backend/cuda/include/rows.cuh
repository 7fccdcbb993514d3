// Sums along rows, for norms.
//
// A sum along rows takes three launches: a few threads a row leave partial figures, `JoinRows` joins
// them, and a thread for each element uses the result.
#pragma once

#include "reduce.cuh"

typedef Pack<float, 2> Pair;

struct Figures {
    Span pairs;  // `[parts, rows]`. The first part ends up with the whole row's.
    u64 rows, width, parts;

    FN Pair &part(u64 thread) const { return pairs.at<Pair>(thread % parts * rows + thread / parts); }
    FN Pair whole(u64 element) const { return pairs.at<Pair>(element / width); }
    // `1 / sqrt(mean(x * x) + epsilon)`
    FN float gain(u64 element, float epsilon) const { return 1 / sqrtf(whole(element)[0] / width + epsilon); }
};

// A thread for each row. A pair is two sums.
struct JoinRows {
    Figures figures;

    FN void run(u64 row) const {
        Pair whole = figures.pairs.at<Pair>(row);
        for (u64 part = 1; part < figures.parts; part++) {
            Pair next = figures.pairs.at<Pair>(part * figures.rows + row);
            EACH(figure, 2) whole[figure] += next[figure];
        }
        figures.pairs.at<Pair>(row) = whole;
    }
};
ENTRY(JoinRows, untyped)
