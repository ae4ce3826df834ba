/* A program at one set of sizes: its terms, the places of its buffers, and its bound steps. */
#ifndef FERRULE_PROGRAM_INSTANCE_H
#define FERRULE_PROGRAM_INSTANCE_H

#include "../runtime/binding.h"
#include "image.h"

/* The values that some terms had, when something was derived from them. */
typedef struct snapshot {
    int64_t count; /* -1 if nothing has been */
    struct sample {
        int64_t term, value;
    } * samples;
} snapshot;

typedef struct buffer {
    char *data;
    void *handle;
    int64_t bytes, offset; /* the second is an intermediate's, in the arena */
} buffer;

/* A tensor of a bound step, which each run points at its data. */
typedef struct slot {
    fr_tensor *seen, *given; /* the second is NULL unless a clause on elements may read it */
    const buffer *buffer;
    const int64_t *offset;
    int64_t bytes, element_bytes;
} slot;

typedef struct bound_step {
    snapshot sizes;
    slot *slots;
    int64_t slot_count;
    binding call;
} bound_step;

typedef struct weight_read {
    int64_t step, buffer;
} weight_read;

struct fr_instance {
    const program *program;
    int64_t *terms, *lists;
    bool *varies; /* for each term, whether it depends on a number */
    buffer *buffers;
    snapshot layout;
    int64_t arena_bytes;
    int64_t unchanged_from; /* from this one on, the inputs are those of the last run */
    bound_step *steps;      /* NULL to take the whole path for each */
    const char *tier;       /* for which the steps are bound, with `threads` */
    int threads;
    weight_read *reads; /* in order */
    int64_t read_count;
};

static inline int64_t buffer_count(const fr_program *p) {
    return p->input_count + p->result_count + p->intermediate_count;
}

static inline bool is_current(const fr_instance *self, const snapshot *s) {
    for (int64_t i = 0; i < s->count; i++)
        if (self->terms[s->samples[i].term] != s->samples[i].value) return false;
    return s->count >= 0;
}

/* instance.c */
fr_instance *new_instance(fr_context *ctx, const program *p, bool binds);
fr_status compute_terms(fr_context *ctx, fr_instance *self, const int64_t *numbers);
fr_status check_conditions(fr_context *ctx, const fr_instance *self);

/* All but its data. Gives its bytes, or -1 if it makes no sense. */
int64_t describe_view(const fr_instance *self, int64_t number, fr_tensor *t);

/* Adds the terms that vary among these places of the lists. `s` has room for every term. */
void sample_lists(const fr_instance *self, snapshot *s, int64_t first, int64_t count);
void sample_term(const fr_instance *self, snapshot *s, int64_t term);

/* buffers.c. Takes the inputs, and allocates the results in `caller` and the arena in `run`. */
fr_status place_buffers(fr_instance *self, context *caller, context *run, const fr_tensor *inputs,
                        fr_tensor *results);
fr_status find_view(const fr_instance *self, fr_context *ctx, int64_t number, fr_tensor *t);

/* steps.c */
fr_status bind_steps(fr_instance *self, context *run);
fr_status call_step(const fr_instance *self, context *step, int64_t index);

/* run.c. Once the terms are computed and the conditions checked. */
fr_status run_instance(fr_context *ctx, fr_instance *self, const fr_tensor *inputs, fr_tensor *results);

#endif
