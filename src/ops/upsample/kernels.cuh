// Upsampling, and its gradient.
#pragma once

#include "backend/cuda/include/common.cuh"

struct Sampling {
    u64 factor;
    bool bilinear, backward;

    // The cells, of `count` in the source, that may have a share in the result's `cell`.
    FN Pack<u64, 2> sources(u64 cell, u64 count) const {
        u64 coarse = backward ? cell : cell / factor, scale = backward ? factor : 1;
        u64 end = (coarse + bilinear + 1) * scale;
        return {{(coarse - (bilinear && coarse > 0)) * scale, end < count ? end : count}};
    }

    // The share in `cell` of one of those, where the small image has `count` cells.
    FN float weight(u64 cell, u64 source, u64 count) const {
        if (!bilinear) return 1;
        // Centres, in half cells of the large image. Beyond the outermost, the edge repeats.
        u64 span = 2 * factor, last = span * count - factor;
        u64 fine = 2 * (backward ? source : cell) + 1, coarse = span * (backward ? cell : source) + factor;
        fine = fine < factor ? factor : fine > last ? last : fine;
        u64 apart = fine < coarse ? coarse - fine : fine - coarse;
        return apart < span ? (float)(span - apart) / span : 0;
    }
};

// A thread for each pack of the result. `width` counts the packs of a pixel.
struct Resample {
    Span from, to;
    Sampling sampling;
    u64 from_sides[2], to_sides[2], width;

    template <class T, int N> FN void run(u64 thread) const {
        u64 pixel = thread / width, line = pixel / to_sides[1];
        u64 image = line / to_sides[0], row = line % to_sides[0], column = pixel % to_sides[1];
        u64 coarse_rows = sampling.backward ? to_sides[0] : from_sides[0];
        u64 coarse_columns = sampling.backward ? to_sides[1] : from_sides[1];
        auto rows = sampling.sources(row, from_sides[0]), columns = sampling.sources(column, from_sides[1]);
        Pack<float, N> sums = {};
        for (u64 y = rows[0]; y < rows[1]; y++) {
            float down = sampling.weight(row, y, coarse_rows);
            for (u64 x = columns[0]; down > 0 && x < columns[1]; x++) {
                float weight = down * sampling.weight(column, x, coarse_columns);
                if (weight == 0) continue;
                auto values = load<T, N>(from, ((image * from_sides[0] + y) * from_sides[1] + x) * width + thread % width);
                EACH(lane, N) sums[lane] += weight * values[lane];
            }
        }
        store<T, N>(to, thread, sums);
    }
};
ENTRY(Resample, packed)
