/* bfloat16 inputs and weights, a pair of inputs to a word, on AVX-512 BF16. The earlier input
 * goes high, since that product is added first. */
#include "tiles.h"

#ifdef WITH_AMX
#include "tile_shapes.h"

void write_bfloat16_pairs(const float *inputs, int64_t count, int64_t span_inputs, int32_t *words,
                          int64_t step) {
    for (int64_t first = 0; first < count; first += span_inputs, words += step) {
        const fr_vf low = fr_vload(inputs + first), high = fr_vload(inputs + first + FR_LANES);
        fr_vu pairs;
#ifdef FR_STAND_INS
        pairs = (fr_vu)fr_vzip_bf16(fr_veven(low, high), fr_vodd(low, high));
#else
        __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(low), "v"(high));
#endif
        fr_vstore_int(words, (fr_vi)(pairs << 16 | pairs >> 16));
    }
}

#define SECOND_THEN_FIRST(lane) PANEL + (lane), (lane)

/* Of two inputs' weights, one after the other. */
FR_INLINE fr_vi paired(fr_vi weights) {
#ifdef __clang__
    return (fr_vi)__builtin_shufflevector((fr_vhalves)weights, (fr_vhalves)weights,
                                          FR_EACH_LANE(SECOND_THEN_FIRST));
#else
    return (fr_vi)__builtin_shuffle((fr_vhalves)weights, (fr_vhalves){FR_EACH_LANE(SECOND_THEN_FIRST)});
#endif
}

/* For AMX, with zeros up to a whole span. */
void expand_to_pairs(const char *spans, int64_t inputs, char *to) {
    const int64_t bytes = inputs * QUAD_BYTES / 2;
    for (int64_t at = 0; at < fr_round_up(bytes, STEPS * QUAD_BYTES); at += QUAD_BYTES)
        fr_vstore_int(to + at, at < bytes ? paired(fr_vload_bytes(spans + at, fr_min(bytes - at, QUAD_BYTES)))
                                          : (fr_vi){0});
}

FR_INLINE int spare_registers(int kind) {
    (void)kind;
    return 2;
}

FR_INLINE void multiply_shape(int kind, int rows, int panels, fetch how, const tile *t,
                              const char *const weights[], float *stored) {
    (void)kind;
    fr_vf sums[TILE_ROWS][MOST_VECTORS];
    fr_vi loaded[MOST_VECTORS];
    EACH_SUM sums[r][v] = t->first ? fr_vsplat(0) : fr_vload(sum_at(stored, r, v));
    const int32_t *words = t->words;
    const int64_t pace = t->pace / STEPS;
    int64_t offset = 0, ahead = t->ahead;
    for (int64_t left = t->inputs / 2; left > 0; left -= STEPS, words += left >= 0 ? (rows - 1) * STEPS : 0) {
        NOT_UNROLLED
        for (const int32_t *end = words + fr_min(left, STEPS); words < end;
             words++, offset += QUAD_BYTES, ahead += pace) {
            prefetch_panels(how, panels, weights, ahead);
            EACH (v, panels) loaded[v] = paired(load_words(weights, v, offset));
            EACH_SUM sums[r][v] = add_pairs(sums[r][v], loaded[v], fr_vsplat_int(words[r * STEPS]));
        }
    }
    if (t->inputs % 2) {
        EACH (v, panels) loaded[v] = paired(fr_vload_bytes(weights[v] + offset, QUAD_BYTES / 2));
        EACH_SUM sums[r][v] = add_pairs(sums[r][v], loaded[v], fr_vsplat_int(words[r * STEPS]));
    }
    EACH_SUM fr_vstore(sum_at(stored, r, v), sums[r][v]);
}

void multiply_pairs(const tile *t) { multiply_kind(0, t); }
#endif
