#include "ferrule_negate.h"

fr_status negate_cpu(fr_context *ctx, const ferrule_negate_negate_args *a) {
    (void)ctx;
    const float *x = a->x.data;
    float *out = a->out.data;
    for (int64_t i = 0, count = fr_numel(&a->x); i < count; i++) out[i] = -x[i];
    return FR_OK;
}
