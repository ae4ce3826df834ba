/* The byte tiles of AVX2's build, with AVX-VNNI's dot product. */
#include "tiles.h"

#ifdef WITH_AVX_VNNI
FR_INLINE fr_vi dot_bytes(fr_vi sum, fr_vi a, fr_vi b) {
#ifdef FR_STAND_INS
    for (int shift = 0; shift < 32; shift += 8)
        sum += (fr_vi)((fr_vu)a << shift >> 24) * ((fr_vi)((fr_vu)b << shift) >> 24);
#else
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#endif
    return sum;
}

#define BYTE_DOT dot_bytes
#define BYTE_DOT_BIAS 128
#include "byte_tiles.h"

void multiply_int8_avx_vnni(const tile *t) { multiply_kind(INT8, t); }
void multiply_int4_avx_vnni(const tile *t) { multiply_kind(INT4, t); }
void multiply_affine_avx_vnni(const tile *t) { multiply_kind(AFFINE, t); }
#endif
