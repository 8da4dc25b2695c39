// Attention over the paged cache for rows of one token.
//
// A context is cut into pieces, so that one long sequence keeps every core busy. A task takes one
// KV head of one piece, for all the query heads that share it. Then the pieces are merged.
#include <stdlib.h>

#include "formats.h"
#include "threads.h"

#define PIECE 128  // positions

typedef struct {
    int64_t row, start;
} Piece;

typedef struct {
    const float *queries;
    const char *keys, *values;
    const int32_t *page_table, *slots, *positions;
    float *out;
    int64_t heads, kv_heads, head_size, page_size, table_width;
    Format format;
    Piece *pieces;
    float *partials;  // [piece][head]: the top score, the mass, then the weighted values
} Decode;

INLINE float *partial_of(const Decode *d, int64_t piece, int64_t head) {
    return d->partials + (piece * d->heads + head) * (2 + d->head_size);
}

// Where each position lies, in bytes. The last is repeated to make up a multiple of four.
static void find_cells(const Decode *d, Piece piece, int64_t kv_head, int64_t length,
                       int64_t cells[PIECE]) {
    const int32_t *page = d->page_table + d->slots[piece.row] * d->table_width;
    page += piece.start / d->page_size;
    int64_t offset = piece.start % d->page_size, cell_bytes = d->head_size * size_of(d->format);
    for (int64_t i = 0; i < length; i++) {
        cells[i] = ((*page * d->kv_heads + kv_head) * d->page_size + offset) * cell_bytes;
        if (++offset == d->page_size) page++, offset = 0;
    }
    for (int64_t i = length; i % 4; i++) cells[i] = cells[length - 1];
}

INLINE Quad score_four(Format format, const float *query, const char *keys, const int64_t cells[4],
                       int64_t size) {
    Floats sums[4] = {0};
    int64_t dim = 0;
    for (; dim + LANES <= size; dim += LANES)
        UNROLLED for (int i = 0; i < 4; i++)
            sums[i] += load(query + dim) * widen(format, keys + cells[i], dim);
    if (dim < size)
        UNROLLED for (int i = 0; i < 4; i++)
            sums[i] += load_some(query + dim, size - dim, 0) *
                       widen_some(format, keys + cells[i], dim, size - dim);
    return four_sums(sums);
}

// Turns scores into weights relative to the top one.
static void soften(float scores[PIECE], int64_t length, float *top, float *mass) {
    Floats tops = splat(-INFINITY), masses = {0};
    for (int64_t i = length; i % LANES; i++) scores[i] = -INFINITY;
    for (int64_t i = 0; i < length; i += LANES) tops = larger(tops, load(scores + i));
    *top = largest(tops);
    for (int64_t i = 0; i < length; i += LANES) {
        Floats weights = exponential(load(scores + i) - *top);
        store_some(scores + i, weights, LANES);
        masses += weights;
    }
    *mass = sum(masses);
}

INLINE void mix_values(Format format, const float *weights, const char *values,
                       const int64_t *cells, int64_t length, int64_t size, float *out) {
    int64_t dim = 0;
    for (; dim + 4 * LANES <= size; dim += 4 * LANES) {
        Floats sums[4] = {0};
        for (int64_t i = 0; i < length; i++)
            UNROLLED for (int j = 0; j < 4; j++)
                sums[j] += weights[i] * widen(format, values + cells[i], dim + j * LANES);
        UNROLLED for (int j = 0; j < 4; j++) store_some(out + dim + j * LANES, sums[j], LANES);
    }
    for (; dim < size; dim += LANES) {
        Floats sums = {0};
        for (int64_t i = 0; i < length; i++)
            sums += weights[i] * widen_some(format, values + cells[i], dim, size - dim);
        store_some(out + dim, sums, size - dim);
    }
}

INLINE void attend_as(Format format, const Decode *d, int64_t index, int64_t kv_head) {
    Piece piece = d->pieces[index];
    int64_t length = smaller(PIECE, d->positions[piece.row] + 1 - piece.start), cells[PIECE];
    int64_t group = d->heads / d->kv_heads, size = d->head_size, bytes = size * size_of(format);
    const float *queries = d->queries + (piece.row * d->heads + kv_head * group) * size;
    float scores[group][PIECE], scale = 1 / sqrtf(size);
    find_cells(d, piece, kv_head, length, cells);
    for (int64_t i = 0; i < length; i += 4) {
        for (int64_t j = i; j < i + 4; j++) {  // the processor cannot foresee the next page
            if (j + 16 < length) prefetch(d->keys + cells[j + 16], bytes);
            prefetch(d->values + cells[j], bytes);
        }
        for (int64_t head = 0; head < group; head++) {
            Quad four = score_four(format, queries + head * size, d->keys, cells + i, size) * scale;
            memcpy(&scores[head][i], &four, sizeof four);
        }
    }
    for (int64_t head = 0; head < group; head++) {
        float *partial = partial_of(d, index, kv_head * group + head);
        soften(scores[head], length, &partial[0], &partial[1]);
        mix_values(format, scores[head], d->values, cells, length, size, partial + 2);
    }
}

static void attend(const void *job, int64_t index) {
    const Decode *d = job;
    SPECIALISED(d->format, attend_as, d, index / d->kv_heads, index % d->kv_heads);
}

// A row's first piece merges them all.
static void merge(const void *job, int64_t first) {
    const Decode *d = job;
    if (d->pieces[first].start) return;
    int64_t row = d->pieces[first].row, end = first + d->positions[row] / PIECE + 1;
    for (int64_t head = 0; head < d->heads; head++) {
        float top = -INFINITY, mass = 0, *out = d->out + (row * d->heads + head) * d->head_size;
        for (int64_t piece = first; piece < end; piece++)
            top = fmaxf(top, partial_of(d, piece, head)[0]);
        memset(out, 0, d->head_size * sizeof(float));
        for (int64_t piece = first; piece < end; piece++) {
            const float *partial = partial_of(d, piece, head);
            float share = expf(partial[0] - top);
            mass += share * partial[1];
            for (int64_t dim = 0; dim < d->head_size; dim++) out[dim] += share * partial[2 + dim];
        }
        for (int64_t dim = 0; dim < d->head_size; dim++) out[dim] /= mass;
    }
}

bool decode_attention(const float *queries, const void *keys, const void *values,
                      const int32_t *page_table, const int32_t *slots, const int32_t *positions,
                      float *out, int64_t rows, int64_t heads, int64_t kv_heads, int64_t head_size,
                      int64_t page_size, int64_t table_width, int64_t format) {
    int64_t count = 0;
    for (int64_t row = 0; row < rows; row++) count += positions[row] / PIECE + 1;
    Piece *pieces = malloc(count * (sizeof(Piece) + heads * (2 + head_size) * sizeof(float)));
    if (!pieces) return false;
    for (int64_t row = 0, index = 0; row < rows; row++)
        for (int64_t start = 0; start <= positions[row]; start += PIECE)
            pieces[index++] = (Piece){row, start};
    Decode d = {queries, keys, values, page_table, slots, positions, out, heads, kv_heads,
                head_size, page_size, table_width, format, pieces, (float *)(pieces + count)};
    for_each(attend, &d, count * kv_heads, true);
    for_each(merge, &d, count, rows >= 8);
    free(pieces);
    return true;
}
