#include "lookahead.h"

#include <stdlib.h>

/* A weight is fetched in stripes, so that every worker's share of it has a start. */
enum { STRIPES = 16, RUN = 512, MOST_RUNS = (512 << 10) / RUN };

static int64_t find_reads(const program *p, weight_read *reads) {
    int64_t count = 0;
    for (int64_t index = 0; index < p->steps.step_count; index++) {
        const fr_program_step *s = &p->steps.steps[index];
        for (int i = 0; i < s->op->argument_count; i++) {
            const fr_ints views = views_in(&s->arguments[i], without_optional(s->op->arguments[i].type));
            for (const int64_t *view = views.data; view < views.data + views.size; view++) {
                const int64_t number = *view < 0 ? -1 : p->steps.views[*view].buffer;
                if (number < p->first_weight || number >= p->steps.input_count) continue;
                if (reads) reads[count] = (weight_read){index, number};
                count++;
            }
        }
    }
    return count;
}

bool list_reads(fr_instance *self) {
    self->reads = calloc((size_t)find_reads(self->program, NULL) + 1, sizeof *self->reads);
    if (self->reads) self->read_count = find_reads(self->program, self->reads);
    return self->reads;
}

bool fetch_ahead(void *data, idler *self) {
    lookahead *shared = data;
    const fr_instance *instance = shared->instance;
    /* A thread that has just worked on a step has nothing more to fetch for it. */
    const int64_t first = atomic_load_explicit(&shared->step, memory_order_relaxed) + self->has_worked;
    for (; self->item < instance->read_count && instance->reads[self->item].step < first; self->item++)
        self->part = self->done = 0;
    self->has_worked = false;
    if (self->item == instance->read_count || self->done >= MOST_RUNS) return false;
    const buffer *weight = &instance->buffers[instance->reads[self->item].buffer];
    const int64_t run = self->part++ * self->count + self->index,
                  stripes = weight->bytes > STRIPES * RUN ? STRIPES : 1, stripe = weight->bytes / stripes,
                  along = run / stripes * RUN;
    if (along >= stripe) self->item++, self->part = 0;
    for (int64_t at = along; at < fr_min(along + RUN, stripe); at += 64)
        __builtin_prefetch(weight->data + run % stripes * stripe + at);
    self->done++;
    return true;
}
