// The layer norm of a sum, which an encoder has after each block.
#include "formats.h"
#include "norm.h"
#include "threads.h"

#define ROWS 8  // in a task

typedef struct {
    float *residual;
    const float *delta;
    const void *gain, *bias;
    int64_t rows, width;
    Format format;
    float eps;
} LayerNorm;

static void norm_rows(const void *job, int64_t task) {
    const LayerNorm *p = job;
    int64_t width = p->width;
    for (int64_t row = task * ROWS; row < smaller((task + 1) * ROWS, p->rows); row++) {
        float *x = p->residual + row * width;
        const float *delta = p->delta + row * width;
        for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES)
            store_some(x + i, load_some(x + i, left, 0) + load_some(delta + i, left, 0), left);
        float centre = mean_of(x, width), scale = inverse_rms(x, width, centre, p->eps);
        for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES) {
            Floats normed = (load_some(x + i, left, 0) - centre) * scale;
            normed *= widen_some(p->format, p->gain, i, left);
            store_some(x + i, normed + widen_some(p->format, p->bias, i, left), left);
        }
    }
}

bool add_layer_norm(float *residual, const float *delta, const void *gain, const void *bias,
                    int64_t rows, int64_t width, int64_t format, float eps) {
    LayerNorm p = {residual, delta, gain, bias, rows, width, format, eps};
    for_each(norm_rows, &p, ceil_div(rows, ROWS), rows * width > 1 << 15);
    return true;
}
