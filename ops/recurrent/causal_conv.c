#include "ferrule.h"

#include "pieces.h"
#include "strips.h"

#include <string.h>

enum { MOST_TAPS = 16, TOKENS = 32 };

typedef ferrule_causal_conv1d_args arguments;

typedef struct job {
    const arguments *a;
    chains chains;
} job;

/* From [channel][tap] to a strip for each tap. With constant sizes, the compiler shuffles vectors. */
FR_INLINE void load_taps(fr_dtype dtype, const void *from, int64_t count, int64_t taps, strip *to) {
    float given[STRIP * MOST_TAPS], own[MOST_TAPS][STRIP];
    for (int64_t i = 0; i < STRIP * taps; i += FR_LANES)
        fr_vstore(given + i, from ? load_within(from, i, dtype, count * taps) : fr_vsplat(0));
    for (int64_t c = 0; c < STRIP; c++)
        for (int64_t tap = 0; tap < taps; tap++) own[tap][c] = given[c * taps + tap];
    memcpy(to, own, (size_t)taps * sizeof *to);
}

FR_INLINE void store_taps(fr_dtype dtype, strip *from, int64_t count, int64_t taps, void *to) {
    float wanted[STRIP * MOST_TAPS], own[MOST_TAPS][STRIP];
    memcpy(own, from, (size_t)taps * sizeof *from);
    for (int64_t c = 0; c < STRIP; c++)
        for (int64_t tap = 0; tap < taps; tap++) wanted[c * taps + tap] = own[tap][c];
    for (int64_t i = 0; i < count * taps; i += FR_LANES)
        fr_vstore_some(to, i, dtype, count * taps - i, fr_vload(wanted + i));
}

FR_INLINE void convolve(fr_dtype dtype, int64_t taps, const job *j, int64_t chain, int64_t first) {
    const arguments *a = j->a;
    const int64_t count = fr_min(STRIP, a->C - first);
    strip weights[MOST_TAPS], window[MOST_TAPS + TOKENS], bias = {{0}};
    load_taps(dtype, fr_at(&a->weight, first * taps), count, taps, weights);
    if (fr_present(&a->bias)) load_strip(fr_at(&a->bias, first), dtype, count, bias);
    EACH_PIECE (p, j->chains, chain) {
        if (p->source != KEPT)
            load_taps(dtype, p->source < 0 ? NULL : row_at(&a->state, p->source, first, 0), count, taps,
                      window);
        for (int64_t start = p->begin; start < p->end; start += TOKENS) {
            const int64_t tokens = fr_min(TOKENS, p->end - start);
            for (int64_t t = 0; t < tokens; t++)
                load_strip(row_at(&a->x, p->batch, start + t, first), dtype, count, window[taps + t]);
            for (int64_t t = 0; t < tokens; t++) {
                strip sums;
                EACH_VECTOR sums[v] = bias[v];
                for (int64_t tap = 0; tap < taps; tap++)
                    EACH_VECTOR sums[v] = fr_vfma(weights[tap][v], window[t + 1 + tap][v], sums[v]);
                if (a->silu) {
                    EACH_VECTOR sums[v] /= 1.0f + fr_vexp(-sums[v]);
                }
                store_strip(sums, count, row_at(&a->y, p->batch, start + t, first), dtype);
            }
            memmove(window, window + tokens, (size_t)taps * sizeof *window);
        }
        if (p->target >= 0)
            store_taps(dtype, window, count, taps, row_at(&a->final_state, p->target, first, 0));
    }
}

static void convolve_strips(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const job *j = data;
    const int64_t strips = fr_ceil_div(j->a->C, STRIP), taps = j->a->W;
    for (int64_t i = begin; i < end; i++) {
        if (taps == 4)
            WITH_FLOAT(j->a->T, convolve, 4, j, i / strips, i % strips * STRIP);
        else
            WITH_FLOAT(j->a->T, convolve, taps, j, i / strips, i % strips * STRIP);
    }
}

static fr_status run(fr_context *ctx, const arguments *a, chains all) {
    if (!all.pieces) return FR_ERROR;
    fr_parallel_for(ctx, all.count * fr_ceil_div(a->C, STRIP), grain_of(all.tokens + 2, a->W * STRIP),
                    convolve_strips, &(job){a, all});
    return FR_OK;
}

fr_status causal_conv1d_cpu(fr_context *ctx, const arguments *a) {
    return run(ctx, a, whole_sequences(ctx, a->B, a->L, &a->state));
}

fr_status packed_causal_conv1d_cpu(fr_context *ctx, const ferrule_packed_causal_conv1d_args *a) {
    const arguments own = {IN_POOL(a), .x = a->x, .weight = a->weight, .bias = a->bias, .silu = a->silu,
                           .C = a->C,  .W = a->W};
    return run(ctx, &own, PACKED_SEQUENCES(ctx, a));
}
