#include "ferrule.h"

#include "strips.h"

#include <string.h>

enum { MOST_TAPS = 16, TOKENS = 32 };

/* From [channel][tap] to a strip for each tap. */
FR_INLINE void load_taps(fr_dtype dtype, const void *from, int64_t count, int64_t taps, strip *to) {
    memset(to, 0, (size_t)taps * sizeof *to);
    for (int64_t tap = 0; from && tap < taps; tap++) {
        float own[STRIP] = {0};
        for (int64_t c = 0; c < count; c++) own[c] = fr_load_float(from, c * taps + tap, dtype);
        memcpy(to[tap], own, sizeof own);
    }
}

FR_INLINE void convolve(fr_dtype dtype, const ferrule_causal_conv1d_args *a, int64_t batch, int64_t first) {
    const int64_t count = fr_min(STRIP, a->C - first), taps = a->W, place = (batch * a->C + first) * taps;
    strip weights[MOST_TAPS], window[MOST_TAPS + TOKENS], bias = {{0}};
    load_taps(dtype, fr_at(&a->weight, first * taps), count, taps, weights);
    load_taps(dtype, fr_present(&a->state) ? fr_at(&a->state, place) : NULL, count, taps, window);
    if (fr_present(&a->bias)) load_strip(fr_at(&a->bias, first), dtype, count, bias);
    for (int64_t start = 0; start < a->L; start += TOKENS) {
        const int64_t tokens = fr_min(TOKENS, a->L - start);
        for (int64_t t = 0; t < tokens; t++)
            load_strip(row_at(&a->x, batch, start + t, first), dtype, count, window[taps + t]);
        for (int64_t t = 0; t < tokens; t++) {
            strip sums;
            EACH_VECTOR sums[v] = bias[v];
            for (int64_t tap = 0; tap < taps; tap++)
                EACH_VECTOR sums[v] = fr_vfma(weights[tap][v], window[t + 1 + tap][v], sums[v]);
            if (a->silu) {
                EACH_VECTOR sums[v] /= 1.0f + fr_vexp(-sums[v]);
            }
            store_strip(sums, count, row_at(&a->y, batch, start + t, first), dtype);
        }
        memmove(window, window + tokens, (size_t)taps * sizeof *window);
    }
    for (int64_t tap = 0; tap < taps; tap++) {
        float own[STRIP];
        memcpy(own, window[tap], sizeof own);
        for (int64_t c = 0; c < count; c++)
            fr_store_float(a->final_state.data, place + c * taps + tap, dtype, own[c]);
    }
}

static void convolve_strips(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const ferrule_causal_conv1d_args *a = data;
    const int64_t strips = fr_ceil_div(a->C, STRIP);
    for (int64_t i = begin; i < end; i++) WITH_FLOAT(a->T, convolve, a, i / strips, i % strips * STRIP);
}

fr_status causal_conv1d_cpu(fr_context *ctx, const ferrule_causal_conv1d_args *a) {
    fr_parallel_for(ctx, a->B * fr_ceil_div(a->C, STRIP), grain_of(a->L + 2, a->W * STRIP), convolve_strips,
                    (void *)a);
    return FR_OK;
}
