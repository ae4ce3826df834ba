/* A request is checked, and each of its answers gets a copy. */
#include "engine.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOST_TOKENS (INT64_C(1) << 40)

static fr_status check_count(fr_context *ctx, const char *name, int64_t value, int64_t least, int64_t most) {
    if (value >= least && value <= most) return FR_OK;
    return fr_fail(ctx, "%s must be from %lld to %lld, got %lld", name, (long long)least, (long long)most,
                   (long long)value);
}

static fr_status check_number(fr_context *ctx, const char *name, float value, float least, float most) {
    if (value >= least && value <= most) return FR_OK;
    return fr_fail(ctx, "%s must be from %g to %g, got %g", name, least, most, value);
}

static fr_status check_list(fr_context *ctx, const char *name, const void *data, int64_t size) {
    if (size >= 0 && size <= INT32_MAX && (data || !size)) return FR_OK;
    return fr_fail(ctx, "%s must be a list, got %lld items at %p", name, (long long)size, data);
}

static fr_status check_prompt(fr_context *ctx, const fr_decoder *d, const fr_request *r) {
    const long long length = r->prompt.size, room = d->page_count * d->page_size;
    FR_TRY(check_list(ctx, "the prompt", r->prompt.data, length));
    if (length == 0) return fr_fail(ctx, "a prompt must have one or more tokens");
    if (d->context && length + (r->max_new_tokens > 0) > d->context)
        return fr_fail(ctx, "a prompt must be shorter than the model's context of %lld tokens, got %lld",
                       (long long)d->context, length);
    if (d->page_size && !d->window && !r->pages.size && length > room)
        return fr_fail(ctx, "the prompt has %lld tokens, but the KV cache holds at most %lld", length, room);
    for (int64_t i = 0; i < length; i++)
        FR_TRY(check_count(ctx, "a token", r->prompt.data[i], 0, d->vocabulary - 1));
    return FR_OK;
}

static fr_status check_sampling(fr_context *ctx, const fr_decoder *d, const fr_request *r) {
    FR_TRY(check_number(ctx, "temperature", r->temperature, 0, 1e6f));
    FR_TRY(check_number(ctx, "top_p", r->top_p, 0, 1));
    FR_TRY(check_number(ctx, "min_p", r->min_p, 0, 1));
    FR_TRY(check_count(ctx, "top_k", r->top_k, 0, INT64_MAX));
    FR_TRY(check_number(ctx, "repetition_penalty", r->repetition_penalty, 0, 1e6f));
    FR_TRY(check_number(ctx, "frequency_penalty", r->frequency_penalty, -1e6f, 1e6f));
    FR_TRY(check_number(ctx, "presence_penalty", r->presence_penalty, -1e6f, 1e6f));
    FR_TRY(check_count(ctx, "no_repeat_ngram_size", r->no_repeat_ngram_size, 0, 1000));
    FR_TRY(check_list(ctx, "stop_tokens", r->stop_tokens.data, r->stop_tokens.size));
    FR_TRY(check_list(ctx, "not_first", r->not_first.data, r->not_first.size));
    FR_TRY(check_list(ctx, "biases", r->biases, r->bias_count));
    for (int64_t i = 0; i < r->bias_count; i++) {
        FR_TRY(check_count(ctx, "a bias's token", r->biases[i].token, 0, d->vocabulary - 1));
        FR_TRY(check_number(ctx, "a bias", r->biases[i].value, -INFINITY, 1e30f));
    }
    FR_TRY(check_count(ctx, "scores", r->scores, FR_NO_SCORES, FR_DRAWN_SCORES));
    return check_count(ctx, "alternatives", r->alternatives, 0, r->scores ? FR_MOST_ALTERNATIVES : 0);
}

static int64_t end_of(const fr_decoder *d, const fr_request *r) {
    return fr_min(r->prompt.size + fr_min(r->max_new_tokens, MOST_TOKENS),
                  d->context ? d->context : INT64_MAX);
}

static fr_status check_own_pages(fr_context *ctx, const fr_decoder *d, const fr_request *r) {
    FR_TRY(check_list(ctx, "pages", r->pages.data, r->pages.size));
    FR_TRY(check_count(ctx, "answered", r->answered, 0, r->prompt.size - 1));
    FR_TRY(check_count(ctx, "held", r->held, 0, r->pages.size && !r->scores_prompt ? r->prompt.size - 1 : 0));
    if (!r->pages.size) return FR_OK;
    if (!d->page_size || r->answers > 1)
        return fr_fail(ctx, "a request with pages of its own needs one answer, and a model with pages");
    if (d->states && r->held) FR_TRY(check_count(ctx, "state", r->state, d->states, INT32_MAX));
    const int64_t positions = fr_max(end_of(d, r) - 1, r->prompt.size);
    return check_count(ctx, "the number of pages", r->pages.size, fr_ceil_div(positions, d->page_size),
                       INT32_MAX);
}

fr_status check_request(fr_context *ctx, const fr_engine *e, const fr_request *r) {
    FR_TRY(check_count(ctx, "max_new_tokens", r->max_new_tokens, 0, INT64_MAX));
    FR_TRY(check_count(ctx, "min_new_tokens", r->min_new_tokens, 0, INT64_MAX));
    FR_TRY(check_count(ctx, "the number of answers", r->answers, 0, FR_MOST_ANSWERS));
    FR_TRY(check_prompt(ctx, &e->decoder, r));
    FR_TRY(check_sampling(ctx, &e->decoder, r));
    return check_own_pages(ctx, &e->decoder, r);
}

bool grow(void *list, int64_t *capacity, int64_t needed, size_t size) {
    if (*capacity && needed <= *capacity) return true;
    void *items;
    memcpy(&items, list, sizeof items);
    const int64_t wanted = fr_max(needed, *capacity + *capacity / 2 + 1);
    if (!(items = realloc(items, (size_t)wanted * size))) return false;
    memcpy(list, &items, sizeof items);
    *capacity = wanted;
    return true;
}

static const void *append(char **next, const void *items, size_t bytes) {
    char *copy = *next;
    if (bytes) memcpy(copy, items, bytes);
    *next += bytes;
    return copy;
}

static size_t bytes_of(fr_ints list) { return (size_t)list.size * sizeof *list.data; }

sequence *new_sequence(const fr_engine *e, const fr_request *r, int64_t answer) {
    const size_t biases = (size_t)r->bias_count * sizeof *r->biases,
                 mask = r->allowed ? (size_t)fr_ceil_div(e->decoder.vocabulary, 32) * sizeof *r->allowed : 0;
    sequence *s = calloc(1, sizeof *s + bytes_of(r->stop_tokens) + bytes_of(r->not_first) + biases + mask);
    if (!s) return NULL;
    if (!grow(&s->tokens, &s->capacity, r->prompt.size, sizeof *s->tokens) ||
        !grow(&s->table, &s->table_capacity, r->pages.size, sizeof *s->table)) {
        free_sequence(s);
        return NULL;
    }
    memcpy(s->tokens, r->prompt.data, bytes_of(r->prompt));
    if (r->pages.size) memcpy(s->table, r->pages.data, bytes_of(r->pages));
    fr_request *own = &s->request;
    char *next = (char *)(s + 1);
    *own = *r;
    own->prompt.data = own->pages.data = NULL;
    own->stop_tokens.data = append(&next, r->stop_tokens.data, bytes_of(r->stop_tokens));
    own->not_first.data = append(&next, r->not_first.data, bytes_of(r->not_first));
    own->biases = append(&next, r->biases, biases);
    own->allowed = mask ? append(&next, r->allowed, mask) : NULL;
    s->answer = answer, s->length = r->prompt.size, s->prompt_length = s->length - r->answered;
    s->end = end_of(&e->decoder, r), s->reported = r->scores_prompt ? 1 : s->length;
    s->held = r->held, s->last_state = NO_PAGE, s->page_count = r->pages.size;
    if (s->reported >= s->end) s->finish = FR_OUT_OF_TOKENS;
    return s;
}

void free_sequence(sequence *s) {
    if (s) free(s->tokens), free(s->table), free(s->news), free(s);
}

void fail_sequence(sequence *s, const char *format, ...) {
    va_list values;
    va_start(values, format);
    (void)vsnprintf(s->error, sizeof s->error, format, values);
    va_end(values);
    s->finish = FR_FAILED;
}
