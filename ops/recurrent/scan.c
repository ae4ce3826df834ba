/* A strip's state is transposed, so that channels lie across the lanes and no sum crosses them. */
#include "ferrule.h"

#include "pieces.h"
#include "strips.h"

#include <string.h>

typedef ferrule_selective_scan_args arguments;

typedef struct job {
    const arguments *a;
    chains chains;
    int64_t padded, room; /* N, and a worker's floats */
    float *work;
} job;

/* From `count` rows of `size`, each at its own place. */
static void load_transposed(const float *from, const int64_t *rows, int64_t count, int64_t size, strip *to) {
    for (int64_t v = 0; v < VECTORS; v++) {
        for (int64_t n = 0; n < size; n += FR_LANES) {
            fr_vf block[FR_LANES];
            FR_UNROLL
            for (int i = 0; i < FR_LANES; i++) {
                const int64_t c = v * FR_LANES + i;
                block[i] =
                    c < count ? fr_vload_some(from, rows[c] * size + n, FR_FLOAT32, size - n) : fr_vsplat(0);
            }
            fr_vtranspose(block);
            FR_UNROLL
            for (int i = 0; i < FR_LANES; i++) to[n + i][v] = block[i];
        }
    }
}

static void store_transposed(strip *from, int64_t count, int64_t size, float *to, intptr_t ahead) {
    for (int64_t first = 0; first < count; first += FR_LANES) {
        for (int64_t n = 0; n < size; n += FR_LANES) {
            fr_vf block[FR_LANES];
            FR_UNROLL
            for (int i = 0; i < FR_LANES; i++) block[i] = from[n + i][first / FR_LANES];
            fr_vtranspose(block);
            FR_UNROLL
            for (int i = 0; i < FR_LANES; i++)
                if (first + i < count) store_state(to + (first + i) * size + n, size - n, block[i], ahead);
        }
    }
}

FR_INLINE void advance(bool has_one_rate, int64_t size, const strip steps, strip *rates,
                       const float *to_state, const float *from_state, strip *state, strip values) {
    strip inputs, decays, sums;
    EACH_VECTOR inputs[v] = steps[v] * values[v], sums[v] = fr_vsplat(0),
                decays[v] = fr_vexp(steps[v] * rates[0][v]);
    for (int64_t n = 0; n < size; n++) {
        EACH_VECTOR {
            const fr_vf decay = has_one_rate ? decays[v] : fr_vexp(steps[v] * rates[n][v]);
            state[n][v] = fr_vfma(inputs[v], fr_vsplat(to_state[n]), decay * state[n][v]);
            sums[v] = fr_vfma(state[n][v], fr_vsplat(from_state[n]), sums[v]);
        }
    }
    EACH_VECTOR values[v] = sums[v];
}

static void run_strip(const job *j, int64_t chain, int64_t group, int64_t first, int64_t count, float *work) {
    const arguments *a = j->a;
    strip *state = (strip *)work, *rates = state + j->padded;
    float *to_state = (float *)(rates + j->padded), *from_state = to_state + j->padded;
    int64_t heads[STRIP], rows[STRIP];
    for (int64_t c = 0; c < count; c++) heads[c] = (first + c) / (a->C / a->H), rows[c] = c;
    load_transposed(a->rate.data, heads, count, a->R, rates);
    EACH_PIECE (p, j->chains, chain) {
        if (p->source >= 0)
            load_transposed(row_at(&a->state, p->source, first, 0), rows, count, a->N, state);
        else if (p->source == NO_STATE)
            memset(state, 0, (size_t)j->padded * sizeof *state);
        for (int64_t t = p->begin; t < p->end; t++) {
            const float *step = row_at(&a->step, p->batch, t, 0);
            float own[STRIP] = {0};
            strip steps, values;
            for (int64_t c = 0; c < count; c++) own[c] = step[heads[c]];
            load_strip(own, FR_FLOAT32, STRIP, steps);
            load_strip(row_at(&a->x, p->batch, t, first), a->T, count, values);
            widen_row(row_at(&a->to_state, p->batch, t, group), a->T, a->N, to_state);
            widen_row(row_at(&a->from_state, p->batch, t, group), a->T, a->N, from_state);
            if (a->R == 1)
                advance(true, a->N, steps, rates, to_state, from_state, state, values);
            else
                advance(false, a->N, steps, rates, to_state, from_state, state, values);
            store_strip(values, count, row_at(&a->y, p->batch, t, first), FR_FLOAT32);
        }
        if (p->target >= 0)
            store_transposed(state, count, a->N, row_at(&a->final_state, p->target, first, 0),
                             distance_to(&a->state, p->source, &a->final_state, p->target) +
                                 a->N * (intptr_t)sizeof(strip));
    }
}

static void run_strips(void *data, int64_t begin, int64_t end, int worker) {
    const job *j = data;
    const int64_t groups = j->a->G, each = j->a->C / groups, strips = fr_ceil_div(each, STRIP);
    for (int64_t i = begin; i < end; i++) {
        const int64_t group = i / strips % groups, first = i % strips * STRIP;
        run_strip(j, i / strips / groups, group, group * each + first, fr_min(STRIP, each - first),
                  j->work + worker * j->room);
    }
    fr_end_streams();
}

static fr_status run(fr_context *ctx, const arguments *a, chains all) {
    const int64_t padded = fr_round_up(a->N, FR_LANES);
    job j = {a, all, padded, 2 * (STRIP + 1) * padded, NULL};
    if (!all.pieces || !(j.work = fr_scratch(ctx, fr_threads(ctx) * j.room, sizeof(float)))) return FR_ERROR;
    fr_parallel_for(ctx, all.count * a->G * fr_ceil_div(a->C / a->G, STRIP),
                    grain_of(all.tokens, a->N * STRIP), run_strips, &j);
    return FR_OK;
}

fr_status selective_scan_cpu(fr_context *ctx, const arguments *a) {
    return run(ctx, a, whole_sequences(ctx, a->B, a->L, &a->state));
}

fr_status packed_selective_scan_cpu(fr_context *ctx, const ferrule_packed_selective_scan_args *a) {
    const arguments own = {IN_POOL(a),
                           .x = a->x,
                           .step = a->step,
                           .rate = a->rate,
                           .to_state = a->to_state,
                           .from_state = a->from_state,
                           .C = a->C,
                           .H = a->H,
                           .G = a->G,
                           .N = a->N,
                           .R = a->R};
    return run(ctx, &own, PACKED_SEQUENCES(ctx, a));
}
