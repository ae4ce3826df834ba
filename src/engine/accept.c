/* Chooses each token as if there were no drafts. A draft that equals it has computed the next row's logits.
 */
#include "engine.h"

#include "mix.h"

#include <math.h>
#include <string.h>

uint64_t noise_key(const sequence *s, int64_t position) {
    return mix(mix(mix(s->request.seed, 0), s->answer), position);
}

static void report(const sampler *with, sequence *s, int64_t token, const distribution *from) {
    const int64_t alternatives = s->request.alternatives;
    fr_token *news = s->news + s->news_count++ * (1 + alternatives);
    *news = (fr_token){token, from ? log_probability_of(from, token) : 0, now()};
    if (from) find_likeliest(with, from, alternatives, news + 1);
    s->reported++;
}

static bool is_finite(sequence *s, float largest) {
    if (isfinite(largest)) return true;
    s->publishes = false;
    fail_sequence(s, "the model's logits are not finite after %lld tokens", (long long)s->reported);
    return false;
}

static bool stops_at(const fr_request *r, int64_t token) {
    for (int64_t i = 0; i < r->stop_tokens.size; i++)
        if (r->stop_tokens.data[i] == token) return true;
    return false;
}

static bool ask_request(fr_context *ctx, const sampler *with, sequence *s, fr_choice *choice) {
    fr_context_storage storage;
    choice->ctx = fr_context_init(&storage, fr_host_of(ctx));
    if (s->request.choose(choice) != FR_OK)
        fail_sequence(s, "%s",
                      *fr_error(choice->ctx) ? fr_error(choice->ctx) : "the request's choice failed");
    else if (choice->token < -1 || choice->token >= with->vocabulary)
        fail_sequence(s, "the request chose the token %lld, of %lld", (long long)choice->token,
                      (long long)with->vocabulary);
    fr_context_clear(choice->ctx);
    return !s->finish;
}

static void choose_token(fr_context *ctx, const sampler *with, sequence *s, float *logits,
                         float own_largest) {
    const fr_request *r = &s->request;
    fr_choice choice = {.data = r->data,
                        .answer = s->answer,
                        .tokens = {s->tokens, s->length},
                        .logits = logits,
                        .token = -1};
    distribution from;
    if (r->scores == FR_MODEL_SCORES)
        from = plain_distribution(with, memcpy(with->copy, logits, (size_t)with->vocabulary * sizeof *logits),
                                  own_largest);
    adjust_logits(with, r, choice.tokens, s->prompt_length, logits);
    if (r->choose && !ask_request(ctx, with, s, &choice)) return;
    if (choice.allowed) keep_allowed(with, choice.allowed, logits);
    if (choice.token < 0 || r->scores == FR_DRAWN_SCORES) {
        const int64_t drawn =
            draw_token(with, r, logits, noise_key(s, s->length), r->scores == FR_DRAWN_SCORES ? &from : NULL);
        if (drawn < 0) {
            fail_sequence(
                s, "after %lld tokens the request leaves no token to choose, or a logit that is not finite",
                (long long)s->length);
            return;
        }
        if (choice.token < 0) choice.token = drawn;
    }
    report(with, s, choice.token, r->scores ? &from : NULL);
    s->tokens[s->length++] = choice.token;
    if (choice.stops || stops_at(r, choice.token)) s->finish = FR_STOPPED;
}

static void accept_span(fr_context *ctx, const sampler *with, const span *rows) {
    sequence *s = rows->of;
    const int64_t end = rows->first + rows->count, before = s->length;
    float *logits = rows->logits;
    s->held = end - s->drafts;
    for (int64_t next = end - rows->wanted + 1; next <= end && !s->finish;
         next++, logits += with->vocabulary) {
        const float largest = largest_of(logits, with->vocabulary);
        if (next < s->reported) {
            /* A row that is not finite spoils the earlier ones of its chunk, which others must not get. */
            s->publishes &= isfinite(largest) != 0;
        } else if (!is_finite(s, largest)) {
            return;
        } else if (next < s->length) {
            const distribution from = plain_distribution(with, logits, largest);
            report(with, s, s->tokens[next], &from);
        } else {
            const int64_t draft = next < end ? s->tokens[next] : -1;
            choose_token(ctx, with, s, logits, largest);
            if (s->length == next) return;
            learn_guesses(s, next - before, s->tokens[next]);
            s->held = next;
            if (s->tokens[next] != draft) break;
        }
    }
    if (!s->finish && s->reported == s->end) s->finish = FR_OUT_OF_TOKENS;
}

typedef struct job {
    fr_engine *engine;
    const span *spans;
} job;

static void accept_one(void *data, int64_t index, int64_t end, int worker) {
    (void)end;
    const job *j = data;
    if (!j->spans[index].of->request.choose)
        accept_span(NULL, &j->engine->samplers[worker], &j->spans[index]);
}

void accept_spans(fr_context *ctx, fr_engine *e, const span *spans, int64_t count) {
    const int wanted = (int)fr_min(fr_min(count, fr_threads(ctx)), MOST_SAMPLERS);
    while (e->sampler_count < wanted && start_sampler(&e->samplers[e->sampler_count], e->decoder.vocabulary))
        e->sampler_count++;
    fr_parallel_queue(ctx, count, (int)fr_min(wanted, e->sampler_count), accept_one, &(job){e, spans});
    for (const span *rows = spans; rows < spans + count; rows++) {
        sequence *s = rows->of;
        if (s->request.choose) accept_span(ctx, e->samplers, rows); /* on the caller's thread */
        e->counts.rows += rows->count, e->counts.drafted += s->drafts;
        e->counts.accepted += s->held - (rows->first + rows->count - s->drafts);
        publish_and_slide(e, s);
    }
}
