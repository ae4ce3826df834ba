/* Products of bytes on x86 with no VNNI. Include <ferrule/vec.h> instead. They are assembly, since GCC moves
 * the sums of the intrinsics from register to register until it has none left. */
#ifndef FERRULE_VEC_BYTE_PAIRS_H
#define FERRULE_VEC_BYTE_PAIRS_H

#include <ferrule/vec/types.h>

#define FR_OWN_BYTE_PAIRS
#define FR_LANE_OF_ONES(lane) 0x00010001

FR_INLINE fr_vi fr_vdot_byte_pairs(fr_vi sum, fr_vi a, fr_vi b) {
    fr_vi pairs;
    __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(a), "v"(b));
    return sum;
}

FR_INLINE fr_vi fr_vdot_small_bytes(fr_vi sum, fr_vi a, fr_vi b) {
    static const fr_vi ones = {FR_EACH_LANE(FR_LANE_OF_ONES)};
    fr_vi pairs;
    __asm__("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
            : "+v"(sum), "=&v"(pairs)
#if FR_REGISTERS > 16
            : "v"(a), "v"(b), "v"(ones));
#else
            : "v"(a), "v"(b), "m"(ones));
#endif
    return sum;
}

#endif
