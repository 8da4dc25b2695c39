// Causal attention over the paged cache for rows of many tokens.
//
// A task takes a tile of the queries that share a KV head, and walks the context with a running
// softmax. Each lane holds one query, so nothing is ever summed across lanes.
#include <stdlib.h>

#include "formats.h"
#include "threads.h"

#define VECTORS (REGISTERS == 32 ? 4 : 3)
#define QUERIES (VECTORS * LANES)  // in a tile
#define KEYS 32                    // taken at a time

typedef Floats PerQuery[VECTORS];

// A row's queries are numbered token by token, and within a token by head of the group.
typedef struct {
    int64_t row, first_token, first_query;
} Tile;

typedef struct {
    const float *queries, *sinks;
    const void *keys, *values;
    const int32_t *page_table, *slots, *starts, *counts, *visible_ends;
    float *out;
    int64_t heads, kv_heads, head_size, page_size, table_width, window;
    Format format;
    float score_scale, value_scale, cap;
    Tile *tiles;
    int64_t tile_count;
} Prefill;

// sums[i] += the sum over k of factors[i × across + k × along] × terms[k], for four values of i.
INLINE void accumulate(PerQuery sums[4], const float *factors, int64_t across, int64_t along,
                       PerQuery *terms, int64_t count) {
    PerQuery held[4], term;
    UNROLLED for (int i = 0; i < 4; i++)
        UNROLLED for (int v = 0; v < VECTORS; v++) held[i][v] = sums[i][v];
    for (int64_t k = 0; k < count; k++, factors += along) {
        UNROLLED for (int v = 0; v < VECTORS; v++) term[v] = terms[k][v];
        UNROLLED for (int i = 0; i < 4; i++)
            UNROLLED for (int v = 0; v < VECTORS; v++)
                held[i][v] = multiply_add(splat(factors[i * across]), term[v], held[i][v]);
    }
    UNROLLED for (int i = 0; i < 4; i++)
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[i][v] = held[i][v];
}

// Widens KEYS positions from `first` on. Those from `end` on are unwritten, so repeat the last.
INLINE void gather_from(Format format, const Prefill *p, const void *stored, const int32_t *pages,
                        int64_t kv_head, int32_t first, int32_t end, int64_t width, float *out) {
    int32_t page_size = p->page_size;
    for (int32_t i = 0; i < KEYS; i++, out += width) {
        int32_t position = smaller(first + i, end - 1);
        int64_t page = pages[position / page_size] * p->kv_heads + kv_head;
        int64_t cell = (page * page_size + position % page_size) * p->head_size;
        for (int64_t dim = 0; dim < width; dim += LANES)
            store_some(out + dim, widen_some(format, stored, cell + dim, p->head_size - dim),
                       LANES);
    }
}

static void gather(const Prefill *p, const void *stored, const int32_t *pages, int64_t kv_head,
                   int32_t first, int32_t end, int64_t width, float *out) {
    SPECIALISED_FOR_CACHE(p->format, gather_from, p, stored, pages, kv_head, first, end, width,
                          out);
}

// Turns scores into weights relative to the top one so far, and rescales what came before.
static void soften(PerQuery scores[KEYS], int32_t first, const Ints begins[VECTORS],
                   const Ints ends[VECTORS], PerQuery tops, PerQuery masses, PerQuery *mixed,
                   int64_t width) {
    for (int v = 0; v < VECTORS; v++) {
        Floats top = tops[v], mass = {0};
        Bits seen = (Bits)(ends[v] - begins[v]);
        for (int32_t i = 0; i < KEYS; i++) {
            Bits distance = (Bits)(first + i - begins[v]);  // an earlier key wraps around
            scores[i][v] = choose(distance >= seen, splat(-INFINITY), scores[i][v]);
            top = larger(top, scores[i][v]);
        }
        for (int i = 0; i < KEYS; i++) mass += scores[i][v] = exponential(scores[i][v] - top);
        Floats kept = exponential(tops[v] - top);
        tops[v] = top, masses[v] = masses[v] * kept + mass;
        for (int64_t dim = 0; dim < width; dim++) mixed[dim][v] *= kept;
    }
}

static void attend(const void *job, int64_t index) {
    const Prefill *p = job;
    Tile tile = p->tiles[index % p->tile_count];
    int64_t kv_head = index / p->tile_count, group = p->heads / p->kv_heads, size = p->head_size;
    int64_t real = smaller(QUERIES, p->counts[tile.row] * group - tile.first_query);
    int64_t width = ceil_div(size, LANES) * LANES, offsets[QUERIES];
    PerQuery queries[size], mixed[width], scores[KEYS], tops, masses;
    Ints begins[VECTORS], ends[VECTORS];
    int32_t end = 0;
    float widened[KEYS * width] __attribute__((aligned(CACHE_LINE)));

    for (int i = 0; i < QUERIES; i++) {  // spare lanes repeat the last query
        int64_t query = tile.first_query + smaller(i, real - 1), token = query / group;
        int64_t head = kv_head * group + query % group;
        offsets[i] = ((tile.first_token + token) * p->heads + head) * size;
        int32_t position = p->starts[tile.row] + token, v = i / LANES, lane = i % LANES;
        begins[v][lane] = window_begin(position, p->window);
        ends[v][lane] = p->visible_ends ? p->visible_ends[tile.first_token + token] : position + 1;
        if (ends[v][lane] > end) end = ends[v][lane];
        tops[v][lane] = p->sinks ? p->sinks[head] : -1e30f;  // some may see no key at first
        masses[v][lane] = p->sinks ? 1 : 0;
        for (int64_t dim = 0; dim < size; dim++)
            ((float *)queries[dim])[i] = p->queries[offsets[i] + dim] * p->score_scale;
    }
    memset(mixed, 0, sizeof mixed);

    const int32_t *pages = p->page_table + p->slots[tile.row] * p->table_width;
    for (int32_t first = begins[0][0]; first < end; first += KEYS) {
        memset(scores, 0, sizeof scores);
        gather(p, p->keys, pages, kv_head, first, end, width, widened);
        for (int i = 0; i < KEYS; i += 4)
            accumulate(scores + i, widened + i * width, width, 1, queries, size);
        if (p->cap)
            for (int i = 0; i < KEYS; i++)
                for (int v = 0; v < VECTORS; v++) scores[i][v] = capped(scores[i][v], p->cap);
        soften(scores, first, begins, ends, tops, masses, mixed, width);
        gather(p, p->values, pages, kv_head, first, end, width, widened);
        for (int64_t dim = 0; dim < size; dim += 4)
            accumulate(mixed + dim, widened + dim, 1, width, scores, KEYS);
    }

    for (int i = 0; i < real; i++) {
        float share = p->value_scale / masses[i / LANES][i % LANES];
        for (int64_t dim = 0; dim < size; dim++)
            p->out[offsets[i] + dim] = ((float *)mixed[dim])[i] * share;
    }
}

bool prefill_attention(const float *queries, const float *sinks, const void *keys,
                       const void *values, const int32_t *page_table, const int32_t *slots,
                       const int32_t *starts, const int32_t *counts, const int32_t *visible_ends,
                       float *out, int64_t rows, int64_t heads, int64_t kv_heads,
                       int64_t head_size, int64_t page_size, int64_t table_width, int64_t window,
                       int64_t format, float score_scale, float value_scale, float cap) {
    int64_t group = heads / kv_heads, count = 0;
    for (int64_t row = 0; row < rows; row++)
        count += ceil_div(counts[row] * group, QUERIES);
    Tile *tiles = malloc(count * sizeof(Tile));
    if (!tiles) return false;
    for (int64_t row = 0, token = 0, index = 0; row < rows; token += counts[row++])
        for (int64_t query = 0; query < counts[row] * group; query += QUERIES)
            tiles[index++] = (Tile){row, token, query};
    Prefill p = {queries, sinks, keys, values, page_table, slots, starts, counts, visible_ends, out,
                 heads, kv_heads, head_size, page_size, table_width, window, format, score_scale,
                 value_scale, cap, tiles, count};
    for_each(attend, &p, count * kv_heads, true);
    free(tiles);
    return true;
}
