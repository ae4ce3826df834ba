/* Lays spans out as a decoder's batch. */
#include "engine.h"

#include <string.h>

/* A program that was traced on tables of two pages serves any width. */
enum { LEAST_TABLE_WIDTH = 2 };

static bool fill_tables(fr_engine *e, const span *spans, fr_batch *b) {
    b->table_width = LEAST_TABLE_WIDTH;
    for (int64_t i = 0; i < b->sequence_count; i++)
        b->table_width = fr_max(b->table_width, spans[i].of->page_count);
    const int64_t size = b->sequence_count * b->table_width;
    if (!grow(&e->tables, &e->tables_capacity, size, sizeof *e->tables)) return false;
    b->tables = memset(e->tables, 0, (size_t)size * sizeof *e->tables);
    for (int64_t i = 0; i < b->sequence_count; i++) {
        const sequence *s = spans[i].of;
        for (int64_t j = s->first_page; j < s->page_count; j++)
            e->tables[i * b->table_width + j] = s->table[j];
    }
    return true;
}

static void fill_columns(const fr_engine *e, bool is_draft, const span *spans, fr_batch *b) {
    const int64_t most = e->options.step_tokens;
    int64_t *tokens = e->columns, *positions = tokens + most, *sequences = positions + most,
            *adapters = sequences + most, *wanted = adapters + most, *prompt_lengths = wanted + most,
            *slots = prompt_lengths + most, *sources = slots + most, *targets = sources + most;
    for (int64_t i = 0; i < b->sequence_count; i++) {
        const sequence *s = spans[i].of;
        const int64_t end = spans[i].first + spans[i].count;
        const history *h = is_draft ? &s->draft_history : &s->history;
        prompt_lengths[i] = s->prompt_length, slots[i] = s->slot,
        sources[i] = state_within(h, spans[i].first);
        for (int64_t at = spans[i].first; at < end; at++, b->rows++) {
            tokens[b->rows] = s->tokens[at], positions[b->rows] = at;
            sequences[b->rows] = i, adapters[b->rows] = s->request.adapter,
            targets[b->rows] = state_at(h, at + 1);
            if (at >= end - spans[i].wanted) wanted[b->wanted_count++] = b->rows;
        }
    }
    b->tokens = tokens, b->positions = positions, b->sequences = sequences, b->adapters = adapters;
    b->wanted = wanted, b->prompt_lengths = prompt_lengths, b->slots = slots;
    b->sources = sources, b->targets = targets;
}

fr_status run_spans(fr_context *ctx, fr_engine *e, const fr_decoder *decoder, span *spans, int64_t count) {
    fr_batch b = {.ctx = ctx, .data = decoder->data, .sequence_count = count};
    if (!fill_tables(e, spans, &b)) return fr_fail(ctx, "out of memory for a batch");
    fill_columns(e, decoder == &e->draft, spans, &b);
    if (decoder->step(&b) != FR_OK || !b.logits)
        return *fr_error(ctx) ? FR_ERROR : fr_fail(ctx, "the model's step gave no logits");
    for (int64_t i = 0; i < count; b.logits += spans[i++].wanted * decoder->vocabulary)
        spans[i].logits = b.logits;
    return FR_OK;
}
