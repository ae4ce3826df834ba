/* A model whose logits depend on every row that it may attend, so that any mistake with a page shows. Its
 * likeliest token mostly follows from the last one, so that drafts are often right. */
#ifndef FERRULE_TESTS_MADE_UP_MODEL_H
#define FERRULE_TESTS_MADE_UP_MODEL_H

#include <ferrule/engine.h>

enum { VOCABULARY = 23, MOST_ROWS = 4096, MOST_SLOTS = 8, MOST_STATES = 32 };
enum { FAILING_TOKEN = VOCABULARY - 1, NAN_TOKEN = VOCABULARY - 2 }; /* which it never chooses */

typedef struct made_up_model {
    fr_decoder decoder;
    uint64_t weights;
    uint64_t rows[MOST_ROWS], states[MOST_STATES], latest;
    int64_t state_lengths[MOST_STATES];
    int64_t most_rows, interruptions; /* one step in `interruptions` is interrupted, unless that is 0 */
} made_up_model;

/* `shape` has all but the step and the vocabulary. */
void start_model(made_up_model *m, fr_decoder shape, uint64_t weights);

/* The logits after `tokens`, with no pages. */
void plain_logits(const made_up_model *m, fr_ints tokens, int64_t prompt_length, int64_t adapter,
                  float *logits);

#endif
