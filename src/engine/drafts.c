/* A draft is a guess at a later token, which rides along as one more row. It is added if its chance of being
 * right is worth its cost. Every guess is marked afterwards, drafted or not, so the chances are free. */
#include "engine.h"

#include <math.h>

enum { LONGEST_MATCH = 16 };

/* The usual chance of each kind, which counts as a few tries. */
static const float USUAL[GUESS_KINDS] = {0.2f,  0.35f, 0.45f, 0.55f, 0.65f, 0.8f,
                                         0.92f, 0.3f,  0.55f, 0.8f,  0.95f, 0.7f};
static const float USUAL_TRIES = 4, MEMORY = 0.96f, MARGIN = 1.1f;

static double chance_of(const sequence *s, int kind) {
    if (kind == NO_GUESS) return 0;
    return (s->records[kind].hits + USUAL[kind] * USUAL_TRIES) / (s->records[kind].tries + USUAL_TRIES);
}

static void mark(record *r, bool is_hit) {
    r->hits = MEMORY * r->hits + (float)is_hit, r->tries = MEMORY * r->tries + 1;
}

void learn_guesses(sequence *s, int64_t index, int64_t token) {
    if (index >= s->guesses) return;
    const guess copied = s->copied[index], modelled = s->modelled[index];
    record *any = &s->records[ANY_MODEL];
    if (copied.kind != NO_GUESS) mark(&s->records[copied.kind], copied.token == token);
    if (modelled.kind != NO_GUESS) {
        mark(&s->records[modelled.kind], modelled.token == token);
        mark(any, modelled.token == token);
    } else {
        any->hits *= 0.99f, any->tries *= 0.99f; /* so that a model that did badly gets another try */
    }
}

/* What followed the latest of the longest earlier matches of the last tokens. */
static guess copy_from_context(const int64_t *tokens, int64_t length) {
    static const int kinds[LONGEST_MATCH + 1] = {NO_GUESS, 0, 1, 2, 3, 4, 4, 4, 5, 5, 5, 5, 5, 5, 5, 5, 6};
    int64_t longest = 0, token = 0;
    for (int64_t next = length - 1; next > longest && longest < LONGEST_MATCH; next--) {
        int64_t match = 0;
        while (match < fr_min(next, LONGEST_MATCH) && tokens[next - 1 - match] == tokens[length - 1 - match])
            match++;
        if (match > longest) longest = match, token = tokens[next];
    }
    return (guess){token, kinds[longest]};
}

/* The step so far. */
typedef struct budget {
    const costs *costs;
    int64_t rows;
    double tokens, spent; /* those expected, and the cost of the draft model */
} budget;

static bool is_worth(const budget *b, double tokens, int64_t rows, double more) {
    const double cost = cost_of(b->costs, b->rows);
    return tokens * (cost + b->spent) >
           MARGIN * b->tokens * (cost_of(b->costs, b->rows + rows) - cost + more);
}

static int64_t drafted_length(const sequence *s) { return s->length + s->drafts; }

static bool wants_model(const fr_engine *e, const sequence *s) {
    return s->survival > 0 && chance_of(s, s->copied[s->drafts].kind) < chance_of(s, ANY_MODEL) &&
           (!e->draft.context || drafted_length(s) <= e->draft.context);
}

static guess models_guess(const fr_engine *e, const sequence *s, float *logits) {
    const int64_t length = drafted_length(s);
    distribution from;
    adjust_logits(e->samplers, &s->request, (fr_ints){s->tokens, length}, s->prompt_length, logits);
    const int64_t token = draw_token(e->samplers, &s->request, logits, noise_key(s, length), &from);
    if (token < 0) return (guess){0, NO_GUESS};
    const double confidence = exp(log_probability_of(&from, token));
    return (guess){token, COPY_KINDS + (confidence > 0.3) + (confidence > 0.55) + (confidence > 0.85)};
}

static void note_draft_rows(fr_engine *e, sequence *s, int64_t end) {
    const int64_t size = e->pages.size;
    for (int64_t i = s->draft_held / size; !uses_own_pages(s) && i < fr_min(end, s->prompt_length) / size;
         i++)
        e->pages.all[s->table[i]].has_draft_rows = true;
    s->draft_held = end;
}

/* Keeps the spans for whose ends the draft model has a state. A lagging sequence needs only its latest. */
static int64_t with_states(fr_engine *e, int64_t count) {
    int64_t kept = 0;
    for (const span *own = e->spans; own < e->spans + count; own++) {
        sequence *s = own->of;
        if (s->draft_held <= s->length) roll_back(&e->draft_states, &s->draft_history, s->draft_held);
        if (keep_state(&e->draft_states, &s->draft_history, own->first + own->count)) e->spans[kept++] = *own;
    }
    return kept;
}

/* The draft model computes a sequence's rows only once they are needed, and a step's worth at a time. */
static fr_status ask_model(fr_context *ctx, fr_engine *e, budget *b) {
    int64_t count = 0, rows = 0;
    double tokens = 0;
    for (int64_t i = 0; i < e->running_count && rows < e->options.step_tokens; i++) {
        sequence *s = e->running[i];
        if (!wants_model(e, s)) continue;
        const int64_t own = fr_min(drafted_length(s) - s->draft_held, e->options.step_tokens - rows);
        e->spans[count++] = (span){s, s->draft_held, own, 1, NULL};
        rows += own, tokens += s->survival * chance_of(s, ANY_MODEL);
    }
    if (!count) return FR_OK;
    const double cost = e->costs.draft_share * cost_of(&e->costs, count), start = now();
    if (!is_worth(b, tokens, count, cost)) return FR_OK;
    if (!(count = with_states(e, count))) return FR_OK;
    const bool ran = run_spans(ctx, e, &e->draft, e->spans, count) == FR_OK;
    if (!ran && is_interrupted(ctx)) return FR_ERROR;
    for (const span *own = e->spans; own < e->spans + count; own++) {
        sequence *s = own->of;
        if (ran) note_draft_rows(e, s, own->first + own->count);
        if (ran && s->draft_held == drafted_length(s))
            s->modelled[s->drafts] = models_guess(e, s, own->logits);
        if (!ran) mark(&s->records[ANY_MODEL], false);
    }
    fr_context_clear(ctx);
    if (ran && !e->options.lockstep && rows <= 2 * count) learn_draft_step(&e->costs, rows, now() - start);
    b->spent += cost;
    return FR_OK;
}

static void consider(fr_engine *e, sequence *s, budget *b) {
    const guess copied = s->copied[s->drafts], modelled = s->modelled[s->drafts];
    const guess best = modelled.kind == NO_GUESS ? copied : modelled;
    s->survival *= fmax(chance_of(s, best.kind), copied.token == best.token ? chance_of(s, copied.kind) : 0);
    if (s->survival > 0 && b->rows < e->options.step_tokens && is_worth(b, s->survival, 1, 0) &&
        reserve_pages(e, s, drafted_length(s) + 1) &&
        keep_state(&e->states, &s->history, drafted_length(s) + 1)) {
        s->tokens[s->length + s->drafts++] = best.token;
        b->rows++, b->tokens += s->survival;
    } else {
        s->survival = 0;
    }
}

fr_status add_drafts(fr_context *ctx, fr_engine *e) {
    if (e->options.no_drafts || e->decoder.slots) return FR_OK;
    for (int64_t i = 0; i < e->running_count; i++) {
        if (!is_decoding(e->running[i])) return FR_OK; /* beside a prompt, a row costs in full */
        e->running[i]->survival = 1;
    }
    budget b = {&e->costs, e->running_count, (double)e->running_count, 0};
    for (int64_t before = 0; b.rows > before;) {
        before = b.rows;
        for (int64_t i = 0; i < e->running_count; i++) {
            sequence *s = e->running[i];
            if (s->drafts == MOST_DRAFTS || drafted_length(s) + 1 >= s->end) s->survival = 0;
            if (s->survival == 0) continue;
            s->copied[s->guesses] = copy_from_context(s->tokens, drafted_length(s));
            s->modelled[s->guesses++] = (guess){0, NO_GUESS};
        }
        if (e->draft.step) FR_TRY(ask_model(ctx, e, &b));
        for (int64_t i = 0; i < e->running_count; i++)
            if (e->running[i]->survival > 0) consider(e, e->running[i], &b);
    }
    return FR_OK;
}
