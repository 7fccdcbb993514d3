// Permuting, slicing and broadcasting.
#pragma once

#include "backend/cuda/include/reduce.cuh"

struct Strides {
    u64 dims[8], steps[8];  // Innermost first.
    u64 rank, first;

    FN u64 source(u64 index) const {
        u64 at = first;
        for (u64 axis = 0; axis < rank; axis++) {
            u64 outer = axis + 1 < rank ? index / dims[axis] : 0;
            at += (index - outer * dims[axis]) * steps[axis];
            index = outer;
        }
        return at;
    }
};

// A thread for each `unit` bytes, which the view counts in.
struct Rearrange {
    Span from, to;
    Strides view;
    u64 unit;

    template <class Word> FN void move(u64 thread) const { to.at<Word>(thread) = from.at<Word>(view.source(thread)); }

    FN void run(u64 thread) const {
        if (unit == 16) move<Pack<u32, 4>>(thread);
        else if (unit == 8) move<u64>(thread);
        else if (unit == 4) move<u32>(thread);
        else if (unit == 2) move<u16>(thread);
        else move<u8>(thread);
    }
};
ENTRY(Rearrange, untyped)

// A thread for each pack, which the view counts in.
struct Combine {
    Span x;
    Numbers other;
    Span y;
    Strides view;
    bool multiply;

    template <class T, int N> FN void run(u64 thread) const {
        u64 source = view.source(thread);
        auto values = load<T, N>(x, thread);
        auto others = other.kind == F32 ? load<float, N>(other.span, source) : load<T, N>(other.span, source);
        EACH(lane, N) values[lane] = multiply ? values[lane] * others[lane] : values[lane] + others[lane];
        store<T, N>(y, thread, values);
    }
};
ENTRY(Combine, packed)

// `parts` threads for each of the `results`, which leave the f64 `[parts, results]` `partials`.
struct SumMiddle {
    Span x, partials;
    u64 results, count, inner, parts;

    template <class T> FN void run(u64 thread) const {
        u64 result = thread % results, first = result / inner * count * inner + result % inner;
        Total sum = {count > SHORT_SUM};
        for (u64 row = thread / results; row < count; row += parts) sum.add(get<T>(x, first + row * inner));
        partials.at<double>(thread) = sum.value();
    }
};
ENTRY(SumMiddle, typed)
