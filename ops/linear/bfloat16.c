/* bfloat16 inputs and weights, a pair of inputs to a word, on AVX-512 BF16. The instruction adds a word's high
 * product and then its low one, so the earlier input goes high. It takes subnormal numbers for zero. */
#include "tiles.h"

#ifdef WITH_AMX
#include "tile_shapes.h"

void write_bfloat16_pairs(const float *inputs, int64_t count, int64_t span_inputs, int32_t *words, int64_t step) {
    for (int64_t first = 0; first < count; first += span_inputs, words += step) {
        fr_vf even, odd;
        fr_vunzip(fr_vload(inputs + first), fr_vload(inputs + first + FR_LANES), &even, &odd);
        fr_vstore_int(words, fr_vzip_bf16(odd, even));
    }
}

/* With zeros up to a whole span. */
void expand_to_pairs(const char *spans, int64_t inputs, char *to) {
    const uint16_t *rows = (const uint16_t *)spans;
    for (int64_t k = 0; k < fr_round_up(inputs, 2 * STEPS); k += 2, to += QUAD_BYTES) {
        const fr_vu high = k < inputs ? (fr_vu)fr_vload_u16(rows + k * PANEL) << 16 : (fr_vu){0},
                    low = k + 1 < inputs ? (fr_vu)fr_vload_u16(rows + (k + 1) * PANEL) : (fr_vu){0};
        fr_vstore_int(to, (fr_vi)(high | low));
    }
}

FR_INLINE fr_vf add_pairs(fr_vf sum, fr_vi a, fr_vi b) {
#ifdef FR_STAND_INS
    sum = fr_vfma((fr_vf)(a & -0x10000), (fr_vf)(b & -0x10000), sum);
    sum = fr_vfma((fr_vf)((fr_vu)a << 16), (fr_vf)((fr_vu)b << 16), sum);
#else
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
    return sum;
}

FR_INLINE int spare_registers(int kind) {
    (void)kind;
    return 1;
}

FR_INLINE void multiply_shape(int kind, int rows, int panels, fetch how, const tile *t,
                              const char *const weights[], float *stored) {
    (void)kind, (void)how;
    fr_vf sums[TILE_ROWS][MOST_VECTORS];
    EACH_SUM sums[r][v] = t->first ? fr_vsplat(0) : fr_vload(sum_at(stored, r, v));
    const int32_t *words = t->words;
    for (int64_t offset = 0, left = t->inputs; left > 0; left -= 2 * STEPS, words += (rows - 1) * STEPS) {
        NOT_UNROLLED
        for (const int32_t *end = words + STEPS; words < end; words++, offset += QUAD_BYTES) {
            fr_vi loaded[MOST_VECTORS];
            EACH (v, panels) loaded[v] = load_words(weights, v, offset);
            EACH_SUM sums[r][v] = add_pairs(sums[r][v], loaded[v], fr_vsplat_int(words[r * STEPS]));
        }
    }
    EACH_SUM fr_vstore(sum_at(stored, r, v), sums[r][v]);
}

void multiply_pairs(const tile *t) { multiply_any_rows(0, FETCH_NOTHING, t); }
#endif
