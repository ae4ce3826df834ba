#include "made_up_model.h"

#include "support.h"

#include <math.h>

static const uint64_t SPOILED = 0;

static uint64_t hash(uint64_t a, uint64_t b) {
    a = (a ^ b * 0x2545F4914F6CDD1D) * 0xD1342543DE82EF95;
    return (a ^ a >> 29) | 1;
}

static uint64_t attend(uint64_t sum, uint64_t row) {
    return sum == SPOILED || row == SPOILED ? SPOILED : hash(sum, row);
}

static uint64_t first_sum(const made_up_model *m, int64_t token, int64_t position, int64_t prompt_length,
                          int64_t adapter) {
    const uint64_t own = hash(hash(hash(m->weights, (uint64_t)token), (uint64_t)position), (uint64_t)adapter);
    return token == NAN_TOKEN ? SPOILED : hash(own, position < prompt_length);
}

static int64_t first_attended(const made_up_model *m, int64_t position) {
    return m->decoder.window ? fr_max(position - m->decoder.window + 1, 0) : 0;
}

static void fill_logits(uint64_t row, int64_t token, float *logits) {
    for (int t = 0; t < VOCABULARY; t++)
        logits[t] = row == SPOILED ? NAN : (float)(hash(row, (uint64_t)t) >> 40) * 0x1p-23f;
    logits[(token * 5 + 3) % NAN_TOKEN] += 1.8f;
    logits[FAILING_TOKEN] = logits[NAN_TOKEN] = -INFINITY;
}

void plain_logits(const made_up_model *m, fr_ints tokens, int64_t prompt_length, int64_t adapter,
                  float *logits) {
    uint64_t rows[MOST_ROWS], last = SPOILED;
    for (int64_t at = 0; at < tokens.size; at++) {
        uint64_t sum = first_sum(m, tokens.data[at], at, prompt_length, adapter);
        for (int64_t j = first_attended(m, at); m->decoder.page_size && j < at; j++)
            sum = attend(sum, rows[j]);
        last = rows[at] = (m->decoder.slots || m->decoder.states) && at ? attend(sum, last) : sum;
    }
    fill_logits(last, tokens.data[tokens.size - 1], logits);
}

static uint64_t *row_at(made_up_model *m, const fr_batch *b, int64_t sequence, int64_t position) {
    const int64_t size = m->decoder.page_size;
    EXPECT(position / size < b->table_width);
    return &m->rows[b->tables[sequence * b->table_width + position / size] * size + position % size];
}

static uint64_t run_row(made_up_model *m, const fr_batch *b, int64_t i) {
    const int64_t sequence = b->sequences[i], at = b->positions[i], slot = b->slots[sequence];
    uint64_t sum = first_sum(m, b->tokens[i], at, b->prompt_lengths[sequence], b->adapters[i]);
    for (int64_t j = first_attended(m, at); m->decoder.page_size && j < at; j++)
        sum = attend(sum, *row_at(m, b, sequence, j));
    if (m->decoder.slots) {
        EXPECT(at == 0 || m->state_lengths[slot] == at);
        sum = m->states[slot] = at ? attend(sum, m->states[slot]) : sum;
        m->state_lengths[slot] = at + 1;
    }
    if (m->decoder.states) {
        const int64_t source = b->sources[sequence], target = b->targets[i];
        if (i == 0 || b->sequences[i - 1] != sequence) m->latest = source < 0 ? 1 : m->states[source];
        sum = m->latest = at ? attend(sum, m->latest) : sum;
        for (int64_t j = 0; target >= 0 && j < b->sequence_count; j++) EXPECT(b->sources[j] != target);
        if (target >= 0) m->states[target] = sum;
    }
    if (m->decoder.page_size) *row_at(m, b, sequence, at) = sum;
    /* As in attention over a chunk, where a weight of 0 meets the NaN. */
    for (int64_t j = i - 1; m->decoder.page_size && sum == SPOILED && j >= 0 && b->sequences[j] == sequence &&
                            at < b->prompt_lengths[sequence];
         j--)
        *row_at(m, b, sequence, b->positions[j]) = SPOILED;
    return sum;
}

static fr_status step(fr_batch *b) {
    made_up_model *m = b->data;
    m->most_rows = fr_max(m->most_rows, b->rows);
    if (m->interruptions && random_below(m->interruptions) == 0) {
        fr_fail(b->ctx, "interrupted");
        return fr_classify(b->ctx, FR_FAILURE_HOST, NULL);
    }
    for (int64_t i = 0; i < b->rows; i++)
        if (b->tokens[i] == FAILING_TOKEN) return fr_fail(b->ctx, "a bad token");
    float *logits = b->logits = fr_scratch(b->ctx, b->wanted_count * VOCABULARY, sizeof *logits);
    for (int64_t i = 0, next = 0; logits && i < b->rows; i++) {
        const uint64_t row = run_row(m, b, i);
        if (next < b->wanted_count && b->wanted[next] == i)
            fill_logits(row, b->tokens[i], logits + next++ * VOCABULARY);
    }
    return logits ? FR_OK : FR_ERROR;
}

void start_model(made_up_model *m, fr_decoder shape, uint64_t weights) {
    *m = (made_up_model){.decoder = shape, .weights = weights};
    m->decoder.step = step, m->decoder.data = m, m->decoder.vocabulary = VOCABULARY;
}
