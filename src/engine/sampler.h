/* Turns a row of logits into a token. */
#ifndef FERRULE_ENGINE_SAMPLER_H
#define FERRULE_ENGINE_SAMPLER_H

#include <ferrule/engine.h>

typedef struct candidate {
    float logit, weight;
    int32_t token;
} candidate;

/* One thread's memory. Each list has an item for each token. */
typedef struct sampler {
    int64_t vocabulary;
    float *weights, *copy;
    candidate *candidates;
    int32_t *counts; /* zeros between uses */
} sampler;

/* What a token is drawn from: the logits from `least` up, whose weights sum to `total`. */
typedef struct distribution {
    const float *logits;
    float largest, least, temperature;
    double total;
} distribution;

/* sample.c */
bool start_sampler(sampler *s, int64_t vocabulary);
void free_sampler(sampler *s);

/* NaN if there is one. */
float largest_of(const float *logits, int64_t count);

/* All of the logits, at a temperature of 1. */
distribution plain_distribution(const sampler *s, const float *logits, float largest);

/* The noise depends only on `key` and the token, so a draft model with the same key tends to agree. `from`
 * may be NULL. Gives -1 if the largest logit is not finite. */
int64_t draw_token(const sampler *s, const fr_request *r, const float *logits, uint64_t key,
                   distribution *from);

double log_probability_of(const distribution *d, int64_t token);

/* Likeliest first. If the vocabulary has fewer, the rest are -1. */
void find_likeliest(const sampler *s, const distribution *d, int64_t count, fr_token *likeliest);

/* penalties.c. All that a request does to the logits but for `choose`. Its answer begins at `first`. */
void adjust_logits(const sampler *s, const fr_request *r, fr_ints tokens, int64_t first, float *logits);
void keep_allowed(const sampler *s, const uint32_t *allowed, float *logits);

#endif
