/* A step goes: schedule.c gives each running sequence its rows and pages, drafts.c adds guesses, batch.c runs
 * the model, and accept.c chooses tokens for as long as the guesses were right. */
#ifndef FERRULE_ENGINE_ENGINE_H
#define FERRULE_ENGINE_ENGINE_H

#include "costs.h"
#include "pages.h"
#include "sampler.h"

#include <ferrule/host.h>
#include <stdatomic.h>
#include <time.h>

enum { MOST_DRAFTS = 15, ERROR_SIZE = 384, MOST_SAMPLERS = 64 };
enum { COPY_KINDS = 7, MODEL_KINDS = 4, ANY_MODEL = COPY_KINDS + MODEL_KINDS, GUESS_KINDS, NO_GUESS = -1 };

typedef struct guess {
    int64_t token;
    int kind; /* by the length of a copy's match, or by the draft model's confidence */
} guess;

/* How often a kind of guess has been right lately. */
typedef struct record {
    float hits, tries;
} record;

/* A model's states for one sequence, each after that many positions, in rising order. */
typedef struct history {
    int64_t count;
    struct {
        int64_t position, state;
    } kept[MOST_DRAFTS + 4];
} history;

/* One answer to a request. */
typedef struct sequence {
    struct sequence *next_waiting, *next_ready;
    fr_request request; /* its lists lie after the struct, but for the prompt, which is in `tokens` */
    int64_t answer, arrival, prompt_length, end; /* `end` is the length at which it is out of tokens */

    int64_t *tokens, length, capacity; /* drafts lie past the length */
    int64_t held, draft_held;          /* the positions that each model has computed */

    int64_t *table, table_capacity, page_count, first_page; /* earlier pages have left the window */
    int64_t slot, shared;
    prefix published; /* of its first `published_pages` */
    int64_t published_pages;
    bool publishes, has_run;

    history history, draft_history;
    int64_t matched; /* the positions whose pages others had published */
    int64_t last_state;

    fr_token *news;
    int64_t news_count, news_capacity, reported; /* the last is the position of the next to be added */
    bool is_ready;
    fr_finish finish;
    char error[ERROR_SIZE];

    /* Of this step. */
    int64_t rows, drafts;
    guess copied[MOST_DRAFTS + 1], modelled[MOST_DRAFTS + 1]; /* for each position, drafted or not */
    int64_t guesses;
    double survival; /* the chance that all its drafts are right, or 0 once it takes no more */
    record records[GUESS_KINDS];
} sequence;

/* Rows of one sequence in a batch. The last `wanted` get logits. */
typedef struct span {
    sequence *of;
    int64_t first, count, wanted;
    float *logits;
} span;

struct fr_engine {
    fr_decoder decoder, draft;
    fr_engine_options options;
    pages pages, states, draft_states; /* a state is a page of no tokens, which follows its prefix */
    bool *slot_is_taken;

    sequence **running; /* oldest first */
    int64_t running_count;
    sequence *waiting, **waiting_end, *ready, **ready_end, *delivered;
    int64_t arrivals;

    span *spans;
    int64_t *columns, *tables, tables_capacity; /* of a batch */
    sampler samplers[MOST_SAMPLERS];
    int sampler_count;
    costs costs;
    fr_engine_counts counts;
    atomic_bool woken;
};

static inline double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec + 1e-9 * (double)t.tv_nsec;
}

/* It has only its latest token to compute. */
static inline bool is_decoding(const sequence *s) {
    return s->held + 1 == s->length && s->held >= s->prompt_length;
}

/* The positions that it may take from others: it needs the logits of all that follow. */
static inline int64_t sharable(const sequence *s) { return fr_min(s->prompt_length, s->reported - 1); }

static inline bool uses_own_pages(const sequence *s) { return s->request.pages.size > 0; }

/* sequence.c */
fr_status check_request(fr_context *ctx, const fr_engine *e, const fr_request *r);
sequence *new_sequence(const fr_engine *e, const fr_request *r, int64_t answer);
void free_sequence(sequence *s);
bool grow(void *list, int64_t *capacity, int64_t needed, size_t size);
FR_PRINTF(2, 3) void fail_sequence(sequence *s, const char *format, ...);

/* schedule.c */
void schedule(fr_engine *e);

/* Gives it pages for that many positions, if there are enough that nobody uses. */
bool reserve_pages(fr_engine *e, sequence *s, int64_t positions);

/* Once it has computed more positions. */
void publish_and_slide(fr_engine *e, sequence *s);

/* Frees what the finished sequences held, and lists those that have an output. */
void collect(fr_engine *e);
void announce(fr_engine *e, sequence *s);

/* states.c. A model with no states has an empty pool. */

/* Has the step keep the state after that position, unless the pool lacks room. */
bool keep_state(pages *pool, history *h, int64_t position);

/* Frees all states but the latest within that position, and gives that one's position. */
int64_t roll_back(pages *pool, history *h, int64_t position);
int64_t state_at(const history *h, int64_t position);
int64_t state_within(const history *h, int64_t position);

/* Of the prompt's two positions whose states later requests may want, the first after `held`, or 0. */
int64_t next_snapshot(const fr_engine *e, const sequence *s, int64_t held);

/* Before and after a step. */
void plan_states(fr_engine *e);
void settle_states(fr_engine *e, sequence *s);

/* batch.c. Sets each span's logits, which last until the context is cleared. */
enum { BATCH_COLUMNS = 9 };
fr_status run_spans(fr_context *ctx, fr_engine *e, const fr_decoder *decoder, span *spans, int64_t count);

/* accept.c */
void accept_spans(fr_context *ctx, fr_engine *e, const span *spans, int64_t count);
uint64_t noise_key(const sequence *s, int64_t position);

/* drafts.c. It fails only if the host interrupts it. */
fr_status add_drafts(fr_context *ctx, fr_engine *e);
void learn_guesses(sequence *s, int64_t index, int64_t token);

static inline bool is_interrupted(const fr_context *ctx) {
    return fr_failure_of(ctx).kind == FR_FAILURE_HOST;
}

#endif
