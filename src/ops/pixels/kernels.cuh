// Images as activations.
#pragma once

#include "backend/cuda/include/common.cuh"

// A thread for each pixel.
struct Pixels {
    Span from, to;
    u64 area;
    float scale[3], shift[3];
    bool from_bytes;

    template <class T> FN void run(u64 pixel) const {
        EACH(channel, 3) {
            float value = from_bytes ? from.at<u8>(3 * pixel + channel) * scale[channel] + shift[channel]
                                     : from.at<float>((pixel / area * 3 + channel) * area + pixel % area);
            put<T>(to, 3 * pixel + channel, value);
        }
    }
};
ENTRY(Pixels, typed)
