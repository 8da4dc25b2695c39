// The gated delta net, a token at a time. A task is one key head of one row, with its value heads.
#include "norm.h"
#include "threads.h"

typedef struct { int32_t first, count, cell, start; } Row;

typedef struct {
    const float *inputs, *filters, *log_rates, *decay_bias, *gain;
    float *recent, *memory, *records, *out;
    const Row *rows;
    const int32_t *kept;  // for each row, if they are decoding
    int64_t taps, drafts, record_size, key_heads, value_heads, key_size, value_size, channels;
    bool sigmoid_gate;
    float eps;
} DeltaNet;

typedef struct {
    const float *input;
    float *ring;
    int64_t position;
} Token;

INLINE Floats silu(Floats x) { return x / (1 + exponential(-x)); }

static void convolve(const DeltaNet *d, Token token, int64_t first, int64_t count, float *out) {
    int64_t ring = d->taps + d->drafts, oldest = token.position + 1 + d->drafts;
    float *own = token.ring + token.position % ring * d->channels;
    memcpy(own + first, token.input + first, count * sizeof(float));
    memset(out, 0, count * sizeof(float));
    for (int64_t tap = 0; tap < d->taps; tap++) {
        const float *seen = token.ring + (oldest + tap) % ring * d->channels + first;
        const float *filter = d->filters + tap * d->channels + first;
        for (int64_t i = 0; i < count; i++) out[i] += seen[i] * filter[i];
    }
    for (int64_t i = 0; i < count; i += LANES)
        store_some(out + i, silu(load_some(out + i, count - i, 0)), count - i);
}

static void to_unit_length(float *values, int64_t count) {
    float scale = inverse_rms(values, count, 0, 1e-6f / count) / sqrtf(count);
    for (int64_t i = 0; i < count; i++) values[i] *= scale;
}

static void apply_rule(const DeltaNet *d, float *restrict memory, const float *query,
                       const float *key, float *restrict value, float write, float kept,
                       float *restrict out) {
    int64_t size = d->value_size;
    for (int64_t k = 0; k < d->key_size; k++) {
        float recall = kept * key[k];
        for (int64_t i = 0; i < size; i++) value[i] -= recall * memory[k * size + i];
    }
    for (int64_t k = 0; k < d->key_size; k++) {
        float *row = memory + k * size, written = write * key[k], asked = query[k];
        for (int64_t i = 0; i < size; i++) {
            row[i] = kept * row[i] + written * value[i];
            out[i] += asked * row[i];
        }
    }
}

static void replay(const DeltaNet *d, float *restrict memory, const float *records, int64_t count) {
    int64_t size = d->value_size;
    for (int64_t k = 0; k < d->key_size; k++)
        for (int64_t draft = 0; draft < count; draft++) {
            const float *key = records + draft * d->record_size, *update = key + d->key_size;
            float *row = memory + k * size, kept = update[size], written = key[k];
            for (int64_t i = 0; i < size; i++) row[i] = kept * row[i] + written * update[i];
        }
}

// From `probe` times the memory before a record, to `probe` times the memory after it.
static void read_record(const DeltaNet *d, const float *record, const float *probe,
                        float *restrict read) {
    const float *update = record + d->key_size;
    float kept = update[d->value_size], overlap = 0;
    for (int64_t k = 0; k < d->key_size; k++) overlap += probe[k] * record[k];
    for (int64_t i = 0; i < d->value_size; i++) read[i] = kept * read[i] + overlap * update[i];
}

// As apply_rule, but a draft reads the earlier drafts' records, and writes only its own.
static void apply_draft(const DeltaNet *d, const float *memory, float *records, int64_t draft,
                        const float *query, const float *key, const float *value, float write,
                        float kept, float *restrict out) {
    int64_t size = d->value_size;
    float *own = records + draft * d->record_size, *update = own + d->key_size, recalled[size];
    memset(recalled, 0, sizeof recalled);
    for (int64_t k = 0; k < d->key_size; k++)
        for (int64_t i = 0; i < size; i++) {
            recalled[i] += key[k] * memory[k * size + i];
            out[i] += query[k] * memory[k * size + i];
        }
    for (float *record = records; record < own; record += d->record_size)
        read_record(d, record, key, recalled);
    memcpy(own, key, d->key_size * sizeof(float));
    for (int64_t i = 0; i < size; i++) update[i] = write * (value[i] - kept * recalled[i]);
    update[size] = kept;
    for (float *record = records; record <= own; record += d->record_size)
        read_record(d, record, query, out);
}

static void norm_and_gate(const DeltaNet *d, const float *gates, float *out) {
    float scale = inverse_rms(out, d->value_size, 0, d->eps);
    for (int64_t i = 0; i < d->value_size; i += LANES) {
        int64_t left = d->value_size - i;
        Floats normed = load_some(out + i, left, 0) * scale * load_some(d->gain + i, left, 0);
        Floats gate = load_some(gates + i, left, 0);
        gate = d->sigmoid_gate ? 1 / (1 + exponential(-gate)) : silu(gate);
        store_some(out + i, normed * gate, left);
    }
}

static void run_key_head(const void *job, int64_t task) {
    const DeltaNet *d = job;
    Row row = d->rows[task / d->key_heads];
    int64_t key_head = task % d->key_heads, group = d->value_heads / d->key_heads;
    int64_t keys = d->key_heads * d->key_size, values = d->value_heads * d->value_size;
    int64_t width = d->channels + values + 2 * d->value_heads;
    float *ring = d->recent + row.cell * (d->taps + d->drafts) * d->channels;
    float query[d->key_size], key[d->key_size], value[d->value_size];
    for (int64_t index = 0; index < row.count; index++) {
        Token token = {d->inputs + (row.first + index) * width, ring, row.start + index};
        convolve(d, token, key_head * d->key_size, d->key_size, query);
        convolve(d, token, keys + key_head * d->key_size, d->key_size, key);
        to_unit_length(query, d->key_size);
        to_unit_length(key, d->key_size);
        const float *output_gates = token.input + d->channels, *gates = output_gates + values;
        for (int64_t head = key_head * group; head < (key_head + 1) * group; head++) {
            int64_t column = head * d->value_size;
            float write = 1 / (1 + expf(-gates[head]));
            float decay = gates[d->value_heads + head] + d->decay_bias[head];
            float softplus = fmaxf(decay, 0) + log1pf(expf(-fabsf(decay)));
            float kept = expf(-expf(d->log_rates[head]) * softplus);
            float *memory = d->memory + (row.cell * values + column) * d->key_size;
            float *out = d->out + (row.first + index) * values + column;
            convolve(d, token, 2 * keys + column, d->value_size, value);
            float *records =
                d->records + (row.cell * d->value_heads + head) * d->drafts * d->record_size;
            if (d->kept && index == 0) replay(d, memory, records, d->kept[task / d->key_heads]);
            if (d->kept && index > 0)
                apply_draft(d, memory, records, index - 1, query, key, value, write, kept, out);
            else
                apply_rule(d, memory, query, key, value, write, kept, out);
            norm_and_gate(d, output_gates + column, out);
        }
    }
}

// `out` must hold zeros.
bool delta_net(const float *inputs, const float *filters, const float *log_rates,
               const float *decay_bias, const float *gain, float *recent, float *memory,
               float *records, float *out, const Row *rows, const int32_t *kept, int64_t row_count,
               int64_t tokens, int64_t taps, int64_t drafts, int64_t record_size, int64_t key_heads,
               int64_t value_heads, int64_t key_size, int64_t value_size, int64_t sigmoid_gate,
               float eps) {
    int64_t values = value_heads * value_size, channels = 2 * key_heads * key_size + values;
    DeltaNet d = {inputs, filters, log_rates, decay_bias, gain, recent, memory, records, out, rows,
                  kept, taps, drafts, record_size, key_heads, value_heads, key_size, value_size,
                  channels, sigmoid_gate, eps};
    for_each(run_key_head, &d, row_count * key_heads, tokens * values * key_size > 1 << 16);
    return true;
}
