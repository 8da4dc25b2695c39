// The functions that a product may end with.
#pragma once

#include "vector.h"

// As in product.py.
typedef enum { NONE, SILU, GELU_TANH, RELU, CLAMPED_SILU, SQUARED_RELU, GELU } Activation;

// The normal distribution function, to 1e-7: formula 7.1.26 of Abramowitz and Stegun.
INLINE Floats normal_below(Floats x) {
    Floats z = choose(x < 0, -x, x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z), series = {0};
    const float terms[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    UNROLLED for (int i = 0; i < 5; i++) series = (series + terms[i]) * t;
    Floats tail = 0.5f * series * exponential(-z * z);
    return choose(x < 0, tail, 1 - tail);
}

INLINE Floats activate(Activation function, Floats x) {
    if (function == GELU) return x * normal_below(x);
    if (function == RELU) return choose(x < 0, splat(0), x);
    if (function == SQUARED_RELU) return choose(x < 0, splat(0), x * x);
    if (function == CLAMPED_SILU) {
        x = choose(x > 7, splat(7), x);
        return x / (1 + exponential(-1.702f * x));
    }
    // (1 + tanh(y)) / 2 is the sigmoid of 2y.
    Floats inner = function == GELU_TANH ? x * (1.5957691216f + 0.0713548163f * x * x) : x;
    return x / (1 + exponential(-inner));
}
