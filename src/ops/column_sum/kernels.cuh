// Sums down columns.
#pragma once

#include "backend/cuda/include/reduce.cuh"

struct ColumnSum {
    Columns columns;
    Span x;

    template <class T> FN void run(u64 thread) const {
        auto terms = [&](u64 element, float &sum, float &) { sum += get<T>(x, element); };
        columns.report(thread, 1, columns.sum(thread, terms));
    }
};
ENTRY(ColumnSum, typed)
