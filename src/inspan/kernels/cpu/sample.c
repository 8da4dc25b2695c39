// Picking a token from each row of logits, by the method that kernels/sampling/sample.py explains.
#include "threads.h"
#include "vector.h"

typedef struct {
    uint64_t seed;
    int32_t top_k;
    float temperature, top_p, min_p;
} Settings;

typedef struct {
    const float *logits;
    const int32_t *slots, *positions;
    const Settings *settings;
    int32_t *tokens;
    float *scores;
    int64_t vocab, first;
    int32_t failed;
} Sampling;

typedef struct {
    const float *logits;
    int64_t vocab, first;
    uint64_t key;
    float temperature, top, score;
} Row;

INLINE Floats logits_at(const Row *row, int64_t token) {
    return load_some(row->logits + token, row->vocab - token, -INFINITY);
}

INLINE bool any(Ints mask) { return sum(choose(mask, splat(1), splat(0))) > 0; }

// Infinite if any logit is NaN.
static float top_logit(const Row *row) {
    Floats tops = splat(-INFINITY);
    Ints has_nan = {0};
    for (int64_t token = 0; token < row->vocab; token += LANES) {
        Floats logits = logits_at(row, token);
        tops = larger(tops, logits);
        has_nan |= logits != logits;
    }
    return any(has_nan) ? INFINITY : largest(tops);
}

static int64_t first_top_token(const Row *row) {
    int64_t token = 0;
    while (!any(logits_at(row, token) == row->top)) token += LANES;
    while (row->logits[token] != row->top) token++;
    return token;
}

// The weight, relative to the top token's, of all logits from `floor` up.
static float mass_from(const Row *row, float floor) {
    Floats masses = {0};
    for (int64_t token = 0; token < row->vocab; token += LANES) {
        Floats logits = logits_at(row, token);
        Floats weights = exponential((logits - row->top) / row->temperature);
        masses += choose(logits >= floor, weights, splat(0));
    }
    return sum(masses);
}

// Bisects, moving each bound to an actual logit, so every pass rules out at least one.
static float kth_largest(const Row *row, int64_t k) {
    float low = -INFINITY, high = row->top;
    while (low < high) {
        float pivot = low > -INFINITY ? 0.5f * low + 0.5f * high : high - 8;
        if (!(pivot > low)) pivot = high;
        Floats counts = {0}, none = splat(-INFINITY), most_below = none, negated_least = none;
        for (int64_t token = 0; token < row->vocab; token += LANES) {
            Floats logits = logits_at(row, token);
            Ints reaches = logits >= pivot;
            counts += choose(reaches, splat(1), splat(0));
            negated_least = larger(negated_least, choose(reaches, -logits, none));
            most_below = larger(most_below, choose(reaches, none, logits));
        }
        if (sum(counts) < k) high = largest(most_below);
        else low = -largest(negated_least);
        if (sum(counts) == k) break;
    }
    return low;
}

// The draws behind kernels/sampling/gumbel.py's noise.
INLINE Floats uniform_draws(uint64_t key, int32_t first_token) {
    Bits bits = (Bits)(LANE_NUMBERS + first_token);
    UNROLLED for (int half = 0; half < 2; half++) {
        bits ^= (uint32_t)(key >> 32 * half);
        bits = (bits ^ bits >> 16) * 0x21F0AAAD;
        bits = (bits ^ bits >> 15) * 0x735A2D97;
        bits ^= bits >> 15;
    }
    return (__builtin_convertvector((Ints)(bits >> 1), Floats) + 0.5f) * 0x1p-31f;
}

// The best noisy score among logits from `floor` up. The noise is at most -log(draw), which the
// draw's exponent bounds, so only a few tokens need their logarithms.
static int64_t best_token_from(Row *row, float floor) {
    float best = -INFINITY;
    int64_t owner = -1;
    for (int64_t token = 0; token < row->vocab; token += LANES) {
        Floats logits = logits_at(row, token), draws = uniform_draws(row->key, row->first + token);
        Floats most_noise = __builtin_convertvector(128 - ((Ints)draws >> 23), Floats) * 0.6932f;
        Ints may_win = (logits >= floor) & (logits + row->temperature * most_noise > best);
        if (!any(may_win)) continue;
        for (int lane = 0; lane < LANES; lane++) {
            if (!may_win[lane]) continue;
            float noise = -logf(-log1pf(-fminf(draws[lane], 1 - 0x1p-24f)));
            float score = logits[lane] + row->temperature * noise;
            if (score > best) best = score, owner = token + lane;
        }
    }
    row->score = best;
    return owner < 0 ? first_top_token(row) : owner;  // a vast temperature can overflow every score
}

static int64_t draw(Row *row, Settings shaping) {
    float floor = -INFINITY;
    if (shaping.min_p > 0)
        floor = fminf(row->top + row->temperature * logf(shaping.min_p), row->top);
    if (shaping.top_k > 0) floor = fmaxf(floor, kth_largest(row, shaping.top_k));
    if (!(shaping.top_p < 1)) return best_token_from(row, floor);
    float nucleus = shaping.top_p * mass_from(row, floor);
    for (;;) {
        int64_t token = best_token_from(row, floor);
        floor = nextafterf(row->logits[token], INFINITY);
        if (floor > row->top || mass_from(row, floor) < nucleus) return token;
    }
}

static uint64_t noise_key(uint64_t seed, int64_t position) {
    uint64_t state = seed + position + 0x9E3779B97F4A7C15;
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
    state = (state ^ state >> 27) * 0x94D049BB133111EB;
    return state ^ state >> 31;
}

static void sample_row(const void *job, int64_t index) {
    const Sampling *s = job;
    if (s->slots[index] < 0) return;
    Settings own = s->settings[s->slots[index]];
    uint64_t key = noise_key(own.seed, s->positions[index] + 1);
    Row row = {s->logits + index * s->vocab, s->vocab, s->first, key, own.temperature, 0, 0};
    row.score = row.top = top_logit(&row);
    s->tokens[index] = s->failed;
    if (isfinite(row.top))
        s->tokens[index] = s->first + (row.temperature > 0 ? draw(&row, own) : first_top_token(&row));
    s->scores[index] = row.score;
}

bool sample(const float *logits, const int32_t *slots, const int32_t *positions,
            const Settings *settings, int32_t *tokens, float *scores, int64_t rows, int64_t vocab,
            int64_t first, int64_t failed) {
    Sampling s = {logits, slots, positions, settings, tokens, scores, vocab, first, failed};
    for_each(sample_row, &s, rows, true);
    return true;
}
