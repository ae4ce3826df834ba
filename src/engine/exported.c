/* An exported model as a decoder. Its function "paged_step" takes a whole batch. A model that has none runs
 * "step" on a session for each sequence. */
#include "../program/folder.h"

#include <ferrule/engine.h>
#include <stdlib.h>
#include <string.h>

enum { SLOTS = 8, PAGES_FOR_A_STATE = 8, LEAST_STATES = 4, MOST_STATES = 68 };

/* The weight that has this name. A model with no pages has a `page_size` of 0. Only a hybrid has the last. */
#define FACTS_NAME "ferrule.decoder"
typedef struct facts {
    int64_t vocabulary, context, page_size, window, state_bytes;
} facts;

typedef struct exported {
    fr_decoder decoder;
    const fr_model *model;
    fr_session *sessions[SLOTS];
} exported;

static fr_status run(fr_batch *b, int64_t slot, const char *function, const fr_named_tensor *arguments,
                     int64_t count, int64_t rows, float **logits) {
    const exported *self = b->data;
    fr_results results;
    FR_TRY(fr_session_run(b->ctx, self->sessions[slot], function, arguments, count, &results));
    NEED(b->ctx,
         results.size == 1 && results.data->tensor.dtype == FR_FLOAT32 &&
             fr_numel(&results.data->tensor) == rows * self->decoder.vocabulary,
         "its step gives no logits for its vocabulary");
    *logits = results.data->tensor.data;
    return FR_OK;
}

static fr_status step_pages(fr_batch *b) {
    fr_named_tensor arguments[FR_BATCH_ARGUMENTS];
    int64_t sizes[FR_BATCH_ARGUMENTS][2];
    fr_batch_arguments(b, arguments, sizes);
    const int64_t unused = ((const exported *)b->data)->decoder.states ? 1 : 3;
    return run(b, 0, "paged_step", arguments, FR_BATCH_ARGUMENTS - unused, b->wanted_count, &b->logits);
}

static fr_status step_sessions(fr_batch *b) {
    exported *self = b->data;
    const int64_t vocabulary = self->decoder.vocabulary;
    if (!(b->logits = fr_scratch(b->ctx, b->sequence_count * vocabulary, sizeof *b->logits))) return FR_ERROR;
    for (int64_t i = 0, first = 0; i < b->sequence_count; first = b->wanted[i++] + 1) {
        fr_session **session = &self->sessions[b->slots[i]];
        if (!*session && !(*session = fr_session_new(b->ctx, self->model))) return FR_ERROR;
        FR_TRY(fr_session_roll_back(b->ctx, *session, b->positions[first]));
        const int64_t sizes[] = {1, b->wanted[i] + 1 - first};
        const fr_named_tensor tokens = {
            "input_ids", {.data = (void *)(b->tokens + first), .dtype = FR_INT64, .rank = 2, .sizes = sizes}};
        float *logits = b->logits;
        FR_TRY(run(b, b->slots[i], "step", &tokens, 1, 1, &logits));
        memcpy(b->logits + i * vocabulary, logits, (size_t)vocabulary * sizeof *logits);
    }
    return FR_OK;
}

static fr_status read_facts(fr_context *ctx, const fr_model *model, facts *f) {
    const fr_image *image = model->image;
    for (int64_t i = 0; i < image->counts[TABLE_weights]; i++) {
        if (strcmp(text_at(image, image->weights[i].name), FACTS_NAME) != 0) continue;
        const size_t bytes = (size_t)image->weights[i].bytes;
        NEED(ctx, bytes == sizeof *f || bytes == offsetof(facts, state_bytes),
             "its decoder is not described");
        memcpy(f, model->weights[i], bytes);
        NEED(ctx, f->vocabulary > 0 && f->vocabulary <= INT32_MAX && f->page_size >= 0,
             "its decoder has no size");
        return FR_OK;
    }
    return fr_fail(ctx, "the model cannot generate, since it was not exported as a decoder");
}

fr_decoder *fr_decoder_new(fr_context *ctx, const fr_model *model, int64_t cache_tokens) {
    facts f = {0};
    if (read_facts(ctx, model, &f) != FR_OK) return NULL;
    if (cache_tokens <= 0 || cache_tokens > INT32_MAX) {
        fr_fail(ctx, "a KV cache must hold 1 to %d tokens, got %lld", INT32_MAX, (long long)cache_tokens);
        return NULL;
    }
    exported *self = calloc(1, sizeof *self);
    if (!self) {
        fr_fail(ctx, "out of memory for a decoder");
        return NULL;
    }
    fr_decoder *d = &self->decoder;
    *d = (fr_decoder){step_sessions, self, f.vocabulary, f.context, .slots = SLOTS};
    self->model = model;
    if (!f.page_size) return d;
    *d = (fr_decoder){step_pages,        self,        f.vocabulary,
                      f.context,         f.page_size, (cache_tokens - 1) / f.page_size + 1,
                      .window = f.window};
    if (f.state_bytes) d->states = fr_min(LEAST_STATES + d->page_count / PAGES_FOR_A_STATE, MOST_STATES);
    if ((self->sessions[0] = fr_session_new(ctx, model))) {
        set_pools(self->sessions[0], fr_max(d->page_count, LEAST_STATES + 1), d->states);
        return d;
    }
    free(self);
    return NULL;
}

void fr_decoder_free(fr_decoder *decoder) {
    if (!decoder) return;
    exported *self = decoder->data;
    for (int i = 0; i < SLOTS; i++) fr_session_free(self->sessions[i]);
    free(self);
}
