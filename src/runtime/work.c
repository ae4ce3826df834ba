/* Loops whose tasks get the call's arguments, scratch memory of their own and a part of a reduction. */
#include "context.h"
#include "inner_calls.h"

#include <string.h>

enum { MOST_PARTIALS = 64 };

typedef struct progress {
    fr_context *ctx;
    const fr_loop *loop;
    void **scratch; /* for each worker */
    char *partials;
    int64_t parts, partial_step;
    atomic_bool failed;
} progress;

static void run_job(progress *p, int64_t begin, int64_t end, int worker, void *partial) {
    const fr_work work = {p->ctx, p->loop->args, begin, end, worker, p->scratch ? p->scratch[worker] : NULL,
                          partial};
    if (p->loop->job(&work) != FR_OK) atomic_store(&p->failed, true);
}

static void run_items(void *data, int64_t begin, int64_t end, int worker) {
    run_job(data, begin, end, worker, NULL);
}

static void run_parts(void *data, int64_t begin, int64_t end, int worker) {
    progress *p = data;
    for (int64_t part = begin; part < end; part++) {
        void *partial =
            memcpy(p->partials + part * p->partial_step, p->loop->total, (size_t)p->loop->total_bytes);
        run_job(p, range_start(p->loop->count, p->parts, part),
                range_start(p->loop->count, p->parts, part + 1), worker, partial);
        free_task_results(p->ctx);
    }
}

/* A block for each worker, so that a host which watches memory sees one that strays into another's. */
static fr_status take_scratch(progress *p, int64_t workers) {
    if (p->loop->scratch_bytes == 0) return FR_OK;
    p->scratch = take(context_of(p->ctx), workers, sizeof *p->scratch);
    for (int64_t worker = 0; p->scratch && worker < workers; worker++)
        if (!(p->scratch[worker] = fr_scratch(p->ctx, p->loop->scratch_bytes, 1))) return FR_ERROR;
    return p->scratch ? FR_OK : FR_ERROR;
}

fr_status run_loop(fr_context *ctx, const fr_loop *loop) {
    if (loop->count <= 0) return FR_OK;
    progress p = {.ctx = ctx, .loop = loop};
    p.parts = fr_max(loop->count / grain_in_use(ctx, loop->grain), 1);
    if (loop->combine) p.parts = fr_min(p.parts, MOST_PARTIALS);
    const int workers = (int)fr_min(p.parts, thread_count(ctx));
    FR_TRY(take_scratch(&p, workers));
    if (loop->combine) {
        p.partial_step = fr_round_up(loop->total_bytes, 64);
        if (!(p.partials = fr_scratch(ctx, p.parts, p.partial_step))) return FR_ERROR;
    }
    parallel_ranges(ctx, loop->combine ? p.parts : loop->count, workers,
                    loop->combine ? run_parts : run_items, &p);
    if (atomic_load(&p.failed) || atomic_load(&context_of(ctx)->failed)) return FR_ERROR;
    for (int64_t part = 0; loop->combine && part < p.parts; part++)
        loop->combine(loop->total, p.partials + part * p.partial_step, loop->total_bytes);
    return FR_OK;
}
