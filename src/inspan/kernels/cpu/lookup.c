// Drafts from a sequence's own past. kernels/sampling/lookup.py has the contract.
#include <stdbool.h>
#include <stdint.h>

typedef struct { int32_t first, count, slot, start; } Row;

bool look_up(const Row *rows, const int32_t (*row_draws)[2], const int32_t *tokens, int32_t *pages,
             const int32_t *page_table, const int32_t *lengths, int32_t *next_tokens, int32_t *out,
             int64_t row_count, int64_t table_width, int64_t page_size, int64_t width,
             int64_t least, int64_t most) {
    int shift = __builtin_ctzll(page_size);
    for (int64_t index = 0; index < row_count; index++) {
        Row row = rows[index];
        const int32_t *table = page_table + row.slot * table_width;
#define AT(at) pages[((int64_t)table[(at) >> shift] << shift) + ((at) & (page_size - 1))]
        for (int32_t i = 0; i < row.count; i++) AT(row.start + i) = tokens[row.first + i];
        if (row_draws[index][0] < 0) continue;
        int32_t *drafts = next_tokens + row.slot * width;
        int32_t end = lengths[row.slot], longest = 0, match = 0;
        for (int32_t at = end - 1; at >= 0 && longest < most; at--) {
            int32_t length = AT(at) == drafts[0];
            while (length && length < most && length <= at && AT(at - length) == AT(end - length))
                length++;
            if (length > longest) longest = length, match = at;
        }
        out[row.slot] = longest >= least ? longest : 0;
        for (int32_t i = 0; longest >= least && i < width - 1; i++) {
            int32_t at = match + 1 + i % (end - match);
            drafts[1 + i] = at < end ? AT(at) : drafts[0];
        }
    }
    return true;
}
