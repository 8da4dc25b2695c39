// Unpacking four rows of a quantised matrix, into memory or straight into their sums.
#include "packed.h"

enum { TABLE = 9, FP8 };  // the kinds of code beside whole numbers, whose kind is their bits

// LANES unsigned integers of `size` bytes. Near the `end` of their plane, only those before it.
INLINE Bits integers(const void *source, int size, const void *end) {
    uint16_t padded[LANES] = {0};
    int64_t left = (const char *)end - (const char *)source;
    if (end && left < LANES * size) source = memcpy(padded, source, left);
#if LANES == 16
    return (Bits)(size == 1 ? _mm512_cvtepu8_epi32(_mm_loadu_si128(source))
                            : _mm512_cvtepu16_epi32(_mm256_loadu_si256(source)));
#elif LANES == 8
    return (Bits)(size == 1 ? _mm256_cvtepu8_epi32(_mm_loadl_epi64(source))
                            : _mm256_cvtepu16_epi32(_mm_loadu_si128(source)));
#else
    const uint8_t *bytes = source;
    const uint16_t *pairs = source;
    return size == 1 ? (Bits){bytes[0], bytes[1], bytes[2], bytes[3]}
                     : (Bits){pairs[0], pairs[1], pairs[2], pairs[3]};
#endif
}

INLINE Floats floats(Bits whole) { return __builtin_convertvector((Ints)whole, Floats); }

INLINE Floats permuted(Floats values, Bits lanes) {
#if LANES == 16
    return _mm512_permutexvar_ps((__m512i)lanes, values);
#elif LANES == 8
    return _mm256_permutevar8x32_ps(values, (__m256i)lanes);
#else
    return (Floats){values[lanes[0] & 3], values[lanes[1] & 3], values[lanes[2] & 3],
                    values[lanes[3] & 3]};
#endif
}

INLINE Floats look_up(const float table[16], Bits codes) {
    Floats values = permuted(load(table), codes);
    UNROLLED for (uint32_t first = LANES; first < 16; first += LANES)
        values = choose(codes >= first, permuted(load(table + first), codes), values);
    return values;
}

INLINE Floats scales_from(int64_t format, const void *plane, int64_t index, int64_t total) {
    const uint8_t *exponents = plane;
    if (format < 0) return (Floats)(integers(exponents + index, 1, exponents + total) << 23);
    return widen_some(format, plane, index, total - index);
}

// For each group of a row: a value is level × multiplier − offset.
static void find_factors(const Packed *m, int64_t row, float *multipliers, float *offsets) {
    int64_t groups = m->columns >> __builtin_ctzl(m->group), size = m->step_bytes;
    int shift = m->block ? __builtin_ctzl(m->block) - __builtin_ctzl(m->group) : 30;
    int64_t blocks = ((groups - 1) >> shift) + 1, total = m->rows * blocks;
    Bits own_block = (Bits)LANE_NUMBERS >> shift;
    for (int64_t group = 0; group < groups; group += LANES) {
        int64_t block = row * blocks + (group >> shift);
        Floats scale = permuted(scales_from(m->scale_format, m->scales, block, total), own_block);
        Floats floor = {0}, zero = splat(m->zero);
        if (m->floors)
            floor = permuted(scales_from(m->scale_format, m->floors, block, total), own_block);
        if (m->zeros)
            zero = permuted(floats(integers(m->zeros + block, 1, m->zeros + total)), own_block);
        if (m->steps) {
            const char *all = m->steps, *end = all + m->rows * groups * size;
            Bits steps = integers(all + (row * groups + group) * size, size, end);
            if (m->floors) floor *= floats(steps >> 4 * (int)size);
            scale *= floats(m->floors ? steps & ((1 << 4 * size) - 1) : (steps ^ 128) - 128);
        }
        store_some(multipliers + group, scale, LANES);
        store_some(offsets + group, scale * zero + floor, LANES);
    }
}

// Each lane has the codes of two neighbouring columns, in its lowest bits.
INLINE Bits pairs_of(int bits, const uint8_t *plane, int64_t index) {
    const uint8_t *source = plane + (index >> 3) * bits;
    if (bits == 4) return integers(source, 1, 0);
    uint32_t words[2] = {0};
    memcpy(words, source, STEP * bits / 8);
    Bits own = (Bits){0} + words[0];
    if (STEP * bits > 32)
        own = (Bits)choose(LANE_NUMBERS < 8, (Floats)own, (Floats)((Bits){0} + words[1]));
    return own >> (Bits)(LANE_NUMBERS * 2 * bits & 31);
}

// Half of the step that begins at value `index` of the matrix.
INLINE Floats levels_of(int kind, const Packed *m, int64_t index, int half) {
    if (kind == FP8) return widen(FLOAT8_E4M3, m->codes, index + half * LANES);
    if (kind == 8) return floats(integers(m->codes + index + half * LANES, 1, 0));
    int low = kind < 4 ? 2 : 4, high = kind == TABLE ? 0 : kind - low;
    Bits codes = pairs_of(low, m->codes, index) >> half * low;
    if (!(low == 4 && half)) codes &= (1 << low) - 1;
    uint32_t high_mask = ((1 << high) - 1) << low;
    if (high) codes |= pairs_of(high, m->high, index) << (low - half * high) & high_mask;
    return kind == TABLE ? look_up(m->levels, codes) : floats(codes);
}

// Only the widest vectors have a step of two groups.
INLINE Floats by_lane(int kind, bool two_groups, const float *factors, int half) {
    if (!two_groups) return splat(factors[0]);
    if (kind == 8) return splat(factors[half]);
    return choose(LANE_NUMBERS < 8, splat(factors[0]), splat(factors[1]));
}

INLINE Quad read_as(int kind, bool two_groups, bool stores, const Packed *matrix,
                    const int64_t rows[4], const Floats *x, float *values) {
    const Packed m = *matrix;
    int64_t room = m.columns / 16 + LANES, shift = __builtin_ctzl(m.group);
    float multipliers[4][room], offsets[4][room];
    for (int i = 0; i < 4; i++) find_factors(matrix, rows[i], multipliers[i], offsets[i]);
    Floats sums[4] = {0};
    for (int64_t column = 0; column < m.columns; column += STEP, x += 2) {
        UNROLLED for (int i = 0; i < 4; i++) {
            int64_t index = rows[i] * m.columns + column, group = column >> shift;
            int low = kind == 8 || kind == FP8 ? 8 : kind < 4 ? 2 : 4;
            __builtin_prefetch(m.codes + ((index + 16 * m.columns) >> 3) * low, 0, 2);
            UNROLLED for (int half = 0; half < 2; half++) {
                Floats value = levels_of(kind, &m, index, half) *
                                   by_lane(kind, two_groups, &multipliers[i][group], half) -
                               by_lane(kind, two_groups, &offsets[i][group], half);
                int64_t cell = i * m.columns + column + half * LANES;
                if (stores) store_some(values + cell, value, LANES);
                else sums[i] = multiply_add(x[half], value, sums[i]);
            }
        }
    }
    return four_sums(sums);
}

INLINE Quad read(bool stores, const Packed *m, const int64_t rows[4], const Floats *x,
                 float *values) {
    bool two_groups = STEP > 16 && m->group == 16;
#define AS(kind, can_have_two) \
    case kind: return can_have_two && two_groups ? read_as(kind, true, stores, m, rows, x, values) \
                                                 : read_as(kind, false, stores, m, rows, x, values)
    switch (m->is_fp8 ? FP8 : m->levels ? TABLE : m->bits) {
        AS(2, true); AS(3, true); AS(4, true); AS(5, true); AS(6, true); AS(8, true);
        AS(TABLE, false); AS(FP8, false);
    }
    __builtin_unreachable();
}

void unpack_rows(const Packed *matrix, const int64_t rows[4], float *values) {
    read(true, matrix, rows, 0, values);
}

Quad multiply_rows(const Packed *matrix, const int64_t rows[4], const Floats *x) {
    return read(false, matrix, rows, x, 0);
}
