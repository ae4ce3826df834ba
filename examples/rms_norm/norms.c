#include "norms.h"

#include <ferrule/random.h>
#include <math.h>

enum { GRAIN = 16384, LANES = 16 };

/* 1 / sqrt(mean(x^2) + eps) of the row at `start`. Separate sums let the compiler use vectors. */
static fr_accumulator inverse_rms(const fr_tensor *x, int64_t start, int64_t width, double eps) {
    fr_accumulator sums[LANES] = {0};
    double total = 0;
    int64_t d = 0;
    for (; d + LANES <= width; d += LANES)
        for (int lane = 0; lane < LANES; lane++)
            sums[lane] += fr_load(x, start + d + lane) * fr_load(x, start + d + lane);
    for (; d < width; d++) total += fr_load(x, start + d) * fr_load(x, start + d);
    for (int lane = 0; lane < LANES; lane++) total += sums[lane];
    return (fr_accumulator)(1 / sqrt(total / (double)width + eps));
}

static fr_status forward_rows(const fr_work *work) {
    const norms_rms_norm_args a = *(const norms_rms_norm_args *)work->args;
    for (int64_t start = work->begin * a.D; start < work->end * a.D; start += a.D) {
        const fr_accumulator scale = inverse_rms(&a.x, start, a.D, a.eps);
        for (int64_t d = 0; d < a.D; d++)
            fr_store(&a.out, start + d, fr_load(&a.x, start + d) * scale * fr_load(&a.weight, d));
    }
    return FR_OK;
}

fr_status rms_norm_cpu(fr_context *ctx, const norms_rms_norm_args *a) {
    return fr_parallel(ctx, a, fr_numel(&a->x) / a->D, GRAIN / a->D, 0, forward_rows);
}

static fr_status backward_rows(const fr_work *work) {
    const norms_rms_norm_backward_args *a = work->args;
    double *grad_weight = work->partial;
    for (int64_t start = work->begin * a->D; start < work->end * a->D; start += a->D) {
        const double scale = inverse_rms(&a->x, start, a->D, a->eps);
        double along = 0;
        for (int64_t d = 0; d < a->D; d++) {
            const double term = fr_load(&a->grad, start + d) * scale * fr_load(&a->x, start + d);
            grad_weight[d] += term;
            along += term * fr_load(&a->weight, d) / (double)a->D;
        }
        for (int64_t d = 0; d < a->D; d++) {
            const double direct = (double)fr_load(&a->grad, start + d) * fr_load(&a->weight, d);
            fr_store(&a->grad_x, start + d,
                     (fr_accumulator)(scale * (direct - along * scale * fr_load(&a->x, start + d))));
        }
    }
    return FR_OK;
}

fr_status rms_norm_backward_cpu(fr_context *ctx, const norms_rms_norm_backward_args *a) {
    double *sums = fr_scratch(ctx, a->D, sizeof *sums);
    if (!sums) return FR_ERROR;
    FR_TRY(fr_parallel_sum(ctx, a, fr_numel(&a->x) / a->D, GRAIN / a->D, 0, backward_rows, sums, a->D));
    for (int64_t d = 0; d < a->D; d++) fr_store(&a->grad_weight, d, (fr_accumulator)sums[d]);
    return FR_OK;
}

fr_status add_cpu(fr_context *ctx, const norms_add__args *a) {
    (void)ctx;
    for (int64_t i = 0, count = fr_numel(&a->x); i < count; i++)
        fr_store(&a->residual, i,
                 fr_load(&a->residual, i) + (fr_accumulator)a->alpha.real * fr_load(&a->x, i));
    return FR_OK;
}

fr_status dropout_cpu(fr_context *ctx, const norms_dropout_args *a) {
    (void)ctx;
    const fr_accumulator scale = (fr_accumulator)(1 / (1 - a->p.real));
    for (int64_t i = 0, count = fr_numel(&a->x); i < count; i++)
        fr_store(&a->out, i, fr_uniform(a->generator, i) < (float)a->p.real ? 0 : fr_load(&a->x, i) * scale);
    return FR_OK;
}
