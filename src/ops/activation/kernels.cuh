// Element-wise functions, and dropout.
#pragma once

#include "backend/cuda/include/random.cuh"

enum class Function : u32 { Relu, Tanh, Sigmoid, Silu, Gelu, GeluTanh };

// SiLU and the GELUs are `x` times a distribution function. This gives that, and its `density`.
FN float distribution(Function function, float x, float &density) {
    if (function == Function::Gelu) {
        density = 0.3989423f * expf(-0.5f * x * x);
        return 0.5f * erfcf(-0.70710678f * x);
    }
    // (1 + tanh(u)) / 2 is sigmoid(2 u).
    bool is_silu = function == Function::Silu;
    float linear = is_silu ? 1 : 2 * 0.7978846f, cubic = is_silu ? 0 : 0.044715f;
    float below = sigmoid(linear * (x + cubic * x * x * x));
    density = below * (1 - below) * linear * (1 + 3 * cubic * x * x);
    return below;
}

struct Activate {
    Span x, y;
    Function function;

    FN float of(float value) const {
        float density;
        switch (function) {
        case Function::Relu: return relu(value);
        case Function::Tanh: return tanhf(value);
        case Function::Sigmoid: return sigmoid(value);
        default: return value * distribution(function, value, density);
        }
    }

    template <class T, int N> FN void run(u64 thread) const {
        auto values = load<T, N>(x, thread);
        EACH(lane, N) values[lane] = of(values[lane]);
        store<T, N>(y, thread, values);
    }
};
ENTRY(Activate, packed)

struct ActivateGradient {
    Span saved, dy, dx;
    Function function;

    FN float of(float value, float gradient) const {
        if (function == Function::Relu) return value > 0 ? gradient : 0;
        if (function == Function::Tanh) return gradient * (1 - value * value);
        if (function == Function::Sigmoid) return gradient * value * (1 - value);
        float density, below = distribution(function, value, density);
        return gradient * (below + value * density);
    }

    template <class T, int N> FN void run(u64 thread) const {
        auto values = load<T, N>(saved, thread), g = load<T, N>(dy, thread);
        EACH(lane, N) g[lane] = of(values[lane], g[lane]);
        store<T, N>(dx, thread, g);
    }
};
ENTRY(ActivateGradient, packed)

struct Dropout {
    Span x, y;
    u64 key;
    float rate, gain;

    template <class T, int N> FN void run(u64 thread) const {
        auto values = load<T, N>(x, thread);
        EACH(lane, N) values[lane] = uniform(key, thread * N + lane) < rate ? 0 : values[lane] * gain;
        store<T, N>(y, thread, values);
    }
};
ENTRY(Dropout, packed)
