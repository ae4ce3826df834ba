#include "mamba.h"

#include <tgmath.h>

typedef fr_accumulator real;

/* One channel of one sequence, before the activation. */
static void convolve(const fr_tensor *x, const fr_tensor *weight, const fr_tensor *bias, int64_t b, int64_t d,
                     real *restrict row, real *restrict sums) {
    const int64_t length = x->sizes[2], width = weight->sizes[1];
    const real start = fr_present(bias) ? fr_load(bias, d) : 0;
    for (int64_t t = 0; t < length; t++) row[t] = fr_load(x, FR_OFFSET(x, b, d, t)), sums[t] = start;
    for (int64_t lag = 0; lag < width; lag++) {
        const real w = fr_load(weight, FR_OFFSET(weight, d, width - 1 - lag));
        for (int64_t t = lag; t < length; t++) sums[t] += w * row[t - lag];
    }
}

static real sigmoid(real x) { return 1 / (1 + exp(-x)); }

static fr_status forward_rows(const fr_work *work) {
    const mamba_causal_conv1d_args *a = work->args;
    real *row = work->scratch, *sums = row + a->L;
    for (int64_t i = work->begin; i < work->end; i++) {
        convolve(&a->x, &a->weight, &a->bias, i / a->D, i % a->D, row, sums);
        for (int64_t t = 0; t < a->L; t++)
            fr_store(&a->out, i * a->L + t, a->silu ? sums[t] * sigmoid(sums[t]) : sums[t]);
    }
    return FR_OK;
}

fr_status causal_conv1d_cpu(fr_context *ctx, const mamba_causal_conv1d_args *a) {
    return fr_parallel(ctx, a, a->B * a->D, 4096 / (a->L + 1), 2 * a->L * (int64_t)sizeof(real),
                       forward_rows);
}

/* A job has whole channels, so nothing else adds to their filters' gradients. */
static fr_status backward_channels(const fr_work *work) {
    const mamba_causal_conv1d_backward_args *a = work->args;
    real *restrict row = work->scratch, *restrict grad = row + a->L, *restrict back = grad + a->L,
                   *by_lag = back + a->L;
    for (int64_t d = work->begin; d < work->end; d++) {
        real of_bias = 0;
        for (int64_t lag = 0; lag < a->W; lag++) by_lag[lag] = 0;
        for (int64_t b = 0, first = d * a->L; b < a->B; b++, first += a->D * a->L) {
            convolve(&a->x, &a->weight, &a->bias, b, d, row, grad);
            for (int64_t t = 0; t < a->L; t++) {
                const real gate = a->silu ? sigmoid(grad[t]) : 1;
                grad[t] = fr_load(&a->grad, first + t) * (a->silu ? gate * (1 + grad[t] * (1 - gate)) : 1);
                of_bias += grad[t], back[t] = 0;
            }
            for (int64_t lag = 0; lag < a->W; lag++) {
                real w = fr_load(&a->weight, (d + 1) * a->W - 1 - lag), sum = 0;
                for (int64_t t = lag; t < a->L; t++)
                    back[t - lag] += w * grad[t], sum += row[t - lag] * grad[t];
                by_lag[lag] += sum;
            }
            for (int64_t t = 0; t < a->L; t++) fr_store(&a->grad_x, first + t, back[t]);
        }
        for (int64_t lag = 0; lag < a->W; lag++)
            fr_store(&a->grad_weight, (d + 1) * a->W - 1 - lag, by_lag[lag]);
        if (fr_present(&a->grad_bias)) fr_store(&a->grad_bias, d, of_bias);
    }
    return FR_OK;
}

fr_status causal_conv1d_backward_cpu(fr_context *ctx, const mamba_causal_conv1d_backward_args *a) {
    const int64_t scratch = (3 * a->L + a->W) * (int64_t)sizeof(real);
    return fr_parallel(ctx, a, a->D, 4096 / (a->B * a->L + 1), scratch, backward_channels);
}
