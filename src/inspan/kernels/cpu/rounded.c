#include "rounded.h"

#include "planes.h"

#define LEAST_TOP 1e-20f  // of a lane's inputs, so that its scale makes no slow subnormals

// The inputs that meet one vector of a row's codes. A lane takes eight columns, or four of bytes.
typedef struct {
    Bits pairs[4];  // of 16-bit integers: a column of the lane's first half, and of its second
    Floats scale;
} Span;

INLINE int lane_columns(int bits) { return bits == 8 ? 4 : 8; }
INLINE int64_t spans_of(const Packed *m, int bits) {
    return ceil_div(m->columns, LANES * lane_columns(bits));
}

INLINE Ints pair_products(Bits a, Bits b) {
#if LANES == 16 && defined(__AVX512BW__)
    return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif LANES == 8
    return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
    return (Ints)(a & 0xFFFF) * ((Ints)(b << 16) >> 16) + (Ints)(a >> 16) * ((Ints)b >> 16);
#endif
}

bool takes_rounded(const Packed *m) { return !m->is_fp8 && !m->levels; }

// The spans, and then the sum of each group's inputs.
int64_t rounded_size(const Packed *m) {
    return spans_of(m, m->bits) * sizeof(Span) / sizeof(Floats) + m->columns / m->group / LANES + 1;
}

INLINE void round_as(int width, const Packed *m, const float *x, Floats *rounded) {
    int64_t spans = spans_of(m, m->bits), shift = __builtin_ctzl(m->group);
    float *group_sums = (float *)((Span *)rounded + spans);
    memset(group_sums, 0, ((m->columns >> shift) / LANES + 1) * sizeof(Floats));
    for (int64_t index = 0; index < spans; index++) {
        Span *span = (Span *)rounded + index;
        int64_t first = index * LANES * width, lanes = smaller(LANES, (m->columns - first) / width);
        Floats inputs[8] = {0}, top = splat(LEAST_TOP), total = {0};
        for (int lane = 0; lane < lanes; lane++)
            UNROLLED for (int i = 0; i < width; i++) inputs[i][lane] = x[first + lane * width + i];
        UNROLLED for (int i = 0; i < width; i++) top = larger(larger(top, inputs[i]), -inputs[i]);
        Bits whole[8];
        UNROLLED for (int i = 0; i < width; i++) {
            // Adding this leaves the nearest integer in the last bits. A NaN lives on in the sum.
            Floats shifted = inputs[i] * (INT16_MAX / top) + 0x1.8p23f;
            whole[i] = (Bits)shifted & 0xFFFF, total += shifted - 0x1.8p23f;
        }
        UNROLLED for (int i = 0; i < width / 2; i++)
            span->pairs[i] = whole[i] | whole[i + width / 2] << 16;
        span->scale = top / INT16_MAX;
        total *= span->scale;
        for (int lane = 0; lane < lanes; lane++)
            group_sums[(first + lane * width) >> shift] += total[lane];
    }
}

void round_inputs(const Packed *m, const float *x, Floats *rounded) {
    m->bits == 8 ? round_as(4, m, x, rounded) : round_as(8, m, x, rounded);
}

INLINE Ints byte_products(Bits codes, const Bits *first, const Bits *second) {
    typedef uint16_t Halves __attribute__((vector_size(4 * LANES)));
    Bits lower = codes & 0x00FF00FF, upper = (Bits)((Halves)codes >> 8);
    return pair_products(lower, *first) + pair_products(upper, *second);
}

INLINE Ints span_products(int bits, const Packed *m, int64_t octet, bool is_near_end,
                          const Bits pairs[4]) {
    if (bits == 8) {
        const uint8_t *end = is_near_end ? m->codes + m->rows * m->columns : 0;
        return byte_products(words(m->codes + 8 * octet, end), &pairs[0], &pairs[1]);
    }
    Bits evens, odds;
    code_bytes(bits, m, octet, is_near_end, &evens, &odds);
    return byte_products(evens, &pairs[0], &pairs[2]) + byte_products(odds, &pairs[1], &pairs[3]);
}

// A row's last span may reach into the next row, where it meets inputs of zero.
INLINE Quad multiply_as(int bits, bool is_near_end, const Packed *restrict m, int64_t first,
                        int64_t count, const Span *x) {
    int64_t shift = __builtin_ctzl(m->group), groups = m->columns >> shift, octets = m->columns / 8;
    float multipliers[4 * groups + LANES], offsets[4 * groups + LANES];
    find_factors(m, first, count, multipliers, offsets);
    store_some(multipliers + count * groups, splat(0), LANES);
    store_some(offsets + count * groups, splat(0), LANES);
    int64_t spans = spans_of(m, bits), span_octets = LANES * lane_columns(bits) / 8, own[4];
    UNROLLED for (int i = 0; i < 4; i++) own[i] = smaller(i, count - 1);
    Floats sums[4] = {0};
    const float *group_sums = (const float *)(x + spans);
    for (int64_t group = 0; group < groups; group += LANES)
        UNROLLED for (int i = 0; i < 4; i++)
            sums[i] -= load(offsets + own[i] * groups + group) * load(group_sums + group);
    const uint8_t *ahead = m->codes + (first + ROWS_AHEAD) * octets * low_bits(bits);
    for (int64_t span = 0; span < spans; span++) {
        int64_t octet = span * span_octets, group = 8 * octet >> shift;
        Bits own_group = (Bits)(LANE_NUMBERS * lane_columns(bits)) >> (int)shift;
        prefetch(ahead + 4 * octet * low_bits(bits), 4 * span_octets * low_bits(bits));
        UNROLLED for (int i = 0; i < 4; i++) {
            int64_t start = (first + own[i]) * octets + octet;
            Ints whole = span_products(bits, m, start, is_near_end, x[span].pairs);
            Floats multiplier = permuted(load(multipliers + own[i] * groups + group), own_group);
            sums[i] += floats((Bits)whole) * (multiplier * x[span].scale);
        }
    }
    return four_sums(sums);
}

Quad multiply_rounded(const Packed *m, int64_t first, int64_t count, const Floats *rounded) {
    const Span *x = (const Span *)rounded;
    bool is_near_end = (m->rows - first - count) * m->columns < 8 * LANES;
    if (is_near_end) return multiply_as(m->bits, true, m, first, count, x);  // slow, but rare
#define AS(bits) case bits: return multiply_as(bits, false, m, first, count, x)
    switch (m->bits) { AS(2); AS(3); AS(4); AS(5); AS(6); AS(8); }
    __builtin_unreachable();
}
