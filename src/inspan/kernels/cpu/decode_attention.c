// Attention over the paged cache for rows of one token.
//
// A context is cut into pieces, so that one long sequence keeps every core busy. A task takes one
// KV head of one piece, for all the query heads that share it. Then the pieces are merged.
#include <stdlib.h>

#include "formats.h"
#include "threads.h"

#define PIECE 128  // positions
#define AHEAD 16   // positions between fetching a key and using it
#define TILE_HEADS (REGISTERS == 32 ? 4 : 2)  // that share the widening of a key or value

typedef struct {
    int64_t row, start;
} Piece;

typedef struct {
    const float *queries, *sinks;
    const char *keys, *values;
    const int32_t *page_table, *slots, *positions;
    float *out;
    int64_t heads, kv_heads, head_size, page_size, table_width, window;
    Format format;
    float score_scale, value_scale, cap;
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

// Four keys against the queries of some heads.
INLINE void score_four(Format format, int heads, const float *queries, const char *keys,
                       const int64_t cells[4], int64_t size, float *scores) {
    Floats sums[TILE_HEADS][4], widened[4];
    UNROLLED for (int head = 0; head < heads; head++)
        UNROLLED for (int i = 0; i < 4; i++) sums[head][i] = splat(0);
    int64_t whole = size - size % LANES;
    for (int64_t dim = 0; dim < whole; dim += LANES) {
        UNROLLED for (int i = 0; i < 4; i++) widened[i] = widen(format, keys + cells[i], dim);
        UNROLLED for (int head = 0; head < heads; head++) {
            Floats query = load(queries + head * size + dim);
            UNROLLED for (int i = 0; i < 4; i++)
                sums[head][i] = multiply_add(query, widened[i], sums[head][i]);
        }
    }
    UNROLLED for (int head = 0; head < heads; head++) {
        Quad totals = four_sums(sums[head]);
        memcpy(scores + head * PIECE, &totals, sizeof totals);
    }
}

// The dimensions that do not fill a vector, which few models have.
static void score_rest(Format format, const float *query, const char *keys, const int64_t *cells,
                       int64_t length, int64_t size, float *scores) {
    int64_t rest = size % LANES, dim = size - rest;
    Floats end = load_some(query + dim, rest, 0);
    for (int64_t i = 0; i < length; i++)
        scores[i] += sum(end * widen_some(format, keys + cells[i], dim, rest));
}

// Turns scores into weights relative to the top one.
static void soften(float scores[PIECE], int64_t length, float scale, float cap, float *top,
                   float *mass) {
    Floats tops = splat(-INFINITY), masses = {0};
    if (cap) {
        for (int64_t i = 0; i < length; i += LANES) {
            Floats scaled = load_some(scores + i, length - i, 0) * scale;
            store_some(scores + i, capped(scaled, cap), LANES);
        }
        scale = 1;
    }
    for (int64_t i = length; i % LANES; i++) scores[i] = -INFINITY;
    for (int64_t i = 0; i < length; i += LANES) tops = larger(tops, load(scores + i));
    float unscaled_top = largest(tops);
    for (int64_t i = 0; i < length; i += LANES) {
        Floats weights = exponential((load(scores + i) - unscaled_top) * scale);
        store_some(scores + i, weights, LANES);
        masses += weights;
    }
    *top = unscaled_top * scale, *mass = sum(masses);
}

// The weighted sum of the values, for some heads and four vectors of dimensions.
INLINE void mix_four(Format format, int heads, float weights[][PIECE], const char *values,
                     const int64_t *cells, int64_t length, int64_t stride, float *out) {
    Floats sums[TILE_HEADS][4], widened[4];
    UNROLLED for (int head = 0; head < heads; head++)
        UNROLLED for (int j = 0; j < 4; j++) sums[head][j] = splat(0);
    for (int64_t i = 0; i < length; i++) {
        UNROLLED for (int j = 0; j < 4; j++)
            widened[j] = widen(format, values + cells[i], j * LANES);
        UNROLLED for (int head = 0; head < heads; head++)
            UNROLLED for (int j = 0; j < 4; j++)
                sums[head][j] = multiply_add(splat(weights[head][i]), widened[j], sums[head][j]);
    }
    UNROLLED for (int head = 0; head < heads; head++)
        UNROLLED for (int j = 0; j < 4; j++)
            store_some(out + head * stride + j * LANES, sums[head][j], LANES);
}

static void mix_rest(Format format, const float *weights, const char *values, const int64_t *cells,
                     int64_t length, int64_t size, float *out) {
    for (int64_t dim = size - size % (4 * LANES); dim < size; dim += LANES) {
        Floats sums = {0};
        for (int64_t i = 0; i < length; i++)
            sums += weights[i] * widen_some(format, values + cells[i], dim, size - dim);
        store_some(out + dim, sums, size - dim);
    }
}

INLINE void attend_with(Format format, int heads, const Decode *d, int64_t piece,
                        int64_t first_head, const int64_t *cells, int64_t length) {
    int64_t size = d->head_size, bytes = size * size_of(format);
    const float *queries = d->queries + (d->pieces[piece].row * d->heads + first_head) * size;
    float scores[TILE_HEADS][PIECE];
    for (int64_t i = 0; i < length; i += 4) {
        for (int64_t j = i; j < i + 4; j++) {  // the processor cannot foresee the next page
            if (j + AHEAD < length) prefetch(d->keys + cells[j + AHEAD], bytes);
            prefetch(d->values + cells[j], bytes);
        }
        score_four(format, heads, queries, d->keys, cells + i, size, &scores[0][i]);
    }
    for (int head = 0; head < heads; head++) {
        float *partial = partial_of(d, piece, first_head + head);
        if (size % LANES)
            score_rest(format, queries + head * size, d->keys, cells, length, size, scores[head]);
        soften(scores[head], length, d->score_scale, d->cap, &partial[0], &partial[1]);
        mix_rest(format, scores[head], d->values, cells, length, size, partial + 2);
    }
    for (int64_t dim = 0; dim + 4 * LANES <= size; dim += 4 * LANES)
        mix_four(format, heads, scores, d->values + dim * size_of(format), cells, length, 2 + size,
                 partial_of(d, piece, first_head) + 2 + dim);
}

static void attend(const void *job, int64_t index) {
    const Decode *d = job;
    int64_t piece = index / d->kv_heads, kv_head = index % d->kv_heads, cells[PIECE];
    Piece span = d->pieces[piece];
    int64_t length = smaller(PIECE, d->positions[span.row] + 1 - span.start);
    find_cells(d, span, kv_head, length, cells);
    for (int64_t i = 0; i < smaller(AHEAD, length); i++)
        prefetch(d->keys + cells[i], d->head_size * size_of(d->format));
    int64_t group = d->heads / d->kv_heads, end = (kv_head + 1) * group;
    for (int64_t head = end - group; head < end; head += TILE_HEADS)
        UNROLLED for (int heads = 1; heads <= TILE_HEADS; heads++)
            if (heads == smaller(TILE_HEADS, end - head))
                SPECIALISED_FOR_CACHE(d->format, attend_with, heads, d, piece, head, cells, length);
}

// A row's first piece merges them all.
static void merge(const void *job, int64_t first) {
    const Decode *d = job;
    int64_t row = d->pieces[first].row, begin = window_begin(d->positions[row], d->window);
    if (d->pieces[first].start != begin) return;
    int64_t end = first + (d->positions[row] - begin) / PIECE + 1;
    for (int64_t head = 0; head < d->heads; head++) {
        float sink = d->sinks ? d->sinks[head] : -INFINITY, top = sink;
        float *out = d->out + (row * d->heads + head) * d->head_size;
        for (int64_t piece = first; piece < end; piece++)
            top = fmaxf(top, partial_of(d, piece, head)[0]);
        float mass = expf(sink - top);
        memset(out, 0, d->head_size * sizeof(float));
        for (int64_t piece = first; piece < end; piece++) {
            const float *partial = partial_of(d, piece, head);
            float share = expf(partial[0] - top);
            mass += share * partial[1];
            for (int64_t dim = 0; dim < d->head_size; dim++) out[dim] += share * partial[2 + dim];
        }
        for (int64_t dim = 0; dim < d->head_size; dim++) out[dim] /= mass / d->value_scale;
    }
}

bool decode_attention(const float *queries, const float *sinks, const void *keys,
                      const void *values, const int32_t *page_table, const int32_t *slots,
                      const int32_t *positions, float *out, int64_t rows, int64_t heads,
                      int64_t kv_heads, int64_t head_size, int64_t page_size, int64_t table_width,
                      int64_t window, int64_t format, float score_scale, float value_scale,
                      float cap) {
    int64_t count = 0;
    for (int64_t row = 0; row < rows; row++)
        count += smaller(positions[row], window - 1) / PIECE + 1;
    Piece *pieces = malloc(count * (sizeof(Piece) + heads * (2 + head_size) * sizeof(float)));
    if (!pieces) return false;
    for (int64_t row = 0, index = 0; row < rows; row++)
        for (int64_t at = window_begin(positions[row], window); at <= positions[row]; at += PIECE)
            pieces[index++] = (Piece){row, at};
    Decode d = {queries, sinks, keys, values, page_table, slots, positions, out, heads, kv_heads,
                head_size, page_size, table_width, window, format, score_scale, value_scale, cap,
                pieces, (float *)(pieces + count)};
    for_each(attend, &d, count * kv_heads, true);
    for_each(merge, &d, count, rows >= 8);
    free(pieces);
    return true;
}
