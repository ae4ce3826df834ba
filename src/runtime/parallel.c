/* Divides work among the host's threads. The runtime numbers the workers itself, so a worker's number is
 * right even where the host runs a nested loop on one thread. */
#include "context.h"
#include "inner_calls.h"

typedef struct loop {
    fr_context *ctx;
    fr_kernel run; /* on a share */
    fr_task task;
    void *data;
    int64_t count;
    int workers;
    atomic_int_fast64_t next;
} loop;

typedef struct share {
    loop *of;
    int worker;
    task_scope *scope;
} share;

int thread_count(fr_context *ctx) { return (int)fr_max(context_of(ctx)->host->threads(), 1); }

int64_t grain_in_use(fr_context *ctx, int64_t grain) {
    return HOST_HAS(context_of(ctx)->host, ignores_grain) ? 1 : fr_max(grain, 1);
}

int64_t range_start(int64_t count, int64_t ranges, int64_t index) {
    return index * (count / ranges) + fr_min(index, count % ranges);
}

static fr_status run_range(fr_context *ctx, const void *data) {
    (void)ctx;
    const share *s = data;
    const loop *l = s->of;
    l->task(l->data, range_start(l->count, l->workers, s->worker),
            range_start(l->count, l->workers, s->worker + 1), s->worker);
    return FR_OK;
}

static fr_status run_queue(fr_context *ctx, const void *data) {
    (void)ctx;
    const share *s = data;
    loop *l = s->of;
    for (int64_t item; (item = atomic_fetch_add_explicit(&l->next, 1, memory_order_relaxed)) < l->count;) {
        l->task(l->data, item, item + 1, s->worker);
        clear_task(s->scope);
    }
    return FR_OK;
}

static void run_share(void *data, int worker) {
    loop *l = data;
    task_scope scope;
    enter_task(&scope, l->ctx);
    run_caught(l->ctx, l->run, &(share){l, worker, &scope});
    leave_task(&scope);
}

static void start(loop *l, int64_t wanted) {
    if (l->count <= 0) return;
    l->workers =
        wanted > 1 ? (int)fr_min(fr_min(wanted, l->count), threads_present(context_of(l->ctx)->host)) : 1;
    if (l->workers == 1)
        run_share(l, 0);
    else
        context_of(l->ctx)->host->parallel(l->workers, run_share, l);
}

void parallel_ranges(fr_context *ctx, int64_t count, int64_t most_workers, fr_task task, void *data) {
    start(&(loop){.ctx = ctx, .run = run_range, .task = task, .data = data, .count = count}, most_workers);
}

void parallel_for(fr_context *ctx, int64_t count, int64_t grain, fr_task task, void *data) {
    parallel_ranges(ctx, count, count / grain_in_use(ctx, grain), task, data);
}

void parallel_queue(fr_context *ctx, int64_t count, int workers, fr_task task, void *data) {
    start(&(loop){.ctx = ctx, .run = run_queue, .task = task, .data = data, .count = count}, workers);
}
