// Adds each row of a block's output to the residual, through an RMS norm.
#include "formats.h"
#include "norm.h"
#include "threads.h"

typedef struct {
    float *residual;
    const float *delta;
    const void *gain;
    int64_t width;
    Format format;
    float eps, gain_offset;
} PostNorm;

static void add_row(const void *job, int64_t row) {
    const PostNorm *p = job;
    const float *delta = p->delta + row * p->width;
    float *total = p->residual + row * p->width, scale = inverse_rms(delta, p->width, 0, p->eps);
    for (int64_t i = 0; i < p->width; i += LANES) {
        int64_t left = p->width - i;
        Floats gain = widen_some(p->format, p->gain, i, left) + p->gain_offset;
        Floats normed = load_some(delta + i, left, 0) * scale * gain;
        store_some(total + i, load_some(total + i, left, 0) + normed, left);
    }
}

bool norm_and_add(float *residual, const float *delta, const void *gain, int64_t rows,
                  int64_t width, int64_t format, float eps, float gain_offset) {
    PostNorm p = {residual, delta, gain, width, format, eps, gain_offset};
    for_each(add_row, &p, rows, rows * width > 1 << 15);
    return true;
}
