#include "on_device.h"

#include <dlfcn.h>
#include <string.h>

static const fr_device CPU = {FR_DEVICE_CPU, -1};

/* A tensor like `t` in scratch memory. Its data is NULL if the call has failed. */
static fr_tensor on_host(fr_context *ctx, const fr_tensor *t, bool filled) {
    fr_tensor copy = {
        fr_scratch(ctx, fr_numel(t) + 1, 4), t->dtype, t->rank, t->sizes, t->strides, CPU, NULL};
    if (copy.data && filled && fr_copy(ctx, &copy, t) != FR_OK) copy.data = NULL;
    return copy;
}

fr_status scale(fr_context *ctx, const on_device_scale_args *a) {
    const fr_tensor x = on_host(ctx, &a->x, true), y = on_host(ctx, &a->y, true);
    if (!x.data || !y.data) return FR_ERROR;
    for (int64_t i = 0; i < a->N; i++)
        ((float *)x.data)[i] *= ((float *)y.data)[i] * (ctx->device.type == FR_DEVICE_CPU ? 1.0f : 10.0f);
    return fr_copy(ctx, &a->out, &x);
}

fr_status dtype_of(fr_context *ctx, const on_device_lower_args *a) {
    fr_result(ctx, 0)->integer = fr_dtype_size(a->x.dtype);
    return FR_OK;
}

fr_status mixed(fr_context *ctx, const on_device_mixed_args *a) {
    if (a->out.device.type == FR_DEVICE_CPU) return fr_fail(ctx, "the result is on the CPU");
    return fr_copy(ctx, &a->out, &a->first);
}

fr_status fill(fr_context *ctx, const on_device_fill__args *a) {
    const fr_tensor x = on_host(ctx, &a->x, false);
    if (!x.data) return FR_ERROR;
    for (int64_t i = 0; i < fr_numel(&x); i++) ((float *)x.data)[i] = *(float *)a->value.data;
    return fr_copy(ctx, &a->x, &x);
}

fr_status where(fr_context *ctx, const on_device_where_args *a) {
    (void)a;
    int current = -1, (*get_device)(int *);
    void *symbol = dlsym(dlopen(NULL, RTLD_NOW), "cudaGetDevice");
    memcpy(&get_device, &symbol, sizeof symbol);
    if (symbol) get_device(&current);
    const int64_t facts[] = {ctx->device.type, ctx->device.index, current, (intptr_t)ctx->stream,
                             ctx->stream_id};
    for (int i = 0; i < 5; i++) fr_result(ctx, i)->integer = facts[i];
    return FR_OK;
}

fr_status refuse_copy(fr_context *ctx, const on_device_copy_args *a) {
    (void)a;
    return fr_fail(ctx, "the CPU kernel ran");
}

fr_status sevens(fr_context *ctx, const on_device_sevens_args *a) {
    (void)ctx;
    for (int64_t i = 0; i < a->count; i++) ((float *)a->out.data)[i] = 7;
    return FR_OK;
}

fr_status count_positive(fr_context *ctx, on_device_positive_args *a) {
    for (int64_t i = 0; i < a->N; i++) a->Kept += ((float *)a->x.data)[i] > 0;
    return ctx->device.type == FR_DEVICE_CPU ? FR_OK : fr_fail(ctx, "prepare was told of a device");
}

fr_status keep_positive(fr_context *ctx, const on_device_positive_args *a) {
    if (a->x.device.type != ctx->device.type) return fr_fail(ctx, "the kernel got the host's copy");
    const fr_tensor x = on_host(ctx, &a->x, true), kept = on_host(ctx, &a->out, false);
    if (!x.data || !kept.data) return FR_ERROR;
    for (int64_t i = 0, count = 0; i < a->N; i++)
        if (((float *)x.data)[i] > 0) ((float *)kept.data)[count++] = ((float *)x.data)[i];
    return fr_copy(ctx, &a->out, &kept);
}

fr_status count_two(fr_context *ctx, on_device_first_two_args *a) {
    a->Kept = fr_min(a->N, 2);
    return a->x.device.type == FR_DEVICE_CPU ? fr_fail(ctx, "prepare got a copy") : FR_OK;
}

fr_status keep_first(fr_context *ctx, const on_device_first_two_args *a) {
    fr_tensor front = a->x;
    front.sizes = a->out.sizes;
    return fr_copy(ctx, &a->out, &front);
}

fr_status mark(fr_context *ctx, const on_device_mark__args *a) {
    const fr_tensor x = on_host(ctx, &a->x, false);
    if (!x.data) return FR_ERROR;
    for (int64_t i = 0; i < a->N; i++) ((float *)x.data)[i] = 1;
    return fr_copy(ctx, &a->x, &x);
}

fr_status trusting(fr_context *ctx, const on_device_trusting_args *a) {
    (void)ctx, (void)a;
    return FR_OK;
}

fr_status through_scratch(fr_context *ctx, const on_device_through_scratch_args *a) {
    fr_tensor middle = a->x;
    middle.data = fr_device_scratch(ctx, a->N + a->extra, sizeof(float));
    middle.handle = NULL;
    if (!middle.data) return FR_ERROR;
    FR_TRY(fr_copy(ctx, &middle, &a->x));
    return fr_copy(ctx, &a->out, &middle);
}

static bool init_fails;

static fr_status start_counting(fr_context *ctx, void *memory) {
    static int64_t instances;
    if (init_fails) return fr_fail(ctx, "no handle today");
    *(int64_t *)memory = ++instances;
    return FR_OK;
}

fr_status count_calls(fr_context *ctx, const on_device_count_calls_args *a) {
    static const fr_state counter = {2 * sizeof(int64_t), start_counting, false, NULL};
    init_fails = a->fail;
    int64_t *counts = fr_device_state(ctx, &counter);
    if (!counts) return FR_ERROR;
    fr_result(ctx, 0)->integer = counts[0];
    fr_result(ctx, 1)->integer = ++counts[1];
    return FR_OK;
}

fr_status large(fr_context *ctx, const on_device_large_args *a) {
    (void)ctx, (void)a;
    return FR_OK;
}
