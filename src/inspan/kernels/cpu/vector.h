// Vectors of float32 as wide as the host's registers.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")  // other forms act before a length is known
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define CACHE_LINE 64

// EACH_QUAD lists a pattern of lanes once for every four lanes.
#if defined(__AVX512F__) && defined(__F16C__)
#define LANES 16
#define EACH_QUAD(pattern) pattern(0), pattern(4), pattern(8), pattern(12)
#elif defined(__AVX2__) && defined(__F16C__)
#define LANES 8
#define EACH_QUAD(pattern) pattern(0), pattern(4)
#else
#define LANES 4
#define EACH_QUAD(pattern) pattern(0)
#endif

#if LANES == 16 || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef float Quad __attribute__((vector_size(16)));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Ints){__VA_ARGS__})
#endif

#define COUNTING(i) i, i + 1, i + 2, i + 3
#define LANE_NUMBERS ((Ints){EACH_QUAD(COUNTING)})

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t window_begin(int64_t position, int64_t window) {
    return position < window ? 0 : position + 1 - window;
}
INLINE int64_t ceil_div(int64_t amount, int64_t unit) { return (amount + unit - 1) / unit; }

INLINE void prefetch(const void *start, int64_t bytes) {
    for (int64_t i = 0; i < bytes; i += CACHE_LINE) __builtin_prefetch((char *)start + i, 0, 2);
}

INLINE Floats splat(float value) { return value - (Floats){0}; }

INLINE Floats choose(Ints mask, Floats yes, Floats no) {
    return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

INLINE Floats load(const void *source) {
    Floats values;
    memcpy(&values, source, sizeof values);
    return values;
}

// For tiles that fill the registers. Left to themselves, x86 compilers reorder these until sums
// spill, or load a factor again for each use, and lose a third of the speed.
INLINE Floats multiply_add(Floats a, Floats b, Floats total) {
#if defined(__x86_64__) && defined(__FMA__)
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
    return total;
#else
    return a * b + total;
#endif
}

// The loads and stores that take a count touch only that many values, or LANES if it is more.
INLINE Floats load_some(const float *source, int64_t count, float filler) {
    if (count >= LANES) return load(source);
    Floats values = splat(filler);
    for (int lane = 0; lane < count; lane++) values[lane] = source[lane];
    return values;
}

INLINE void store_some(float *target, Floats values, int64_t count) {
    if (count >= LANES) memcpy(target, &values, sizeof values);
    else for (int lane = 0; lane < count; lane++) target[lane] = values[lane];
}

INLINE Quad add_quads(Floats values) {
    union { Floats whole; Quad quads[LANES / 4]; } parts = {values};
    Quad total = parts.quads[0];
    UNROLLED for (int i = 1; i < LANES / 4; i++) total += parts.quads[i];
    return total;
}

INLINE float sum(Floats values) {
    Quad quad = add_quads(values);
    return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

#define EVENS(i) i, i + 2, LANES + i, LANES + i + 2
#define ODDS(i) EVENS(i + 1)

INLINE Floats add_neighbours(Floats a, Floats b) {
    return SHUFFLE(a, b, EACH_QUAD(EVENS)) + SHUFFLE(a, b, EACH_QUAD(ODDS));
}

// The sum of each of four vectors, for little more than the price of one.
INLINE Quad four_sums(const Floats values[4]) {
    Floats first = add_neighbours(values[0], values[1]);
    return add_quads(add_neighbours(first, add_neighbours(values[2], values[3])));
}

// A NaN is passed over.
INLINE Floats larger(Floats best, Floats other) { return choose(other > best, other, best); }

INLINE float largest(Floats values) {
    float best = -INFINITY;
    for (int lane = 0; lane < LANES; lane++) best = values[lane] > best ? values[lane] : best;
    return best;
}

// e^x as 2^n × e^r, where r is small enough for a short series. A NaN stays one.
INLINE Floats exponential(Floats x) {
    const float rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    Floats shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
    Floats series = splat(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED for (int i = 0; i < 7; i++) series = series * r + terms[i];
    Floats result = series * (Floats)(((Bits)shifted + 127) << 23);
    return choose(x < -87.0f, splat(0), choose(x > 88.0f, splat(INFINITY), result));
}

// cap × tanh(x / cap)
INLINE Floats capped(Floats x, float cap) {
    return cap - 2 * cap / (exponential(x * (2 / cap)) + 1);
}
