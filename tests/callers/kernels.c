#include "callers.h"

#include <ferrule/builtins.h>
#include <string.h>

static fr_status multiply(const fr_work *work) {
    const callers_products_args *a = work->args;
    for (int64_t i = work->begin; i < work->end; i++) {
        const fr_tensor left = fr_subtensor(&a->a, i), right = fr_subtensor(&a->b, i);
        fr_tensor product;
        FR_TRY(ferrule_matmul_call(work->ctx, &left, &right, &product));
        memcpy(fr_subtensor(&a->out, i).data, product.data, (size_t)(a->M * a->N) * sizeof(float));
        fr_free_task_results(work->ctx);
    }
    return FR_OK;
}

/* It drops the status, and the call must fail all the same. */
static void multiply_as_task(void *data, int64_t begin, int64_t end, int worker) {
    const fr_work *whole = data;
    (void)multiply(&(fr_work){whole->ctx, whole->args, begin, end, worker, NULL, NULL});
}

fr_status products_cpu(fr_context *ctx, const callers_products_args *a) {
    fr_work whole = {ctx, a, 0, a->B, 0, NULL, NULL};
    if (a->caller == CALLERS_PRODUCTS_CALLER_KERNEL) return multiply(&whole);
    if (a->caller == CALLERS_PRODUCTS_CALLER_JOB) return fr_parallel(ctx, a, a->B, 1, 0, multiply);
    fr_parallel_queue(ctx, a->B, fr_threads(ctx), multiply_as_task, &whole);
    return FR_OK;
}

/* As a library that another release's header has built would call. */
fr_status by_name_cpu(fr_context *ctx, const callers_by_name_args *a) {
    const fr_named_call call = {a->name, FR_ROUTE_CALL, FR_BACKEND_CPU, (int)a->count, 1};
    return ctx->services->call_builtin(ctx, &call, &(fr_value){.tensor = a->x}, fr_result(ctx, 0));
}
