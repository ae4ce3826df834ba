/* A vector holds neighbouring elements of one channel's state, and stays in a register for a chunk of steps.
 */
#include "mamba.h"

#include "lanes.h"

enum { CHUNK = 16 };

/* Up to CHUNK steps of one channel of one sequence. */
typedef struct chunk {
    int64_t count, at, step, state; /* the last three are offsets in u, in B and in states */
    real u[CHUNK], delta[CHUNK];
} chunk;

static void read_chunk(chunk *c, const fr_tensor *u, const fr_tensor *delta, int64_t width, int64_t row,
                       int64_t start) {
    const int64_t length = u->sizes[2];
    c->count = fr_min(CHUNK, length - start);
    c->at = row * length + start;
    c->step = (row / u->sizes[1] * length + start) * width;
    c->state = (row * fr_ceil_div(length, CHUNK) + start / CHUNK) * width;
    for (int64_t i = 0; i < c->count; i += LANES) {
        store_reals(c->u + i, LANES, load(u, c->at + i, c->count - i));
        store_reals(c->delta + i, LANES, load(delta, c->at + i, c->count - i));
    }
}

static fr_status forward_rows(const fr_work *work) {
    const mamba_selective_scan_args *a = work->args;
    const int64_t width = a->N;
    for (int64_t row = work->begin, d = row % a->Channels; row < work->end; d = ++row % a->Channels)
        for (int64_t start = 0; start < a->L; start += CHUNK) {
            chunk c;
            read_chunk(&c, &a->u, &a->delta, width, row, start);
            real y[CHUNK] = {0}, *state = fr_at(&a->states, c.state);
            for (int64_t n = 0, left = width; left > 0; n += LANES, left -= LANES) {
                const vec rate = load_reals(fr_at(&a->A, d * width + n), left);
                vec h = start ? load_reals(state - width + n, left) : splat(0);
                for (int64_t i = 0, step = c.step + n; i < c.count; i++, step += width) {
                    h = multiply_add(exponential(c.delta[i] * rate), h,
                                     c.delta[i] * c.u[i] * load(&a->B, step, left));
                    y[i] += sum(trim(h * load(&a->C, step, left), left));
                }
                store_reals(state + n, left, h);
            }
            for (int64_t i = 0; i < c.count; i += LANES) {
                vec out = load_reals(y + i, LANES);
                if (fr_present(&a->D)) out += FR_AT(real, &a->D, d) * load_reals(c.u + i, LANES);
                store(&a->y, c.at + i, c.count - i, out);
            }
        }
    return FR_OK;
}

fr_status selective_scan_cpu(fr_context *ctx, const mamba_selective_scan_args *a) {
    return fr_parallel(ctx, a, a->Batch * a->Channels, 16384 / (a->L * a->N + 1), 0, forward_rows);
}

typedef mamba_selective_scan_backward_args backward_args;

/* `carried` is the state's gradient. `sums` has those of B and then of C, which every channel adds to. */
static void backward_chunk(const backward_args *a, int64_t row, int64_t start, real *carried, double *sums) {
    const int64_t width = a->N, d = row % a->Channels;
    double *of_b = sums, *of_c = sums + fr_numel(&a->B);
    real grad[CHUNK], of_input[CHUNK] = {0}, of_delta[CHUNK] = {0};
    chunk c;
    read_chunk(&c, &a->u, &a->delta, width, row, start);
    for (int64_t i = 0; i < c.count; i++) grad[i] = fr_load(&a->grad_y, c.at + i);
    for (int64_t n = 0, left = width; left > 0; n += LANES, left -= LANES) {
        const vec rate = load_reals(fr_at(&a->A, d * width + n), left);
        vec decays[CHUNK], h[CHUNK + 1], of_h = load_reals(carried + n, left), of_rate = {0};
        h[0] = start ? load_reals(fr_at(&a->states, c.state - width + n), left) : splat(0);
        for (int64_t i = 0, step = c.step + n; i < c.count; i++, step += width) {
            decays[i] = exponential(c.delta[i] * rate);
            h[i + 1] = multiply_add(decays[i], h[i], c.delta[i] * c.u[i] * load(&a->B, step, left));
        }
        for (int64_t i = c.count - 1, step = c.step + i * width + n; i >= 0; i--, step -= width) {
            of_h += grad[i] * load(&a->C, step, left);
            of_input[i] += sum(trim(of_h * load(&a->B, step, left), left));
            add_to(of_b + step, left, of_h * (c.delta[i] * c.u[i]));
            add_to(of_c + step, left, grad[i] * h[i + 1]);
            of_h *= decays[i];
            const vec of_exponent = of_h * h[i];
            of_delta[i] += sum(trim(of_exponent * rate, left));
            of_rate += of_exponent * c.delta[i];
        }
        real *grad_rate = fr_at(&a->grad_A, d * width + n);
        store_reals(grad_rate, left, load_reals(grad_rate, left) + of_rate);
        store_reals(carried + n, left, of_h);
    }
    const bool skips = fr_present(&a->D);
    real of_skip = 0;
    for (int64_t i = 0; i < c.count; i++) {
        fr_store(&a->grad_u, c.at + i,
                 of_input[i] * c.delta[i] + (skips ? grad[i] * FR_AT(real, &a->D, d) : 0));
        fr_store(&a->grad_delta, c.at + i, of_delta[i] + of_input[i] * c.u[i]);
        of_skip += grad[i] * c.u[i];
    }
    if (skips) FR_AT(real, &a->grad_D, d) += of_skip;
}

static fr_status backward_channels(const fr_work *work) {
    const backward_args *a = work->args;
    real *carried = work->scratch;
    for (int64_t d = work->begin; d < work->end; d++)
        for (int64_t b = 0; b < a->Batch; b++) {
            for (int64_t n = 0; n < a->N; n++) carried[n] = 0;
            for (int64_t start = fr_round_up(a->L, CHUNK) - CHUNK; start >= 0; start -= CHUNK)
                backward_chunk(a, b * a->Channels + d, start, carried, work->partial);
        }
    return FR_OK;
}

fr_status selective_scan_backward_cpu(fr_context *ctx, const backward_args *a) {
    const int64_t count = fr_numel(&a->B), scratch = a->N * (int64_t)sizeof(real);
    double *sums = fr_scratch(ctx, 2 * count, sizeof *sums);
    if (!sums) return FR_ERROR;
    FR_TRY(fr_parallel_sum(ctx, a, a->Channels, 32, scratch, backward_channels, sums, 2 * count));
    for (int64_t i = 0; i < count; i++)
        fr_store(&a->grad_B, i, (real)sums[i]), fr_store(&a->grad_C, i, (real)sums[count + i]);
    return FR_OK;
}
