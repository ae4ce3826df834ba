#include "abi1.h"

#include <string.h>

static void scale_some(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const abi1_scale_args *a = data;
    const float *x = a->x.data, *shift = a->shift.data;
    float *out = a->out.data;
    for (int64_t i = begin; i < end; i++) out[i] = x[i] * (float)a->alpha + (shift ? shift[i % a->D] : 0);
}

fr_status scale_cpu(fr_context *ctx, const abi1_scale_args *a) {
    fr_parallel_for(ctx, fr_numel(&a->x), 2, scale_some, (void *)a);
    return FR_OK;
}

fr_status put_cpu(fr_context *ctx, const abi1_put__args *a) {
    int64_t *x = fr_scratch(ctx, a->N, sizeof *x);
    if (!x) return FR_ERROR;
    memcpy(x, a->x.data, (size_t)a->N * sizeof *x);
    for (int64_t i = 0; i < a->places.size; i++) {
        int64_t place = a->places.data[i];
        if (place < 0 || place >= a->N) return fr_fail(ctx, "%s has no place %d", a->name, (int)place);
        x[place] = (int64_t)strlen(a->name);
    }
    memcpy(a->x.data, x, (size_t)a->N * sizeof *x);
    fr_result(ctx, 0)->integer = fr_threads(ctx);
    return FR_OK;
}

fr_status repeat_cpu(fr_context *ctx, const abi1_repeat_args *a) {
    int64_t step = 0;
    fr_tensor repeated = a->x;
    repeated.rank = 1, repeated.sizes = &a->count, repeated.strides = &step;
    const fr_tensor *out = fr_allocate_result(ctx, 0, a->x.dtype, fr_shape(&repeated));
    return out ? fr_copy(ctx, out, &repeated) : FR_ERROR;
}
