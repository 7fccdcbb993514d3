// Cross-entropy, and its gradient in the logits' place.
#pragma once

#include <float.h>

#include "backend/cuda/include/common.cuh"

// Some of a row's logits: the largest, the first class that has it, and the sum of `exp(logit - top)`.
// With smoothing, also the weighted sum of how far they lie above the target's.
struct alignas(16) Summary {
    float top, sum;
    u32 guess;
    float above;
};

struct Targets {
    Span ids;
    u64 rows, classes, ignore;
    Span weights;
    float smoothing, spread, all_spread;

    FN u64 of(u64 row) const { return ids.at<u32>(row); }
    FN bool used(u64 row) const { return of(row) != ignore && of(row) < classes; }
    FN float weight(u64 column) const { return weights.present() ? weights.at<float>(column) : 1; }
    // What a row's target keeps of itself, and what all the classes get of it.
    FN float direct(u64 row) const { return (1 - smoothing) * weight(of(row)); }
    FN float mass(u64 row) const { return direct(row) + all_spread; }
};

// `parts` threads for each row. `summaries` is `[parts, rows]`.
struct SummariseLogits {
    Targets targets;
    Span logits, summaries;
    u64 parts;

    template <class T> FN void run(u64 thread) const {
        u64 row = thread / parts, part = thread % parts, first = row * targets.classes;
        if (!targets.used(row)) return;
        // A finite start, so that a part whose logits are all minus infinity sums to zero.
        Summary summary = {-FLT_MAX, 0, (u32)part, 0};
        for (u64 column = part; column < targets.classes; column += parts) {
            float logit = get<T>(logits, first + column);
            if (logit > summary.top) summary = {logit, 0, (u32)column, 0};
        }
        Total sum = {targets.classes > SHORT_ROW}, above = sum;
        float own = get<T>(logits, first + targets.of(row));
        for (u64 column = part; column < targets.classes; column += parts) {
            float logit = get<T>(logits, first + column);
            sum.add(expf(logit - summary.top));
            if (targets.smoothing > 0) above.add(targets.weight(column) * (logit - own));
        }
        summary.sum = sum.value();
        summary.above = above.value();
        summaries.at<Summary>(part * targets.rows + row) = summary;
    }
};
ENTRY(SummariseLogits, typed)

// A thread for each row. It joins the row's summaries into the first, and writes the row's loss,
// whether its guess was right and whether its target was out of range to the f32 `[rows, 3]` `figures`.
struct ScoreRows {
    Targets targets;
    Span logits, summaries, figures;
    u64 parts;

    template <class T> FN void run(u64 row) const {
        float loss = 0, hit = 0;
        if (targets.used(row)) {
            Summary whole = {-INFINITY, 0, 0, 0};
            for (u64 part = 0; part < parts; part++) {
                Summary next = summaries.at<Summary>(part * targets.rows + row);
                if (next.top > whole.top || (next.top == whole.top && next.guess < whole.guess)) {
                    whole = {next.top, 0, next.guess, 0};
                }
            }
            for (u64 part = 0; part < parts; part++) {
                Summary next = summaries.at<Summary>(part * targets.rows + row);
                whole.sum += next.sum * expf(next.top - whole.top);
                whole.above += next.above;
            }
            summaries.at<Summary>(row) = whole;
            loss = logf(whole.sum) + (whole.top - get<T>(logits, row * targets.classes + targets.of(row)));
            loss = targets.mass(row) * loss - targets.spread * whole.above;
            hit = whole.guess == targets.of(row);
        }
        figures.at<float>(3 * row) = loss;
        figures.at<float>(3 * row + 1) = hit;
        figures.at<float>(3 * row + 2) = !targets.used(row) && targets.of(row) != targets.ignore;
    }
};
ENTRY(ScoreRows, typed)

// A thread for each of the three figures, and one that counts the rows that were scored.
struct TotalRows {
    Targets targets;
    Span figures, loss, correct, flag, scored;

    FN void run(u64 figure) const {
        double sum = 0;
        for (u64 row = 0; row < targets.rows; row++) {
            sum += figure == 3 ? targets.used(row) : figures.at<float>(3 * row + figure);
        }
        if (figure == 0) loss.at<double>(0) += sum;
        else if (figure == 1) correct.at<double>(0) += sum;
        else if (figure == 3) scored.at<double>(0) += sum;
        else if (sum > 0) flag.at<double>(0) = 1;
    }
};
ENTRY(TotalRows, untyped)

// A thread for each pack of logits.
struct LogitGradient {
    Targets targets;
    Span logits, summaries;
    float scale;

    template <class T, int N> FN void run(u64 thread) const {
        u64 row = thread * N / targets.classes, column = thread * N % targets.classes;
        Pack<float, N> values = {};
        if (targets.used(row)) {
            Summary whole = summaries.at<Summary>(row);
            float gain = scale / whole.sum, direct = targets.direct(row), mass = targets.mass(row);
            values = load<T, N>(logits, thread);
            EACH(lane, N) {
                float wanted = column + lane == targets.of(row) ? direct : 0;
                if (targets.smoothing > 0) wanted += targets.spread * targets.weight(column + lane);
                values[lane] = (expf(values[lane] - whole.top) * mass - wanted * whole.sum) * gain;
            }
        }
        store<T, N>(logits, thread, values);
    }
};
ENTRY(LogitGradient, packed)
