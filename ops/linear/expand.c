/* Rewrites spans of 4-bit formats in the form that a tier multiplies fastest. No value changes. */
#include "nibbles.h"
#include "tiles.h"

/* multiplier * (level - 8) + 128 fits a byte, so the two bytes of a half borrow nothing in the end. */
FR_INLINE fr_vi biased_products(fr_vi levels, fr_vi factors) {
    const fr_vhalves bias = (LEVEL_BIAS - NIBBLE_BIAS * (fr_vhalves)factors) * 0x0101;
    return (fr_vi)((fr_vhalves)levels * (fr_vhalves)factors + bias);
}

FR_INLINE void expand(bool to_int8, const char *from, int64_t inputs, char *to) {
    for (int64_t left = fr_round_up(inputs, ROTATION); left > 0; left -= ROTATED_SPAN) {
        for (int64_t lane = 0; lane < QUAD_BYTES; lane += (int64_t)sizeof(fr_vi)) {
            const char *header = from + lane, *levels = header + 2 * QUAD_BYTES;
            char *word = to + lane;
            fr_vstore_int(word, fr_vload_int(header + QUAD_BYTES) & INT4_SCALE_MASK);
            for (int64_t g = 0; g < fr_min(left, ROTATED_SPAN) / GROUP; g++, levels += NIBBLE_GROUP_BYTES) {
                const fr_vi factors =
                    in_both_halves(multipliers(fr_vload_int(header + multiplier_offset(g)), g));
                if (!to_int8) fr_vstore_int(word += QUAD_BYTES, factors);
                EACH (quad, QUADS) {
                    const fr_vi bytes = nibbles(fr_vload_int(levels + quad / 2 * QUAD_BYTES), quad % 2);
                    fr_vstore_int(word += QUAD_BYTES, to_int8 ? biased_products(bytes, factors) : bytes);
                }
            }
        }
        if (left <= ROTATED_SPAN) break;
        from += INT4_SPAN_BYTES;
        to += to_int8 ? INT8_SPAN_BYTES : INT4_BYTES_SPAN_BYTES;
    }
}

void expand_to_int8(const char *spans, int64_t inputs, char *to) { expand(true, spans, inputs, to); }
void expand_to_bytes(const char *spans, int64_t inputs, char *to) { expand(false, spans, inputs, to); }
