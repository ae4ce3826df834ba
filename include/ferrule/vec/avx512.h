/* AVX-512 F, BW, DQ and VL, with or without VNNI. Include <ferrule/vec.h> instead. */
#ifndef FERRULE_VEC_AVX512_H
#define FERRULE_VEC_AVX512_H

#include <immintrin.h>

#define FR_LANES_LOG2 4
#define FR_REGISTERS 32
#define FR_FUSED 1
#define FR_REGISTER_CLASS "+v"

#include <ferrule/vec/types.h>

#include <ferrule/vec/byte_pairs.h>

/* The masked forms have no undefined operand, which GCC 12 takes for an uninitialised variable. */
#define FR_ALL_LANES ((__mmask16)0xFFFF)

FR_INLINE fr_vf fr_vfma(fr_vf a, fr_vf b, fr_vf c) { return _mm512_fmadd_ps(a, b, c); }
FR_INLINE fr_vf fr_vmax(fr_vf a, fr_vf b) { return _mm512_maskz_max_ps(FR_ALL_LANES, a, b); }
FR_INLINE fr_vf fr_vmin(fr_vf a, fr_vf b) { return _mm512_maskz_min_ps(FR_ALL_LANES, a, b); }
FR_INLINE fr_vf fr_vsqrt(fr_vf a) { return _mm512_maskz_sqrt_ps(FR_ALL_LANES, a); }
FR_INLINE bool fr_vany(fr_vi mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0; }
FR_INLINE fr_vwide fr_vmul_wide(fr_vwide a, fr_vwide b) {
    return (fr_vwide)_mm512_maskz_mul_epu32(0xFF, (__m512i)a, (__m512i)b);
}

FR_INLINE __mmask64 fr_first_bytes(int64_t count) {
    return count >= 64 ? ~UINT64_C(0) : (UINT64_C(1) << count) - 1;
}
FR_INLINE fr_vi fr_vload_bytes(const void *p, int64_t count) {
    return (fr_vi)_mm512_maskz_loadu_epi8(fr_first_bytes(count), p);
}
FR_INLINE void fr_vstore_bytes(void *p, fr_vi v, int64_t count) {
    _mm512_mask_storeu_epi8(p, fr_first_bytes(count), (__m512i)v);
}

FR_INLINE fr_vi fr_vload_u16(const uint16_t *p) {
    return (fr_vi)_mm512_maskz_cvtepu16_epi32(FR_ALL_LANES, _mm256_loadu_si256((const __m256i *)p));
}
FR_INLINE fr_vi fr_vload_i8(const int8_t *p) {
    return (fr_vi)_mm512_maskz_cvtepi8_epi32(FR_ALL_LANES, _mm_loadu_si128((const __m128i *)p));
}
FR_INLINE fr_vf fr_vload_f16(const uint16_t *p) {
    return _mm512_maskz_cvtph_ps(FR_ALL_LANES, _mm256_loadu_si256((const __m256i *)p));
}
FR_INLINE fr_vi fr_vload_i8_pairs(const int8_t *p) {
    return (fr_vi)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)p));
}

FR_INLINE void fr_vstore_u16(uint16_t *p, fr_vi v) {
    _mm256_storeu_si256((__m256i *)p, _mm512_maskz_cvtepi32_epi16(FR_ALL_LANES, (__m512i)v));
}
FR_INLINE void fr_vstore_i8(int8_t *p, fr_vi v) {
    _mm_storeu_si128((__m128i *)p, _mm512_maskz_cvtepi32_epi8(FR_ALL_LANES, (__m512i)v));
}
FR_INLINE void fr_vstore_f16(uint16_t *p, fr_vf v) {
    _mm256_storeu_si256((__m256i *)p, _mm512_maskz_cvtps_ph(FR_ALL_LANES, v, _MM_FROUND_TO_NEAREST_INT));
}

FR_INLINE fr_vi fr_vdot_pairs(fr_vi sum, fr_vi a, fr_vi b) {
    return sum + (fr_vi)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

#ifdef __AVX512VNNI__
#define FR_BYTE_DOT 1
#define FR_BYTE_DOT_BIAS 128
/* GCC copies the intrinsic's sum to another register and back. */
FR_INLINE fr_vi fr_vdot_bytes(fr_vi sum, fr_vi a, fr_vi b) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
#endif

#endif
