/* Reading the words of a 4-bit format. */
#ifndef FERRULE_LINEAR_NIBBLES_H
#define FERRULE_LINEAR_NIBBLES_H

#include "layout.h"

#include <ferrule/vec.h>

FR_INLINE fr_vi nibbles(fr_vi bytes, bool high) {
    return (high ? (fr_vi)((fr_vu)bytes >> 4) : bytes) & 0x0F0F0F0F;
}

/* From the header's words at multiplier_offset(group). */
FR_INLINE fr_vi multipliers(fr_vi codes, int64_t group) {
    return (codes >> multiplier_shift(group) & ((1 << MULTIPLIER_BITS) - 1)) - MULTIPLIER_BIAS;
}

FR_INLINE fr_vi in_both_halves(fr_vi v) { return (fr_vi)((fr_vu)v << 16) | (v & 0xFFFF); }

#endif
