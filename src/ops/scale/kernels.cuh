// Multiplying by a constant.
#pragma once

#include "backend/cuda/include/common.cuh"

struct ScaleBy {
    Span x, y;
    float factor;

    template <class T> FN void run(u64 thread) const { put<T>(y, thread, factor * get<T>(x, thread)); }
};
ENTRY(ScaleBy, typed)
