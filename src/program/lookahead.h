/* While the leader runs a step alone, the team's other threads fetch the weights that come next. A small
 * model spends a third of its time so, and the memory would otherwise be idle. */
#ifndef FERRULE_PROGRAM_LOOKAHEAD_H
#define FERRULE_PROGRAM_LOOKAHEAD_H

#include "instance.h"

typedef struct lookahead {
    _Alignas(64) _Atomic int64_t step; /* that the leader has reached */
    const fr_instance *instance;
} lookahead;

/* Sets the instance's `reads`. False if there is no memory. */
bool list_reads(fr_instance *self);

/* A team's `fill_time`. */
bool fetch_ahead(void *data, idler *self);

#endif
