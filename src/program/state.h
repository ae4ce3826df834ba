/* What a session keeps between calls. A call reads it, and what the call wrote counts once it is committed.
 *
 * Rows are appended in place, past the committed length. A value is replaced in a second buffer. */
#ifndef FERRULE_PROGRAM_STATE_H
#define FERRULE_PROGRAM_STATE_H

#include "../runtime/context.h"

typedef struct state {
    fr_tensor held; /* with no dtype until a call has read it */
    int64_t geometry[2 * FR_MAX_RANK];

    /* Of a value. */
    void *spare;
    bool is_set, can_undo;
    int64_t since;                   /* the length from which the value holds */
    int64_t spare_from, spare_until; /* if it can be undone, the lengths at which the spare one held */
} state;

/* Each gives `wanted` its data. A state starts as zeros, and takes new sizes only while it holds nothing. */
fr_status read_rows(fr_context *ctx, state *s, int axis, int64_t length, fr_tensor *wanted);
fr_status read_replaced(fr_context *ctx, state *s, bool is_new, fr_tensor *wanted);

/* After a call that replaced the value, and took the length from `before` to `after`. */
void commit_value(state *s, int64_t before, int64_t after);

bool can_roll_back(const state *s, int64_t length);
void roll_back_value(state *s, int64_t length);

void release_state(state *s);

#endif
