// RMS norm, which the product and the rotation each fold in.
#pragma once

#include "vector.h"

INLINE float inverse_rms(const float *values, int64_t count, float eps) {
    Floats squares = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        Floats some = load_some(values + i, count - i, 0);
        squares += some * some;
    }
    return 1 / sqrtf(sum(squares) / count + eps);
}
