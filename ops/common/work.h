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

typedef struct ranges {
    fr_task task;
    void *data;
    int64_t count, parts;
} ranges;

static inline void run_range(void *data, int64_t part, int64_t end, int worker) {
    const ranges *r = data;
    const int64_t size = r->count / r->parts, longer = r->count % r->parts;
    r->task(r->data, part * size + fr_min(part, longer), end * size + fr_min(end, longer), worker);
}

/* fr_parallel_for, for a task that has scratch memory for only so many workers. */
static inline void parallel_among(fr_context *ctx, int64_t count, int64_t workers, fr_task task, void *data) {
    const int64_t parts = fr_min(workers, count);
    fr_parallel_queue(ctx, parts, (int)parts, run_range, &(ranges){task, data, count, parts});
}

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
