// Which pixels a sliding window covers, and which of its positions cover a pixel.
#pragma once

#include "common.cuh"

// Pixels and positions are numbered through the whole batch, and a window's cells row by row.
struct Sliding {
    u32 height, width, out_height, out_width, size, stride, padding;

    // A window's corner, in its image. It wraps below zero, where it compares as outside.
    struct Corner {
        u64 image;
        u32 top, left;
    };

    FN Corner corner(u64 position) const {
        u64 line = position / out_width;
        u32 row = line % out_height, column = position % out_width;
        return {line / out_height, row * stride - padding, column * stride - padding};
    }

    // Whether a cell lies on the image, and if so on which pixel.
    FN bool covers(Corner corner, u32 row, u32 column, u64 &pixel) const {
        u32 y = corner.top + row, x = corner.left + column;
        pixel = (corner.image * height + y) * width + x;
        return y < height && x < width;
    }

    // Calls `visit(position, cell)` for each window over `pixel`.
    template <class Visit> FN void each_over(u64 pixel, Visit visit) const {
        u64 line = pixel / width, image = line / height;
        u32 y = line % height + padding, x = pixel % width + padding;
        u32 top = y < size ? 0 : (y - size) / stride + 1, left = x < size ? 0 : (x - size) / stride + 1;
        for (u32 row = top; row < out_height && row * stride <= y; row++) {
            for (u32 column = left; column < out_width && column * stride <= x; column++) {
                u32 cell = (y - row * stride) * size + x - column * stride;
                visit((image * out_height + row) * out_width + column, cell);
            }
        }
    }
};
