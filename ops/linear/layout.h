/* Packed weights, which users store: a layout cannot change, and a new one gets a new name.
 *
 * A panel is 16 outputs, padded with zeros. It is cut along the inputs into spans, and a word is 4 bytes for
 * each output.
 *
 * Layout 1, which the dtype names. For floats a panel is [input][output]. For int8 it is groups of 32 inputs,
 * each 8 words and then a bfloat16 scale for each output; byte j of word q is input 8 * j + q. One spare row
 * of 16 bytes for each input of padding follows, so that the shape tells the number of inputs.
 *
 * The named formats are uint8. A span is a header and then its levels, of which the last span may have fewer.
 * With 8 bits, byte j of word q is input 4 * q + j. With 4, its low half is input 8 * q + j, and its high
 * half the input 4 further on.
 *
 * - rotated_int8_v1: spans of 256, padded to 64. The header is a float32 scale, and a byte its level plus
 * 128.
 * - rotated_int4_v1: the same spans, with a header of two words. From their low bits up they hold six and two
 *   5-bit multipliers plus 15, one for each group of 32. The rest of the second is the top of a float32
 * scale. A value is scale * multiplier * (level - 8).
 * - affine_int4_g32_v1, affine_int4_g128_v1: spans of 32 or 128, padded to 32. The header is a float32 scale
 *   and minimum, and a value is scale * level + minimum.
 * - gguf_int4_0_v1, gguf_int4_k_v1: affine too, with spans of 256, padded to 32, and a header of four words.
 * The first's is [group][output] in float16, and a value is that times (level - 8). The second's is two
 * float16 for each output in the same way, and then three words of 6-bit codes, as in GGUF's Q4_K.
 * - gguf_int5_0_v1, gguf_int5_k_v1: the same, but the first's bias is 16. With 5 or 6 bits, each group's four
 *   words are followed by one or two. Their bytes j hold the high bits of inputs j, 4 + j and so on, from the
 *   low bits up.
 * - gguf_int5_1_v1: the header is [group][scale, minimum][output] in float16.
 * - gguf_int6_k_v1: four words of int8 codes, one for each 16 inputs, then a float16 for each output, and 32
 *   zeros. A value is their product times (level - 32).
 * - gguf_mxfp4_v1: two words of codes, one for each group. A value is 2^(code - 127) times the level as E2M1.
 * - gguf_int8_0_v1: the groups of layout 1's int8, with float16 scales and no spare rows.
 *
 * A rotated format holds the weight's rows after division by the input scales and `rotate`. */
#ifndef FERRULE_LINEAR_LAYOUT_H
#define FERRULE_LINEAR_LAYOUT_H

#include <ferrule/tensor.h>

enum {
    PANEL = 16,
    GROUP = 32,
    LEVEL_BIAS = 128,
    QUADS = GROUP / 4,
    QUAD_BYTES = 4 * PANEL, /* a word */
    SCALES_OFFSET = GROUP * PANEL,
    GROUP_BYTES = SCALES_OFFSET + 2 * PANEL
};

enum {
    ROTATION = 64,
    ROTATED_SPAN = 256,
    ROTATED_GROUPS = ROTATED_SPAN / GROUP,
    NIBBLE_BIAS = 8,
    FP4_BIAS = 12,
    SIX_BIAS = 32,
    NIBBLE_GROUP_BYTES = GROUP * PANEL / 2,
    MULTIPLIER_BITS = 5,
    MULTIPLIER_BIAS = 15,
    MULTIPLIERS_IN_FIRST_WORD = 6,
    INT4_SCALE_MASK = -(1 << MULTIPLIER_BITS * (ROTATED_GROUPS - MULTIPLIERS_IN_FIRST_WORD))
};

/* Twice each E2M1 number, plus FP4_BIAS. */
#define FP4_LEVELS 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0

/* Where in the header a group's multiplier is. */
static inline int64_t multiplier_offset(int64_t group) {
    return group < MULTIPLIERS_IN_FIRST_WORD ? 0 : QUAD_BYTES;
}
static inline int multiplier_shift(int64_t group) {
    return MULTIPLIER_BITS *
           (int)(group < MULTIPLIERS_IN_FIRST_WORD ? group : group - MULTIPLIERS_IN_FIRST_WORD);
}

static inline char *panel_of(const fr_tensor *packed, int64_t index) {
    return fr_at(packed, index * packed->sizes[1] * PANEL);
}

#endif
