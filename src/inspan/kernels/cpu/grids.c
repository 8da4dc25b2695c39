// Looking up the keys of a grid's rows. kernels/packed/grids.py describes them.
#include "planes.h"

typedef uint32_t Quads __attribute__((vector_size(UNIT)));  // a byte for each column of a unit
typedef uint64_t Octets __attribute__((vector_size(UNIT)));

INLINE void look_up_as(int keys, int high_bits, bool has_parity, int nudges, const Packed *m,
                       int64_t first, int64_t units, uint8_t *restrict codes,
                       uint8_t *restrict steps) {
    const Grid grid = m->grid;
    const int size = m->step_bytes, groups = UNIT / m->group;
    const uint8_t *low = m->codes + first * keys, *high = m->high + first * 4;
    const uint8_t *extras = (const uint8_t *)m->steps + first * size;
    int64_t ahead = ROWS_AHEAD * (m->columns / UNIT);
    prefetch(low + ahead * keys, units * keys);
    prefetch(high + ahead * 4, nudges ? 0 : units * 4);
    prefetch(extras + ahead * size, units * size);
    for (int64_t unit = 0; unit < units; unit++, low += keys, extras += size) {
        uint32_t extra = 0, signs = 0;
        UNROLLED for (int i = 0; i < 3; i++) if (i < size) extra |= (uint32_t)extras[i] << 8 * i;
        if (!nudges) memcpy(&signs, high + unit * 4, 4);
        if (has_parity) {
            uint32_t parity = signs ^ signs >> 16;
            parity ^= parity >> 8;
            parity = (parity ^ parity >> 4) & 15;
            signs ^= parity, extra = extra << 4 | parity;
        }
#define KEY(i) (low[i] | (extra >> (i) * high_bits & ((1 << high_bits) - 1)) << 8)
#define EIGHT(i) ((const uint64_t *)grid.table)[KEY(i)]
#define FOUR(i) ((const uint32_t *)grid.table)[KEY(i)]
        Quads words;
        if (keys == 4) words = (Quads)(Octets){EIGHT(0), EIGHT(1), EIGHT(2), EIGHT(3)};
        else words = (Quads){FOUR(0), FOUR(1), FOUR(2), FOUR(3), FOUR(4), FOUR(5), FOUR(6), FOUR(7)};
        extra >>= keys * high_bits;
        if (nudges) {
            Quads own = (Quads){0} + extra;
            if (nudges > 1) own >>= (Quads){0, 0, 1, 1, 2, 2, 3, 3};
            words -= -(own & 1) & 0x02020202;
        } else {  // 64 + n becomes 64 − n, and no byte carries into the next
            Quads ones = ((Quads){0} + signs) >> (Quads){0, 4, 1, 5, 2, 6, 3, 7} & 0x01010101;
            words = (words ^ ((ones << 7) - ones)) + ones;
        }
        memcpy(codes + unit * UNIT, &words, UNIT);
        int bits = nudges ? 3 : 4;
        UNROLLED for (int i = 0; i < 2; i++)  // with one group, the next unit overwrites the second
            steps[unit * groups + i] = (extra >> (nudges + i * bits) & ((1 << bits) - 1)) * 2 + 1;
    }
}

Packed look_up_rows(const Packed *m, int64_t first, int64_t count, uint8_t *room) {
    int64_t units = m->columns / UNIT, blocks = ceil_div(m->columns, m->block);
    Packed bytes = *m;
    uint8_t *steps = room + count * m->columns;
    bytes.codes = room, bytes.high = 0, bytes.steps = steps, bytes.step_bytes = 1;
    bytes.scales = (const char *)m->scales + first * blocks * size_of(m->scale_format);
    bytes.rows -= first;
    const Grid *grid = &m->grid;
#define AS(...) look_up_as(__VA_ARGS__, m, first * units, count * units, room, steps)
    if (grid->nudges) grid->nudges > 1 ? AS(4, 3, false, 4) : AS(4, 3, false, 1);
    else if (grid->keys == 8) grid->key_bits > 8 ? AS(8, 1, false, 0) : AS(8, 0, true, 0);
    else if (grid->key_bits > 9) AS(4, 2, false, 0);
    else grid->key_bits > 8 ? AS(4, 1, true, 0) : AS(4, 0, true, 0);
    return bytes;
}
