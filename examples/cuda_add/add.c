#include "cuda_add.h"

fr_status add_cpu(fr_context *ctx, const cuda_add_add_args *a) {
    (void)ctx;
    const float *x = a->x.data, *y = a->y.data;
    float *out = a->out.data;
    for (int64_t i = 0, count = fr_numel(&a->x); i < count; i++) out[i] = x[i] + (float)a->alpha * y[i];
    return FR_OK;
}
