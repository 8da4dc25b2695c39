// Rotary position embedding, with the per-head norms before it and the cache write after.
#include "formats.h"
#include "norm.h"
#include "threads.h"

typedef struct {
    float *qkv, *queries;
    const int32_t *positions, *places;
    const float *table, *query_scales;
    const void *query_gain, *key_gain;
    void *keys, *values;
    int64_t heads, kv_heads, head_size, page_size;
    Format format;
    float eps, gain_offset;
} Rotation;

static void rotate(const Rotation *r, const float *head, const void *gain, const float *angles,
                   float factor, float *out) {
    int64_t half = r->head_size / 2;
    float scale = factor * (gain ? inverse_rms(head, r->head_size, 0, r->eps) : 1);
    for (int64_t i = 0; i < half; i += LANES) {
        int64_t left = half - i;
        Floats low = load_some(head + i, left, 0), high = load_some(head + half + i, left, 0);
        low *= scale, high *= scale;
        if (gain) {
            low *= widen_some(r->format, gain, i, left) + r->gain_offset;
            high *= widen_some(r->format, gain, half + i, left) + r->gain_offset;
        }
        Floats cos = load_some(angles + i, left, 0), sin = load_some(angles + half + i, left, 0);
        store_some(out + i, low * cos - high * sin, left);
        store_some(out + half + i, high * cos + low * sin, left);
    }
}

static void rotate_token(const void *job, int64_t token) {
    const Rotation *r = job;
    int64_t size = r->head_size, place = r->places[token];
    const float *angles = r->table + r->positions[token] * size;
    float *heads = r->qkv + token * (r->heads + 2 * r->kv_heads) * size;
    float *queries = r->queries + token * r->heads * size;
    float factor = r->query_scales ? r->query_scales[r->positions[token]] : 1;
    for (int64_t head = 0; head < r->heads; head++)
        rotate(r, heads + head * size, r->query_gain, angles, factor, queries + head * size);
    if (place < 0) return;
    for (int64_t head = 0; head < r->kv_heads; head++) {
        float *key = heads + (r->heads + head) * size, *value = key + r->kv_heads * size;
        int64_t page = place / r->page_size, offset = place % r->page_size;
        int64_t cell = (page * r->kv_heads + head) * r->page_size + offset;
        rotate(r, key, r->key_gain, angles, 1, key);
        narrow(r->format, r->keys, cell * size, key, size);
        narrow(r->format, r->values, cell * size, value, size);
    }
}

bool rope_and_cache(float *qkv, float *queries, const int32_t *positions, const int32_t *places,
                    const float *table, const float *query_scales, const void *query_gain,
                    const void *key_gain, void *keys, void *values, int64_t tokens, int64_t heads,
                    int64_t kv_heads, int64_t head_size, int64_t page_size, int64_t format,
                    float eps, float gain_offset) {
    Rotation r = {qkv, queries, positions, places, table, query_scales, query_gain, key_gain, keys,
                  values, heads, kv_heads, head_size, page_size, format, eps, gain_offset};
    for_each(rotate_token, &r, tokens, tokens >= 8);
    return true;
}
