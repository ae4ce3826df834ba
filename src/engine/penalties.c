#include "sampler.h"

#include <math.h>
#include <string.h>

static void penalize_repetitions(const sampler *s, float penalty, fr_ints tokens, float *logits) {
    for (const int64_t *t = tokens.data; t < tokens.data + tokens.size; t++)
        if (s->counts[*t]++ == 0) logits[*t] = logits[*t] < 0 ? logits[*t] * penalty : logits[*t] / penalty;
    for (int64_t i = 0; i < tokens.size; i++) s->counts[tokens.data[i]] = 0;
}

static void penalize_uses(const sampler *s, const fr_request *r, fr_ints answer, float *logits) {
    for (int64_t i = 0; i < answer.size; i++) s->counts[answer.data[i]]++;
    for (const int64_t *t = answer.data; t < answer.data + answer.size; t++) {
        if (s->counts[*t]) logits[*t] -= (float)s->counts[*t] * r->frequency_penalty + r->presence_penalty;
        s->counts[*t] = 0;
    }
}

static void forbid_ngrams(int64_t size, fr_ints tokens, float *logits) {
    for (int64_t first = 0; first <= tokens.size - size; first++)
        if (memcmp(tokens.data + first, tokens.data + tokens.size - size + 1,
                   (size_t)(size - 1) * sizeof *tokens.data) == 0)
            logits[tokens.data[first + size - 1]] = -INFINITY;
}

static void forbid(const sampler *s, fr_ints tokens, float *logits) {
    for (const int64_t *t = tokens.data; t < tokens.data + tokens.size; t++)
        if (*t >= 0 && *t < s->vocabulary) logits[*t] = -INFINITY;
}

/* A grammar's mask is mostly whole words of ones or of zeros. */
void keep_allowed(const sampler *s, const uint32_t *allowed, float *logits) {
    for (int64_t first = 0; first < s->vocabulary; first += 32) {
        const uint32_t word = allowed[first / 32];
        const int64_t count = fr_min(32, s->vocabulary - first);
        if (word == 0)
            for (int64_t i = 0; i < count; i++) logits[first + i] = -INFINITY;
        else
            for (uint32_t rest = ~word; rest && __builtin_ctz(rest) < count; rest &= rest - 1)
                logits[first + __builtin_ctz(rest)] = -INFINITY;
    }
}

void adjust_logits(const sampler *s, const fr_request *r, fr_ints tokens, int64_t first, float *logits) {
    const fr_ints answer = {tokens.data + first, tokens.size - first};
    for (int64_t i = 0; i < r->bias_count; i++) logits[r->biases[i].token] += r->biases[i].value;
    if (r->repetition_penalty != 0 && r->repetition_penalty != 1)
        penalize_repetitions(s, r->repetition_penalty, tokens, logits);
    if (r->frequency_penalty != 0 || r->presence_penalty != 0) penalize_uses(s, r, answer, logits);
    if (r->no_repeat_ngram_size) forbid_ngrams(r->no_repeat_ngram_size, tokens, logits);
    if (answer.size < r->min_new_tokens) forbid(s, r->stop_tokens, logits);
    if (answer.size == 0) forbid(s, r->not_first, logits);
    if (r->allowed) keep_allowed(s, r->allowed, logits);
}
