// x @ weight.T, with the norm before it and the bias, gate and residual after it.
//
// Weights are read where they lie and widened in registers. One scheme serves every number of
// rows and adds in the same order, so a row's result does not depend on what it is batched with.
// The exception is a lone row against quantised weights, where rounding it is allowed.
#include <stdlib.h>

#include "activation.h"
#include "norm.h"
#include "packed.h"
#include "rounded.h"
#include "threads.h"

// A tile is a few rows of x against four of the weight, with all its sums in registers.
#define TILE_ROWS (REGISTERS == 32 ? 6 : 3)
#define BLOCK 16      // the outputs of one task
#define PASS_ROWS 96  // the rows of one task: few enough to stay in a core's cache

typedef struct {
    const float *x;
    const char *weight;
    const Packed *quantised;  // in place of `weight`
    const void *bias, *gain, *norm_bias;
    float *out;
    int64_t rows, columns, outputs;
    Format format;  // of the weight, the bias and the norm
    Activation activation;
    bool gated, adds;
    float eps, gain_offset;
    int64_t steps, blocks;
    Floats *packed;   // [tile][step][half][row of the tile]
    Floats *rounded;  // the only row, if it is multiplied in integers
} Product;

// Two bfloat16 share a lane, and one instruction widens either. So a step's halves are its even
// and its odd columns, and x is packed to match.
INLINE Floats weight_half(Format format, const char *step, int half) {
    if (format != BFLOAT16) return widen(format, step, half * LANES);
    Bits pairs = (Bits)load(step);
    if (!half) return (Floats)(pairs << 16);
    static const volatile uint32_t reloaded = 0xFFFF0000;  // a tile of 16 registers has none spare
    return (Floats)(pairs & (REGISTERS == 16 ? reloaded : 0xFFFF0000));
}

#define EVEN_COLUMNS(i) 2 * i, 2 * i + 2, 2 * i + 4, 2 * i + 6
#define ODD_COLUMNS(i) 2 * i + 1, 2 * i + 3, 2 * i + 5, 2 * i + 7

static void pack_row(const void *job, int64_t row) {
    const Product *p = job;
    const float *x = p->x + row * p->columns;
    float centre = p->norm_bias ? mean_of(x, p->columns) : 0;
    float scale = p->gain ? inverse_rms(x, p->columns, centre, p->eps) : 1;
    int64_t first = row - row % TILE_ROWS, height = smaller(TILE_ROWS, p->rows - first);
    Floats *packed = p->packed + first * p->steps * 2 + row % TILE_ROWS;
    bool splits = p->quantised ? splits_columns(p->quantised) : p->format == BFLOAT16;
    if (p->rounded) splits = false;
    for (int64_t step = 0; step < p->steps; step++, packed += 2 * height) {
        Floats halves[2] = {0};
        UNROLLED for (int half = 0; half < 2; half++) {
            int64_t column = step * STEP + half * LANES, left = p->columns - column;
            if (left <= 0) continue;
            halves[half] = (load_some(x + column, left, centre) - centre) * scale;
            if (p->gain)
                halves[half] *= widen_some(p->format, p->gain, column, left) + p->gain_offset;
            if (p->norm_bias) halves[half] += widen_some(p->format, p->norm_bias, column, left);
        }
        packed[0] = splits ? SHUFFLE(halves[0], halves[1], EACH_QUAD(EVEN_COLUMNS)) : halves[0];
        packed[height] = splits ? SHUFFLE(halves[0], halves[1], EACH_QUAD(ODD_COLUMNS)) : halves[1];
    }
    if (p->rounded) round_inputs(p->quantised, (const float *)p->packed, p->rounded);
}

INLINE void add_step(Format format, int height, Floats sums[][4], const Floats *x,
                     const char *const weights[4], int64_t offset) {
    UNROLLED for (int half = 0; half < 2; half++) {
        __asm__("" : "+r"(offset));  // load the weights again, rather than spill sums to keep them
        Floats inputs[TILE_ROWS];
        UNROLLED for (int row = 0; row < height; row++) inputs[row] = x[half * height + row];
        UNROLLED for (int i = 0; i < 4; i++) {
            Floats weight = weight_half(format, weights[i] + offset, half);
            UNROLLED for (int row = 0; row < height; row++)
                sums[row][i] = multiply_add(inputs[row], weight, sums[row][i]);
        }
    }
}

// The next block's weights, fetched at an even pace while this block's tiles are computed.
typedef struct {
    const char *next;
    int64_t pace;
} Prefetch;

INLINE void multiply_tile(Format format, int height, const Floats *x, const char *const weights[4],
                          int64_t columns, Prefetch *fetching, float *out) {
    Floats sums[TILE_ROWS][4];
    UNROLLED for (int row = 0; row < height; row++)
        UNROLLED for (int i = 0; i < 4; i++) sums[row][i] = splat(0);
    int64_t steps = columns / STEP, step_bytes = STEP * size_of(format);
    if (__builtin_expect(columns % STEP, 0)) {
        char ends[4][STEP * sizeof(float)] = {0};
        for (int i = 0; i < 4; i++)
            memcpy(ends[i], weights[i] + steps * step_bytes, columns % STEP * size_of(format));
        const char *const padded[] = {ends[0], ends[1], ends[2], ends[3]};
        add_step(format, height, sums, x + steps * 2 * height, padded, 0);
    }
    Prefetch ahead = *fetching;
    for (int64_t step = 0; step < steps; step++) {
        UNROLLED for (int line = 0; line < ceil_div(4 * step_bytes, CACHE_LINE); line++)
            __builtin_prefetch(ahead.next += ahead.pace, 0, 2);
        add_step(format, height, sums, x + step * 2 * height, weights, step * step_bytes);
    }
    *fetching = ahead;
    UNROLLED for (int row = 0; row < height; row++) {
        Quad totals = four_sums(sums[row]);
        memcpy(out + row * BLOCK, &totals, sizeof totals);
    }
}

// Some rows of x against `width` rows of the weight, from `output` on.
INLINE void multiply_as(Format format, const Product *p, int64_t first_row, int64_t rows,
                        int64_t output, int64_t width, int64_t next_output, float out[][BLOCK]) {
    int64_t row_bytes = p->columns * size_of(format);
    int64_t bytes = smaller(CACHE_LINE, 4 * STEP * size_of(format));
    int64_t tiles = ceil_div(rows, TILE_ROWS);
    Prefetch next = {p->weight + next_output * row_bytes, ceil_div(bytes, tiles)};
    for (int64_t row = 0; row < rows; row += TILE_ROWS) {
        const Floats *x = p->packed + (first_row + row) * p->steps * 2;
        for (int64_t quad = 0; quad < width; quad += 4) {
            const char *weights[4];
            UNROLLED for (int i = 0; i < 4; i++)
                weights[i] = p->weight + (output + smaller(quad + i, width - 1)) * row_bytes;
            UNROLLED for (int height = 1; height <= TILE_ROWS; height++)
                if (height == smaller(TILE_ROWS, rows - row))
                    multiply_tile(format, height, x, weights, p->columns, &next, &out[row][quad]);
        }
    }
}

// One row of x takes the values as they are unpacked. More share them through the cache.
static void multiply_quantised(const Product *p, int64_t first_row, int64_t rows, int64_t output,
                               int64_t width, float out[][BLOCK]) {
    Floats values[rows > 1 ? 8 * p->steps : 1];
    const char *weights[4];
    Prefetch none = {(const char *)values, 0};
    uint8_t room[room_to_look_up(p->quantised)];
    for (int64_t quad = 0; quad < width; quad += 4) {
        int64_t first = output + quad, count = smaller(4, width - quad);
        const Packed *matrix = p->quantised;
        Packed found;
        if (matrix->grid.table)
            found = look_up_rows(matrix, first, count, room), matrix = &found, first = 0;
        if (rows == 1) {
            const Floats *x = p->packed + first_row * p->steps * 2;
            Quad totals = p->rounded ? multiply_rounded(matrix, first, count, p->rounded)
                                     : multiply_rows(matrix, first, count, x);
            memcpy(&out[0][quad], &totals, sizeof totals);
            continue;
        }
        unpack_rows(matrix, first, count, (float *)values);
        for (int i = 0; i < 4; i++) weights[i] = (const char *)(values + 2 * i * p->steps);
        for (int64_t row = 0; row < rows; row += TILE_ROWS) {
            const Floats *x = p->packed + (first_row + row) * p->steps * 2;
            UNROLLED for (int height = 1; height <= TILE_ROWS; height++)
                if (height == smaller(TILE_ROWS, rows - row))
                    multiply_tile(FLOAT32, height, x, weights, p->columns, &none, &out[row][quad]);
        }
    }
    if (!p->quantised->grid.table) return;
    float fraction = 1.0f / (1 << p->quantised->grid.halvings);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t i = 0; i < width; i++) out[row][i] *= fraction;
}

static void multiply(const Product *p, int64_t first_row, int64_t rows, int64_t output,
                     int64_t width, int64_t next_output, float out[][BLOCK]) {
    if (p->quantised) return multiply_quantised(p, first_row, rows, output, width, out);
    SPECIALISED(p->format, multiply_as, p, first_row, rows, output, width, next_output, out);
}

INLINE Floats biased(const Product *p, const float *sums, int64_t output, int64_t count) {
    Floats values = load_some(sums, count, 0);
    return p->bias ? values + widen_some(p->format, p->bias, output, count) : values;
}

INLINE Floats gated_by(Activation function, Floats up) {
    if (function != CLAMPED_SILU) return up;
    return choose(up > 7, splat(7), choose(up < -7, splat(-7), up)) + 1;
}

static void compute_block(const void *job, int64_t index) {
    const Product *p = job;
    int64_t first_row = index / p->blocks * PASS_ROWS, output = index % p->blocks * BLOCK;
    int64_t rows = smaller(PASS_ROWS, p->rows - first_row);
    int64_t width = smaller(BLOCK, p->outputs - output);
    int64_t up = p->outputs + output, next = output + BLOCK;
    for (int64_t row = first_row; row < first_row + rows; row++)
        __builtin_prefetch(p->out + row * p->outputs + output, 1, 2);
    float sums[PASS_ROWS][BLOCK], up_sums[PASS_ROWS][BLOCK];
    multiply(p, first_row, rows, output, width, p->gated ? up : next, sums);
    if (p->gated) multiply(p, first_row, rows, up, width, next, up_sums);

    for (int64_t row = 0; row < rows; row++) {
        float *out = p->out + (first_row + row) * p->outputs + output;
        for (int64_t i = 0; i < width; i += LANES) {
            Floats result = biased(p, &sums[row][i], output + i, width - i);
            if (p->activation || p->gated) result = activate(p->activation, result);
            if (p->gated)
                result *= gated_by(p->activation, biased(p, &up_sums[row][i], up + i, width - i));
            if (p->adds) result += load_some(out + i, width - i, 0);
            store_some(out + i, result, width - i);
        }
    }
}

bool product(const float *x, const void *weight, const Packed *quantised, const void *bias,
             const void *gain, const void *norm_bias, float *out, int64_t rows, int64_t columns,
             int64_t outputs, int64_t format, int64_t activation, int64_t gated, int64_t adds,
             int64_t may_round, float eps, float gain_offset) {
    int64_t steps = ceil_div(columns, STEP), blocks = ceil_div(outputs, BLOCK);
    bool rounds = may_round && rows == 1 && quantised && takes_rounded(quantised);
    int64_t size = rows * steps * 2, more = rounds ? rounded_size(quantised) : 0;
    Floats *packed = aligned_alloc(sizeof(Floats), (size + more) * sizeof(Floats));
    if (!packed) return false;
    Product p = {x, weight, quantised, bias, gain, norm_bias, out, rows, columns, outputs, format,
                 activation, gated, adds, eps, gain_offset, steps, blocks, packed,
                 rounds ? packed + size : 0};
    int64_t inputs = rows * columns;
    for_each(pack_row, &p, rows, inputs > 1 << 15);
    for_each(compute_block, &p, ceil_div(rows, PASS_ROWS) * blocks, inputs * outputs > 1 << 15);
    free(packed);
    return true;
}
