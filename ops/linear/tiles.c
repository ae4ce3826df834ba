/* Every `dtype`, `rows` and `panels` here is a constant once inlined. Of the inputs and the weights of a
 * step, whichever are fewer stay in registers. */
#include "tiles.h"

enum { MOST_VECTORS = TILE_PANELS * PANEL_VECTORS };

#define EACH(i, count)                                                                                       \
    FR_UNROLL                                                                                                \
    for (int i = 0; i < (count); i++) /* NOLINT(bugprone-macro-parentheses) */
#define EACH_SUM                                                                                             \
    EACH (r, rows)                                                                                           \
        EACH (v, panels * PANEL_VECTORS)

FR_INLINE float *sum_at(float *sums, int r, int v) { return sums + r * SUMS_PITCH + v * FR_LANES; }

typedef enum fetch { FETCH_NOTHING, FETCH_TO_KEEP, FETCH_ONCE } fetch;

FR_INLINE void prefetch_panels(fetch how, int panels, const char *const weights[], int64_t offset) {
    EACH (i, panels) {
        if (how == FETCH_TO_KEEP) __builtin_prefetch(weights[i] + offset);
        if (how == FETCH_ONCE) __builtin_prefetch(weights[i] + offset, 0, 0);
    }
}

FR_INLINE fr_vf splat_float(const int32_t *word) {
    float value;
    __builtin_memcpy(&value, word, sizeof value);
    return fr_vsplat(value);
}

FR_INLINE void float_step(fr_dtype dtype, int rows, int panels, const int32_t *words,
                          const char *const weights[], int64_t offset, fr_vf sums[][MOST_VECTORS]) {
    const int vectors = panels * PANEL_VECTORS;
    fr_vf inputs[TILE_ROWS], loaded[MOST_VECTORS];
    EACH (r, rows) inputs[r] = splat_float(words + r * STEPS);
    EACH (v, vectors) {
        loaded[v] = fr_vload_as(weights[v / PANEL_VECTORS] + offset, v % PANEL_VECTORS * FR_LANES, dtype);
        if (rows > 1) loaded[v] = fr_vin_register(loaded[v]);
        if (rows < vectors) {
            EACH (r, rows) sums[r][v] = fr_vfma(loaded[v], inputs[r], sums[r][v]);
        }
    }
    if (rows < vectors) return;
    EACH_SUM sums[r][v] = fr_vfma(loaded[v], splat_float(words + r * STEPS), sums[r][v]);
}

FR_INLINE void multiply_floats(fr_dtype dtype, int rows, int panels, fetch how, const tile *t,
                               const char *const weights[], float *stored) {
    const int64_t step_bytes = PANEL * fr_vwidth(dtype), pace = t->pace / 4;
    fr_vf sums[TILE_ROWS][MOST_VECTORS] = {{{0}}};
    if (!t->first) {
        EACH_SUM sums[r][v] = fr_vload(sum_at(stored, r, v));
    }
    const int32_t *words = t->words;
    int64_t offset = 0, ahead = t->ahead, left = t->inputs;
    for (; left >= STEPS; left -= STEPS, words += (rows - 1) * STEPS) {
        _Pragma("GCC unroll 1") for (const int32_t *end = words + STEPS; words < end; words += 4) {
            EACH (i, 4) {
                if (i * step_bytes % 64 == 0) prefetch_panels(how, panels, weights, ahead + i * step_bytes);
                float_step(dtype, rows, panels, words + i, weights, offset + i * step_bytes, sums);
            }
            offset += 4 * step_bytes;
            ahead += pace;
        }
    }
    for (; left > 0; left--, offset += step_bytes)
        float_step(dtype, rows, panels, words++, weights, offset, sums);
    EACH_SUM fr_vstore(sum_at(stored, r, v), sums[r][v]);
}

/* An input has 16 bits and a weight 8, so a quad takes two steps. */
#ifdef FR_BYTE_DOT
FR_INLINE fr_vi weights_for(fr_vi bytes, bool second) {
    (void)second;
    return (fr_vi)((fr_vu)bytes ^ (LEVEL_BIAS - FR_BYTE_DOT_BIAS) * 0x01010101u);
}
#define DOT fr_vdot_bytes
#else
FR_INLINE fr_vi weights_for(fr_vi bytes, bool second) {
    typedef uint16_t halves __attribute__((vector_size(sizeof bytes)));
    return second ? (fr_vi)((halves)bytes >> 8) : bytes & 0x00FF00FF;
}
#define DOT fr_vdot_pairs
#endif

/* Keeps the compiler from reordering integer sums, which it would do until it ran out of registers. */
FR_INLINE fr_vi pinned(fr_vi v) {
#ifdef FR_REGISTER_CLASS
    __asm__("" : FR_REGISTER_CLASS(v));
#endif
    return v;
}

FR_INLINE void integer_step(int rows, int panels, const int32_t *words, const char *const weights[],
                            int64_t offset, bool second, fr_vi sums[][MOST_VECTORS]) {
    const int vectors = panels * PANEL_VECTORS;
    fr_vi loaded[MOST_VECTORS];
    EACH (v, vectors) {
        const char *bytes = weights[v / PANEL_VECTORS] + offset + v % PANEL_VECTORS * sizeof(fr_vi);
        loaded[v] = weights_for(fr_vload_int(bytes), second);
        if (rows < vectors) {
            EACH (r, rows)
                sums[r][v] = pinned(DOT(sums[r][v], loaded[v], fr_vsplat_int(words[r * INTEGER_WORDS])));
        }
    }
    if (rows < vectors) return;
    EACH_SUM sums[r][v] = pinned(DOT(sums[r][v], loaded[v], fr_vsplat_int(words[r * INTEGER_WORDS])));
}

FR_INLINE void multiply_integers(int rows, int panels, fetch how, const tile *t, const char *const weights[],
                                 float *stored) {
    const int64_t pace = t->pace / STEPS;
    if (t->first) {
        EACH_SUM fr_vstore(sum_at(stored, r, v), fr_vsplat(0));
    }
    const int32_t *words = t->words;
    int64_t ahead = t->ahead;
    for (int64_t offset = 0, left = t->inputs; left > 0; left -= GROUP, offset += GROUP_BYTES) {
        fr_vi sums[TILE_ROWS][MOST_VECTORS];
#ifdef FR_BYTE_DOT
        EACH_SUM sums[r][v] = fr_vsplat_int(0);
#else
        EACH_SUM sums[r][v] = fr_vsplat_int(words[r * INTEGER_WORDS + BIAS_WORD]);
#endif
        EACH (second, 2) {
            const int32_t *word = words + second * QUADS;
            _Pragma("GCC unroll 1") for (int64_t at = offset; at < offset + SCALES_OFFSET;
                                         at += 2 * QUAD_BYTES) {
                prefetch_panels(how, panels, weights, ahead);
                integer_step(rows, panels, word, weights, at, second, sums);
                integer_step(rows, panels, word + 1, weights, at + QUAD_BYTES, second, sums);
                word += 2;
                ahead += 2 * pace;
            }
#ifdef FR_BYTE_DOT
            EACH_SUM sums[r][v] =
                second ? sums[r][v] + words[r * INTEGER_WORDS + BIAS_WORD] : (fr_vi)((fr_vu)sums[r][v] << 8);
#endif
        }
        prefetch_panels(how, panels, weights, ahead - pace);
        float *totals = (float *)fr_opaque(stored);
        EACH (v, panels * PANEL_VECTORS) {
            const uint16_t *scales = (const uint16_t *)(weights[v / PANEL_VECTORS] + offset + SCALES_OFFSET);
            const fr_vf scale = fr_vload_bf16(scales + v % PANEL_VECTORS * FR_LANES);
            EACH (r, rows)
                fr_vstore(
                    sum_at(totals, r, v),
                    fr_vfma(fr_vfrom_int(sums[r][v]) * splat_float(words + r * INTEGER_WORDS + SCALE_WORD),
                            scale, fr_vload(sum_at(totals, r, v))));
        }
        words += rows * INTEGER_WORDS;
    }
}

FR_INLINE void multiply_rows(fr_dtype dtype, int rows, fetch how, const tile *t) {
    if (rows > TILE_ROWS) return; /* no such tile is made */
    int64_t done = 0;
    EACH (fewer, TILE_PANELS) {
        const int panels = TILE_PANELS - fewer, sums = rows * panels * PANEL_VECTORS;
        /* An integer step needs registers for its mask and its product too. */
        if (sums > ACCUMULATORS || (dtype == FR_INT8 && panels > 1 && sums + rows + 3 > FR_REGISTERS))
            continue;
        for (; done + panels <= t->panels; done += panels) {
            const char *weights[TILE_PANELS];
            EACH (i, panels) weights[i] = t->weights[done + i];
            if (dtype == FR_INT8)
                multiply_integers(rows, panels, how, t, weights, t->sums + done * PANEL);
            else
                multiply_floats(dtype, rows, panels, how, t, weights, t->sums + done * PANEL);
        }
    }
}

FR_INLINE void multiply_dtype(fr_dtype dtype, const tile *t) {
    /* Among many tiles, each has so little to fetch that it does so first and keeps its loop free. */
    if (t->rows == TILE_ROWS && t->pace <= span_bytes(dtype) / 8) {
        for (int64_t i = 0; i < t->panels; i++)
            prefetch_bytes(t->weights[i] + t->ahead, fr_ceil_div(t->inputs, span_inputs(dtype)) * t->pace);
        multiply_rows(dtype, TILE_ROWS, FETCH_NOTHING, t);
        return;
    }
#ifdef __x86_64__
    /* On AMD this spares the caches for the caller's code and data. Other processors treat the hint
     * differently, and it has not been measured on them. */
    if (t->rows == 1 && t->once && __builtin_cpu_is("amd")) {
        multiply_rows(dtype, 1, FETCH_ONCE, t);
        return;
    }
#endif
    switch (t->rows) {
    case 1: multiply_rows(dtype, 1, FETCH_TO_KEEP, t); break;
    case 2: multiply_rows(dtype, 2, FETCH_TO_KEEP, t); break;
    case 3: multiply_rows(dtype, 3, FETCH_TO_KEEP, t); break;
    case 4: multiply_rows(dtype, 4, FETCH_TO_KEEP, t); break;
    case 5: multiply_rows(dtype, 5, FETCH_TO_KEEP, t); break;
    default: multiply_rows(dtype, 6, FETCH_TO_KEEP, t);
    }
}

void multiply_tile(const tile *t) {
    if (t->dtype == FR_INT8)
        multiply_dtype(FR_INT8, t);
    else
        WITH_FLOAT(t->dtype, multiply_dtype, t);
}
