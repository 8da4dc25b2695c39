// Rotary position embedding, with the per-head norms before it and the cache write after.
#include "formats.h"
#include "norm.h"
#include "threads.h"

typedef struct {
    float *qkv, *queries;
    const int32_t *positions, *slot_mapping;
    const float *table, *query_scales;
    const int32_t *axes;
    const void *query_gain, *key_gain;
    void *keys, *values;
    int64_t heads, kv_heads, head_size, page_size, pairs, axis_count, query_stride, norms_values;
    Format gain_format, format;
    float eps, gain_offset, key_factor, value_factor;
} Rotation;

INLINE Floats normed(const Rotation *r, const float *head, const void *gain, float scale,
                     int64_t dim, int64_t left) {
    Floats values = load_some(head + dim, left, 0) * scale;
    return gain ? values * (widen_some(r->gain_format, gain, dim, left) + r->gain_offset) : values;
}

static void rotate(const Rotation *r, const float *head, const void *gain, const float *angles,
                   float factor, float *out) {
    int64_t half = r->pairs, size = r->head_size;
    float scale = factor * (gain ? inverse_rms(head, size, 0, r->eps) : 1);
    for (int64_t i = 0; i < half; i += LANES) {
        int64_t left = half - i;
        Floats low = normed(r, head, gain, scale, i, left);
        Floats high = normed(r, head, gain, scale, half + i, left);
        Floats cos = load_some(angles + i, left, 0), sin = load_some(angles + half + i, left, 0);
        store_some(out + i, low * cos - high * sin, left);
        store_some(out + half + i, high * cos + low * sin, left);
    }
    for (int64_t i = 2 * half; i < size; i += LANES)
        store_some(out + i, normed(r, head, gain, scale, i, size - i), size - i);
}

static void rotate_token(const void *job, int64_t token) {
    const Rotation *r = job;
    int64_t size = r->head_size, place = r->slot_mapping[token];
    int64_t width = 2 * r->pairs, all_queries = r->heads * r->query_stride;
    const int32_t *positions = r->positions + token * r->axis_count;
    const float *angles = r->table + positions[0] * width;
    float mixed[width];
    if (r->axis_count > 1) {
        for (int64_t i = 0; i < width; i++)
            mixed[i] = r->table[positions[r->axes[i % r->pairs]] * width + i];
        angles = mixed;
    }
    float *heads = r->qkv + token * (all_queries + 2 * r->kv_heads * size);
    float *queries = r->queries + token * r->heads * size;
    float factor = r->query_scales ? r->query_scales[positions[0]] : 1;
    for (int64_t head = 0; head < r->heads; head++)
        rotate(r, heads + head * r->query_stride, r->query_gain, angles, factor,
               queries + head * size);
    if (place < 0) return;
    for (int64_t head = 0; head < r->kv_heads; head++) {
        float *key = heads + all_queries + head * size, *value = key + r->kv_heads * size;
        int64_t page = place / r->page_size, offset = place % r->page_size;
        int64_t cell = (page * r->kv_heads + head) * r->page_size + offset;
        rotate(r, key, r->key_gain, angles, r->key_factor, key);
        float scale = r->value_factor * (r->norms_values ? inverse_rms(value, size, 0, r->eps) : 1);
        if (scale != 1)
            for (int64_t i = 0; i < size; i++) value[i] *= scale;
        narrow(r->format, r->keys, cell * size, key, size);
        narrow(r->format, r->values, cell * size, value, size);
    }
}

bool rope_and_cache(float *qkv, float *queries, const int32_t *positions, const int32_t *slot_mapping,
                    const float *table, const float *query_scales, const int32_t *axes,
                    const void *query_gain, const void *key_gain, void *keys, void *values,
                    int64_t tokens, int64_t heads, int64_t kv_heads, int64_t head_size,
                    int64_t page_size, int64_t pairs, int64_t axis_count, int64_t query_stride,
                    int64_t norms_values, int64_t gain_format, int64_t format, float eps,
                    float gain_offset, float key_factor, float value_factor) {
    Rotation r = {qkv, queries, positions, slot_mapping, table, query_scales, axes, query_gain, key_gain,
                  keys, values, heads, kv_heads, head_size, page_size, pairs, axis_count,
                  query_stride, norms_values, gain_format, format, eps, gain_offset, key_factor,
                  value_factor};
    for_each(rotate_token, &r, tokens, tokens >= 8);
    return true;
}
