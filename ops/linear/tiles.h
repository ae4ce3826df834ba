/* The inner loops of a projection, and the form in which they take their inputs.
 *
 * Inputs are broadcast against panels, a word at a step. Each output sums its spans in order, whatever the
 * tile. A span of a row is:
 *
 * - for floats, 16 of them;
 * - for layout 1's int8, 32 integers of 16 bits, their scale, and what undoes the weights' bias;
 * - for a rotated format, 256 bytes, what undoes the bias of each 4-bit group, their scale, and what undoes
 * the bias of 8-bit levels. No pair of neighbours adds up to more than 128, so its products fit 16 bits;
 * - for an affine format, for each group 32 bytes, their scale and their scaled sum;
 * - for 6 bits, for each group 32 bytes, their scale, and what undoes the bias of each half. */
#ifndef FERRULE_LINEAR_TILES_H
#define FERRULE_LINEAR_TILES_H

#include "../common/floats.h"
#include "../common/pairs.h"
#include "layout.h"

#include <ferrule/tier.h>

enum { STEPS = 16, SCALE_WORD = STEPS, BIAS_WORD, INTEGER_WORDS };
enum {
    GROUP_BIAS_WORD = ROTATED_SPAN / 4,
    ROTATED_SCALE_WORD = GROUP_BIAS_WORD + ROTATED_GROUPS,
    ROTATED_BIAS_WORD,
    ROTATED_WORDS = GROUP_BIAS_WORD + 16
};
enum { AFFINE_SCALE_WORD = QUADS, AFFINE_SUM_WORD, AFFINE_WORDS };
enum { HALF_BIAS_WORD = AFFINE_SCALE_WORD + 1, HALVES_WORDS = HALF_BIAS_WORD + 2 };

enum {
    INT8_SPAN_BYTES = QUAD_BYTES + ROTATED_SPAN * PANEL,
    INT4_SPAN_BYTES = 2 * QUAD_BYTES + ROTATED_GROUPS * NIBBLE_GROUP_BYTES,
    /* Expanded to a byte for each level: the scale, then each group's multiplier and levels. */
    INT4_BYTES_SPAN_BYTES = QUAD_BYTES * (1 + ROTATED_GROUPS * (1 + QUADS))
};

enum {
    PANEL_VECTORS = PANEL / FR_LANES,
    ACCUMULATORS = FR_REGISTERS * 3 / 4,
    TILE_ROWS = ACCUMULATORS / PANEL_VECTORS < 6 ? ACCUMULATORS / PANEL_VECTORS : 6,
    AMX_TILE_ROWS = 32,
    TILE_PANELS = 4,
    MOST_VECTORS = TILE_PANELS * PANEL_VECTORS,
    SUMS_PITCH = TILE_PANELS * PANEL
};

/* From the header of an affine span, for each group a word of float32 scales and one of minimums. With 6 bits
 * they are the scales of its halves. */
typedef void term_reader(const char *header, char *terms);
enum { TERMS_BYTES = ROTATED_GROUPS * 2 * QUAD_BYTES, CODED_HEADER_WORDS = 4 };

typedef struct tile {
    fr_dtype dtype;
    int64_t rows, panels, inputs, span_inputs, span_bytes;
    term_reader *read_terms; /* NULL if the header is the terms of all its groups */
    const int32_t *words;    /* [span][row][word] */
    const char *weights[TILE_PANELS];
    float *sums; /* [row][SUMS_PITCH] */
    bool once;   /* the weights are fetched past the caches */
    bool first;  /* the sums start from zero */

    /* While it reads a panel, it prefetches from `ahead` bytes further on, `pace` bytes for each span. */
    int64_t ahead, pace;
} tile;

/* Spans of a row, `step` words apart. Zeros follow the inputs, up to a multiple of 64. */
typedef void span_writer(const float *inputs, int64_t count, int64_t span_inputs, int32_t *words,
                         int64_t step);
typedef void expander(const char *spans, int64_t inputs, char *to);
typedef void tile_function(const tile *t);

#define write_floats FR_TIERED(write_floats)
#define write_int16_groups FR_TIERED(write_int16_groups)
#define write_rotated FR_TIERED(write_rotated)
#define write_byte_groups FR_TIERED(write_byte_groups)
#define write_byte_halves FR_TIERED(write_byte_halves)
span_writer write_floats, write_int16_groups, write_rotated, write_byte_groups, write_byte_halves;

#define expand_to_int8 FR_TIERED(expand_to_int8)
#define expand_to_bytes FR_TIERED(expand_to_bytes)
expander expand_to_int8, expand_to_bytes;

#define read_q4_0_terms FR_TIERED(read_q4_0_terms)
#define read_q4_k_terms FR_TIERED(read_q4_k_terms)
#define read_q5_0_terms FR_TIERED(read_q5_0_terms)
#define read_q5_1_terms FR_TIERED(read_q5_1_terms)
#define read_q6_k_terms FR_TIERED(read_q6_k_terms)
#define read_mxfp4_terms FR_TIERED(read_mxfp4_terms)
term_reader read_q4_0_terms, read_q4_k_terms, read_q5_0_terms, read_q5_1_terms, read_q6_k_terms,
    read_mxfp4_terms;

#define multiply_layout_1 FR_TIERED(multiply_layout_1)
#define multiply_int8 FR_TIERED(multiply_int8)
#define multiply_int4 FR_TIERED(multiply_int4)
#define multiply_int4_bytes FR_TIERED(multiply_int4_bytes)
#define multiply_affine FR_TIERED(multiply_affine)
tile_function multiply_layout_1, multiply_int8, multiply_int4, multiply_int4_bytes, multiply_affine;

#define multiply_fp4 FR_TIERED(multiply_fp4)
#define multiply_int5 FR_TIERED(multiply_int5)
#define multiply_int6 FR_TIERED(multiply_int6)
tile_function multiply_fp4, multiply_int5, multiply_int6;

/* Each of these belongs to one build. FR_STAND_INS is for test builds: plain C stands in for the
 * instructions, and `stand_in_features` for the processor's. */
#if FR_LANES == 8 || defined(FR_STAND_INS)
#define WITH_AVX_VNNI
tile_function multiply_int8_avx_vnni, multiply_int4_avx_vnni, multiply_affine_avx_vnni;
#endif

#if defined(__aarch64__) && defined(FR_BYTE_DOT) && FR_LANES == 4
#define WITH_I8MM
tile_function multiply_int8_i8mm;
#endif

#if WITH_PAIRS
#define WITH_AMX
#define write_bfloat16_pairs FR_TIERED(write_bfloat16_pairs)
#define expand_to_pairs FR_TIERED(expand_to_pairs)
#define multiply_pairs FR_TIERED(multiply_pairs)
#define multiply_pairs_amx FR_TIERED(multiply_pairs_amx)
#define multiply_int8_amx FR_TIERED(multiply_int8_amx)
span_writer write_bfloat16_pairs;
expander expand_to_pairs;
tile_function multiply_pairs, multiply_pairs_amx, multiply_int8_amx;
#endif

#define EACH_SUM                                                                                             \
    EACH (r, rows)                                                                                           \
        EACH (v, panels * PANEL_VECTORS)
#define NOT_UNROLLED _Pragma("GCC unroll 1")

FR_INLINE float *sum_at(float *sums, int64_t r, int v) { return sums + r * SUMS_PITCH + v * FR_LANES; }

FR_INLINE fr_vf splat_float(const int32_t *word) {
    float value;
    __builtin_memcpy(&value, word, sizeof value);
    return fr_vsplat(value);
}

/* Vector v of the panels' words at `offset`. */
FR_INLINE fr_vi load_words(const char *const weights[], int v, int64_t offset) {
    return fr_vload_int(weights[v / PANEL_VECTORS] + offset + v % PANEL_VECTORS * (int64_t)sizeof(fr_vi));
}

/* Every kernel of a quantised format adds a span's integer sum so, and they agree to the bit. */
FR_INLINE void add_scaled(float *total, fr_vi sum, const int32_t *input_scale, fr_vf scale) {
    fr_vstore(total, fr_vfma(fr_vfrom_int(sum) * splat_float(input_scale), scale, fr_vload(total)));
}

/* Keeps the compiler from reordering integer sums until it runs out of registers. With a cast, GCC would keep
 * a copy of each sum in each type. */
FR_INLINE fr_vi pinned(fr_vi v) {
#ifdef FR_REGISTER_CLASS
    __asm__("" : FR_REGISTER_CLASS(v));
#endif
    return v;
}

/* For a kernel that does no prefetching in its loop. */
static inline void prefetch_share(const tile *t, const char *const weights[]) {
    for (int64_t i = 0; i < t->panels; i++)
        prefetch_for_later(weights[i] + t->ahead, fr_ceil_div(t->inputs, t->span_inputs) * t->pace);
}

#endif
