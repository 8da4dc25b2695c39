// Unpacking four rows of a quantised matrix, into memory or straight into their sums.
#include "packed.h"

#define UNIT 32        // columns, which make one group or two
#define ROWS_AHEAD 16  // how far before their use codes are fetched

enum { TABLE = 9, FP8 };  // the kinds of code beside whole numbers, whose kind is their bits

INLINE int low_bits(int kind) { return kind == 8 || kind == FP8 ? 8 : kind < 4 ? 2 : 4; }
INLINE int high_bits(int kind) { return kind < 8 ? kind - low_bits(kind) : 0; }

// LANES unsigned integers of `size` bytes. Near the `end` of their plane, only those before it.
INLINE Bits integers(const void *source, int size, const void *end) {
    uint16_t padded[LANES];
    int64_t left = (const char *)end - (const char *)source;
    if (end && left < LANES * size) source = memcpy(memset(padded, 0, sizeof padded), source, left);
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

// For each group of `count` rows: a value is level × multiplier − offset.
static void find_factors(const Packed *restrict m, int64_t first, int64_t count,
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
            if (m->steps) {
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

// Each lane has the codes of two neighbouring columns in its lowest bits, and garbage above them.
INLINE Bits pairs_of(int bits, const uint8_t *source) {
    if (bits == 4) return integers(source, 1, 0);
    // A narrow copy into a wider word would go through memory, and stall the load after it.
    uint16_t pair;
    uint32_t words[2];
    int bytes = STEP * bits / 8;
    memcpy(bytes > 2 ? (void *)words : &pair, source, bytes);
    Bits own = (Bits){0} + (bytes > 2 ? words[0] : bytes > 1 ? pair : *source);
    if (STEP * bits > 32)
        own = (Bits)choose(LANE_NUMBERS < 8, (Floats)own, (Floats)((Bits){0} + words[1]));
    return own >> (Bits)(LANE_NUMBERS * 2 * bits & 31);
}

// Joining a code's two planes costs a quarter as much in bytes as in lanes, so it is done first.
INLINE bool is_joined(int kind, bool two_groups) {
    return kind == 6 || (kind == 5 && (LANES < 16 || two_groups));
}

// A byte for each code of `count` rows, with the even columns' apart from the odd ones'.
INLINE void join_planes(int high, const Packed *m, int64_t first, int64_t count, Bits *evens,
                        Bits *odds) {
    const uint32_t nibbles = 0x0F0F0F0F, above = ((1u << high) - 1) * 0x10101010;
    int64_t words = m->columns / 8, total = m->rows * words;
    for (int64_t word = first * words; word < (first + count) * words; word += LANES) {
        Bits low = (Bits)widen_some(FLOAT32, m->codes, word, total - word);
        Bits upper = integers(m->high + word * high, high, m->high + total * high);
        upper = high == 1 ? upper | upper << 12 : (upper | upper << 8) & 0x00FF00FF;
        upper |= upper << (8 - 2 * high);  // each byte now starts with its two columns' bits
        *evens++ = (low & nibbles) | (upper << 4 & above);
        *odds++ = (low >> 4 & nibbles) | (upper << (4 - high) & above);
    }
}

// Only the widest vectors have a step of two groups.
INLINE Floats by_lane(int kind, bool two_groups, const float *factors, int half) {
    if (!two_groups || STEP < UNIT) return splat(factors[0]);
    if (kind == 8) return splat(factors[half]);
    return choose(LANE_NUMBERS < 8, splat(factors[0]), splat(factors[1]));
}

// Half of a step.
INLINE Floats values_of(int kind, bool two_groups, const float *table, const uint8_t *low_plane,
                        const uint8_t *high_plane, Floats multiplier, Floats offset, int half) {
    if (kind == FP8) return widen(FLOAT8_E4M3, low_plane, half * LANES) * multiplier;
    if (kind == 8) return floats(integers(low_plane + half * LANES, 1, 0)) * multiplier - offset;
    if (is_joined(kind, two_groups))
        return floats(integers(half ? high_plane : low_plane, 1, 0)) * multiplier - offset;
    int low = low_bits(kind), high = high_bits(kind);
    Bits codes = pairs_of(low, low_plane) >> half * low;
#if LANES == 16
    // One vector or two hold all of a group's values, and one instruction picks among them.
    if (!two_groups && low == 4 && high < 2) {
        Floats levels = kind == TABLE ? load(table) : floats((Bits)LANE_NUMBERS);
        Floats values = levels * multiplier - offset;
        if (!high) return permuted(values, codes);
        int32_t word;
        memcpy(&word, high_plane, sizeof word);
        Ints turns = 4 - (2 * LANE_NUMBERS + half);  // bring each lane's own bit to the fifth place
        __m512i fifth = _mm512_rolv_epi32(_mm512_set1_epi32(word), (__m512i)turns);
        // (codes & 15) | (fifth & ~15), of which GCC would make two instructions
        __m512i all = _mm512_ternarylogic_epi32(fifth, (__m512i)codes, _mm512_set1_epi32(15), 0xD8);
        return _mm512_permutex2var_ps(values, all, (levels + 16) * multiplier - offset);
    }
#endif
    Bits upper = high ? pairs_of(high, high_plane) : (Bits){0};
    if (!(low == 4 && half)) codes &= (1 << low) - 1;
    codes |= upper << (low - half * high) & ((1u << high) - 1) << low;
    return (kind == TABLE ? look_up(table, codes) : floats(codes)) * multiplier - offset;
}

INLINE Quad read_as(int kind, bool two_groups, bool stores, const Packed *m, int64_t first,
                    int64_t count, const Floats *x, float *values) {
    int64_t columns = m->columns, shift = 5 - two_groups;
    int low = low_bits(kind), high = high_bits(kind);
    float multipliers[4 * (columns >> shift) + LANES], offsets[4 * (columns >> shift) + LANES];
    find_factors(m, first, count, multipliers, offsets);
    const uint8_t *low_plane = m->codes + first * (columns / 8) * low, *codes[4], *highs[4];
    const uint8_t *high_plane = m->high + first * (columns / 8) * high;
    const uint8_t *ahead = low_plane + ROWS_AHEAD * (columns / 8) * low;
    Bits joined[2][is_joined(kind, two_groups) ? ceil_div(4 * columns / 8, LANES) : 1];
    if (is_joined(kind, two_groups)) {
        join_planes(high, m, first, count, joined[0], joined[1]);
        low_plane = (const uint8_t *)joined[0], high_plane = (const uint8_t *)joined[1], high = low;
    }
    int64_t first_groups[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        int64_t own = smaller(i, count - 1);
        codes[i] = low_plane + own * (columns / 8) * low;
        highs[i] = high_plane + own * (columns / 8) * high;
        first_groups[i] = own * (columns >> shift);
    }
    const float *table = m->levels;
    Floats sums[4] = {0};
    for (uint64_t unit = 0; unit < (uint64_t)columns / UNIT; unit++) {
        prefetch(ahead + unit * 4 * (UNIT * low / 8), 4 * UNIT * low / 8);
        UNROLLED for (int i = 0; i < 4; i++) {
            UNROLLED for (int part = 0; part < UNIT / LANES; part++) {
                uint64_t half = part % 2, within = part / 2 * STEP;
                uint64_t group = first_groups[i] + (unit << two_groups) + (within >> shift);
                uint64_t column = unit * UNIT + part * LANES;
                Floats value = values_of(kind, two_groups, table,
                                         codes[i] + unit * (UNIT * low / 8) + within * low / 8,
                                         highs[i] + unit * (UNIT * high / 8) + within * high / 8,
                                         by_lane(kind, two_groups, &multipliers[group], half),
                                         by_lane(kind, two_groups, &offsets[group], half), half);
                if (stores) store_some(values + i * columns + column, value, LANES);
                else sums[i] = multiply_add(x[unit * (UNIT / LANES) + part], value, sums[i]);
            }
        }
    }
    return four_sums(sums);
}

INLINE Quad read(bool stores, const Packed *m, int64_t first, int64_t count, const Floats *x,
                 float *values) {
    bool two_groups = m->group < UNIT;
#define READ(kind, two) read_as(kind, two, stores, m, first, count, x, values)
#define AS(kind, can_have_two) \
    case kind: return can_have_two && two_groups ? READ(kind, true) : READ(kind, false)
    switch (m->is_fp8 ? FP8 : m->levels ? TABLE : m->bits) {
        AS(2, true); AS(3, true); AS(4, true); AS(5, true); AS(6, true); AS(8, true);
        AS(TABLE, false); AS(FP8, false);
    }
    __builtin_unreachable();
}

void unpack_rows(const Packed *matrix, int64_t first, int64_t count, float *values) {
    read(true, matrix, first, count, 0, values);
}

Quad multiply_rows(const Packed *matrix, int64_t first, int64_t count, const Floats *x) {
    return read(false, matrix, first, count, x, 0);
}
