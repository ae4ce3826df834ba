#include "planned.h"

#include <stdatomic.h>
#include <string.h>

static atomic_int plans;

fr_status plan_ramp(fr_context *ctx, planned_ramp_args *a) {
    if (a->start < 0) return fr_fail(ctx, "start must not be negative, got %lld", (long long)a->start);
    float *ramp = fr_scratch(ctx, a->N, sizeof *ramp);
    for (int64_t i = 0; ramp && i < a->N; i++) ramp[i] = (float)(a->start + i);
    a->planned = ramp;
    plans = a->x.data || plans < 0 ? -1 : plans + 1;
    return ramp ? FR_OK : FR_ERROR;
}

fr_status ramp_cpu(fr_context *ctx, const planned_ramp_args *a) {
    (void)ctx;
    const float *x = a->x.data, *ramp = a->planned;
    for (int64_t i = 0; i < fr_numel(&a->x); i++) ((float *)a->sums.data)[i] = x[i] + ramp[i % a->N];
    *(int64_t *)a->plans.data = plans;
    return FR_OK;
}

fr_status every_type_cpu(fr_context *ctx, const planned_every_type_args *a) {
    (void)ctx;
    double sum = (double)strlen(a->text) + (double)(a->has_dtype ? fr_dtype_size(a->dtype) : 0);
    for (int64_t i = 0; i < a->reals.size; i++) sum += a->reals.data[i];
    for (int64_t i = 0; i < a->flags.size; i++) sum += a->flags.data[i];
    for (int64_t i = 0; i < a->sizes.size; i++) sum += (double)a->sizes.data[i];
    for (int64_t i = 0; i < a->more.size; i++)
        if (fr_present(&a->more.data[i])) sum += *(const float *)a->more.data[i].data;
    for (int64_t i = 0; i < a->N; i++) ((float *)a->out.data)[i] = ((const float *)a->x.data)[i] + (float)sum;
    return FR_OK;
}
