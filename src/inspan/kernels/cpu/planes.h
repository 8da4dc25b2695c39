// Reading the planes of a quantised matrix.
#pragma once

#include "packed.h"

#define UNIT 32        // columns, which make one group or two
#define ROWS_AHEAD 16  // how far before their use codes are fetched

enum { TABLE = 9, FP8 };  // the kinds of code beside whole numbers, whose kind is their bits

INLINE int low_bits(int kind) { return kind == 8 || kind == FP8 ? 8 : kind < 4 ? 2 : 4; }
INLINE int high_bits(int kind) { return kind < 8 ? kind - low_bits(kind) : 0; }

// LANES unsigned integers of one or two bytes. Given their plane's `end`, only those before it.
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

// The same, of four bytes.
INLINE Bits words(const uint8_t *source, const uint8_t *end) {
    return (Bits)widen_some(FLOAT32, source, 0, end ? (end - source) / 4 : LANES);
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

// Each byte of a lane starts with the bits of two neighbouring columns, and has garbage above them.
INLINE Bits spread(int bits, const uint8_t *plane, int64_t octet, const uint8_t *end) {
    const uint8_t *source = plane + octet * bits;
    if (bits == 4) return words(source, end);
    Bits fields = integers(source, bits, end);
    fields = bits == 1 ? fields | fields << 12 : (fields | fields << 8) & 0x00FF00FF;
    return fields | fields << (8 - 2 * bits);
}

// A lane for each octet of columns from `octet` on, with a byte for each code of under eight bits.
INLINE void code_bytes(int bits, const Packed *m, int64_t octet, bool is_near_end, Bits *evens,
                       Bits *odds) {
    int low = low_bits(bits), high = high_bits(bits);
    int64_t total = m->rows * (m->columns / 8);
    uint32_t below = ((1u << low) - 1) * 0x01010101, above = ((1u << high) - 1) * 0x01010101 << low;
    Bits lower = spread(low, m->codes, octet, is_near_end ? m->codes + total * low : 0);
    Bits upper = {0};
    if (high) upper = spread(high, m->high, octet, is_near_end ? m->high + total * high : 0);
    *evens = (lower & below) | (upper << low & above);
    *odds = (lower >> low & below) | (upper << (low - high) & above);
}

// For each group of `count` rows: a value is level × multiplier − offset.
// Both arrays need room for LANES more.
void find_factors(const Packed *restrict matrix, int64_t first, int64_t count,
                  float *restrict multipliers, float *restrict offsets);
