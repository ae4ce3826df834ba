/* Tiles of the formats in wide_levels.h. A few rows unpack levels as they go, and more read them expanded. */
#include "tile_shapes.h"
#include "wide_levels.h"

FR_INLINE bool has_halves(int kind) { return kind == SIX || kind == HALVES; }

FR_INLINE fr_vi add_products(fr_vi sum, fr_vi levels, int32_t word) {
#ifdef FR_BYTE_DOT
    return pinned(fr_vdot_bytes(sum, levels, fr_vsplat_int(word)));
#else
    return pinned(fr_vdot_small_bytes(sum, levels, fr_vsplat_int(word)));
#endif
}

/* Where a tile is in its weights, in those that it prefetches, and in a span's terms. */
typedef struct cursor {
    int64_t offset, ahead, term;
} cursor;

FR_INLINE void multiply_group(int kind, int rows, int panels, fetch how, const int32_t *words, int64_t pitch,
                              const char *const weights[], const char *const terms[], cursor c,
                              float *stored) {
    const int parts = 1 + has_halves(kind), quads = QUADS / parts;
    EACH (part, parts) {
        fr_vi sums[TILE_ROWS][MOST_VECTORS];
        EACH_SUM sums[r][v] = fr_vsplat_int(has_halves(kind) ? words[r * pitch + HALF_BIAS_WORD + part] : 0);
        EACH (i, quads) {
            const int quad = part * quads + i;
            if (quad < group_words(kind)) prefetch_panels(how, panels, weights, c.ahead + quad * QUAD_BYTES);
            EACH (v, panels * PANEL_VECTORS) {
                const char *group = weights[v / PANEL_VECTORS] + c.offset + v % PANEL_VECTORS * sizeof(fr_vi);
                const fr_vi levels = pinned(wide_levels(kind, group, quad));
                EACH (r, rows) sums[r][v] = add_products(sums[r][v], levels, words[r * pitch + quad]);
            }
            /* Or the compiler would hold later steps' words, and run out of registers. */
            if (rows > 1) __asm__ volatile("" : "+r"(c.offset), "+r"(words));
        }
        float *totals = (float *)fr_opaque(stored);
        EACH (v, panels * PANEL_VECTORS) {
            const fr_vf scale = (fr_vf)load_words(terms, v, c.term + part * QUAD_BYTES);
            EACH (r, rows) {
                const int32_t *own = words + r * pitch;
                fr_vf total = fr_vfma(fr_vfrom_int(sums[r][v]) * splat_float(own + AFFINE_SCALE_WORD), scale,
                                      fr_vload(sum_at(totals, r, v)));
                if (!has_halves(kind))
                    total = fr_vfma(splat_float(own + AFFINE_SUM_WORD),
                                    (fr_vf)load_words(terms, v, c.term + QUAD_BYTES), total);
                fr_vstore(sum_at(totals, r, v), total);
            }
        }
    }
}

FR_INLINE int spare_registers(int kind) { return kind < BYTES ? 4 : 1; }

FR_INLINE void multiply_shape(int kind, int rows, int panels, fetch how, const tile *t,
                              const char *const weights[], float *stored) {
    if (t->first) {
        EACH_SUM fr_vstore(sum_at(stored, r, v), fr_vsplat(0));
    }
    const int64_t each = has_halves(kind) ? HALVES_WORDS : AFFINE_WORDS, pitch = ROTATED_GROUPS * each,
                  bytes = group_words(kind) * QUAD_BYTES,
                  header = kind < BYTES ? t->span_bytes - ROTATED_GROUPS * bytes : TERMS_BYTES;
    _Alignas(64) char decoded[TILE_PANELS][TERMS_BYTES];
    const char *terms[TILE_PANELS];
    const int32_t *words = t->words;
    int64_t offset = 0;
    NOT_UNROLLED
    for (int64_t left = t->inputs; left > 0; left -= ROTATED_SPAN, words += rows * pitch) {
        EACH (i, panels) {
            if (kind < BYTES) t->read_terms(weights[i] + offset, decoded[i]);
            terms[i] = kind < BYTES ? decoded[i] : weights[i] + offset;
        }
        for (int64_t at = 0; at < header; at += QUAD_BYTES)
            prefetch_panels(how, panels, weights, t->ahead + offset + at);
        offset += header;
        NOT_UNROLLED
        for (int64_t g = 0; g * GROUP < fr_min(left, ROTATED_SPAN); g++, offset += bytes)
            multiply_group(kind, rows, panels, how, words + g * each, pitch, weights, terms,
                           (cursor){offset, t->ahead + offset, 2 * g * QUAD_BYTES}, stored);
    }
}

FR_INLINE void multiply_few(int kind, const tile *t) {
#ifdef __x86_64__
    if (t->once) {
        multiply_rows(kind, 1, FETCH_ONCE, t);
        return;
    }
#endif
    EACH (fewer, WIDE_DIRECT_ROWS)
        if (t->rows == WIDE_DIRECT_ROWS - fewer)
            multiply_rows(kind, WIDE_DIRECT_ROWS - fewer, FETCH_TO_KEEP, t);
}

void multiply_fp4(const tile *t) { multiply_few(FP4, t); }
void multiply_int5(const tile *t) { multiply_few(FIVE, t); }
void multiply_int6(const tile *t) { multiply_few(SIX, t); }
void multiply_wide_bytes(const tile *t) { multiply_any_rows(BYTES, FETCH_NOTHING, t); }
void multiply_wide_halves(const tile *t) { multiply_any_rows(HALVES, FETCH_NOTHING, t); }
