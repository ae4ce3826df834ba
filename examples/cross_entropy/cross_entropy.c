#include "losses.h"

#include <ferrule/vec.h>
#include <math.h>

/* Lanes past the end of the row are -infinity. */
static fr_vf load_logits(const void *row, int64_t v, int64_t width) {
    const fr_vf some = fr_vload_some(row, v, FR_DTYPE, width - v);
    return fr_vselect(fr_viota() < (int32_t)fr_min(width - v, FR_LANES), some, fr_vsplat(-INFINITY));
}

static float log_sum_exp(const void *row, int64_t width) {
    fr_vf peaks = fr_vsplat(-INFINITY), sums = {0};
    for (int64_t v = 0; v < width; v += FR_LANES) peaks = fr_vmax(peaks, load_logits(row, v, width));
    const float largest = fr_vlargest(peaks), peak = isfinite(largest) ? largest : 0;
    for (int64_t v = 0; v < width; v += FR_LANES) sums += fr_vexp(load_logits(row, v, width) - peak);
    return peak + logf(fr_vsum(sums));
}

static fr_status forward_rows(const fr_work *work) {
    const losses_cross_entropy_args *a = work->args;
    double *loss_and_count = work->partial;
    for (int64_t n = work->begin; n < work->end; n++) {
        const int64_t target = FR_AT(int64_t, &a->target, n);
        const float log_sum = FR_AT(float, &a->log_sums, n) = log_sum_exp(fr_at(&a->logits, n * a->V), a->V);
        const float loss = target == a->ignore_index ? 0 : log_sum - fr_load(&a->logits, n * a->V + target);
        if (a->reduction == LOSSES_CROSS_ENTROPY_REDUCTION_NONE) FR_AT(float, &a->loss, n) = loss;
        loss_and_count[0] += loss, loss_and_count[1] += target != a->ignore_index;
    }
    return FR_OK;
}

fr_status cross_entropy_cpu(fr_context *ctx, const losses_cross_entropy_args *a) {
    double sums[2];
    FR_TRY(fr_parallel_sum(ctx, a, a->N, 16384 / a->V, 0, forward_rows, sums, 2));
    if (a->reduction != LOSSES_CROSS_ENTROPY_REDUCTION_NONE)
        *(float *)a->loss.data =
            (float)(a->reduction == LOSSES_CROSS_ENTROPY_REDUCTION_MEAN ? sums[0] / sums[1] : sums[0]);
    return FR_OK;
}

static fr_status backward_rows(const fr_work *work) {
    const losses_cross_entropy_backward_args *a = work->args;
    const int64_t *targets = a->target.data;
    const bool is_mean = a->reduction == LOSSES_CROSS_ENTROPY_BACKWARD_REDUCTION_MEAN;
    int64_t count = !is_mean;
    for (int64_t n = 0; is_mean && n < a->N; n++) count += targets[n] != a->ignore_index;
    for (int64_t n = work->begin; n < work->end; n++) {
        const bool counts = targets[n] != a->ignore_index;
        /* A reduced loss has no dimension, so every n gives its one element. */
        const float scale = counts ? FR_AT(float, &a->grad_loss, n) / (float)count : 0;
        const void *row = fr_at(&a->logits, n * a->V);
        for (int64_t v = 0; v < a->V; v += FR_LANES) {
            const fr_vf chances = fr_vexp(load_logits(row, v, a->V) - FR_AT(float, &a->log_sums, n));
            const fr_vi is_target =
                fr_viota() == (int32_t)(counts ? fr_min(fr_max(targets[n] - v, -1), FR_LANES) : -1);
            const fr_vf grads = counts ? fr_vselect(is_target, chances - 1, chances) * scale : fr_vsplat(0);
            fr_vstore_some(fr_at(&a->grad_logits, n * a->V), v, FR_DTYPE, a->V - v, grads);
        }
    }
    return FR_OK;
}

fr_status cross_entropy_backward_cpu(fr_context *ctx, const losses_cross_entropy_backward_args *a) {
    return fr_parallel(ctx, a, a->N, 16384 / a->V, 0, backward_rows);
}
