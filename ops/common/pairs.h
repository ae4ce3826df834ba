/* AVX-512 BF16's dot product. A word holds a pair of bfloat16. The instruction adds a word's high product and
 * then its low one, both exact, and takes subnormal numbers for zero. */
#ifndef FERRULE_COMMON_PAIRS_H
#define FERRULE_COMMON_PAIRS_H

#include <ferrule/vec.h>

/* It belongs to one build. In test builds, which have FR_STAND_INS, plain C stands in for it. */
#if FR_LANES == 16 && (defined(FR_STAND_INS) || defined(FR_BYTE_DOT))
#define WITH_PAIRS 1
#else
#define WITH_PAIRS 0
#endif

FR_INLINE fr_vf add_pairs(fr_vf sum, fr_vi a, fr_vi b) {
#if WITH_PAIRS && !defined(FR_STAND_INS)
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    sum = fr_vfma((fr_vf)(a & -0x10000), (fr_vf)(b & -0x10000), sum);
    return fr_vfma((fr_vf)((fr_vu)a << 16), (fr_vf)((fr_vu)b << 16), sum);
#endif
}

/* Vector `index` of a row of `width` bfloat16, as words, with zeros past its end. */
FR_INLINE fr_vi load_pairs(const void *row, int64_t index, int64_t width) {
    const int64_t size = sizeof(fr_vi), left = 2 * width - index * size;
    const char *first = (const char *)row + index * size;
    return left >= size ? fr_vload_int(first) : fr_vload_bytes(first, left);
}

#endif
