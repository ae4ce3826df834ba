#include "engine.h"

#include <stdlib.h>

enum { STEP_TOKENS = 512, STEP_REQUESTS = 64, MOST_STEP_TOKENS = 1 << 20, MOST_PAGES = 1 << 24 };
static const double LONGEST_RUN = 0.05;

static fr_status check_decoder(fr_context *ctx, const fr_decoder *d) {
    const bool has_pages = d && d->page_size > 0 && d->page_count >= 0 && d->page_count <= MOST_PAGES &&
                           d->page_size <= (INT64_C(1) << 40) / fr_max(d->page_count, 1);
    if (!d || !d->step || d->vocabulary <= 0 || d->vocabulary > INT32_MAX || d->context < 0 ||
        d->window < 0 || d->slots < 0 || (d->slots ? d->page_size || d->page_count : !has_pages))
        return fr_fail(ctx, "a decoder must have a step, a vocabulary, and either slots or up to %d pages",
                       MOST_PAGES);
    if (d->states && (d->slots || d->states < 2 || d->states > MOST_PAGES))
        return fr_fail(ctx, "a decoder with states must have pages, and 2 to %d states, got %lld", MOST_PAGES,
                       (long long)d->states);
    return FR_OK;
}

static fr_status check_options(fr_context *ctx, const fr_decoder *d, const fr_engine_options *o) {
    FR_TRY(check_decoder(ctx, d));
    if (o->step_tokens < 0 || o->step_tokens > MOST_STEP_TOKENS || o->step_requests < 0)
        return fr_fail(ctx, "a step must have 1 to %d tokens and 1 or more requests, got %lld and %lld",
                       MOST_STEP_TOKENS, (long long)o->step_tokens, (long long)o->step_requests);
    if (!o->draft) return FR_OK;
    FR_TRY(check_decoder(ctx, o->draft));
    if (o->draft->vocabulary != d->vocabulary)
        return fr_fail(ctx, "a draft model must have the model's vocabulary of %lld tokens, got %lld",
                       (long long)d->vocabulary, (long long)o->draft->vocabulary);
    if (d->slots || o->draft->slots)
        return fr_fail(ctx, "drafts need models with pages, and the %s has none",
                       d->slots ? "model" : "draft model");
    if (o->draft->page_size != d->page_size || o->draft->page_count < d->page_count)
        return fr_fail(ctx, "a draft model must have the model's %lld pages of %lld tokens, got %lld of %lld",
                       (long long)d->page_count, (long long)d->page_size, (long long)o->draft->page_count,
                       (long long)o->draft->page_size);
    return FR_OK;
}

static bool start_engine(fr_engine *e, const fr_decoder *decoder, fr_engine_options o) {
    if (!o.step_tokens) o.step_tokens = STEP_TOKENS;
    o.step_requests = fr_min(o.step_requests ? o.step_requests : STEP_REQUESTS, o.step_tokens);
    if (decoder->slots) o.step_requests = fr_min(o.step_requests, decoder->slots);
    if (decoder->states) o.step_requests = fr_min(o.step_requests, decoder->states / 2);
    if (o.draft && !o.no_drafts) e->draft = *o.draft;
    e->decoder = *decoder, e->options = o, e->costs = usual_costs();
    e->waiting_end = &e->waiting, e->ready_end = &e->ready;
    e->slot_is_taken = calloc((size_t)o.step_requests, sizeof *e->slot_is_taken);
    e->running = calloc((size_t)o.step_requests, sizeof(sequence *));
    e->spans = calloc((size_t)o.step_requests, sizeof *e->spans);
    e->columns = calloc((size_t)o.step_tokens * BATCH_COLUMNS, sizeof *e->columns);
    e->sampler_count = start_sampler(e->samplers, decoder->vocabulary);
    return start_pages(&e->pages, decoder->page_count, decoder->page_size) &&
           start_pages(&e->states, decoder->states, 0) && start_pages(&e->draft_states, e->draft.states, 0) &&
           e->slot_is_taken && e->running && e->spans && e->columns && e->sampler_count;
}

fr_engine *fr_engine_new(fr_context *ctx, const fr_decoder *decoder, const fr_engine_options *options) {
    const fr_engine_options chosen = options ? *options : (fr_engine_options){0};
    if (check_options(ctx, decoder, &chosen) != FR_OK) return NULL;
    fr_engine *e = calloc(1, sizeof *e);
    if (e && start_engine(e, decoder, chosen)) return e;
    fr_engine_free(e);
    fr_fail(ctx, "out of memory for an engine");
    return NULL;
}

static void cancel_where(fr_engine *e, const int64_t *id, int64_t answer) {
    for (int64_t i = 0; i < e->running_count; i++) {
        sequence *s = e->running[i];
        if ((!id || s->request.id == *id) && (answer < 0 || s->answer == answer)) s->finish = FR_CANCELLED;
    }
    collect(e);
    for (e->waiting_end = &e->waiting; *e->waiting_end;) {
        sequence *s = *e->waiting_end;
        if ((!id || s->request.id == *id) && (answer < 0 || s->answer == answer)) {
            *e->waiting_end = s->next_waiting;
            s->finish = FR_CANCELLED, e->counts.waiting--;
            announce(e, s);
        } else {
            e->waiting_end = &s->next_waiting;
        }
    }
}

void fr_engine_cancel(fr_engine *e, int64_t id, int64_t answer) { cancel_where(e, &id, answer); }

void fr_engine_free(fr_engine *e) {
    if (!e) return;
    cancel_where(e, NULL, -1);
    for (fr_output output; fr_engine_next(e, &output);) continue;
    for (int i = 0; i < e->sampler_count; i++) free_sampler(&e->samplers[i]);
    free_pages(&e->pages), free_pages(&e->states), free_pages(&e->draft_states);
    free(e->slot_is_taken), free(e->running), free(e->spans), free(e->columns), free(e->tables), free(e);
}

fr_status fr_engine_add(fr_context *ctx, fr_engine *e, const fr_request *request) {
    FR_TRY(check_request(ctx, e, request));
    sequence *made[FR_MOST_ANSWERS];
    const int64_t count = fr_max(request->answers, 1);
    for (int64_t i = 0; i < count; i++) {
        if ((made[i] = new_sequence(e, request, i))) continue;
        while (i > 0) free_sequence(made[--i]);
        return fr_fail(ctx, "out of memory for a request");
    }
    for (int64_t i = 0; i < count; i++) {
        made[i]->arrival = e->arrivals++;
        if (made[i]->finish) {
            announce(e, made[i]);
        } else {
            *e->waiting_end = made[i], e->waiting_end = &made[i]->next_waiting;
            e->counts.waiting++;
        }
    }
    return FR_OK;
}

bool fr_engine_next(fr_engine *e, fr_output *output) {
    free_sequence(e->delivered);
    sequence *s = e->ready;
    e->delivered = s && s->finish ? s : NULL;
    if (!s) return false;
    if (!(e->ready = s->next_ready)) e->ready_end = &e->ready;
    *output = (fr_output){s->request.id, s->answer,     s->news,   s->news_count,
                          s->shared,     s->last_state, s->finish, s->error};
    s->is_ready = false, s->news_count = 0;
    return true;
}

/* A chunk's last row is always wanted, to see that it is finite. */
static span span_of(sequence *s) {
    const int64_t count = s->rows + s->drafts;
    return (span){s, s->held, count, fr_max(s->held + count - (s->reported - 1), 1), NULL};
}

/* So that a sequence that makes the model fail takes no other with it. */
static fr_status run_apart(fr_context *ctx, fr_engine *e, int64_t count) {
    for (span *own = e->spans; own < e->spans + count; own++) {
        fr_context_clear(ctx);
        own->of->drafts = own->of->guesses = 0;
        *own = span_of(own->of);
        if (run_spans(ctx, e, &e->decoder, own, 1) == FR_OK)
            accept_spans(ctx, e, own, 1);
        else if (is_interrupted(ctx))
            return FR_ERROR;
        else
            fail_sequence(own->of, "%s", fr_error(ctx));
    }
    return FR_OK;
}

static fr_status step(fr_context *ctx, fr_engine *e) {
    schedule(e);
    FR_TRY(add_drafts(ctx, e));
    int64_t count = 0, rows = 0;
    bool only_decodes = !e->options.lockstep;
    for (int64_t i = 0; i < e->running_count; i++) {
        sequence *s = e->running[i];
        if (s->rows) e->spans[count++] = span_of(s);
        rows += s->rows + s->drafts, only_decodes &= is_decoding(s);
    }
    if (!count) return FR_OK;
    const double start = now();
    e->counts.steps++;
    if (run_spans(ctx, e, &e->decoder, e->spans, count) != FR_OK)
        return is_interrupted(ctx) ? FR_ERROR : run_apart(ctx, e, count);
    if (only_decodes) learn_step(&e->costs, rows, count, now() - start);
    accept_spans(ctx, e, e->spans, count);
    return FR_OK;
}

fr_status fr_engine_run(fr_context *ctx, fr_engine *e) {
    fr_context_storage storage;
    fr_context *own = fr_context_init(&storage, fr_host_of(ctx));
    fr_status status = FR_OK;
    for (const double start = now(); e->running_count || e->waiting;) {
        if ((status = step(own, e)) != FR_OK) {
            fr_fail(ctx, "%s", fr_error(own));
            fr_classify(ctx, FR_FAILURE_HOST, NULL);
        }
        for (int64_t i = 0; i < e->running_count; i++) settle_states(e, e->running[i]);
        fr_context_clear(own);
        collect(e);
        if (status != FR_OK || e->ready || e->options.lockstep || atomic_exchange(&e->woken, false) ||
            now() - start >= LONGEST_RUN)
            break;
    }
    return status;
}

void fr_engine_wake(fr_engine *e) { atomic_store(&e->woken, true); }

void fr_engine_forget_prefixes(fr_engine *e) {
    unpublish_pages(&e->pages), unpublish_pages(&e->states);
    for (int64_t i = 0; i < e->running_count; i++) e->running[i]->publishes = false;
}

fr_engine_counts fr_engine_count(const fr_engine *e) {
    fr_engine_counts counts = e->counts;
    counts.running = e->running_count, counts.free_pages = e->pages.unused;
    return counts;
}
