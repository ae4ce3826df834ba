/* The tier for any processor, in the compiler's generic vectors. Include <ferrule/vec.h> instead. */
#ifndef FERRULE_VEC_PORTABLE_H
#define FERRULE_VEC_PORTABLE_H

/* FR_PORTABLE_WIDE gives this tier the shape of AVX-512 with VNNI, to test kernels for it anywhere. */
#ifdef FR_PORTABLE_WIDE
#define FR_LANES_LOG2 4
#define FR_REGISTERS 32
#define FR_BYTE_DOT 1
#define FR_BYTE_DOT_BIAS 128
#else
#define FR_LANES_LOG2 2
#define FR_REGISTERS 16
#endif
#define FR_FUSED 0

#include <ferrule/vec/types.h>

#include <ferrule/vec/bytes.h>

typedef uint16_t fr_vu16 __attribute__((vector_size(2 * FR_LANES)));
typedef int8_t fr_vi8 __attribute__((vector_size(FR_LANES)));

FR_INLINE fr_vf fr_vfma(fr_vf a, fr_vf b, fr_vf c) { return a * b + c; }
FR_INLINE fr_vf fr_vmax(fr_vf a, fr_vf b) { return (fr_vf)(((a > b) & (fr_vi)a) | (~(a > b) & (fr_vi)b)); }
FR_INLINE fr_vf fr_vmin(fr_vf a, fr_vf b) { return (fr_vf)(((a < b) & (fr_vi)a) | (~(a < b) & (fr_vi)b)); }
FR_INLINE fr_vwide fr_vmul_wide(fr_vwide a, fr_vwide b) { return (a & UINT32_MAX) * (b & UINT32_MAX); }

FR_INLINE fr_vf fr_vsqrt(fr_vf a) {
    for (int i = 0; i < FR_LANES; i++) a[i] = __builtin_sqrtf(a[i]);
    return a;
}

FR_INLINE fr_vd fr_vfma_double(fr_vd a, fr_vd b, fr_vd c) { return a * b + c; }
FR_INLINE fr_vd fr_vsqrt_double(fr_vd a) {
    for (int i = 0; i < FR_DOUBLE_LANES; i++) a[i] = __builtin_sqrt(a[i]);
    return a;
}

FR_INLINE bool fr_vany(fr_vi mask) {
    int32_t any = 0;
    for (int i = 0; i < FR_LANES; i++) any |= mask[i];
    return any != 0;
}

FR_INLINE fr_vi fr_vload_u16(const uint16_t *p) {
    fr_vu16 narrow;
    __builtin_memcpy(&narrow, p, sizeof narrow);
    return __builtin_convertvector(narrow, fr_vi);
}

FR_INLINE void fr_vstore_u16(uint16_t *p, fr_vi v) {
    fr_vu16 narrow = __builtin_convertvector(v, fr_vu16);
    __builtin_memcpy(p, &narrow, sizeof narrow);
}

FR_INLINE fr_vi fr_vload_i8(const int8_t *p) {
    fr_vi8 narrow;
    __builtin_memcpy(&narrow, p, sizeof narrow);
    return __builtin_convertvector(narrow, fr_vi);
}

FR_INLINE void fr_vstore_i8(int8_t *p, fr_vi v) {
    fr_vi8 narrow = __builtin_convertvector(v, fr_vi8);
    __builtin_memcpy(p, &narrow, sizeof narrow);
}

FR_INLINE fr_vf fr_vload_f16(const uint16_t *p) {
    fr_vi bits = fr_vload_u16(p), magnitude = bits & 0x7FFF, subnormal = magnitude < 0x400;
    fr_vi normal = ((magnitude << 13) + (112 << 23)) | ((magnitude >= 0x7C00) & 0x7F800000);
    fr_vi small = (fr_vi)(__builtin_convertvector(magnitude, fr_vf) * 0x1p-24f);
    return (fr_vf)((subnormal & small) | (~subnormal & normal) | (fr_vi)((fr_vu)(bits & 0x8000) << 16));
}

FR_INLINE void fr_vstore_f16(uint16_t *p, fr_vf v) {
    fr_vi bits = {0};
    for (int i = 0; i < FR_LANES; i++) bits[i] = fr_to_float16(v[i]);
    fr_vstore_u16(p, bits);
}

FR_INLINE fr_vi fr_vload_i8_pairs(const int8_t *p) {
    typedef int8_t bytes __attribute__((vector_size(2 * FR_LANES)));
    typedef int16_t words __attribute__((vector_size(4 * FR_LANES)));
    bytes narrow;
    __builtin_memcpy(&narrow, p, sizeof narrow);
    return (fr_vi) __builtin_convertvector(narrow, words);
}

FR_INLINE fr_vi fr_vdot_pairs(fr_vi sum, fr_vi a, fr_vi b) {
    return sum + (a >> 16) * (b >> 16) + ((fr_vi)((fr_vu)a << 16) >> 16) * ((fr_vi)((fr_vu)b << 16) >> 16);
}

#ifdef FR_BYTE_DOT
FR_INLINE fr_vi fr_vdot_bytes(fr_vi sum, fr_vi a, fr_vi b) {
    for (int shift = 0; shift < 32; shift += 8)
        sum += (fr_vi)((fr_vu)a << shift >> 24) * ((fr_vi)((fr_vu)b << shift) >> 24);
    return sum;
}
#endif

#endif
