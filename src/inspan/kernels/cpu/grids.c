// Looking up the keys of a grid's rows. kernels/packed/grids.py describes them.
#include "planes.h"

typedef uint32_t Quads __attribute__((vector_size(UNIT)));  // a byte for each column of a unit
typedef uint64_t Octets __attribute__((vector_size(UNIT)));

// What LANES units say, a lane for each.
typedef struct { Bits keys[8], signs_or_nudges; } Keys;

#define EVEN_WORDS(i) 2 * i, 2 * i + 2, 2 * i + 4, 2 * i + 6
#define ODD_WORDS(i) 2 * i + 1, 2 * i + 3, 2 * i + 5, 2 * i + 7

INLINE Bits extra_bits(const Packed *m, int64_t unit, int64_t total) {
    int size = m->step_bytes;
    const uint8_t *plane = m->steps, *end = plane + total * size;
    if (size == 1) return integers(plane + unit, 1, end);
    if (size == 2) return integers(plane + 2 * unit, 2, end);
    uint32_t extras[LANES] = {0};
    for (int lane = 0; size && lane < smaller(LANES, total - unit); lane++) {
        const uint8_t *own = plane + 3 * (unit + lane);
        extras[lane] = own[0] | own[1] << 8 | own[2] << 16;
    }
    return (Bits)load(extras);
}

// It writes the steps of all LANES units, whether or not the matrix has that many more.
static void find_keys(const Packed *m, int64_t unit, Keys *found, uint8_t *steps) {
    int64_t total = m->rows * (m->columns / UNIT);
    int keys = m->grid.keys, high_bits = m->grid.key_bits - 8, nudges = m->grid.nudges;
    Bits extra = extra_bits(m, unit, total), signs = {0};
    if (!nudges) signs = words(m->high + 4 * unit, m->high + 4 * total);
    if (m->grid.has_parity) {
        Bits parity = signs ^ signs >> 16;
        parity ^= parity >> 8;
        parity = (parity ^ parity >> 4) & 15;
        signs ^= parity, extra = extra << 4 | parity;
    }
    const uint8_t *source = m->codes + keys * unit, *end = m->codes + keys * total;
    Bits low = words(source, end), later = {0};
    if (keys == 8) {
        if (end - source > 4 * LANES) later = words(source + 4 * LANES, end);
        Bits evens = SHUFFLE(low, later, EACH_QUAD(EVEN_WORDS));
        later = SHUFFLE(low, later, EACH_QUAD(ODD_WORDS)), low = evens;
    }
    for (int i = 0; i < keys; i++, extra >>= high_bits, low = i == 4 ? later : low >> 8)
        found->keys[i] = (low & 255) | (extra & ((1 << high_bits) - 1)) << 8;
    found->signs_or_nudges = nudges == 1 ? -(extra & 1) : nudges ? extra : signs;

    typedef uint8_t Bytes __attribute__((vector_size(LANES)));
    typedef uint16_t Pairs __attribute__((vector_size(2 * LANES)));
    int bits = m->grid.step_bits, mask = (1 << bits) - 1;
    extra >>= nudges;
    Bits both = ((extra & mask) | (extra >> bits & mask) << 8) * 2 + 0x101;
    Bytes bytes = __builtin_convertvector(both, Bytes);
    Pairs pairs = __builtin_convertvector(both, Pairs);
    m->group == UNIT ? memcpy(steps, &bytes, sizeof bytes) : memcpy(steps, &pairs, sizeof pairs);
}

INLINE void look_up_as(int keys, bool has_nudges, const void *table, const Keys *restrict found,
                       int64_t units, uint8_t *restrict codes) {
#define EIGHT(i) ((const uint64_t *)table)[found->keys[i][lane]]
#define FOUR(i) ((const uint32_t *)table)[found->keys[i][lane]]
#define FOURS(i) FOUR(i), FOUR(i + 1), FOUR(i + 2), FOUR(i + 3)
    for (int64_t lane = 0; lane < units; lane++) {
        Quads own = (Quads){0} + found->signs_or_nudges[lane];
        Quads quads = keys == 8 ? (Quads){FOURS(0), FOURS(4)}
                                : (Quads)(Octets){EIGHT(0), EIGHT(1), EIGHT(2), EIGHT(3)};
        if (has_nudges) {
            quads -= (Quads)((own & (Quads){1, 1, 2, 2, 4, 4, 8, 8}) != 0) & 0x02020202;
        } else {  // 64 + n becomes 64 − n, and no byte carries into the next
            Quads ones = own >> (Quads){0, 4, 1, 5, 2, 6, 3, 7} & 0x01010101;
            quads = (quads ^ ((ones << 7) - ones)) + ones;
        }
        memcpy(codes + lane * UNIT, &quads, UNIT);
    }
}

Packed look_up_rows(const Packed *m, int64_t first, int64_t count, uint8_t *room) {
    int64_t each = m->columns / UNIT, units = count * each, ahead = (first + ROWS_AHEAD) * each;
    prefetch(m->codes + ahead * m->grid.keys, units * m->grid.keys);
    if (m->high) prefetch(m->high + ahead * 4, units * 4);
    if (m->steps) prefetch((const char *)m->steps + ahead * m->step_bytes, units * m->step_bytes);
    uint8_t *steps = room + units * UNIT;
    for (int64_t unit = 0; unit < units; unit += LANES) {
        Keys found;
        find_keys(m, first * each + unit, &found, steps + (m->group == UNIT ? unit : 2 * unit));
#define AS(...) \
    look_up_as(__VA_ARGS__, m->grid.table, &found, smaller(LANES, units - unit), room + unit * UNIT)
        m->grid.nudges ? AS(4, true) : m->grid.keys == 4 ? AS(4, false) : AS(8, false);
    }
    Packed bytes = *m;
    int64_t scale_bytes = ceil_div(m->columns, m->block) * size_of(m->scale_format);
    bytes.codes = room, bytes.high = 0, bytes.steps = steps, bytes.step_bytes = 1;
    bytes.scales = (const char *)m->scales + first * scale_bytes, bytes.rows -= first;
    return bytes;
}
