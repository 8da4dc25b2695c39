// Unpacking four rows of a quantised matrix, into memory or straight into their sums.
#include "planes.h"

INLINE Floats look_up(const float table[16], Bits codes) {
    Floats values = permuted(load(table), codes);
    UNROLLED for (uint32_t first = LANES; first < 16; first += LANES)
        values = choose(codes >= first, permuted(load(table + first), codes), values);
    return values;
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
INLINE void join_planes(int bits, const Packed *m, int64_t first, int64_t count, Bits *evens,
                        Bits *odds) {
    int64_t octets = m->columns / 8;
    for (int64_t octet = first * octets; octet < (first + count) * octets; octet += LANES)
        code_bytes(bits, m, octet, true, evens++, odds++);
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
        join_planes(kind, m, first, count, joined[0], joined[1]);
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
        AS(TABLE, true); AS(FP8, false);
    }
    __builtin_unreachable();
}

void unpack_rows(const Packed *matrix, int64_t first, int64_t count, float *values) {
    read(true, matrix, first, count, 0, values);
}

Quad multiply_rows(const Packed *matrix, int64_t first, int64_t count, const Floats *x) {
    return read(false, matrix, first, count, x, 0);
}
