// The gradients' norm and the optimizers' update, over many arrays at once.
#pragma once

#include "backend/cuda/include/reduce.cuh"

// Each of `threads` threads takes every `threads`-th element of every array.
struct SumSquares {
    List<Span, 128> arrays;
    Span partials;
    u64 threads;
    float scale;
    bool accumulate;

    FN void run(u64 thread) const {
        double total = accumulate ? partials.at<double>(thread) : 0;
        for (u32 item = 0; item < arrays.count; item++) {
            Span array = arrays.items[item];
            u64 count = array.bytes / sizeof(float);
            for (u64 first = thread; first < count; first += BATCH * threads) {
                float sum = 0;
                EACH(next, BATCH) {
                    u64 element = first + next * threads;
                    float value = element < count ? array.at<float>(element) * scale : 0;
                    sum += value * value;
                }
                total += sum;
            }
        }
        partials.at<double>(thread) = total;
    }
};
ENTRY(SumSquares, untyped)

struct Rule {
    float scale, l2, second_keep, second_gain, root_scale, epsilon, first_keep, first_gain, shrink, rate;
    bool divide_first;
};

struct State {
    Span weight, gradient, first, second;
};

// A thread for each element.
struct Update {
    List<State, 48> states;
    Rule rule;

    FN void run(u64 thread) const {
        u64 element;
        State state = states.find(thread, element);
        // Every load comes before the first store, which they could not otherwise pass.
        float weight = state.weight.at<float>(element);
        float first = state.first.present() ? state.first.at<float>(element) : 0;
        float second = state.second.present() ? state.second.at<float>(element) : 0;
        float g = state.gradient.at<float>(element) * rule.scale + rule.l2 * weight, root = 1;
        if (state.second.present()) {
            second = rule.second_keep * second + rule.second_gain * g * g;
            state.second.at<float>(element) = second;
            root = sqrtf(second) * rule.root_scale + rule.epsilon;
        }
        if (rule.divide_first) g /= root, root = 1;
        if (state.first.present()) {
            g = rule.first_keep * first + rule.first_gain * g;
            state.first.at<float>(element) = g;
        }
        state.weight.at<float>(element) = weight * rule.shrink - rule.rate * g / root;
    }
};
ENTRY(Update, untyped)
