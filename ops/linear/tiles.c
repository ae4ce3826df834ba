/* Tiles of layout 1, whose kind is the dtype. Of the inputs and the weights of a step, whichever are fewer
 * stay in registers. */
#include "tile_shapes.h"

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
        NOT_UNROLLED
        for (const int32_t *end = words + STEPS; words < end; words += 4) {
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
    return second ? (fr_vi)((fr_vhalves)bytes >> 8) : bytes & 0x00FF00FF;
}
#define DOT fr_vdot_pairs
#endif

FR_INLINE void integer_step(int rows, int panels, const int32_t *words, const char *const weights[],
                            int64_t offset, bool second, fr_vi sums[][MOST_VECTORS]) {
    const int vectors = panels * PANEL_VECTORS;
    fr_vi loaded[MOST_VECTORS];
    EACH (v, vectors) {
        loaded[v] = weights_for(load_words(weights, v, offset), second);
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
            NOT_UNROLLED
            for (int64_t at = offset; at < offset + SCALES_OFFSET; at += 2 * QUAD_BYTES) {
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
            const fr_vf scale = t->dtype == FR_INT8
                                    ? fr_vload_bf16(scales + v % PANEL_VECTORS * FR_LANES)
                                    : fr_vload_as(scales, v % PANEL_VECTORS * FR_LANES, FR_FLOAT16);
            EACH (r, rows)
                add_scaled(sum_at(totals, r, v), sums[r][v], words + r * INTEGER_WORDS + SCALE_WORD, scale);
        }
        words += rows * INTEGER_WORDS;
    }
}

/* An integer step needs a mask and a product too. */
FR_INLINE int spare_registers(int kind) { return kind == FR_INT8 ? 3 : 1; }

FR_INLINE void multiply_shape(int kind, int rows, int panels, fetch how, const tile *t,
                              const char *const weights[], float *stored) {
    if (kind == FR_INT8)
        multiply_integers(rows, panels, how, t, weights, stored);
    else
        multiply_floats((fr_dtype)kind, rows, panels, how, t, weights, stored);
}

void multiply_layout_1(const tile *t) {
    if (t->dtype == FR_INT8 || t->dtype == FR_UINT8) /* the second is gguf_int8_0_v1 */
        multiply_kind(FR_INT8, t);
    else
        WITH_FLOAT(t->dtype, multiply_kind, t);
}
