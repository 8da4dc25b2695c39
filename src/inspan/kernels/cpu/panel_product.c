// x @ weight.T for an encoder, whose steps are bound by arithmetic and not by reading weights.
//
// A task transposes a panel of the weight, so that each lane holds one output. Unlike in product.c,
// nothing is then summed across lanes, x is read where it lies, and a tile needs a third as much
// from the cache. A row's result does not depend on what it is batched with.
#include <stdlib.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "activation.h"
#include "formats.h"
#include "threads.h"

#define VECTORS 3
#define OUTPUTS (VECTORS * LANES)  // in a panel
#define TILE_ROWS (REGISTERS == 32 ? 8 : 4)
#define PASS_ROWS 256  // of one task: enough to pay for its transposing

typedef Floats PerOutput[VECTORS];

typedef struct {
    const float *x;
    const void *weight, *bias;
    float *out;
    int64_t rows, columns, outputs;
    Format format;
    Activation activation;
} PanelProduct;

#define ZIP_LOW(i) (i) / 2, LANES + (i) / 2, (i) / 2 + 1, LANES + (i) / 2 + 1
#define ZIP_HIGH(i) ZIP_LOW(LANES + i)

INLINE void transpose(Floats square[LANES]) {
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
        Floats zipped[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = SHUFFLE(square[i], square[i + LANES / 2], EACH_QUAD(ZIP_LOW));
            zipped[2 * i + 1] = SHUFFLE(square[i], square[i + LANES / 2], EACH_QUAD(ZIP_HIGH));
        }
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = zipped[i];
    }
}

// Lanes past the last output repeat it.
INLINE void fill_panel(Format format, const PanelProduct *p, int64_t output, PerOutput *panel) {
    for (int v = 0; v < VECTORS; v++, output += LANES) {
        int64_t column = 0;
        for (; column + LANES <= p->columns; column += LANES) {
            Floats square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) {
                int64_t first = smaller(output + i, p->outputs - 1) * p->columns;
                square[i] = widen(format, p->weight, first + column);
            }
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++) panel[column + i][v] = square[i];
        }
        for (; column < p->columns; column++)
            for (int i = 0; i < LANES; i++) {
                int64_t first = smaller(output + i, p->outputs - 1) * p->columns;
                panel[column][v][i] = widen_some(format, p->weight, first + column, 1)[0];
            }
    }
}

// Not inlined, so that its sums have the registers to themselves. Spare rows repeat the last.
static __attribute__((noinline)) void multiply_panel(const float *x, int64_t height,
                                                     int64_t columns, PerOutput *panel,
                                                     PerOutput out[TILE_ROWS]) {
    PerOutput sums[TILE_ROWS], weights;
    const float *rows[TILE_ROWS];
    UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
        rows[row] = x + smaller(row, height - 1) * columns;
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[row][v] = splat(0);
    }
    for (int64_t column = 0; column < columns; column++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) weights[v] = panel[column][v];
        __builtin_prefetch(x + TILE_ROWS * (columns + column), 0, 2);  // the next tile
        UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
            Floats input = splat(rows[row][column]);
            UNROLLED for (int v = 0; v < VECTORS; v++)
                sums[row][v] = multiply_add(input, weights[v], sums[row][v]);
        }
    }
    UNROLLED for (int row = 0; row < TILE_ROWS; row++)
        UNROLLED for (int v = 0; v < VECTORS; v++) out[row][v] = sums[row][v];
}

static void compute_panel(const void *job, int64_t index) {
    const PanelProduct *p = job;
    int64_t panels = ceil_div(p->outputs, OUTPUTS), output = index % panels * OUTPUTS;
    int64_t first_row = index / panels * PASS_ROWS, end = smaller(first_row + PASS_ROWS, p->rows);
    int64_t width = smaller(OUTPUTS, p->outputs - output);
    PerOutput panel[p->columns], sums[TILE_ROWS];
    SPECIALISED(p->format, fill_panel, p, output, panel);
    for (int64_t first = first_row; first < end; first += TILE_ROWS) {
        int64_t height = smaller(TILE_ROWS, end - first);
        float *out = p->out + first * p->outputs + output;
        for (int64_t row = 0; row < height; row++)
            prefetch(out + row * p->outputs, width * sizeof(float));
        multiply_panel(p->x + first * p->columns, height, p->columns, panel, sums);
        for (int64_t i = 0; i < width; i += LANES) {
            Floats bias = widen_some(p->format, p->bias, output + i, width - i);
            for (int64_t row = 0; row < height; row++) {
                Floats result = sums[row][i / LANES] + bias;
                if (p->activation) result = activate(p->activation, result);
                store_some(out + row * p->outputs + i, result, width - i);
            }
        }
    }
}

// Otherwise glibc gives a layer's results back to the system, and the next faults them in again.
static void keep_freed_memory(void) {
#ifdef __GLIBC__
    static bool is_kept;
    if (!is_kept) mallopt(M_MMAP_THRESHOLD, 32 << 20), mallopt(M_TRIM_THRESHOLD, 128 << 20);
    is_kept = true;
#endif
}

bool panel_product(const float *x, const void *weight, const void *bias, float *out, int64_t rows,
                   int64_t columns, int64_t outputs, int64_t format, int64_t activation) {
    keep_freed_memory();
    PanelProduct p = {x, weight, bias, out, rows, columns, outputs, format, activation};
    int64_t tasks = ceil_div(rows, PASS_ROWS) * ceil_div(outputs, OUTPUTS);
    for_each(compute_panel, &p, tasks, rows * columns * outputs > 1 << 15);
    return true;
}
