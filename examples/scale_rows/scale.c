#include "demo.h" /* generated: the argument structs and these prototypes */

#include <string.h>

fr_status scale_rows_cpu(fr_context *ctx, const demo_scale_rows_args *a) {
    (void)ctx;
    const float *x = a->x.data, *weight = a->weight.data;
    float *out = a->out.data;
    for (int64_t i = 0; i < fr_numel(&a->x); i++) out[i] = x[i] * weight[i % a->D] * (float)a->alpha;
    return FR_OK;
}

fr_status append_cpu(fr_context *ctx, const demo_append_args *a) {
    (void)ctx;
    memcpy(fr_at(&a->cache, a->start * a->D), a->rows.data, (size_t)(a->S * a->D) * sizeof(float));
    return FR_OK;
}
