// A GRU's gates. A thread for each element of the state.
#pragma once

#include "backend/cuda/include/common.cuh"

struct Gru {
    Span input, hidden, state, mask, gates, next;
    u64 width;

    template <class T> FN void run(u64 thread) const {
        u64 row = thread / width, three = thread + 2 * row * width, four = thread + 3 * row * width;
        float old = get<T>(state, thread), carried = get<T>(hidden, three + 2 * width);
        float reset = sigmoid(get<T>(input, three) + get<T>(hidden, three));
        float update = sigmoid(get<T>(input, three + width) + get<T>(hidden, three + width));
        float fresh = tanhf(get<T>(input, three + 2 * width) + reset * carried);
        bool live = !mask.present() || mask.at<u32>(row);
        put<T>(gates, four, reset);
        put<T>(gates, four + width, update);
        put<T>(gates, four + 2 * width, fresh);
        put<T>(gates, four + 3 * width, carried);
        put<T>(next, thread, live ? fresh + update * (old - fresh) : old);
    }
};
ENTRY(Gru, typed)

struct GruGradient {
    Span gates, state, mask, dnext, dinput, dhidden, dstate;
    u64 width;

    template <class T> FN void run(u64 thread) const {
        u64 row = thread / width, three = thread + 2 * row * width, four = thread + 3 * row * width;
        float g = get<T>(dnext, thread), dreset = 0, dupdate = 0, dfresh = 0, dcarried = 0;
        if (!mask.present() || mask.at<u32>(row)) {
            float reset = get<T>(gates, four), update = get<T>(gates, four + width);
            float fresh = get<T>(gates, four + 2 * width), carried = get<T>(gates, four + 3 * width);
            dfresh = g * (1 - update) * (1 - fresh * fresh);
            dupdate = g * (get<T>(state, thread) - fresh) * (update * (1 - update));
            dreset = dfresh * carried * (reset * (1 - reset));
            dcarried = dfresh * reset;
            g *= update;
        }
        put<T>(dinput, three, dreset);
        put<T>(dinput, three + width, dupdate);
        put<T>(dinput, three + 2 * width, dfresh);
        put<T>(dhidden, three, dreset);
        put<T>(dhidden, three + width, dupdate);
        put<T>(dhidden, three + 2 * width, dcarried);
        put<T>(dstate, thread, g);
    }
};
ENTRY(GruGradient, typed)
