/* Divides work among the host's threads. The runtime numbers the workers itself, so a worker's number is
 * right even where the host runs a nested loop on one thread. */
#include "context.h"

typedef struct loop {
    fr_task task;
    void *data;
    int64_t count;
    int workers;
    atomic_int_fast64_t next;
} loop;

int thread_count(fr_context *ctx) { return (int)fr_max(context_of(ctx)->host->threads(), 1); }

static void run_range(void *data, int worker) {
    const loop *l = data;
    int64_t share = l->count / l->workers, spare = l->count % l->workers;
    int64_t begin = worker * share + fr_min(worker, spare);
    l->task(l->data, begin, begin + share + (worker < spare), worker);
}

static void run_queue(void *data, int worker) {
    loop *l = data;
    for (int64_t item; (item = atomic_fetch_add_explicit(&l->next, 1, memory_order_relaxed)) < l->count;)
        l->task(l->data, item, item + 1, worker);
}

static void start(fr_context *ctx, loop *l, int64_t wanted, void (*run)(void *, int)) {
    if (l->count <= 0) return;
    l->workers = wanted > 1 ? (int)fr_min(wanted, thread_count(ctx)) : 1;
    if (l->workers == 1)
        run(l, 0);
    else
        context_of(ctx)->host->parallel(l->workers, run, l);
}

void parallel_for(fr_context *ctx, int64_t count, int64_t grain, fr_task task, void *data) {
    start(ctx, &(loop){.task = task, .data = data, .count = count}, count / fr_max(grain, 1), run_range);
}

void parallel_queue(fr_context *ctx, int64_t count, int workers, fr_task task, void *data) {
    start(ctx, &(loop){.task = task, .data = data, .count = count}, fr_min(count, workers), run_queue);
}
