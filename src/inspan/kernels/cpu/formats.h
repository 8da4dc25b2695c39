// The formats in which weights and the cache are stored, to and from float32.
#pragma once

#include "vector.h"

#if LANES > 4
#include <immintrin.h>  // GCC makes slow code of the portable conversions
#endif

typedef enum { FLOAT32, BFLOAT16, FLOAT16, FLOAT8_E4M3, FLOAT8_E5M2 } Format;  // as in library.py

// Calls an inline function with the format as a constant, so that its loops hold no branch on it.
#define SPECIALISED(format, function, ...)                  \
    ((format) == BFLOAT16  ? function(BFLOAT16, __VA_ARGS__) \
     : (format) == FLOAT16 ? function(FLOAT16, __VA_ARGS__)  \
                           : function(FLOAT32, __VA_ARGS__))

// The same, for a cache, which may also be in fp8.
#define SPECIALISED_FOR_CACHE(format, function, ...)               \
    ((format) == FLOAT8_E4M3   ? function(FLOAT8_E4M3, __VA_ARGS__) \
     : (format) == FLOAT8_E5M2 ? function(FLOAT8_E5M2, __VA_ARGS__) \
                               : SPECIALISED(format, function, __VA_ARGS__))

INLINE int64_t size_of(Format format) { return format == FLOAT32 ? 4 : format > FLOAT16 ? 1 : 2; }

INLINE Floats widen_halves(Format format, const void *source) {
#if LANES == 16
    __m256i raw = _mm256_loadu_si256(source);
    if (format == FLOAT16) return _mm512_cvtph_ps(raw);
    return (Floats)((Bits)_mm512_cvtepu16_epi32(raw) << 16);
#elif LANES == 8
    __m128i raw = _mm_loadu_si128(source);
    if (format == FLOAT16) return _mm256_cvtph_ps(raw);
    return (Floats)((Bits)_mm256_cvtepu16_epi32(raw) << 16);
#else
    uint16_t raw __attribute__((vector_size(2 * LANES)));
    memcpy(&raw, source, sizeof raw);
    Bits bits = __builtin_convertvector(raw, Bits);
    if (format == BFLOAT16) return (Floats)(bits << 16);
    Bits magnitude = (bits & 0x7FFF) << 13;
    Floats finite = (Floats)magnitude * 0x1p112f;  // the difference between the exponents' biases
    Floats value = choose(finite >= 0x1p16f, (Floats)(magnitude | 0x7F800000), finite);
    return (Floats)((Bits)value | (bits & 0x8000) << 16);
#endif
}

// Both formats are float16 with bits left out. e4m3's NaN is read as 480.
INLINE Floats widen_fp8(Format format, const void *source) {
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
#if LANES == 16
    Halves codes = (Halves)_mm256_cvtepi8_epi16(_mm_loadu_si128(source));
#elif LANES == 8
    Halves codes = (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64(source));
#else
    int8_t raw __attribute__((vector_size(LANES)));
    memcpy(&raw, source, sizeof raw);
    Halves codes = __builtin_convertvector(raw, Halves);
#endif
    Halves halves = format == FLOAT8_E5M2 ? codes << 8 : codes << 7 & 0xBFFF;
    Floats values = widen_halves(FLOAT16, &halves);
    return format == FLOAT8_E5M2 ? values : values * 256;  // the difference between the biases
}

// LANES values, from `index` on.
INLINE Floats widen(Format format, const void *stored, int64_t index) {
    const void *source = (const char *)stored + index * size_of(format);
    if (format == FLOAT32) return load(source);
    return size_of(format) == 1 ? widen_fp8(format, source) : widen_halves(format, source);
}

// Lanes past `count` are zero.
INLINE Floats widen_some(Format format, const void *stored, int64_t index, int64_t count) {
    if (count >= LANES) return widen(format, stored, index);
    Floats padded = {0};
    memcpy(&padded, (const char *)stored + index * size_of(format), count * size_of(format));
    return widen(format, &padded, 0);
}

// These round to the nearest value, and a tie to the even one.
INLINE uint16_t to_bfloat16(float value) {
    union { float value; uint32_t bits; } wide = {value};
    return isnan(value) ? 0x7FC0 : (wide.bits + 0x7FFF + (wide.bits >> 16 & 1)) >> 16;
}

INLINE uint16_t to_float16(float value) {
    union { float value; uint32_t bits; } wide = {fabsf(value)};
    uint16_t sign = signbit(value) ? 0x8000 : 0;
    if (!(wide.value < 0x1p16f)) return sign | (isnan(value) ? 0x7E00 : 0x7C00);
    if (wide.value < 0x1p-14f) {
        wide.value += 0.5f;  // whose last place is that of float16's subnormals
        return sign | (uint16_t)wide.bits;
    }
    return sign | (wide.bits - (112u << 23) + 0xFFF + (wide.bits >> 13 & 1)) >> 13;
}

// What is too large becomes the largest value.
INLINE uint8_t to_fp8(Format format, float value) {
    bool is_e4m3 = format == FLOAT8_E4M3;
    uint32_t dropped = is_e4m3 ? 20 : 21, bias = is_e4m3 ? 7 : 15, sign = signbit(value) ? 0x80 : 0;
    if (isnan(value)) return sign | 0x7F;
    union { float value; uint32_t bits; } wide = {fabsf(value)};
    if (wide.value > (is_e4m3 ? 448 : 57344)) return sign | (is_e4m3 ? 0x7E : 0x7B);
    if (wide.value < (is_e4m3 ? 0x1p-6f : 0x1p-14f)) {
        wide.value += is_e4m3 ? 0x1p14f : 0x1p7f;  // whose last place is that of the subnormals
        return sign | (uint8_t)wide.bits;
    }
    uint32_t rounding = (1u << (dropped - 1)) - 1 + (wide.bits >> dropped & 1);
    return sign | (wide.bits - ((127 - bias) << 23) + rounding) >> dropped;
}

INLINE void narrow(Format format, void *stored, int64_t index, const float *values, int64_t count) {
    uint16_t *halves = (uint16_t *)stored + index;
    if (format == FLOAT32) memcpy((float *)stored + index, values, count * sizeof(float));
    else if (size_of(format) == 1) for (int64_t i = 0; i < count; i++)
        ((uint8_t *)stored)[index + i] = to_fp8(format, values[i]);
    else for (int64_t i = 0; i < count; i++)
        halves[i] = format == BFLOAT16 ? to_bfloat16(values[i]) : to_float16(values[i]);
}
