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

FR_INLINE fr_vd fr_vfma_double(fr_vd a, fr_vd b, fr_vd c) { return _mm512_fmadd_pd(a, b, c); }
FR_INLINE fr_vd fr_vsqrt_double(fr_vd a) { return _mm512_maskz_sqrt_pd(0xFF, a); }

#define FR_OWN_ROUNDING
FR_INLINE fr_vf fr_vnearest(fr_vf a) {
    return _mm512_maskz_roundscale_ps(FR_ALL_LANES, a, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}
FR_INLINE fr_vf fr_vfloor(fr_vf a) {
    return _mm512_maskz_roundscale_ps(FR_ALL_LANES, a, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}
FR_INLINE fr_vf fr_vceil(fr_vf a) {
    return _mm512_maskz_roundscale_ps(FR_ALL_LANES, a, _MM_FROUND_TO_POS_INF | _MM_FROUND_NO_EXC);
}
FR_INLINE fr_vf fr_vtrunc(fr_vf a) {
    return _mm512_maskz_roundscale_ps(FR_ALL_LANES, a, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
}

#define FR_OWN_GATHER
FR_INLINE fr_vf fr_vgather_where(const float *p, fr_vi index, fr_vi mask) {
    return _mm512_mask_i32gather_ps(_mm512_setzero_ps(), _mm512_movepi32_mask((__m512i)mask), (__m512i)index,
                                    p, 4);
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

#define FR_OWN_ZIP_BF16
FR_INLINE fr_vi fr_vzip_bf16(fr_vf even, fr_vf odd) {
    const __mmask32 odd_halves = 0xAAAAAAAA;
    const __m512i upper = _mm512_mask_blend_epi16(odd_halves, (__m512i)((fr_vu)even >> 16), (__m512i)odd),
                  lower = _mm512_mask_blend_epi16(odd_halves, (__m512i)even, (__m512i)((fr_vu)odd << 16));
    const __m512i carry = _mm512_srli_epi16(_mm512_subs_epu16(lower, ~upper & _mm512_set1_epi16(1)), 15);
    /* Saturation keeps the NaN 0x7FFF from wrapping, and the maximum keeps 0xFFFF. */
    return (fr_vi)_mm512_max_epu16(upper, _mm512_adds_epi16(upper, carry));
}

/* Shuffles within 128 bits are the quick ones, so they do most of the work. */
#define FR_OWN_TRANSPOSE
#define FR_UNPACK(half, a, b) _mm512_maskz_unpack##half##_ps(FR_ALL_LANES, (fr_vf)(a), (fr_vf)(b))
#define FR_PICK(a, b, which) _mm512_maskz_shuffle_ps(FR_ALL_LANES, (fr_vf)(a), (fr_vf)(b), which)
#define FR_PICK_FOURS(a, b, which) _mm512_maskz_shuffle_f32x4(FR_ALL_LANES, (fr_vf)(a), (fr_vf)(b), which)

FR_INLINE void fr_vtranspose(fr_vf rows[FR_LANES]) {
    fr_vf quads[FR_LANES];
    FR_UNROLL
    for (int i = 0; i < FR_LANES; i += 4) {
        const fr_vf low01 = FR_UNPACK(lo, rows[i], rows[i + 1]), high01 = FR_UNPACK(hi, rows[i], rows[i + 1]);
        const fr_vf low23 = FR_UNPACK(lo, rows[i + 2], rows[i + 3]),
                    high23 = FR_UNPACK(hi, rows[i + 2], rows[i + 3]);
        quads[i] = FR_PICK(low01, low23, 0x44), quads[i + 1] = FR_PICK(low01, low23, 0xEE);
        quads[i + 2] = FR_PICK(high01, high23, 0x44), quads[i + 3] = FR_PICK(high01, high23, 0xEE);
    }
    FR_UNROLL
    for (int i = 0; i < 4; i++) {
        const fr_vf even01 = FR_PICK_FOURS(quads[i], quads[i + 4], 0x88),
                    odd01 = FR_PICK_FOURS(quads[i], quads[i + 4], 0xDD);
        const fr_vf even23 = FR_PICK_FOURS(quads[i + 8], quads[i + 12], 0x88),
                    odd23 = FR_PICK_FOURS(quads[i + 8], quads[i + 12], 0xDD);
        rows[i] = FR_PICK_FOURS(even01, even23, 0x88), rows[i + 4] = FR_PICK_FOURS(odd01, odd23, 0x88);
        rows[i + 8] = FR_PICK_FOURS(even01, even23, 0xDD), rows[i + 12] = FR_PICK_FOURS(odd01, odd23, 0xDD);
    }
}

#define FR_SUM_EACH(name, type)                                                                              \
    FR_INLINE type name(type rows[FR_LANES]) {                                                               \
        FR_UNROLL                                                                                            \
        for (int round = 1; round <= FR_LANES_LOG2; round++) {                                               \
            FR_UNROLL                                                                                        \
            for (int i = 0; i < FR_LANES >> round; i++) {                                                    \
                const type a = rows[2 * i], b = rows[2 * i + 1];                                             \
                rows[i] = round == 1   ? (type)FR_UNPACK(lo, a, b) + (type)FR_UNPACK(hi, a, b)               \
                          : round == 2 ? (type)FR_PICK(a, b, 0x44) + (type)FR_PICK(a, b, 0xEE)               \
                                       : (type)FR_PICK_FOURS(a, b, 0x88) + (type)FR_PICK_FOURS(a, b, 0xDD);  \
            }                                                                                                \
        }                                                                                                    \
        return rows[0];                                                                                      \
    }
FR_SUM_EACH(fr_vsum_each, fr_vf)
FR_SUM_EACH(fr_vsum_each_int, fr_vi)
#undef FR_SUM_EACH
#undef FR_UNPACK
#undef FR_PICK
#undef FR_PICK_FOURS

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
