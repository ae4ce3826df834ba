/* AVX2 with FMA and F16C. Include <ferrule/vec.h> instead. */
#ifndef FERRULE_VEC_AVX2_H
#define FERRULE_VEC_AVX2_H

#include <immintrin.h>

#define FR_LANES_LOG2 3
#define FR_REGISTERS 16
#define FR_FUSED 1
#define FR_REGISTER_CLASS "+x"

#include <ferrule/vec/types.h>

#include <ferrule/vec/byte_pairs.h>
#include <ferrule/vec/bytes.h>

FR_INLINE fr_vf fr_vfma(fr_vf a, fr_vf b, fr_vf c) { return _mm256_fmadd_ps(a, b, c); }
FR_INLINE fr_vf fr_vmax(fr_vf a, fr_vf b) { return _mm256_max_ps(a, b); }
FR_INLINE fr_vf fr_vmin(fr_vf a, fr_vf b) { return _mm256_min_ps(a, b); }
FR_INLINE fr_vf fr_vsqrt(fr_vf a) { return _mm256_sqrt_ps(a); }
FR_INLINE bool fr_vany(fr_vi mask) { return _mm256_movemask_ps((__m256)mask) != 0; }
FR_INLINE fr_vwide fr_vmul_wide(fr_vwide a, fr_vwide b) {
    return (fr_vwide)_mm256_mul_epu32((__m256i)a, (__m256i)b);
}

FR_INLINE fr_vd fr_vfma_double(fr_vd a, fr_vd b, fr_vd c) { return _mm256_fmadd_pd(a, b, c); }
FR_INLINE fr_vd fr_vsqrt_double(fr_vd a) { return _mm256_sqrt_pd(a); }

#define FR_OWN_ROUNDING
FR_INLINE fr_vf fr_vnearest(fr_vf a) {
    return _mm256_round_ps(a, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}
FR_INLINE fr_vf fr_vfloor(fr_vf a) { return _mm256_round_ps(a, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); }
FR_INLINE fr_vf fr_vceil(fr_vf a) { return _mm256_round_ps(a, _MM_FROUND_TO_POS_INF | _MM_FROUND_NO_EXC); }
FR_INLINE fr_vf fr_vtrunc(fr_vf a) { return _mm256_round_ps(a, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC); }

#define FR_OWN_GATHER
FR_INLINE fr_vf fr_vgather_where(const float *p, fr_vi index, fr_vi mask) {
    return _mm256_mask_i32gather_ps(_mm256_setzero_ps(), p, (__m256i)index, (__m256)mask, 4);
}

#define FR_OWN_WIDEN
FR_INLINE void fr_vwiden(fr_vf a, fr_vd *low, fr_vd *high) {
    *low = _mm256_cvtps_pd(_mm256_castps256_ps128(a));
    *high = _mm256_cvtps_pd(_mm256_extractf128_ps(a, 1));
}

#define FR_OWN_BLEND
FR_INLINE fr_vf fr_vblend(fr_vi mask, fr_vf a, fr_vf b) { return _mm256_blendv_ps(b, a, (__m256)mask); }

FR_INLINE fr_vi fr_vload_u16(const uint16_t *p) {
    return (fr_vi)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)p));
}
FR_INLINE fr_vi fr_vload_i8(const int8_t *p) {
    return (fr_vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)p));
}
FR_INLINE fr_vf fr_vload_f16(const uint16_t *p) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)p));
}
FR_INLINE fr_vi fr_vload_i8_pairs(const int8_t *p) {
    return (fr_vi)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)p));
}

FR_INLINE void fr_vstore_u16(uint16_t *p, fr_vi v) {
    _mm_storeu_si128((__m128i *)p, _mm_packus_epi32(_mm256_castsi256_si128((__m256i)v),
                                                    _mm256_extracti128_si256((__m256i)v, 1)));
}

FR_INLINE void fr_vstore_i8(int8_t *p, fr_vi v) {
    __m128i words =
        _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
    _mm_storel_epi64((__m128i *)p, _mm_packs_epi16(words, words));
}

FR_INLINE void fr_vstore_f16(uint16_t *p, fr_vf v) {
    _mm_storeu_si128((__m128i *)p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
FR_INLINE fr_vi fr_vdot_pairs(fr_vi sum, fr_vi a, fr_vi b) {
    return sum + (fr_vi)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

#define FR_OWN_ZIP_BF16
FR_INLINE fr_vi fr_vzip_bf16(fr_vf even, fr_vf odd) {
    __m256i upper = _mm256_blend_epi16(_mm256_srli_epi32((__m256i)even, 16), (__m256i)odd, 0xAA),
            lower = _mm256_blend_epi16((__m256i)even, _mm256_slli_epi32((__m256i)odd, 16), 0xAA);
    __m256i carry =
        _mm256_srli_epi16(_mm256_subs_epu16(lower, _mm256_andnot_si256(upper, _mm256_set1_epi16(1))), 15);
    /* Saturation keeps the NaN 0x7FFF from wrapping, and the maximum keeps 0xFFFF. */
    return (fr_vi)_mm256_max_epu16(upper, _mm256_adds_epi16(upper, carry));
}

#define FR_OWN_UNZIP
FR_INLINE void fr_vunzip(fr_vf a, fr_vf b, fr_vf *even, fr_vf *odd) {
    fr_vf low = _mm256_permute2f128_ps(a, b, 0x20), high = _mm256_permute2f128_ps(a, b, 0x31);
    *even = _mm256_shuffle_ps(low, high, 0x88);
    *odd = _mm256_shuffle_ps(low, high, 0xDD);
}

/* Shuffles that cross the two halves of a register are slow, so these cross once, at the end. */
#define FR_OWN_TRANSPOSE

FR_INLINE void fr_vtranspose(fr_vf rows[FR_LANES]) {
    fr_vf quads[FR_LANES];
    FR_UNROLL
    for (int i = 0; i < FR_LANES; i += 4) {
        fr_vf low01 = _mm256_unpacklo_ps(rows[i], rows[i + 1]),
              high01 = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
        fr_vf low23 = _mm256_unpacklo_ps(rows[i + 2], rows[i + 3]),
              high23 = _mm256_unpackhi_ps(rows[i + 2], rows[i + 3]);
        quads[i] = _mm256_shuffle_ps(low01, low23, 0x44);
        quads[i + 1] = _mm256_shuffle_ps(low01, low23, 0xEE);
        quads[i + 2] = _mm256_shuffle_ps(high01, high23, 0x44);
        quads[i + 3] = _mm256_shuffle_ps(high01, high23, 0xEE);
    }
    FR_UNROLL
    for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}

/* Two rows become one with a blend, a shuffle and an add, where a horizontal add takes two shuffles. */
#define FR_SUM_EACH(name, type)                                                                              \
    FR_INLINE type name(type rows[FR_LANES]) {                                                               \
        FR_UNROLL                                                                                            \
        for (int i = 0; i < 4; i++) {                                                                        \
            fr_vf a = (fr_vf)rows[2 * i], b = (fr_vf)rows[2 * i + 1];                                        \
            rows[i] = (type)_mm256_blend_ps(a, b, 0xAA) +                                                    \
                      (type)_mm256_permute_ps(_mm256_blend_ps(a, b, 0x55), 0xB1);                            \
        }                                                                                                    \
        FR_UNROLL                                                                                            \
        for (int i = 0; i < 2; i++) {                                                                        \
            fr_vf a = (fr_vf)rows[2 * i], b = (fr_vf)rows[2 * i + 1];                                        \
            rows[i] = (type)_mm256_blend_ps(a, b, 0xCC) + (type)_mm256_shuffle_ps(a, b, 0x4E);               \
        }                                                                                                    \
        fr_vf a = (fr_vf)rows[0], b = (fr_vf)rows[1];                                                        \
        return (type)_mm256_blend_ps(a, b, 0xF0) + (type)_mm256_permute2f128_ps(a, b, 0x21);                 \
    }
FR_SUM_EACH(fr_vsum_each, fr_vf)
FR_SUM_EACH(fr_vsum_each_int, fr_vi)
#undef FR_SUM_EACH

#endif
