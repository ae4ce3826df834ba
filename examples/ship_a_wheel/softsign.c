#include "softsign.h"

#include <math.h>

fr_status softsign_cpu(fr_context *ctx, const softsign_softsign_args *a) {
    (void)ctx;
    const float *x = a->x.data;
    float *out = a->out.data;
    for (int64_t i = 0, count = fr_numel(&a->x); i < count; i++) out[i] = x[i] / (1 + fabsf(x[i]));
    return FR_OK;
}

fr_status softsign_backward_cpu(fr_context *ctx, const softsign_softsign_backward_args *a) {
    (void)ctx;
    const float *grad = a->grad.data, *x = a->x.data;
    float *out = a->out.data;
    for (int64_t i = 0, count = fr_numel(&a->x); i < count; i++) {
        float divisor = 1 + fabsf(x[i]);
        out[i] = grad[i] / (divisor * divisor);
    }
    return FR_OK;
}
