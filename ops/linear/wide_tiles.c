/* Tiles of the formats whose levels have 5 or 6 bits once they are unpacked. To unpack them once for many
 * rows was no faster. */
#include "nibbles.h"
#include "tile_shapes.h"

/* Each is the number of words of high bits in a group. SIX has a scale for each half of one. */
enum { FP4, FIVE, SIX };

FR_INLINE fr_vi fp4_levels(fr_vi codes) {
    typedef uint8_t bytes __attribute__((vector_size(sizeof(fr_vi))));
    static const uint8_t table[] = {FP4_LEVELS, FP4_LEVELS, FP4_LEVELS, FP4_LEVELS};
    bytes levels = (bytes)codes;
#if defined(__AVX2__)
    __asm__("vpshufb %0, %1, %0" : "+v"(levels) : "v"(fr_vload_int(table)));
#elif defined(__aarch64__) && FR_LANES == 4
    __asm__("tbl %0.16b, {%1.16b}, %0.16b" : "+w"(levels) : "w"(fr_vload_int(table)));
#else
    /* From 5 on, the sizes are 6, 8 and 12. */
    const bytes index = levels & 7, negative = (bytes)(levels > 7),
                size = index + ((index - 4) & (bytes)(index > 4)) + (2 & (bytes)(index == 7));
    levels = table[0] + ((size ^ negative) - negative);
#endif
    return (fr_vi)levels;
}

/* Those of a word's low or high nibbles, in the group at `offset`. */
FR_INLINE fr_vi levels_for(int kind, const char *const weights[], int v, int64_t offset, int64_t word,
                           bool high) {
    const fr_vi low = nibbles(load_words(weights, v, offset + word * QUAD_BYTES), high);
    if (kind == FP4) return fp4_levels(low);
    const int64_t place = 2 * word * kind;
    const fr_vu bits =
        (fr_vu)load_words(weights, v, offset + (4 + (place >> 3)) * QUAD_BYTES) >> (int)(place & 7);
    return low | (fr_vi)(bits << (4 - high * kind) & (kind == FIVE ? 0x10101010 : 0x30303030));
}

FR_INLINE fr_vi add_products(fr_vi sum, fr_vi levels, int32_t word) {
#ifdef FR_BYTE_DOT
    return pinned(fr_vdot_bytes(sum, levels, fr_vsplat_int(word)));
#else
    return pinned(fr_vdot_small_bytes(sum, levels, fr_vsplat_int(word)));
#endif
}

/* Where a tile is in its weights, and in those that it prefetches. */
typedef struct cursor {
    int64_t offset, ahead, pace; /* the pace is for each word */
} cursor;

FR_INLINE void prefetch_words(int panels, fetch how, const char *const weights[], int64_t count, cursor *c) {
    for (; count > 0; count--, c->ahead += c->pace) prefetch_panels(how, panels, weights, c->ahead);
}

FR_INLINE void add_terms(int kind, int rows, int panels, const int32_t *words, int64_t pitch,
                         const char *const terms[], int64_t term, fr_vi sums[][MOST_VECTORS], float *stored) {
    float *totals = (float *)fr_opaque(stored);
    EACH (v, panels * PANEL_VECTORS) {
        const fr_vf scale = (fr_vf)load_words(terms, v, term);
        EACH (r, rows) {
            const int32_t *own = words + r * pitch;
            fr_vf total = fr_vfma(fr_vfrom_int(sums[r][v]) * splat_float(own + AFFINE_SCALE_WORD), scale,
                                  fr_vload(sum_at(totals, r, v)));
            if (kind != SIX)
                total = fr_vfma(splat_float(own + AFFINE_SUM_WORD),
                                (fr_vf)load_words(terms, v, term + QUAD_BYTES), total);
            fr_vstore(sum_at(totals, r, v), total);
        }
    }
}

FR_INLINE void multiply_group(int kind, int rows, int panels, fetch how, const int32_t *words, int64_t pitch,
                              const char *const weights[], const char *const terms[], int64_t term, cursor *c,
                              float *stored) {
    const int64_t parts = kind == SIX ? 2 : 1, count = 4 / parts;
    NOT_UNROLLED
    for (int64_t part = 0; part < parts; part++) {
        fr_vi sums[TILE_ROWS][MOST_VECTORS];
        EACH_SUM sums[r][v] = fr_vsplat_int(kind == SIX ? words[r * pitch + HALF_BIAS_WORD + part] : 0);
        NOT_UNROLLED
        for (int64_t word = part * count; word < (part + 1) * count; word++) {
            prefetch_words(panels, how, weights, 1, c);
            EACH (high, 2) {
                EACH (v, panels * PANEL_VECTORS) {
                    const fr_vi levels = pinned(levels_for(kind, weights, v, c->offset, word, high));
                    EACH (r, rows)
                        sums[r][v] = add_products(sums[r][v], levels, words[r * pitch + 2 * word + high]);
                }
                /* To load the words again frees the registers that would hold them. */
                if (rows > 2) __asm__ volatile("" : "+r"(c->offset));
            }
        }
        prefetch_words(panels, how, weights, kind / parts, c);
        add_terms(kind, rows, panels, words, pitch, terms, term + part * QUAD_BYTES, sums, stored);
    }
    c->offset += (4 + kind) * QUAD_BYTES;
}

FR_INLINE int spare_registers(int kind) { return kind == FP4 ? 3 : 4; }

FR_INLINE void multiply_shape(int kind, int rows, int panels, fetch how, const tile *t,
                              const char *const weights[], float *stored) {
    if (t->first) {
        EACH_SUM fr_vstore(sum_at(stored, r, v), fr_vsplat(0));
    }
    const int64_t each = kind == SIX ? HALVES_WORDS : AFFINE_WORDS, pitch = ROTATED_GROUPS * each,
                  header_words = t->span_bytes / QUAD_BYTES - ROTATED_GROUPS * (4 + kind);
    _Alignas(64) char decoded[TILE_PANELS][TERMS_BYTES];
    const char *terms[TILE_PANELS];
    const int32_t *words = t->words;
    cursor c = {0, t->ahead, fr_min(fr_ceil_div(t->pace * QUAD_BYTES, t->span_bytes), QUAD_BYTES)};
    NOT_UNROLLED
    for (int64_t left = t->inputs; left > 0; left -= ROTATED_SPAN, words += rows * pitch) {
        prefetch_words(panels, how, weights, header_words, &c);
        EACH (i, panels) t->read_terms(weights[i] + c.offset, decoded[i]), terms[i] = decoded[i];
        c.offset += header_words * QUAD_BYTES;
        NOT_UNROLLED
        for (int64_t g = 0; g * GROUP < fr_min(left, ROTATED_SPAN); g++)
            multiply_group(kind, rows, panels, how, words + g * each, pitch, weights, terms,
                           2 * g * QUAD_BYTES, &c, stored);
    }
}

void multiply_fp4(const tile *t) { multiply_kind(FP4, t); }
void multiply_int5(const tile *t) { multiply_kind(FIVE, t); }
void multiply_int6(const tile *t) { multiply_kind(SIX, t); }
