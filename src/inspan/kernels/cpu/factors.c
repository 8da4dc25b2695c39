// The scales and offsets of a quantised matrix's groups, whichever planes they are kept in.
#include "planes.h"

INLINE Floats scales_from(int64_t format, const void *plane, int64_t index, int64_t total) {
    const uint8_t *exponents = plane;
    if (format < 0) return (Floats)(integers(exponents + index, 1, exponents + total) << 23);
    return widen_some(format, plane, index, total - index);
}

void find_factors(const Packed *restrict m, int64_t first, int64_t count,
                  float *restrict multipliers, float *restrict offsets) {
    int64_t groups = m->columns >> __builtin_ctzl(m->group), size = m->step_bytes;
    int shift = m->block ? __builtin_ctzl(m->block) - __builtin_ctzl(m->group) : 30;
    int64_t blocks = ((groups - 1) >> shift) + 1, total = m->rows * blocks;
    int64_t bytes = blocks * (m->scale_format < 0 ? 1 : size_of(m->scale_format));
    prefetch((const char *)m->scales + (first + ROWS_AHEAD) * bytes, count * bytes);
    int64_t high_bytes = m->high ? m->columns / 8 * high_bits(m->bits) : 0;
    prefetch(m->high + (first + ROWS_AHEAD) * high_bytes, count * high_bytes);
    Bits own_block = (Bits)LANE_NUMBERS >> shift;
    // Rows that end with a whole block are read as one long row.
    int64_t together = blocks << shift == groups ? count : 1;
    for (int64_t row = first; row < first + count; row += together) {
        for (int64_t group = 0; group < together * groups; group += LANES) {
            int64_t block = row * blocks + (group >> shift);
            Floats scale = scales_from(m->scale_format, m->scales, block, total);
            Floats floor = {0}, zero = splat(m->zero);
            scale = permuted(scale, own_block);
            if (m->floors)
                floor = permuted(scales_from(m->scale_format, m->floors, block, total), own_block);
            if (m->zeros)
                zero = permuted(floats(integers(m->zeros + block, 1, m->zeros + total)), own_block);
            if (m->has_fp8_steps) {
                scale *= scales_from(FLOAT8_E4M3, m->steps, row * groups + group, m->rows * groups);
            } else if (m->steps) {
                const char *all = m->steps, *end = all + m->rows * groups * size;
                Bits steps = integers(all + (row * groups + group) * size, size, end);
                if (m->floors) floor *= floats(steps >> 4 * (int)size);
                scale *= floats(m->floors ? steps & ((1 << 4 * size) - 1) : (steps ^ 128) - 128);
            }
            store_some(multipliers + (row - first) * groups + group, scale, LANES);
            store_some(offsets + (row - first) * groups + group, scale * zero + floor, LANES);
        }
    }
}
