/* Generates tokens for many requests at once. Link with -lferrule. docs/engine.md explains it.
 *
 * A request's tokens depend only on the model and on that request. An engine belongs to one thread at a time.
 * A function that fails gives NULL or FR_ERROR, and fr_error(ctx) says why. */
#ifndef FERRULE_ENGINE_H
#define FERRULE_ENGINE_H

#include <ferrule/model.h>

FR_BEGIN_C

enum { FR_MOST_ANSWERS = 1024, FR_MOST_ALTERNATIVES = 32 };

/* One step of a model. A row is a token at a position of a sequence, and a sequence's rows lie together. */
typedef struct fr_batch {
    fr_context *ctx; /* is cleared after the step */
    void *data;      /* the decoder's */
    int64_t rows, sequence_count, wanted_count, table_width;
    const int64_t *tokens, *positions, *sequences, *adapters; /* for each row */
    const int64_t *wanted;                                    /* the rows whose logits are needed */
    const int64_t *tables, *prompt_lengths, *slots;           /* for each sequence */
    /* The state that each sequence starts from, and where that after each row is kept. -1 for none. No target
     * is a source, so a step that fails may be made again. */
    const int64_t *sources, *targets;
    float *logits; /* the step sets it to [wanted_count, vocabulary], which the engine may write */
} fr_batch;

/* The batch as the arguments of a traced step, which have no strides. All models take the first six. */
enum { FR_BATCH_ARGUMENTS = 9 };
static inline void fr_batch_arguments(const fr_batch *b, fr_named_tensor arguments[], int64_t sizes[][2]) {
    const struct {
        const char *name;
        const int64_t *data;
        int64_t count, width;
    } all[FR_BATCH_ARGUMENTS] = {{"tokens", b->tokens, b->rows, 0},
                                 {"positions", b->positions, b->rows, 0},
                                 {"sequences", b->sequences, b->rows, 0},
                                 {"wanted", b->wanted, b->wanted_count, 0},
                                 {"tables", b->tables, b->sequence_count, b->table_width},
                                 {"prompt_lengths", b->prompt_lengths, b->sequence_count, 0},
                                 {"sources", b->sources, b->sequence_count, 0},
                                 {"targets", b->targets, b->rows, 0},
                                 {"adapters", b->adapters, b->rows, 0}};
    for (int i = 0; i < FR_BATCH_ARGUMENTS; i++) {
        const fr_tensor t = {(void *)all[i].data, FR_INT64, all[i].width ? 2 : 1, sizes[i], NULL,
                             {FR_DEVICE_CPU, -1}, NULL};
        sizes[i][0] = all[i].count, sizes[i][1] = fr_max(all[i].width, 1);
        arguments[i].name = all[i].name, arguments[i].tensor = t;
    }
}

/* A model, as the engine sees it. A row's logits must not depend on the other rows of its batch. */
typedef struct fr_decoder {
    fr_status (*step)(fr_batch *batch);
    void *data;
    int64_t vocabulary;
    int64_t context; /* the most tokens in a sequence, or 0 for any number */
    /* A position's keys and values lie in the page tables[sequence][position / page_size]. 0 for no pages. */
    int64_t page_size, page_count;
    int64_t window; /* if no layer attends more than this many positions, and else 0 */
    /* For a model with recurrent layers, how many states it can hold beside its pages. A running request
     * needs two. The rest serve drafts and prefixes. */
    int64_t states;
    /* For a model with no pages, how many sequences it can hold by itself. Position 0 resets a slot, and a
     * step that fails must leave it. Such a model shares no prefix and takes no drafts. A step gives one of
     * its sequences a part of the prompt, always cut at the same places, or one later token. */
    int64_t slots;
} fr_decoder;

/* That of an exported model, with a KV cache of `cache_tokens`. Memory is used only as the cache fills. */
FR_EXPORT fr_decoder *fr_decoder_new(fr_context *ctx, const fr_model *model, int64_t cache_tokens);
FR_EXPORT void fr_decoder_free(fr_decoder *decoder);

/* In this struct and the next, a field that is 0 has its default. */
typedef struct fr_engine_options {
    int64_t step_tokens, step_requests; /* the most in a step: 512 and 64 */
    const fr_decoder *draft;            /* a small model, with the same vocabulary and pages */
    bool no_drafts, no_sharing;
    bool lockstep; /* the batches never depend on the clock, so that several processes make the same ones */
} fr_engine_options;

typedef struct fr_bias {
    int64_t token;
    float value; /* -INFINITY forbids the token */
} fr_bias;

/* The choice of one token, which a request may take part in. Drafts do not add to the choices. */
typedef struct fr_choice {
    fr_context *ctx;
    void *data; /* the request's */
    int64_t answer;
    fr_ints tokens;          /* the prompt, and the answer so far */
    float *logits;           /* after the penalties and before the temperature, to read or change */
    int64_t token;           /* set it, and the engine draws none */
    bool stops;              /* set it, and this token is the last */
    const uint32_t *allowed; /* set it to a mask for this token, in the form of the request's */
} fr_choice;

typedef enum fr_scores {
    FR_NO_SCORES = 0,
    FR_MODEL_SCORES = 1, /* log-probabilities of the model's own logits */
    FR_DRAWN_SCORES = 2  /* those of the distribution that the token was drawn from */
} fr_scores;

typedef struct fr_request {
    int64_t id; /* any number, which its outputs carry */
    fr_ints prompt;
    int64_t max_new_tokens, min_new_tokens; /* it also ends with the model's context */
    fr_ints stop_tokens;
    int64_t answers; /* 1 */
    int64_t adapter; /* for the decoder. Only requests with the same number share a prefix */
    bool streams;    /* an output for each step, and not only at the end */

    /* These change the logits, in this order. */
    const fr_bias *biases;
    int64_t bias_count;
    float repetition_penalty; /* divides the logit of each token so far, as in transformers */
    float frequency_penalty, presence_penalty; /* for the tokens of the answer, as in OpenAI's API */
    int64_t no_repeat_ngram_size;
    fr_ints not_first;       /* tokens that cannot begin the answer */
    const uint32_t *allowed; /* token t is bit t % 32 of word t / 32 */
    fr_status (*choose)(fr_choice *choice);
    void *data;

    /* A temperature of 0 takes the first of the largest logits. Tokens that tie pass a filter together. */
    float temperature, top_p, min_p;
    int64_t top_k;
    uint64_t seed;

    fr_scores scores;
    int64_t alternatives; /* how many of the likeliest tokens are scored beside each */
    bool scores_prompt;   /* the outputs begin with the prompt, from its second token on */

    /* Pages that the caller owns, to use in place of the engine's. They hold the first `held` tokens. */
    fr_ints pages;
    int64_t held;
    int64_t
        state; /* if the model has states, that after them. It is the caller's too: at least decoder.states */
    int64_t answered; /* how many of the prompt's last tokens an earlier request generated */
} fr_request;

typedef struct fr_token {
    int64_t token;
    double log_probability;
    double time; /* when it was chosen, in seconds of CLOCK_MONOTONIC */
} fr_token;

typedef enum fr_finish {
    FR_UNFINISHED = 0,
    FR_STOPPED = 1, /* by its last token */
    FR_OUT_OF_TOKENS = 2,
    FR_CANCELLED = 3,
    FR_FAILED = 4
} fr_finish;

/* What is new of one answer. It lasts until the next call to the engine. */
typedef struct fr_output {
    int64_t id, answer;
    const fr_token *tokens; /* [count, 1 + alternatives] */
    int64_t count;
    int64_t shared; /* tokens of the prompt that were not computed again */
    int64_t state;  /* once it has stopped or run out of tokens, the model's before its last token, or -1 */
    fr_finish finish;
    const char *error; /* if it failed */
} fr_output;

typedef struct fr_engine_counts {
    int64_t running, waiting, free_pages;
    int64_t steps, rows, drafted, accepted, restarts; /* since the engine was made */
} fr_engine_counts;

typedef struct fr_engine fr_engine;

/* The decoders must outlive it. `options` may be NULL. */
FR_EXPORT fr_engine *fr_engine_new(fr_context *ctx, const fr_decoder *decoder,
                                   const fr_engine_options *options);
FR_EXPORT void fr_engine_free(fr_engine *engine);

/* Checks the request, and copies it with all its lists. */
FR_EXPORT fr_status fr_engine_add(fr_context *ctx, fr_engine *engine, const fr_request *request);

/* Ends one answer, or with -1 all of the request's. Each still gives a last output. */
FR_EXPORT void fr_engine_cancel(fr_engine *engine, int64_t id, int64_t answer);

/* Takes steps until there is an output, or nothing to do, or 50 ms have passed. A request that fails does so
 * alone, in its output. The call fails only if the host interrupts it, and may then be made again. */
FR_EXPORT fr_status fr_engine_run(fr_context *ctx, fr_engine *engine);

/* Has fr_engine_run return after its step. Any thread may call this one, and so may a signal handler. */
FR_EXPORT void fr_engine_wake(fr_engine *engine);

/* False if there is none. */
FR_EXPORT bool fr_engine_next(fr_engine *engine, fr_output *output);

/* After the model has changed: nothing that has been computed so far is shared any more. */
FR_EXPORT void fr_engine_forget_prefixes(fr_engine *engine);

FR_EXPORT fr_engine_counts fr_engine_count(const fr_engine *engine);

FR_END_C

#endif
