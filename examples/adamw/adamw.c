#include "optim.h"

#include <math.h>

/* The items are the elements of all the tensors end to end, so threads share them evenly whatever their
 * sizes. */
static fr_status update(const fr_work *work) {
    const optim_adamw__args *a = work->args;
    const float beta1 = (float)a->beta1, beta2 = (float)a->beta2, eps = (float)a->eps,
                rest1 = (float)(1 - a->beta1), rest2 = (float)(1 - a->beta2),
                kept = (float)(1 - a->lr.real * a->weight_decay),
                rate = (float)(a->lr.real / (1 - pow(a->beta1, a->step.real))),
                correction = (float)(1 / sqrt(1 - pow(a->beta2, a->step.real)));
    for (int64_t t = 0, first = 0; t < a->params.size && first < work->end;
         first += fr_numel(&a->params.data[t++])) {
        fr_element *restrict param = a->params.data[t].data;
        const fr_element *restrict grads = a->grads.data[t].data;
        float *restrict mean = a->exp_avgs.data[t].data, *restrict square = a->exp_avg_sqs.data[t].data;
        const int64_t end = fr_min(work->end - first, fr_numel(&a->params.data[t]));
        for (int64_t i = fr_max(work->begin - first, 0); i < end; i++) {
            const float grad = fr_widen(grads[i]);
            mean[i] = beta1 * mean[i] + rest1 * grad;
            square[i] = beta2 * square[i] + rest2 * grad * grad;
            param[i] =
                fr_narrow(fr_widen(param[i]) * kept - rate * mean[i] / (sqrtf(square[i]) * correction + eps));
        }
    }
    return FR_OK;
}

fr_status adamw_cpu(fr_context *ctx, const optim_adamw__args *a) {
    int64_t count = 0;
    for (int64_t t = 0; t < a->params.size; t++) count += fr_numel(&a->params.data[t]);
    return fr_parallel(ctx, a, count, 16384, 0, update);
}
