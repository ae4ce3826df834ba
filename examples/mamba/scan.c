#include "mamba.h"

#include <tgmath.h>

typedef fr_accumulator real; /* the contract's Acc */
enum { CHUNK = 16 };

static fr_status forward_rows(const fr_work *work) {
    const mamba_selective_scan_args *a = work->args;
    real *h = work->scratch;
    for (int64_t row = work->begin; row < work->end; row++) {
        const int64_t b = row / a->Channels, d = row % a->Channels;
        const real *rates = fr_at(&a->A, d * a->N);
        for (int64_t n = 0; n < a->N; n++) h[n] = 0;
        for (int64_t t = 0; t < a->L; t++) {
            const int64_t at = row * a->L + t, step = (b * a->L + t) * a->N;
            const real u = fr_load(&a->u, at), delta = fr_load(&a->delta, at);
            real y = fr_present(&a->D) ? FR_AT(real, &a->D, d) * u : 0;
            for (int64_t n = 0; n < a->N; n++) {
                h[n] = exp(delta * rates[n]) * h[n] + delta * u * fr_load(&a->B, step + n);
                y += h[n] * fr_load(&a->C, step + n);
            }
            fr_store(&a->y, at, y);
            if (t % CHUNK == CHUNK - 1 || t == a->L - 1)
                for (int64_t n = 0; n < a->N; n++) FR_AT(real, &a->states, b, d, t / CHUNK, n) = h[n];
        }
    }
    return FR_OK;
}

fr_status selective_scan_cpu(fr_context *ctx, const mamba_selective_scan_args *a) {
    const int64_t grain = 2048 / (a->L * a->N + 1);
    return fr_parallel(ctx, a, a->Batch * a->Channels, grain, a->N * (int64_t)sizeof(real), forward_rows);
}

typedef mamba_selective_scan_backward_args backward_args;

/* `sums` has the gradients of B and then of C, which every channel adds to. */
static void backward_row(const backward_args *a, int64_t b, int64_t d, real *scratch, double *sums) {
    const int64_t width = a->N, first = (b * a->Channels + d) * a->L;
    real *carried = scratch, *decays = carried + width, *h = decays + CHUNK * width,
         *of_rates = fr_at(&a->grad_A, d * width);
    const real *rates = fr_at(&a->A, d * width);
    for (int64_t n = 0; n < width; n++) carried[n] = 0;
    for (int64_t chunk = fr_ceil_div(a->L, CHUNK) - 1; chunk >= 0; chunk--) {
        const int64_t start = chunk * CHUNK, count = fr_min(CHUNK, a->L - start);
        for (int64_t n = 0; n < width; n++) h[n] = chunk ? FR_AT(real, &a->states, b, d, chunk - 1, n) : 0;
        for (int64_t i = 0, at = first + start, step = (b * a->L + start) * width; i < count * width;
             i += width, at++)
            for (int64_t n = i; n < i + width; n++) {
                decays[n] = exp(fr_load(&a->delta, at) * rates[n - i]);
                h[n + width] =
                    decays[n] * h[n] + fr_load(&a->delta, at) * fr_load(&a->u, at) * fr_load(&a->B, step + n);
            }
        for (int64_t i = count - 1; i >= 0; i--) {
            const int64_t at = first + start + i, step = (b * a->L + start + i) * width;
            const real u = fr_load(&a->u, at), delta = fr_load(&a->delta, at), grad = fr_load(&a->grad_y, at);
            real of_input = 0, of_delta = 0;
            for (int64_t n = 0; n < width; n++) {
                const real of_h = carried[n] + grad * fr_load(&a->C, step + n);
                carried[n] = of_h * decays[i * width + n];
                const real of_exponent = carried[n] * h[i * width + n];
                of_input += of_h * fr_load(&a->B, step + n), of_delta += of_exponent * rates[n];
                of_rates[n] += of_exponent * delta;
                sums[step + n] += of_h * delta * u;
                sums[fr_numel(&a->B) + step + n] += grad * h[(i + 1) * width + n];
            }
            fr_store(&a->grad_u, at,
                     of_input * delta + (fr_present(&a->D) ? grad * FR_AT(real, &a->D, d) : 0));
            fr_store(&a->grad_delta, at, of_delta + of_input * u);
            if (fr_present(&a->D)) FR_AT(real, &a->grad_D, d) += grad * u;
        }
    }
}

static fr_status backward_channels(const fr_work *work) {
    const backward_args *a = work->args;
    for (int64_t d = work->begin; d < work->end; d++)
        for (int64_t b = 0; b < a->Batch; b++) backward_row(a, b, d, work->scratch, work->partial);
    return FR_OK;
}

fr_status selective_scan_backward_cpu(fr_context *ctx, const backward_args *a) {
    const int64_t count = fr_numel(&a->B), scratch = (2 * CHUNK + 2) * a->N * (int64_t)sizeof(real);
    double *sums = fr_scratch(ctx, 2 * count, sizeof *sums);
    if (!sums) return FR_ERROR;
    FR_TRY(fr_parallel_sum(ctx, a, a->Channels, 32, scratch, backward_channels, sums, 2 * count));
    for (int64_t i = 0; i < count; i++)
        fr_store(&a->grad_B, i, (real)sums[i]), fr_store(&a->grad_C, i, (real)sums[count + i]);
    return FR_OK;
}
