/* Each filter is a threshold on the logits. The token is the winner of a race: each candidate runs for an
 * exponential time, divided by its weight. */
#include "sampler.h"

#include "mix.h"

#include <ferrule/vec.h>
#include <math.h>
#include <stdlib.h>

enum { CHUNK = 16 * FR_LANES };

bool start_sampler(sampler *s, int64_t vocabulary) {
    const size_t count = (size_t)fr_round_up(vocabulary, CHUNK);
    *s = (sampler){vocabulary, calloc(count, sizeof *s->weights), calloc(count, sizeof *s->copy),
                   calloc(count, sizeof *s->candidates), calloc(count, sizeof *s->counts)};
    if (s->weights && s->copy && s->candidates && s->counts) return true;
    free_sampler(s);
    return false;
}

void free_sampler(sampler *s) {
    free(s->weights), free(s->copy), free(s->candidates), free(s->counts);
    *s = (sampler){0};
}

/* The last one is a copy, filled up with -inf. */
static const float *chunk_at(const float *logits, int64_t first, int64_t count, float last[CHUNK]) {
    if (count - first >= CHUNK) return logits + first;
    for (int64_t i = 0; i < CHUNK; i++) last[i] = first + i < count ? logits[first + i] : -INFINITY;
    return last;
}

/* Also gives its first place. */
static float find_largest(const float *logits, int64_t count, int64_t *place) {
    float largest = -INFINITY, last[CHUNK];
    for (int64_t first = *place = 0; first < count; first += CHUNK) {
        const float *chunk = chunk_at(logits, first, count, last);
        fr_vi within = fr_vsplat_int(-1);
        FR_UNROLL
        for (int i = 0; i < CHUNK; i += FR_LANES) within &= fr_vload(chunk + i) <= largest;
        if (!fr_vany(~within)) continue;
        for (int i = 0; i < CHUNK; i++) {
            if (isnan(chunk[i])) return NAN;
            if (chunk[i] > largest) largest = chunk[i], *place = first + i;
        }
    }
    return largest;
}

float largest_of(const float *logits, int64_t count) { return find_largest(logits, count, &(int64_t){0}); }

/* Sets the sampler's weights, of which the largest is 1. */
static distribution weigh(const sampler *s, const float *logits, float largest, float temperature) {
    distribution d = {logits, largest, -INFINITY, temperature, 0};
    float last[CHUNK];
    for (int64_t first = 0; first < s->vocabulary; first += CHUNK) {
        const float *chunk = chunk_at(logits, first, s->vocabulary, last);
        fr_vf sum = {0};
        for (int i = 0; i < CHUNK; i += FR_LANES) {
            const fr_vf weights = fr_vexp_negative((fr_vload(chunk + i) - largest) / temperature);
            fr_vstore(s->weights + first + i, weights);
            sum += weights;
        }
        d.total += fr_vsum(sum);
    }
    return d;
}

distribution plain_distribution(const sampler *s, const float *logits, float largest) {
    return weigh(s, logits, largest, 1);
}

static int64_t gather_above(const sampler *s, const float *logits, float floor, double *mass) {
    int64_t count = 0;
    *mass = 0;
    for (int64_t first = 0; first < s->vocabulary; first += FR_LANES) {
        if (!fr_vany(fr_vload(s->weights + first) > floor)) continue;
        for (int64_t i = first; i < first + FR_LANES; i++) {
            if (!(s->weights[i] > floor)) continue;
            s->candidates[count++] = (candidate){logits[i], s->weights[i], (int32_t)i};
            *mass += s->weights[i];
        }
    }
    return count;
}

static void swap(candidate *a, candidate *b) {
    const candidate held = *a;
    *a = *b, *b = held;
}

/* Quickselect. Moves to the front the likeliest candidates whose number or weight reaches `needed`, with
 * those that tie, and counts them. */
static int64_t keep_likeliest(candidate *c, int64_t count, double needed, bool by_weight) {
    int64_t begin = 0, end = count;
    while (begin < end) {
        const float pivot = c[begin + (int64_t)(mix((uint64_t)begin, end) % (uint64_t)(end - begin))].logit;
        int64_t equal = begin, below = end;
        double above_sum = 0, equal_sum = 0;
        for (int64_t i = begin; i < below;) {
            const double term = by_weight ? c[i].weight : 1;
            if (c[i].logit > pivot)
                above_sum += term, swap(&c[i++], &c[equal++]);
            else if (c[i].logit < pivot)
                swap(&c[i], &c[--below]);
            else
                equal_sum += term, i++;
        }
        if (equal > begin && above_sum >= needed) {
            end = equal;
        } else {
            begin = below;
            if ((needed -= above_sum + equal_sum) <= 0) break;
        }
    }
    return begin;
}

static double mass_of(const candidate *c, int64_t count) {
    double mass = 0;
    for (int64_t i = 0; i < count; i++) mass += c[i].weight;
    return mass;
}

/* In transformers' order: top-k, top-p and then min-p. Few tokens have any weight to speak of, so it looks
 * among those first. */
static int64_t filter(const sampler *s, const fr_request *r, const distribution *d) {
    static const float floors[] = {1e-2f, 1e-4f, 1e-7f, 0};
    const bool has_k = r->top_k > 0 && r->top_k<s->vocabulary, has_p = r->top_p> 0 && r->top_p < 1;
    double mass;
    if (!has_k && !has_p) return gather_above(s, d->logits, nextafterf(r->min_p, 0), &mass);
    int64_t count, kept = 0;
    for (const float *floor = floors;; floor++) {
        count = gather_above(s, d->logits, *floor, &mass);
        if (*floor == 0 || (has_k ? count >= r->top_k : mass >= r->top_p * d->total)) break;
    }
    candidate *c = s->candidates;
    if (has_k) count = keep_likeliest(c, count, (double)r->top_k, false);
    if (has_p) count = keep_likeliest(c, count, r->top_p * (has_k ? mass_of(c, count) : d->total), true);
    for (int64_t i = 0; i < count; i++)
        if (c[i].weight >= r->min_p) c[kept++] = c[i];
    return kept;
}

static int64_t race(const candidate *c, int64_t count, uint64_t key) {
    double best = 0;
    int64_t winner = c->token;
    for (; count > 0; count--, c++) {
        const double uniform = ((double)(int64_t)(mix(key, c->token) >> 12) + 0.5) * 0x1p-52;
        if (c->weight <= best * uniform) continue; /* its time is longer still than `uniform` */
        const double speed = c->weight / -log1p(-uniform);
        if (speed > best) best = speed, winner = c->token;
    }
    return winner;
}

int64_t draw_token(const sampler *s, const fr_request *r, const float *logits, uint64_t key,
                   distribution *from) {
    int64_t token;
    const float largest = find_largest(logits, s->vocabulary, &token);
    if (!isfinite(largest)) return -1;
    if (r->temperature == 0) {
        if (from) *from = plain_distribution(s, logits, largest);
        return token;
    }
    distribution d = weigh(s, logits, largest, r->temperature);
    const int64_t count = filter(s, r, &d);
    if (from) {
        d.total = mass_of(s->candidates, count), d.least = largest;
        for (int64_t i = 0; i < count; i++) d.least = fminf(d.least, s->candidates[i].logit);
        *from = d;
    }
    return race(s->candidates, count, key);
}

double log_probability_of(const distribution *d, int64_t token) {
    const double logit = d->logits[token];
    return logit < d->least ? -INFINITY : (logit - d->largest) / d->temperature - log(d->total);
}

void find_likeliest(const sampler *s, const distribution *d, int64_t count, fr_token *likeliest) {
    const float *logits = d->logits;
    int64_t found = 0;
    for (int64_t token = 0; count > 0 && token < s->vocabulary; token++) {
        if (found == count && logits[token] <= logits[likeliest[count - 1].token]) continue;
        int64_t i = found < count ? found++ : count - 1;
        for (; i > 0 && logits[token] > logits[likeliest[i - 1].token]; i--) likeliest[i] = likeliest[i - 1];
        likeliest[i].token = token;
    }
    for (int64_t i = 0; i < count; i++)
        likeliest[i] = i < found
                           ? (fr_token){likeliest[i].token, log_probability_of(d, likeliest[i].token), 0}
                           : (fr_token){-1, -INFINITY, 0};
}
