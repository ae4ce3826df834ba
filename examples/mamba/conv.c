/* A vector holds neighbouring steps of one channel. */
#include "mamba.h"

#include "lanes.h"

/* A worker's copy of a channel's filter and of one of its rows, which has W zeros before it. */
typedef struct channel {
    real *filter, *row, bias;
    int64_t width;
} channel;

/* In reals. Rows are padded to whole vectors. */
static int64_t channel_size(int64_t length, int64_t width) { return 2 * width + length + LANES; }

static channel open_channel(real *scratch, const fr_tensor *weight, const fr_tensor *bias, int64_t d) {
    const int64_t width = weight->sizes[1];
    const channel c = {scratch, scratch + 2 * width, fr_present(bias) ? fr_load(bias, d) : 0, width};
    for (int64_t lag = 0; lag < width; lag++)
        c.filter[lag] = fr_load(weight, (d + 1) * width - 1 - lag), c.row[-1 - lag] = 0;
    return c;
}

static void read_row(const channel *c, const fr_tensor *x, int64_t b, int64_t d) {
    const int64_t length = x->sizes[2], step = x->strides[2], first = b * x->strides[0] + d * x->strides[1];
    if (step == 1) {
        for (int64_t t = 0; t < length; t += LANES)
            store_reals(c->row + t, LANES, load(x, first + t, length - t));
        return;
    }
    for (int64_t t = 0; t < fr_round_up(length, LANES); t++)
        c->row[t] = t < length ? fr_load(x, first + t * step) : 0;
}

/* Before the activation. */
FR_INLINE vec convolve(const channel *c, int64_t t) {
    vec y = splat(c->bias);
    for (int64_t lag = 0; lag < c->width; lag++)
        y = multiply_add(splat(c->filter[lag]), load_reals(c->row + t - lag, LANES), y);
    return y;
}

static fr_status forward_rows(const fr_work *work) {
    const mamba_causal_conv1d_args *a = work->args;
    for (int64_t i = work->begin; i < work->end; i++) {
        const channel c = open_channel(work->scratch, &a->weight, &a->bias, i % a->D);
        read_row(&c, &a->x, i / a->D, i % a->D);
        for (int64_t t = 0; t < a->L; t += LANES) {
            const vec y = convolve(&c, t);
            store(&a->out, i * a->L + t, a->L - t, a->silu ? y * sigmoid(y) : y);
        }
    }
    return FR_OK;
}

fr_status causal_conv1d_cpu(fr_context *ctx, const mamba_causal_conv1d_args *a) {
    const int64_t scratch = channel_size(a->L, a->W) * (int64_t)sizeof(real);
    return fr_parallel(ctx, a, a->B * a->D, 16384 / (a->L + 1), scratch, forward_rows);
}

typedef mamba_causal_conv1d_backward_args backward_args;

/* Gives the row's part of the bias's gradient, and adds that of the filter's to `by_lag`. */
static real backward_row(const backward_args *a, const channel *c, int64_t first, real *grad, real *by_lag) {
    const int64_t length = a->L;
    vec of_bias = {0};
    for (int64_t t = 0; t < length; t += LANES) {
        vec g = load(&a->grad, first + t, length - t);
        if (a->silu) {
            const vec y = convolve(c, t), gate = sigmoid(y);
            g = trim(g * gate * (1 + y * (1 - gate)), length - t);
        }
        store_reals(grad + t, LANES, g);
        of_bias += g;
    }
    for (int64_t t = 0; t < length; t += LANES) {
        vec back = {0};
        for (int64_t lag = 0; lag < fr_min(c->width, length - t); lag++)
            back += trim(c->filter[lag] * load_reals(grad + t + lag, length - t - lag), length - t - lag);
        store(&a->grad_x, first + t, length - t, back);
    }
    for (int64_t lag = 0; lag < c->width; lag++) {
        vec total = {0};
        for (int64_t t = 0; t < length; t += LANES)
            total += trim(load_reals(c->row + t - lag, LANES) * load_reals(grad + t, LANES), length - t);
        by_lag[lag] += sum(total);
    }
    return sum(of_bias);
}

/* A job has whole channels, so nothing else adds to their filters' gradients. */
static fr_status backward_channels(const fr_work *work) {
    const backward_args *a = work->args;
    real *by_lag = (real *)work->scratch + channel_size(a->L, a->W), *grad = by_lag + a->W;
    for (int64_t d = work->begin; d < work->end; d++) {
        const channel c = open_channel(work->scratch, &a->weight, &a->bias, d);
        real of_bias = 0;
        for (int64_t lag = 0; lag < a->W; lag++) by_lag[lag] = 0;
        for (int64_t b = 0; b < a->B; b++) {
            read_row(&c, &a->x, b, d);
            of_bias += backward_row(a, &c, (b * a->D + d) * a->L, grad, by_lag);
        }
        for (int64_t lag = 0; lag < a->W; lag++)
            fr_store(&a->grad_weight, (d + 1) * a->W - 1 - lag, by_lag[lag]);
        if (fr_present(&a->grad_bias)) fr_store(&a->grad_bias, d, of_bias);
    }
    return FR_OK;
}

fr_status causal_conv1d_backward_cpu(fr_context *ctx, const backward_args *a) {
    const int64_t scratch = 2 * channel_size(a->L, a->W) * (int64_t)sizeof(real);
    return fr_parallel(ctx, a, a->D, 8192 / (a->B * a->L + 1), scratch, backward_channels);
}
