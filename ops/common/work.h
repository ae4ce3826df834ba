/* Sharing work and scratch memory among threads. */
#ifndef FERRULE_COMMON_WORK_H
#define FERRULE_COMMON_WORK_H

#include <ferrule/kernel.h>

/* How many threads `work` can keep busy, if waking one is worth it from `share` on. */
static inline int workers_for(fr_context *ctx, double work, double share) {
    if (work < 2 * share) return 1;
    int threads = fr_threads(ctx);
    return work >= threads * share ? threads : (int)(work / share);
}

/* The grain with which fr_parallel_for uses no more than `workers`. */
static inline int64_t grain_for(int64_t count, int workers) { return count / (workers + 1) + 1; }

/* The size of nearly equal parts of `count`, none above `most`. */
static inline int64_t even_part(int64_t count, int64_t most) {
    return count <= most ? count : fr_ceil_div(count, fr_ceil_div(count, most));
}

/* The next piece of a worker's scratch memory. From a base of 0 it only counts. */
static inline void *carve(uintptr_t base, int64_t *used, int64_t bytes) {
    uintptr_t piece = base + (uintptr_t)*used;
    *used += fr_round_up(bytes, 64);
    return (void *)piece; /* NOLINT(performance-no-int-to-ptr) */
}

#endif
