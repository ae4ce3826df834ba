/* rotated_int8_v1 on Arm's i8mm, which multiplies two outputs by two rows over eight inputs. */
#include "tiles.h"

#ifdef WITH_I8MM
enum { ROW_PAIRS = TILE_ROWS / 2 };

FR_INLINE fr_vi add_products(fr_vi sums, fr_vf levels, fr_vi inputs) {
    __asm__(".arch armv8.2-a+dotprod+i8mm\n\tusmmla %0.4s, %1.16b, %2.16b"
            : "+w"(sums)
            : "w"(levels), "w"(inputs));
    return sums;
}

/* An odd row is paired with itself. */
FR_INLINE void multiply_span(int pairs, int64_t rows, const int32_t *words, int64_t inputs, const char *span,
                             float *stored) {
    const int32_t *row[2 * ROW_PAIRS];
    EACH (r, 2 * pairs) row[r] = words + fr_min(r, rows - 1) * ROTATED_WORDS;
    fr_vi sums[ROW_PAIRS][2 * PANEL_VECTORS] = {{{0}}};
    NOT_UNROLLED
    for (int64_t quad = 0; quad < inputs / 4; quad += 2) {
        fr_vi both[ROW_PAIRS];
        EACH (p, pairs)
            both[p] = (fr_vi)vcombine_s32(vld1_s32(row[2 * p] + quad), vld1_s32(row[2 * p + 1] + quad));
        EACH (v, PANEL_VECTORS) {
            const fr_vf first = (fr_vf)load_words(&span, v, (1 + quad) * QUAD_BYTES),
                        second = (fr_vf)load_words(&span, v, (2 + quad) * QUAD_BYTES);
            EACH (p, pairs) {
                sums[p][2 * v] = add_products(sums[p][2 * v], fr_vzip_low(first, second), both[p]);
                sums[p][2 * v + 1] = add_products(sums[p][2 * v + 1], fr_vzip_high(first, second), both[p]);
            }
        }
    }
    EACH (r, 2 * pairs) {
        if (r == rows) break;
        EACH (v, PANEL_VECTORS) {
            const fr_vf low = (fr_vf)sums[r / 2][2 * v], high = (fr_vf)sums[r / 2][2 * v + 1];
            const fr_vi sum = (fr_vi)(r % 2 ? fr_vodd(low, high) : fr_veven(low, high));
            add_scaled(sum_at(stored, r, v), sum + row[r][ROTATED_BIAS_WORD], row[r] + ROTATED_SCALE_WORD,
                       (fr_vf)load_words(&span, v, 0));
        }
    }
}

void multiply_int8_i8mm(const tile *t) {
    prefetch_share(t, t->weights);
    if (t->first) __builtin_memset(t->sums, 0, (size_t)t->rows * SUMS_PITCH * sizeof(float));
    for (int64_t panel = 0; panel < t->panels; panel++) {
        for (int64_t span = 0; span * ROTATED_SPAN < t->inputs; span++) {
            const int64_t inputs =
                fr_min(fr_round_up(t->inputs - span * ROTATED_SPAN, ROTATION), ROTATED_SPAN);
            EACH (fewer, ROW_PAIRS)
                if ((t->rows + 1) / 2 == ROW_PAIRS - fewer)
                    multiply_span(ROW_PAIRS - fewer, t->rows, t->words + span * t->rows * ROTATED_WORDS,
                                  inputs, t->weights[panel] + span * INT8_SPAN_BYTES,
                                  t->sums + panel * PANEL);
        }
    }
}
#endif
