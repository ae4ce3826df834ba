/* Every `dtype`, `rows` and `panels` here is a constant once inlined. */
#include "tiles.h"

enum { MOST_VECTORS = TILE_PANELS * PANEL_VECTORS };

typedef int16_t fr_vi16 __attribute__((vector_size(sizeof(fr_vi))));
typedef uint16_t fr_vuh __attribute__((vector_size(sizeof(fr_vi))));

FR_INLINE fr_vf splat_word(const int32_t *word) {
    float value;
    __builtin_memcpy(&value, word, sizeof value);
    return fr_vsplat(value);
}

FR_INLINE fr_vf load_weights(fr_dtype dtype, const char *weights, int lane, bool second_half) {
    if (dtype != FR_INT8) return fr_vload_as(weights, lane, dtype);
    fr_vi bytes = fr_vload_int(weights + 4 * lane);
#ifdef FR_BYTE_DOT
    (void)second_half;
    return (fr_vf)((fr_vu)bytes ^ FR_BYTE_DOT_BIAS * 0x01010101u);
#else
    return (fr_vf)((second_half ? (fr_vi16)bytes : (fr_vi16)((fr_vuh)bytes << 8)) >> 8);
#endif
}

FR_INLINE fr_vf accumulate(fr_dtype dtype, fr_vf sum, fr_vf weights, fr_vf input) {
    if (dtype != FR_INT8) return fr_vfma(weights, input, sum);
        /* Pinned, or the compiler reorders the integer sums and runs out of registers. */
#ifdef FR_BYTE_DOT
    return fr_vin_register((fr_vf)fr_vdot_bytes((fr_vi)sum, (fr_vi)weights, (fr_vi)input));
#else
    return fr_vin_register((fr_vf)fr_vdot_pairs((fr_vi)sum, (fr_vi)weights, (fr_vi)input));
#endif
}

/* Whichever of the inputs and the weights are fewer stay in registers. */
FR_INLINE void step(fr_dtype dtype, int rows, int panels, const int32_t *words, const char *const weights[],
                    int64_t offset, bool second_half, fr_vf sums[][MOST_VECTORS]) {
    const int vectors = panels * PANEL_VECTORS;
    fr_vf inputs[TILE_ROWS], loaded[MOST_VECTORS];
    FR_UNROLL
    for (int r = 0; r < rows; r++)
        if (rows < vectors) inputs[r] = fr_vin_register(splat_word(words + r * span_words(dtype)));
    FR_UNROLL
    for (int v = 0; v < vectors; v++) {
        loaded[v] = load_weights(dtype, weights[v / PANEL_VECTORS] + offset, v % PANEL_VECTORS * FR_LANES,
                                 second_half);
        if (rows > 1) loaded[v] = fr_vin_register(loaded[v]);
        FR_UNROLL
        for (int r = 0; r < rows; r++)
            if (rows < vectors) sums[r][v] = accumulate(dtype, sums[r][v], loaded[v], inputs[r]);
    }
    if (rows < vectors) return;
    FR_UNROLL
    for (int r = 0; r < rows; r++) {
        fr_vf input = splat_word(words + r * span_words(dtype));
        FR_UNROLL
        for (int v = 0; v < vectors; v++) sums[r][v] = accumulate(dtype, sums[r][v], loaded[v], input);
    }
}

#define EACH_SUM(statement)                                                                                  \
    FR_UNROLL                                                                                                \
    for (int r = 0; r < rows; r++) {                                                                         \
        FR_UNROLL                                                                                            \
        for (int v = 0; v < panels * PANEL_VECTORS; v++) statement;                                          \
    }

FR_INLINE void prefetch_panels(int panels, const char *const upcoming[], int64_t offset) {
    FR_UNROLL
    for (int i = 0; i < panels; i++) __builtin_prefetch(upcoming[i] + offset);
}

FR_INLINE void multiply_floats(fr_dtype dtype, int rows, int panels, const tile *t, int64_t first_panel) {
    const int64_t step_bytes = PANEL * fr_vwidth(dtype), pace = t->pace / STEPS;
    const char *const *weights = t->weights + first_panel, *const *upcoming = t->upcoming + first_panel;
    float *stored = t->sums + first_panel * PANEL;
    fr_vf sums[TILE_ROWS][MOST_VECTORS] = {{{0}}};
    if (!t->first) EACH_SUM(sums[r][v] = fr_vload(stored + r * SUMS_PITCH + v * FR_LANES))
    const int32_t *words = t->words;
    int64_t offset = 0, fetched = 0, left = t->inputs;
    for (; left >= STEPS; left -= STEPS, words += (rows - 1) * STEPS) {
        for (const int32_t *end = words + STEPS; words < end; words += 4, offset += 4 * step_bytes) {
            FR_UNROLL
            for (int i = 0; i < 4; i++, fetched += pace) {
                if (i * step_bytes % 64 == 0) prefetch_panels(panels, upcoming, fetched);
                step(dtype, rows, panels, words + i, weights, offset + i * step_bytes, false, sums);
            }
        }
    }
    for (; left > 0; left--, offset += step_bytes)
        step(dtype, rows, panels, words++, weights, offset, false, sums);
    EACH_SUM(fr_vstore(stored + r * SUMS_PITCH + v * FR_LANES, sums[r][v]))
}

FR_INLINE void add_scaled(fr_vf integers, const int32_t *words, const char *scales, float *to) {
#ifdef FR_BYTE_DOT
    integers = (fr_vf)((fr_vi)integers - words[SUM_WORD] * FR_BYTE_DOT_BIAS);
#endif
    fr_vf scale = fr_vload_bf16((const uint16_t *)scales) * splat_word(words + SCALE_WORD);
    fr_vstore(to, fr_vfma(fr_vfrom_int((fr_vi)integers), scale, fr_vload(to)));
}

FR_INLINE void multiply_integers(int rows, int panels, const tile *t, int64_t first_panel) {
    const int64_t pace = t->pace / QUADS, row_words = span_words(FR_INT8);
    const char *const *weights = t->weights + first_panel, *const *upcoming = t->upcoming + first_panel;
    float *stored = t->sums + first_panel * PANEL;
    if (t->first) EACH_SUM(fr_vstore(stored + r * SUMS_PITCH + v * FR_LANES, fr_vsplat(0)))
    const int32_t *words = t->words;
    int64_t fetched = 0;
    for (int64_t offset = 0, left = t->inputs; left > 0; left -= GROUP, offset += GROUP_BYTES) {
        fr_vf sums[TILE_ROWS][MOST_VECTORS] = {{{0}}};
        _Pragma("GCC unroll 2") for (int64_t quad = 0; quad < QUADS; quad++, fetched += pace) {
            prefetch_panels(panels, upcoming, fetched);
            step(FR_INT8, rows, panels, words + quad, weights, offset + quad * QUAD_BYTES, false, sums);
        }
#ifdef FR_BYTE_DOT
        EACH_SUM(sums[r][v] = (fr_vf)((fr_vu)sums[r][v] << 8))
#endif
        _Pragma("GCC unroll 2") for (int64_t quad = 0; quad < QUADS; quad++) step(
            FR_INT8, rows, panels, words + QUADS + quad, weights, offset + quad * QUAD_BYTES, true, sums);
        prefetch_panels(panels, upcoming, fetched - pace / 2);
        EACH_SUM(
            add_scaled(sums[r][v], words + r * row_words,
                       weights[v / PANEL_VECTORS] + offset + SCALES_OFFSET + v % PANEL_VECTORS * 2 * FR_LANES,
                       stored + r * SUMS_PITCH + v * FR_LANES))
        words += rows * row_words;
    }
}

FR_INLINE void multiply_rows(fr_dtype dtype, int rows, const tile *t) {
    int64_t done = 0;
    FR_UNROLL
    for (int halvings = 0; halvings <= 2; halvings++) {
        const int panels = TILE_PANELS >> halvings;
        /* An integer product passes through a register of its own. */
        const int needed =
            rows * panels * PANEL_VECTORS + (dtype == FR_INT8 && panels > 1 && FR_REGISTERS == 16);
        for (; needed <= ACCUMULATORS && done + panels <= t->panels; done += panels) {
            if (dtype == FR_INT8)
                multiply_integers(rows, panels, t, done);
            else
                multiply_floats(dtype, rows, panels, t, done);
        }
    }
}

FR_INLINE void multiply_dtype(fr_dtype dtype, const tile *t) {
    switch (t->rows) {
    case 1: multiply_rows(dtype, 1, t); break;
    case 2: multiply_rows(dtype, 2, t); break;
    case 3: multiply_rows(dtype, 3, t); break;
    case 4: multiply_rows(dtype, 4, t); break;
    case 5: multiply_rows(dtype, 5, t); break;
    default: multiply_rows(dtype, 6, t);
    }
}

void multiply_tile(const tile *t) {
    if (t->dtype == FR_INT8)
        multiply_dtype(FR_INT8, t);
    else
        WITH_FLOAT(t->dtype, multiply_dtype, t);
}
