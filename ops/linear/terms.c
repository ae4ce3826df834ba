/* Reads the headers of GGUF's formats. */
#include "nibbles.h"
#include "tiles.h"

FR_INLINE void store_terms(char *terms, int64_t group, int64_t lane, fr_vf first, fr_vf second) {
    fr_vstore_int(terms + 2 * group * QUAD_BYTES + 4 * lane, (fr_vi)first);
    fr_vstore_int(terms + (2 * group + 1) * QUAD_BYTES + 4 * lane, (fr_vi)second);
}

FR_INLINE void read_scales(const char *header, float bias, char *terms) {
    for (int64_t lane = 0; lane < PANEL; lane += FR_LANES) {
        EACH (g, ROTATED_GROUPS) {
            const fr_vf scales = fr_vload_as(header, g * PANEL + lane, FR_FLOAT16);
            store_terms(terms, g, lane, scales, scales * -bias);
        }
    }
}

void read_q4_0_terms(const char *header, char *terms) { read_scales(header, NIBBLE_BIAS, terms); }
void read_q5_0_terms(const char *header, char *terms) { read_scales(header, 2 * NIBBLE_BIAS, terms); }

void read_q5_1_terms(const char *header, char *terms) {
    for (int64_t i = 0; i < 2 * ROTATED_GROUPS * PANEL; i += FR_LANES)
        fr_vstore_int(terms + 4 * i, (fr_vi)fr_vload_as(header, i, FR_FLOAT16));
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

FR_INLINE fr_vu header_word(const char *header, int64_t word, int64_t lane) {
    return (fr_vu)fr_vload_int(header + word * QUAD_BYTES + 4 * lane);
}

void read_q6_k_terms(const char *header, char *terms) {
    for (int64_t lane = 0; lane < PANEL; lane += FR_LANES) {
        const fr_vf factor = fr_vload_as(header + 4 * QUAD_BYTES, lane, FR_FLOAT16);
        EACH (half, 2 * ROTATED_GROUPS) {
            const fr_vi code = (fr_vi)(header_word(header, half / 4, lane) << (24 - half % 4 * 8)) >> 24;
            fr_vstore_int(terms + half * QUAD_BYTES + 4 * lane, (fr_vi)(factor * fr_vfrom_int(code)));
        }
    }
}

/* A scale is 2^(code - 128), which below a code of 2 is subnormal. */
void read_mxfp4_terms(const char *header, char *terms) {
    for (int64_t lane = 0; lane < PANEL; lane += FR_LANES) {
        EACH (g, ROTATED_GROUPS) {
            const fr_vu code = header_word(header, g / 4, lane) >> g % 4 * 8 & 255, small = (fr_vu)(code < 2);
            const fr_vf scales = (fr_vf)((small & (code + 1) << 21) | (~small & (code - 1) << 23));
            store_terms(terms, g, lane, scales, scales * -FP4_BIAS);
        }
    }
}
