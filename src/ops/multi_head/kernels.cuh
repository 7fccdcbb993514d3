// What attention does between its products.
//
// A softmax takes three launches: a few threads a row leave partial figures, `ScoreJoin` joins them,
// and the same threads use the result.
#pragma once

#include <float.h>

#include "backend/cuda/include/random.cuh"

// `[.., outer, inner, width]` to `[.., inner, outer, width]`. A thread for each pack, which `width` counts.
struct SwapAxes {
    Numbers from;
    Span to;
    u64 outer, inner, width;

    template <class T, int N> FN void run(u64 thread) const {
        u64 row = thread / width, plane = row / outer;
        u64 source = ((plane / inner * outer + row % outer) * inner + plane % inner) * width + thread % width;
        store<T, N>(to, thread, from.kind == F32 ? load<float, N>(from.span, source) : load<T, N>(from.span, source));
    }
};
ENTRY(SwapAxes, packed)

struct Dropping {
    u64 key;
    u32 threshold;
    float gain;

    // What a weight is multiplied by.
    FN float factor(u32 seed, u32 column) const {
        if (threshold == 0) return gain;
        u32 bits = seed ^ column * 0x9e3779b9u;
        bits = (bits ^ (bits >> 16)) * 0x85ebca6bu;
        bits = (bits ^ (bits >> 13)) * 0xc2b2ae35u;
        return (bits ^ (bits >> 16)) >= threshold ? gain : 0;
    }
};

// Of some of a row: the highest scaled score, the sum of `exp(score - top)`, and that sum with each
// term multiplied by its weight's gradient.
struct alignas(16) ScoreFigures {
    float top, sum, along;
};

// What tells one row of scores from another.
struct ScoreRow {
    u64 start;     // Of its scores.
    u64 ids;       // Where its example's start in the mask.
    u64 position;  // Among the keys.
    u32 id, seed;
};

// `[examples * key_heads, rows, stride]` scores: those of `keys` keys from `first_key`, for the queries
// from `first_step` on. Only a backward has `dweights`.
struct ScoreTile {
    Span scores, dweights, figures, mask;  // `figures` is `[parts, all_rows]`.
    u64 all_rows, rows, stride, parts, first_key, keys, first_step;
    u64 steps, length, key_heads, group, before, after;
    Dropping dropping;
    float scale;
    bool packed;

    FN ScoreRow row(u64 index) const {
        u64 head = index / rows, example = head / key_heads, step = first_step + index % rows / group;
        u64 query = ((example * steps + step) * key_heads + head % key_heads) * group + index % rows % group;
        u64 position = (length > steps ? length - steps : 0) + step;
        u32 id = packed && mask.present() ? mask.at<u32>(example * length + position) : 1;
        return {index * stride, example * length, position, id, (u32)random_bits(dropping.key, query)};
    }

    // Scaled, and minus infinity if the row does not see the key.
    FN float score(ScoreRow row, u64 column) const {
        u64 key = first_key + column;
        u32 id = mask.present() ? mask.at<u32>(row.ids + key) : 1;
        bool in_reach = key + before >= row.position && key <= row.position + after;
        bool seen = in_reach && id != 0 && (!packed || id == row.id);
        return seen ? scores.at<float>(row.start + column) * scale : -INFINITY;
    }

    FN float factor(ScoreRow row, u64 column) const { return dropping.factor(row.seed, first_key + column); }
    FN ScoreFigures &part(u64 row, u64 part) const { return figures.at<ScoreFigures>(part * all_rows + row); }
};

// `parts` threads for each row.
struct ScoreSums {
    ScoreTile tile;

    FN void run(u64 thread) const {
        u64 index = thread / tile.parts, part = thread % tile.parts;
        ScoreRow row = tile.row(index);
        // A finite start, so that a part that sees nothing sums to zero.
        float top = -FLT_MAX;
        for (u64 column = part; column < tile.keys; column += tile.parts) top = fmaxf(top, tile.score(row, column));
        Total sum = {tile.keys > SHORT_ROW}, along = sum;
        for (u64 column = part; column < tile.keys; column += tile.parts) {
            float term = expf(tile.score(row, column) - top);
            sum.add(term);
            if (!tile.dweights.present()) continue;
            along.add(term * tile.factor(row, column) * tile.dweights.at<float>(row.start + column));
        }
        tile.part(index, part) = {top, sum.value(), along.value()};
    }
};
ENTRY(ScoreSums, untyped)

// A thread for each row. The first part ends up with the whole row's figures.
struct ScoreJoin {
    ScoreTile tile;

    FN void run(u64 row) const {
        ScoreFigures whole = {-FLT_MAX, 0, 0};
        for (u64 part = 0; part < tile.parts; part++) whole.top = fmaxf(whole.top, tile.part(row, part).top);
        for (u64 part = 0; part < tile.parts; part++) {
            ScoreFigures next = tile.part(row, part);
            float share = expf(next.top - whole.top);
            whole.sum += next.sum * share;
            whole.along += next.along * share;
        }
        tile.part(row, 0) = whole;
    }
};
ENTRY(ScoreJoin, untyped)

// `parts` threads for each row. In f32, `weights` are the scores and `dscores` are `dweights`.
struct ScoreWeights {
    ScoreTile tile;
    Span weights, dscores;

    template <class T> FN void run(u64 thread) const {
        ScoreRow row = tile.row(thread / tile.parts);
        ScoreFigures whole = tile.part(thread / tile.parts, 0);
        float inverse = whole.sum == 0 ? 0 : 1 / whole.sum, mean = whole.along * inverse;
        for (u64 column = thread % tile.parts; column < tile.keys; column += tile.parts) {
            u64 at = row.start + column;
            float weight = expf(tile.score(row, column) - whole.top) * inverse, factor = tile.factor(row, column);
            put<T>(weights, at, weight * factor);
            if (!tile.dweights.present()) continue;
            put<T>(dscores, at, weight * (factor * tile.dweights.at<float>(at) - mean) * tile.scale);
        }
    }
};
ENTRY(ScoreWeights, typed)
