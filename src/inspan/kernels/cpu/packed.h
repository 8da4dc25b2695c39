// Reading a quantised matrix. kernels/packed/layout.py describes it.
#pragma once

#include "formats.h"

#define STEP (2 * LANES)  // the columns that are unpacked at a time

typedef struct {  // as in grids.py
    const void *table;  // absent, unless the matrix has a grid
    int64_t keys, key_bits, groups, step_bits, halvings, nudges, has_parity;
} Grid;

// As in product.py. With a grid, `bits` and `zero` are those of the codes that are looked up.
typedef struct {
    const uint8_t *codes, *high;
    const void *scales, *floors;
    const uint8_t *zeros;
    const void *steps;
    const float *levels;  // of 4-bit codes that are not whole numbers
    int64_t rows, columns, bits, is_fp8, zero, group, block, step_bytes, has_fp8_steps;
    int64_t scale_format;  // a Format, or -1 for the exponents of powers of two
    Grid grid;
} Packed;

// Up to four rows of a grid as whole codes, which lie in `room`. The halvings are yet to be applied.
Packed look_up_rows(const Packed *matrix, int64_t first, int64_t count, uint8_t *room);

// With some bytes to spare, since a vector may reach past the last row's codes and steps.
INLINE int64_t room_to_look_up(const Packed *matrix) {
    return matrix->grid.table ? 4 * (matrix->columns + matrix->columns / 16) + 8 * LANES : 1;
}

// Codes that share a byte come out as a step's even columns and its odd ones.
INLINE bool splits_columns(const Packed *matrix) { return matrix->bits < 8; }

// The values of `count` rows, one row after the other. The last is repeated until there are four.
void unpack_rows(const Packed *matrix, int64_t first, int64_t count, float *values);

// Their products with `x`, which is in halves as the values are. Each adds in the order of a tile.
Quad multiply_rows(const Packed *matrix, int64_t first, int64_t count, const Floats *x);
