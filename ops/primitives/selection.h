/* What x[indices] means, worked out and checked before anything is written. */
#ifndef FERRULE_OPS_SELECTION_H
#define FERRULE_OPS_SELECTION_H

#include "axes.h"
#include "ferrule.h"

/* The indices pick `count` slices of x. Slice k starts at offset targets[k] * scale, and its values at
 * sources[k], or at k * source_step if there is no such table. */
typedef struct selection {
    int64_t count, scale, source_step;
    const int64_t *targets, *sources;
    axes slice; /* `to` is x, and `from` is values */
    int64_t finest_indexed_stride;
} selection;

fr_status select_slices(fr_context *ctx, const ferrule_index_put__args *a, selection *chosen);

#endif
