#include "probe.h"

#include "probe_calls.h"

#include <string.h>

fr_status add_cpu(fr_context *ctx, const probe_add_args *a) {
    (void)ctx;
    for (int64_t i = 0; i < fr_numel(&a->x); i++)
        ((float *)a->out.data)[i] = ((float *)a->x.data)[i] + ((float *)a->y.data)[i];
    return FR_OK;
}

fr_status double_twice_cpu(fr_context *ctx, const probe_double_twice_args *a) {
    fr_tensor doubled;
    FR_TRY(probe_add_call(ctx, &a->x, &a->x, &doubled));
    return probe_add_redispatch(ctx, FR_BACKEND_CPU, &doubled, &doubled, &fr_result(ctx, 0)->tensor);
}

/* Each row is a call of `add` from a job. The failing row's has the wrong dtype. */
static fr_status add_some_rows(const fr_work *work) {
    const probe_add_rows_args *a = work->args;
    for (int64_t row = work->begin; row < work->end; row++) {
        fr_tensor x = a->x, sum;
        x.data = fr_at(&a->x, row * a->N), x.rank--, x.sizes++, x.strides++;
        if (row == a->failing) x.dtype = FR_INT32;
        FR_TRY(probe_add_call(work->ctx, &x, &x, &sum));
        memcpy(fr_at(&a->out, row * a->N), sum.data, (size_t)a->N * sizeof(float));
        if (row % 3 == 0) fr_free_task_results(work->ctx);
    }
    return FR_OK;
}

fr_status add_rows_cpu(fr_context *ctx, const probe_add_rows_args *a) {
    return fr_parallel(ctx, a, a->M, 1, 0, add_some_rows);
}

fr_status assign_cpu(fr_context *ctx, const probe_assign_args *a) {
    (void)ctx;
    memcpy(a->to.data, a->source.data, (size_t)(fr_numel(&a->to) * fr_dtype_size(a->T)));
    return FR_OK;
}

fr_status touch_cpu(fr_context *ctx, const probe_touch_args *a) {
    (void)ctx, (void)a;
    return FR_OK;
}

static fr_status report_place(fr_context *ctx, const char *backend) {
    fr_result(ctx, 0)->string = backend;
    fr_result(ctx, 1)->integer = ctx->device.index;
    fr_result(ctx, 2)->integer = ctx->stream_id;
    return FR_OK;
}

fr_status where_cuda(fr_context *ctx, const probe_where_args *a) {
    (void)a;
    return report_place(ctx, "cuda");
}

fr_status where_composite(fr_context *ctx, const probe_where_args *a) {
    (void)a;
    return report_place(ctx, "composite");
}

typedef struct tally {
    fr_context *ctx;
    int64_t *visits, failing;
    int threads;
} tally;

static void visit(void *data, int64_t begin, int64_t end, int worker) {
    const tally *t = data;
    if (worker >= t->threads) fr_fail(t->ctx, "worker %d is out of range", worker);
    for (int64_t i = begin; i < end; i++) t->visits[i]++;
    if (begin <= t->failing && t->failing < end) fr_fail(t->ctx, "item %lld failed", (long long)t->failing);
}

fr_status count_cpu(fr_context *ctx, const probe_count_args *a) {
    tally t = {ctx, fr_scratch(ctx, a->items, sizeof(int64_t)), a->failing, fr_threads(ctx)};
    if (!t.visits) return FR_ERROR;
    memset(t.visits, 0, (size_t)a->items * sizeof(int64_t));
    if (a->queued)
        fr_parallel_queue(ctx, a->items, (int)a->grain, visit, &t);
    else
        fr_parallel_for(ctx, a->items, a->grain, visit, &t);
    fr_result(ctx, 0)->ints = (fr_ints){t.visits, a->items};
    return FR_OK;
}
