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

FR_INLINE void store_terms(char *terms, int64_t group, int64_t lane, fr_vf scales, fr_vf minimums) {
    fr_vstore_int(terms + 2 * group * QUAD_BYTES + 4 * lane, (fr_vi)scales);
    fr_vstore_int(terms + (2 * group + 1) * QUAD_BYTES + 4 * lane, (fr_vi)minimums);
}

void read_q4_0_terms(const char *header, char *terms) {
    for (int64_t lane = 0; lane < PANEL; lane += FR_LANES) {
        EACH (g, ROTATED_GROUPS) {
            const fr_vf scales = fr_vload_as(header, g * PANEL + lane, FR_FLOAT16);
            store_terms(terms, g, lane, scales, scales * -NIBBLE_BIAS);
        }
    }
}

/* The first four groups' codes are the low six bits of two words' bytes. The others' are the halves of a
 * third word's, below the two bits that are left. */
void read_q4_k_terms(const char *header, char *terms) {
    for (int64_t lane = 0; lane < PANEL; lane += FR_LANES) {
        const fr_vi rest = fr_vload_int(header + 3 * QUAD_BYTES + 4 * lane);
        fr_vf factors[2];
        fr_vi codes[2][2];
        EACH (i, 2) {
            factors[i] = fr_vload_as(header, i * PANEL + lane, FR_FLOAT16);
            const fr_vi own = fr_vload_int(header + (1 + i) * QUAD_BYTES + 4 * lane);
            codes[i][0] = own;
            codes[i][1] = nibbles(rest, i) | (own >> 2 & 0x30303030);
        }
        EACH (g, ROTATED_GROUPS)
            store_terms(terms, g, lane, factors[0] * fr_vfrom_int(codes[0][g / 4] >> g % 4 * 8 & 63),
                        -factors[1] * fr_vfrom_int(codes[1][g / 4] >> g % 4 * 8 & 63));
    }
}
