// Group norm.
#pragma once

#include "backend/cuda/include/common.cuh"

// A plane is one channel of one image, and a group is `size` neighbouring planes.
struct Planes {
    Span sums;          // f64 `[2, count]`: of `factor`, and of `factor * x`.
    Span coefficients;  // `[4, count]`
    Span statistics, weight;
    u64 count, positions, channels, size;

    FN double factor(u64 plane) const { return sums.at<double>(plane); }
    FN double product(u64 plane) const { return sums.at<double>(count + plane); }
    FN float &mean(u64 plane) const { return statistics.at<float>(plane / size * 2); }
    FN float &gain(u64 plane) const { return statistics.at<float>(plane / size * 2 + 1); }
    FN float scale(u64 plane) const { return weight.at<float>(plane % channels); }
    // The sum of `factor` times the standardised `x`.
    FN double by_unit(u64 plane) const { return gain(plane) * (product(plane) - mean(plane) * factor(plane)); }

    FN void give(u64 plane, Pack<float, 4> four) const {
        EACH(row, 4) coefficients.at<float>(row * count + plane) = four[row];
    }
};

// `parts` threads for each plane, which leave the f64 `[parts, 2, count]` `partials`.
struct GroupSums {
    Planes planes;
    Span x, factor, partials;
    u64 parts;

    template <class T> FN void run(u64 thread) const {
        u64 plane = thread % planes.count, part = thread / planes.count;
        u64 first = plane / planes.channels * planes.positions * planes.channels + plane % planes.channels;
        double sum = 0, product = 0;
        for (u64 position = part; position < planes.positions; position += parts) {
            u64 at = first + position * planes.channels;
            double term = get<T>(factor, at);
            sum += term;
            product += term * get<T>(x, at);
        }
        partials.at<double>(2 * part * planes.count + plane) = sum;
        partials.at<double>((2 * part + 1) * planes.count + plane) = product;
    }
};
ENTRY(GroupSums, typed)

// A thread for each plane.
struct GroupForward {
    Planes planes;
    Span bias;
    float epsilon;

    FN void run(u64 plane) const {
        u64 first = plane / planes.size * planes.size;
        double sum = 0, squares = 0, count = planes.positions * planes.size;
        for (u64 next = first; next < first + planes.size; next++) {
            sum += planes.factor(next);
            squares += planes.product(next);
        }
        double mean = sum / count, gain = 1 / sqrt(fabs(squares / count - mean * mean) + epsilon);
        if (plane == first) {
            planes.mean(plane) = mean;
            planes.gain(plane) = gain;
        }
        float centred = gain * planes.scale(plane);
        planes.give(plane, {{0, (float)mean, centred, bias.at<float>(plane % planes.channels)}});
    }
};
ENTRY(GroupForward, untyped)

// A thread for each plane.
struct GroupBackward {
    Planes planes;

    FN void run(u64 plane) const {
        u64 first = plane / planes.size * planes.size;
        double gradient = 0, along = 0, gain = planes.gain(plane), share = gain / (planes.positions * planes.size);
        for (u64 next = first; next < first + planes.size; next++) {
            gradient += planes.scale(next) * planes.factor(next);
            along += planes.scale(next) * planes.by_unit(next);
        }
        float direct = gain * planes.scale(plane), centred = -share * gain * along, shift = -share * gradient;
        planes.give(plane, {{direct, planes.mean(plane), centred, shift}});
    }
};
ENTRY(GroupBackward, untyped)

// A thread for each channel. Either gradient may be absent.
struct GroupParameterGradients {
    Planes planes;
    Span dweight, dbias;

    FN void run(u64 channel) const {
        double by_unit = 0, plain = 0;
        for (u64 plane = channel; plane < planes.count; plane += planes.channels) {
            by_unit += planes.by_unit(plane);
            plain += planes.factor(plane);
        }
        if (dweight.present()) dweight.at<float>(channel) += by_unit;
        if (dbias.present()) dbias.at<float>(channel) += plain;
    }
};
ENTRY(GroupParameterGradients, untyped)

// A thread for each pack.
struct GroupApply {
    Planes planes;
    Span x, factor, out;

    template <class T, int N> FN void run(u64 thread) const {
        u64 width = planes.channels / N, plane = thread / (planes.positions * width) * width + thread % width;
        Pack<float, N> four[4];
        EACH(row, 4) four[row] = load<float, N>(planes.coefficients, row * planes.count / N + plane);
        auto values = load<T, N>(factor, thread), input = load<T, N>(x, thread);
        EACH(lane, N) {
            values[lane] = values[lane] * four[0][lane] + (input[lane] - four[1][lane]) * four[2][lane] + four[3][lane];
        }
        store<T, N>(out, thread, values);
    }
};
ENTRY(GroupApply, packed)
