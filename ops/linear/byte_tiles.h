/* Tiles of the named formats, whose inputs are bytes. With BYTE_DOT(sum, a, b) and BYTE_DOT_BIAS, as in
 * vec.h, a step is one instruction. Without, the products of 4-bit levels add up in 16 bits through a group.
 */
#ifndef FERRULE_LINEAR_BYTE_TILES_H
#define FERRULE_LINEAR_BYTE_TILES_H

#include "nibbles.h"
#include "tile_shapes.h"

enum { INT8, INT4, INT4_BYTES, AFFINE };
enum { ONES = 0x00010001 };

/* The weights of a word, or of its high nibbles. */
FR_INLINE fr_vi levels_for(int kind, fr_vi bytes, bool high) {
    if (kind == INT4 || kind == AFFINE) return nibbles(bytes, high);
#ifdef BYTE_DOT
    if (kind == INT8) return (fr_vi)((fr_vu)bytes ^ (LEVEL_BIAS - BYTE_DOT_BIAS) * 0x01010101u);
#endif
    return bytes;
}

FR_INLINE fr_vi add_products(int kind, fr_vi sum, fr_vi levels, int32_t word) {
#ifdef BYTE_DOT
    (void)kind;
    return pinned(BYTE_DOT(sum, levels, fr_vsplat_int(word)));
#else
    const fr_vi inputs = fr_vsplat_int(word);
    return pinned(kind == INT8 ? fr_vdot_small_bytes(sum, levels, inputs)
                               : fr_vdot_byte_pairs(sum, levels, inputs));
#endif
}

FR_INLINE void byte_step(int kind, int rows, int panels, const int32_t *words, int64_t pitch,
                         const char *const weights[], int64_t offset, bool high, fr_vi sums[][MOST_VECTORS]) {
    const int vectors = panels * PANEL_VECTORS;
    fr_vi loaded[MOST_VECTORS];
    EACH (v, vectors) {
        loaded[v] = pinned(levels_for(kind, load_words(weights, v, offset), high));
        if (rows < vectors) {
            EACH (r, rows) sums[r][v] = add_products(kind, sums[r][v], loaded[v], words[r * pitch]);
        }
    }
    if (rows < vectors) return;
    EACH_SUM sums[r][v] = add_products(kind, sums[r][v], loaded[v], words[r * pitch]);
}

/* Where a tile is in its weights, and in those that it prefetches. */
typedef struct cursor {
    int64_t offset, ahead, pace; /* the pace is for each word */
} cursor;

/* `count` words of inputs, two at a turn. */
FR_INLINE void byte_steps(int kind, int rows, int panels, fetch how, const int32_t *words, int64_t pitch,
                          int64_t count, const char *const weights[], cursor *c, fr_vi sums[][MOST_VECTORS]) {
    const bool packed = kind == INT4 || kind == AFFINE;
    NOT_UNROLLED
    for (const int32_t *end = words + count; words < end; words += 2) {
        EACH (i, 2) {
            if (!packed || i == 0) prefetch_panels(how, panels, weights, c->ahead);
            /* To load the word again for its high nibbles frees the registers that would hold it. */
            if (packed && i && rows * panels * PANEL_VECTORS > ACCUMULATORS - 3)
                __asm__("" : "+r"(c->offset));
            byte_step(kind, rows, panels, words + i, pitch, weights, c->offset, i, sums);
            if (!packed || i == 1) c->offset += QUAD_BYTES, c->ahead += c->pace;
        }
    }
}

FR_INLINE void skip_header(int panels, fetch how, const char *const weights[], int words, cursor *c) {
    EACH (i, words) {
        prefetch_panels(how, panels, weights, c->ahead);
        c->offset += QUAD_BYTES, c->ahead += c->pace;
    }
}

FR_INLINE void int8_span(int rows, int panels, fetch how, const int32_t *words, int64_t inputs,
                         const char *const weights[], cursor *c, float *stored) {
    const int64_t header = c->offset;
    fr_vi sums[TILE_ROWS][MOST_VECTORS];
    EACH_SUM sums[r][v] = fr_vsplat_int(words[r * ROTATED_WORDS + ROTATED_BIAS_WORD]);
#ifdef BYTE_DOT
    if (BYTE_DOT_BIAS == 0) {
        EACH_SUM sums[r][v] = fr_vsplat_int(0);
    }
#endif
    skip_header(panels, how, weights, 1, c);
    byte_steps(INT8, rows, panels, how, words, ROTATED_WORDS, inputs / 4, weights, c, sums);
    float *totals = (float *)fr_opaque(stored);
    EACH (v, panels * PANEL_VECTORS) {
        const fr_vf scale = (fr_vf)load_words(weights, v, header);
        EACH (r, rows)
            add_scaled(sum_at(totals, r, v), sums[r][v], words + r * ROTATED_WORDS + ROTATED_SCALE_WORD,
                       scale);
    }
}

/* A group's sum fits 16 bits. It is the low half of a dot product, or else the two halves together. */
FR_INLINE void int4_span(int kind, int rows, int panels, fetch how, const int32_t *words, int64_t inputs,
                         const char *const weights[], cursor *c, float *stored) {
    const int64_t header = c->offset;
    const bool spills = 2 * rows * panels * PANEL_VECTORS > ACCUMULATORS;
    fr_vi of_span[TILE_ROWS][MOST_VECTORS];
    EACH_SUM of_span[r][v] = fr_vsplat_int(0);
    skip_header(panels, how, weights, kind == INT4 ? 2 : 1, c);
    NOT_UNROLLED
    for (int64_t g = 0; g < inputs / GROUP; g++) {
        const int64_t own = c->offset;
        fr_vi sums[TILE_ROWS][MOST_VECTORS];
        EACH_SUM sums[r][v] = fr_vsplat_int(words[r * ROTATED_WORDS + GROUP_BIAS_WORD + g]);
        if (kind == INT4_BYTES) c->offset += QUAD_BYTES;
        byte_steps(kind, rows, panels, how, words + g * QUADS, ROTATED_WORDS, QUADS, weights, c, sums);
        fr_vi(*kept)[MOST_VECTORS] = spills ? (fr_vi(*)[MOST_VECTORS])fr_opaque(of_span) : of_span;
        EACH (v, panels * PANEL_VECTORS) {
            fr_vi factors = load_words(weights, v, kind == INT4 ? header + multiplier_offset(g) : own);
#ifdef BYTE_DOT
            factors = multipliers(factors, g) & 0xFFFF;
#else
            if (kind == INT4) factors = in_both_halves(multipliers(factors, g));
#endif
            EACH (r, rows) kept[r][v] = fr_vdot_pairs(kept[r][v], sums[r][v], factors);
        }
    }
    EACH (v, panels * PANEL_VECTORS) {
        const fr_vf scale =
            (fr_vf)(load_words(weights, v, header + (kind == INT4) * QUAD_BYTES) & INT4_SCALE_MASK);
        EACH (r, rows)
            add_scaled(sum_at(stored, r, v), of_span[r][v], words + r * ROTATED_WORDS + ROTATED_SCALE_WORD,
                       scale);
    }
}

FR_INLINE void affine_span(int rows, int panels, fetch how, term_reader *read_terms, const int32_t *words,
                           int64_t pitch, int64_t inputs, const char *const weights[], cursor *c,
                           float *stored) {
    _Alignas(64) char decoded[TILE_PANELS][TERMS_BYTES];
    const char *terms[TILE_PANELS];
    EACH (i, panels) {
        if (read_terms) read_terms(weights[i] + c->offset, decoded[i]);
        terms[i] = read_terms ? decoded[i] : weights[i] + c->offset;
    }
    skip_header(panels, how, weights, 2, c);
    if (read_terms) skip_header(panels, how, weights, CODED_HEADER_WORDS - 2, c);
    const int64_t step = read_terms ? 2 * QUAD_BYTES : 0;
    NOT_UNROLLED
    for (int64_t header = 0; inputs > 0; inputs -= GROUP, words += AFFINE_WORDS, header += step) {
        fr_vi sums[TILE_ROWS][MOST_VECTORS];
        EACH_SUM sums[r][v] = fr_vsplat_int(0);
        byte_steps(AFFINE, rows, panels, how, words, pitch, QUADS, weights, c, sums);
        float *totals = (float *)fr_opaque(stored);
        EACH (v, panels * PANEL_VECTORS) {
            const fr_vf scale = (fr_vf)load_words(terms, v, header),
                        minimum = (fr_vf)load_words(terms, v, header + QUAD_BYTES);
            EACH (r, rows) {
#ifndef BYTE_DOT
                sums[r][v] = fr_vdot_pairs(fr_vsplat_int(0), sums[r][v], fr_vsplat_int(ONES));
#endif
                const fr_vf product =
                                fr_vfrom_int(sums[r][v]) * splat_float(words + r * pitch + AFFINE_SCALE_WORD),
                            total = fr_vfma(product, scale, fr_vload(sum_at(totals, r, v)));
                fr_vstore(sum_at(totals, r, v),
                          fr_vfma(splat_float(words + r * pitch + AFFINE_SUM_WORD), minimum, total));
            }
        }
    }
}

FR_INLINE int spare_registers(int kind) {
#ifdef BYTE_DOT
    return kind == INT8 ? 1 : 2;
#else
    (void)kind;
    return 3;
#endif
}

FR_INLINE void multiply_shape(int kind, int rows, int panels, fetch how, const tile *t,
                              const char *const weights[], float *stored) {
    if (t->first) {
        EACH_SUM fr_vstore(sum_at(stored, r, v), fr_vsplat(0));
    }
    const int64_t span = kind == AFFINE ? t->span_inputs : ROTATED_SPAN,
                  pitch = kind == AFFINE ? span / GROUP * AFFINE_WORDS : ROTATED_WORDS;
    cursor c = {0, t->ahead,
                how == FETCH_NOTHING ? 0
                                     : fr_min(fr_ceil_div(t->pace * QUAD_BYTES, t->span_bytes), QUAD_BYTES)};
    const int32_t *words = t->words;
    NOT_UNROLLED
    for (int64_t left = t->inputs; left > 0; left -= span, words += rows * pitch) {
        const int64_t inputs = fr_min(fr_round_up(left, kind == AFFINE ? GROUP : ROTATION), span);
        if (kind == INT8)
            int8_span(rows, panels, how, words, inputs, weights, &c, stored);
        else if (kind == AFFINE)
            affine_span(rows, panels, how, t->read_terms, words, pitch, inputs, weights, &c, stored);
        else
            int4_span(kind, rows, panels, how, words, inputs, weights, &c, stored);
    }
}

#endif
