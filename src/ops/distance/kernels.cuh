// Losses that compare each prediction with its own target.
#pragma once

#include "backend/cuda/include/reduce.cuh"

enum class Measure : u32 { Squared, Absolute, BinaryCrossEntropy };

// Each of the `threads` takes every `threads`-th element, and leaves its sum in the f64 `partials`.
struct Distance {
    Numbers predictions, targets;
    Span dpredictions, dtargets, partials;
    u64 count, threads;
    Measure measure;
    float scale;

    // Unlike `Numbers`' own, these stay in f32.
    static FN float read(Numbers from, u64 at) {
        if (from.kind == F32) return get<float>(from.span, at);
        return from.kind == BF16 ? get<bf16>(from.span, at) : get<f16>(from.span, at);
    }
    static FN void write(Span to, Kind kind, u64 at, float value) {
        if (!to.present()) return;
        if (kind == F32) put<float>(to, at, value);
        else if (kind == BF16) put<bf16>(to, at, value);
        else put<f16>(to, at, value);
    }

    // The loss, and its derivatives by the prediction and by the target.
    FN Pack<float, 4> compare(float prediction, float target) const {
        float error = prediction - target;
        if (measure == Measure::Squared) return {{error * error, 2 * error, -2 * error}};
        float sign = error > 0 ? 1.0f : error < 0 ? -1.0f : error;
        if (measure == Measure::Absolute) return {{fabsf(error), sign, -sign}};
        float loss = relu(prediction) - prediction * target + log1pf(expf(-fabsf(prediction)));
        return {{loss, sigmoid(prediction) - target, -prediction}};
    }

    FN void run(u64 thread) const {
        double sum = 0;
        for (u64 at = thread; at < count; at += threads) {
            auto figures = compare(read(predictions, at), read(targets, at));
            sum += figures[0];
            write(dpredictions, predictions.kind, at, figures[1] * scale);
            write(dtargets, targets.kind, at, figures[2] * scale);
        }
        partials.at<double>(thread) = sum;
    }
};
ENTRY(Distance, untyped)
