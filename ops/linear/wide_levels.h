/* Reading the levels that have more than 4 bits once they are unpacked. */
#ifndef FERRULE_LINEAR_WIDE_LEVELS_H
#define FERRULE_LINEAR_WIDE_LEVELS_H

#include "nibbles.h"

/* Those of SIX have a scale for each half of a group. BYTES and HALVES are the others, expanded. */
enum { FP4, FIVE, SIX, BYTES, HALVES };

FR_INLINE int group_words(int kind) { return kind < BYTES ? 4 + kind : 8; }

#define FP4_LEVELS 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0

FR_INLINE fr_vi fp4_levels(fr_vi codes) {
    typedef uint8_t bytes __attribute__((vector_size(sizeof(fr_vi))));
    static const uint8_t table[] = {FP4_LEVELS, FP4_LEVELS, FP4_LEVELS, FP4_LEVELS};
    bytes levels = (bytes)codes;
#if defined(__AVX2__)
    __asm__("vpshufb %0, %1, %0" : "+v"(levels) : "v"(fr_vload_int(table)));
#elif defined(__aarch64__) && FR_LANES == 4
    __asm__("tbl %0.16b, {%1.16b}, %0.16b" : "+w"(levels) : "w"(fr_vload_int(table)));
#else
    for (size_t i = 0; i < sizeof levels; i++) levels[i] = table[levels[i]];
#endif
    return (fr_vi)levels;
}

/* `group` is where a vector's lanes are in the group's first word. */
FR_INLINE fr_vi wide_levels(int kind, const char *group, int quad) {
    if (kind >= BYTES) return fr_vload_int(group + quad * QUAD_BYTES);
    const fr_vi low = nibbles(fr_vload_int(group + quad / 2 * QUAD_BYTES), quad % 2);
    if (kind == FP4) return fp4_levels(low);
    const int place = quad * kind, shift = place % 8;
    const fr_vu high = (fr_vu)fr_vload_int(group + (4 + place / 8) * QUAD_BYTES);
    return low | (fr_vi)((shift < 4 ? high << (4 - shift) : high >> (shift - 4)) &
                         (kind == FIVE ? 0x10101010 : 0x30303030));
}

#endif
