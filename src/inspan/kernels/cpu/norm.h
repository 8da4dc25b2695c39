// What norms measure. The product and the rotation each fold one in.
#pragma once

#include "vector.h"

INLINE float mean_of(const float *values, int64_t count) {
    Floats sums = {0};
    for (int64_t i = 0; i < count; i += LANES) sums += load_some(values + i, count - i, 0);
    return sum(sums) / count;
}

INLINE float inverse_rms(const float *values, int64_t count, float centre, float eps) {
    Floats squares = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        Floats some = load_some(values + i, count - i, centre) - centre;
        squares += some * some;
    }
    return 1 / sqrtf(sum(squares) / count + eps);
}
