/* The vector layer: write a kernel once, list its file under `tiered_sources`, and it is compiled for each
 * CPU tier. fr_vf holds FR_LANES floats and fr_vi as many int32. C's operators work on both, lane by lane.
 *
 * A tier's header has only what needs its instructions; the rest is here. No load or store needs alignment,
 * and none touches a byte outside the elements that it names. */
#ifndef FERRULE_VEC_H
#define FERRULE_VEC_H

#include <ferrule/half.h>

/* FR_QUICK_BUILD is for test builds: the same results from far less code, which sanitizers would multiply. */
#ifdef FR_QUICK_BUILD
#define FR_INLINE static inline __attribute__((unused))
#define FR_UNROLL
#else
#define FR_INLINE static inline __attribute__((always_inline))
#define FR_UNROLL _Pragma("GCC unroll 32")
#endif

#define FR_IS_PORTABLE_portable 1
#define FR_IS_PORTABLE_TOKENS(tier) FR_IS_PORTABLE_##tier
#define FR_IS_PORTABLE(tier) FR_IS_PORTABLE_TOKENS(tier)

#if !defined(FR_TIER) || FR_IS_PORTABLE(FR_TIER)
#include <ferrule/vec/portable.h>
#elif defined(__AVX512F__)
#include <ferrule/vec/avx512.h>
#elif defined(__AVX2__)
#include <ferrule/vec/avx2.h>
#elif defined(__aarch64__)
#include <ferrule/vec/neon.h>
#else
#error "FR_TIER is set without that tier's compiler flags"
#endif

/* What each tier defines, besides FR_LANES and FR_REGISTERS:
 *
 *   fr_vfma(a, b, c)         a * b + c; rounded once where FR_FUSED is 1
 *   fr_vmax(a, b), fr_vmin   NaN if b is NaN; if only a is, either NaN or b
 *   fr_vsqrt(a)
 *   fr_vfma_double, fr_vsqrt_double  the same for fr_vd
 *   fr_vany(mask)            whether a comparison, such as a < b, holds in some lane
 *   fr_vmul_wide(a, b)       for each 64-bit lane of two fr_vwide, the product of their low halves
 *   fr_vload_bytes(p, n)     the first n bytes of a vector, and zeros; fr_vstore_bytes(p, v, n)
 *   fr_vload_u16(p), fr_vload_i8(p), fr_vload_f16(p), and their stores
 *   fr_vload_i8_pairs(p)     2 * FR_LANES int8, as int16
 *   fr_vdot_pairs(sum, a, b) adds to each lane the two products of its int16 halves
 *   fr_vdot_bytes(sum, a, b) only with FR_BYTE_DOT: the same for its four bytes. b's are signed, and
 *                            a's are signed values plus FR_BYTE_DOT_BIAS
 */

/* Floats. */

FR_INLINE fr_vf fr_vsplat(float value) { return value - (fr_vf){0}; }
FR_INLINE fr_vi fr_vsplat_int(int32_t value) { return value + (fr_vi){0}; }
FR_INLINE fr_vi fr_viota(void) { return (fr_vi){FR_EACH_LANE(FR_LANE_ITSELF)}; }

FR_INLINE fr_vf fr_vload(const float *p) {
    fr_vf v;
    __builtin_memcpy(&v, p, sizeof v);
    return v;
}

FR_INLINE void fr_vstore(float *p, fr_vf v) { __builtin_memcpy(p, &v, sizeof v); }
/* A store past the caches, to an aligned vector. The thread must then call fr_end_streams. */
FR_INLINE void fr_vstream(float *p, fr_vf v) {
#if defined(FERRULE_VEC_AVX512_H)
    _mm512_stream_ps(p, (__m512)v);
#elif defined(FERRULE_VEC_AVX2_H)
    _mm256_stream_ps(p, (__m256)v);
#else
    fr_vstore(p, v);
#endif
}
FR_INLINE void fr_end_streams(void) {
#ifdef __x86_64__
    __builtin_ia32_sfence();
#endif
}
FR_INLINE fr_vi fr_vload_int(const void *p) { return (fr_vi)fr_vload((const float *)p); }
FR_INLINE void fr_vstore_int(void *p, fr_vi v) { fr_vstore((float *)p, (fr_vf)v); }

FR_INLINE fr_vf fr_vselect(fr_vi mask, fr_vf a, fr_vf b) {
    return (fr_vf)((mask & (fr_vi)a) | (~mask & (fr_vi)b));
}
FR_INLINE fr_vf fr_vabs(fr_vf a) { return (fr_vf)((fr_vi)a & INT32_MAX); }
FR_INLINE fr_vf fr_vfrom_int(fr_vi a) { return __builtin_convertvector(a, fr_vf); }

/* fr_vselect for a mask whose lanes are all ones or all zeros, which some tiers do in fewer instructions. */
#ifndef FR_OWN_BLEND
FR_INLINE fr_vf fr_vblend(fr_vi mask, fr_vf a, fr_vf b) { return fr_vselect(mask, a, b); }
#endif

/* a * b + c, rounded once on every tier. It is slow where FR_FUSED is 0. */
FR_INLINE fr_vf fr_vfma_exact(fr_vf a, fr_vf b, fr_vf c) {
    if (FR_FUSED) return fr_vfma(a, b, c);
    for (int i = 0; i < FR_LANES; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
}

/* To the nearest integer, ties to even. For |a| < 2^22. */
FR_INLINE fr_vi fr_vround(fr_vf a) { return (fr_vi)(a + 0x1.8p23f) - (fr_vi)fr_vsplat(0x1.8p23f); }

FR_INLINE fr_vi fr_visnan(fr_vf a) { return (fr_vi)fr_vabs(a) > 0x7F800000; }

/* Negates the lanes in which `where` is negative. */
FR_INLINE fr_vf fr_vflip_sign(fr_vf a, fr_vi where) { return (fr_vf)((fr_vi)a ^ (where & INT32_MIN)); }

/* To whole floats, exactly as C's functions do for every input. fr_vnearest takes ties to even. */
#ifndef FR_OWN_ROUNDING
FR_INLINE fr_vf fr_vnearest(fr_vf a) {
    const fr_vf size = fr_vabs(a);
    return fr_vblend(size < 0x1p23f, fr_vflip_sign((size + 0x1p23f) - 0x1p23f, (fr_vi)a), a);
}

FR_INLINE fr_vf fr_vfloor(fr_vf a) {
    const fr_vf nearest = fr_vnearest(a);
    return fr_vblend(nearest > a, nearest - 1.0f, nearest);
}

FR_INLINE fr_vf fr_vceil(fr_vf a) { return -fr_vfloor(-a); }
FR_INLINE fr_vf fr_vtrunc(fr_vf a) { return fr_vflip_sign(fr_vfloor(fr_vabs(a)), (fr_vi)a); }
#endif

/* p[index] in the lanes where a comparison holds. The others read nothing, and are zero. */
#ifndef FR_OWN_GATHER
FR_INLINE fr_vf fr_vgather_where(const float *p, fr_vi index, fr_vi mask) {
    fr_vf v = {0};
    for (int i = 0; i < FR_LANES; i++)
        if (mask[i]) v[i] = p[index[i]];
    return v;
}
#endif

FR_INLINE fr_vf fr_vgather(const float *p, fr_vi index) {
    return fr_vgather_where(p, index, fr_vsplat_int(-1));
}

/* `a` in the first `count` lanes, and `rest` in the others. */
FR_INLINE fr_vf fr_vkeep(fr_vf a, int64_t count, float rest) {
    return fr_vselect(fr_viota() < (int32_t)fr_min(count, FR_LANES), a, fr_vsplat(rest));
}

/* The two int16 halves of each lane. */

typedef uint16_t fr_vhalves __attribute__((vector_size(4 * FR_LANES)));

/* Both take a's bytes as unsigned and b's as signed. The two products of a half must add up within 16 bits.
 */
#ifndef FR_OWN_BYTE_PAIRS
/* Adds to each half of `sum` the products of its bytes. */
FR_INLINE fr_vi fr_vdot_byte_pairs(fr_vi sum, fr_vi a, fr_vi b) {
    typedef int16_t signed_halves __attribute__((vector_size(4 * FR_LANES)));
    const fr_vhalves low = (fr_vhalves)((signed_halves)((fr_vhalves)b << 8) >> 8),
                     high = (fr_vhalves)((signed_halves)b >> 8);
    return (fr_vi)((fr_vhalves)sum + ((fr_vhalves)a & 255) * low + ((fr_vhalves)a >> 8) * high);
}

/* Adds to each lane those of its four. */
FR_INLINE fr_vi fr_vdot_small_bytes(fr_vi sum, fr_vi a, fr_vi b) {
    return fr_vdot_pairs(sum, fr_vdot_byte_pairs(fr_vsplat_int(0), a, b), fr_vsplat_int(0x00010001));
}
#endif

/* Hints for hot loops; each returns its argument. */

/* Keeps the compiler from loading a value again for each instruction that uses it. */
FR_INLINE fr_vf fr_vin_register(fr_vf v) {
#ifdef FR_REGISTER_CLASS
    __asm__("" : FR_REGISTER_CLASS(v));
#endif
    return v;
}

/* Keeps it from hoisting what it loads or computes through a pointer, and running out of registers. */
FR_INLINE const void *fr_opaque(const void *pointer) {
    __asm__ volatile("" : "+r"(pointer));
    return pointer;
}

/* Dtypes. Pass a constant where speed matters, so that the choice is made when compiling. */

FR_INLINE fr_vf fr_vload_bf16(const uint16_t *p) { return (fr_vf)((fr_vu)fr_vload_u16(p) << 16); }

/* Rounds to nearest even, leaving the result in each lane's upper half. */
FR_INLINE fr_vu fr_vround_bf16(fr_vf v) {
    fr_vu bits = (fr_vu)v, rounded = bits + 0x7FFF + (bits >> 16 & 1);
    return (fr_vu)fr_vselect((fr_vi)fr_vabs(v) > 0x7F800000, (fr_vf)fr_vsplat_int(0x7FC00000),
                             (fr_vf)rounded);
}

FR_INLINE void fr_vstore_bf16(uint16_t *p, fr_vf v) { fr_vstore_u16(p, (fr_vi)(fr_vround_bf16(v) >> 16)); }

/* Rounds two vectors to bfloat16 and interleaves them, in far fewer steps than two stores take. A NaN must be
 * quiet, as every result of arithmetic is. */
#ifndef FR_OWN_ZIP_BF16
FR_INLINE fr_vi fr_vzip_bf16(fr_vf even, fr_vf odd) {
    return (fr_vi)(fr_vround_bf16(even) >> 16 | (fr_vround_bf16(odd) & 0xFFFF0000));
}
#endif

/* Elements index.. of an array of float32, bfloat16, float16 or int8. */
FR_INLINE fr_vf fr_vload_as(const void *data, int64_t index, fr_dtype dtype) {
    if (dtype == FR_FLOAT32) return fr_vload((const float *)data + index);
    if (dtype == FR_BFLOAT16) return fr_vload_bf16((const uint16_t *)data + index);
    if (dtype == FR_FLOAT16) return fr_vload_f16((const uint16_t *)data + index);
    return fr_vfrom_int(fr_vload_i8((const int8_t *)data + index));
}

/* To int8, values must already be within its range. */
FR_INLINE void fr_vstore_as(void *data, int64_t index, fr_dtype dtype, fr_vf v) {
    if (dtype == FR_FLOAT32)
        fr_vstore((float *)data + index, v);
    else if (dtype == FR_BFLOAT16)
        fr_vstore_bf16((uint16_t *)data + index, v);
    else if (dtype == FR_FLOAT16)
        fr_vstore_f16((uint16_t *)data + index, v);
    else
        fr_vstore_i8((int8_t *)data + index, fr_vround(v));
}

FR_INLINE int64_t fr_vwidth(fr_dtype dtype) { return dtype == FR_FLOAT32 ? 4 : dtype == FR_INT8 ? 1 : 2; }

/* The same for up to `count` elements, which may be more than FR_LANES. Other lanes load as zero. */
FR_INLINE fr_vf fr_vload_some(const void *data, int64_t index, fr_dtype dtype, int64_t count) {
    if (__builtin_expect(count >= FR_LANES, 1)) return fr_vload_as(data, index, dtype);
    fr_vi bytes = fr_vload_bytes((const char *)data + index * fr_vwidth(dtype), count * fr_vwidth(dtype));
    return fr_vload_as(&bytes, 0, dtype);
}

FR_INLINE void fr_vstore_some(void *data, int64_t index, fr_dtype dtype, int64_t count, fr_vf v) {
    if (__builtin_expect(count >= FR_LANES, 1)) {
        fr_vstore_as(data, index, dtype, v);
        return;
    }
    fr_vi bytes = {0};
    fr_vstore_as(&bytes, 0, dtype, v);
    fr_vstore_bytes((char *)data + index * fr_vwidth(dtype), bytes, count * fr_vwidth(dtype));
}

/* Across lanes. */

FR_INLINE fr_vf fr_vzip_low(fr_vf a, fr_vf b) { return FR_SHUFFLE(a, b, FR_LANE_ZIP_LOW); }
FR_INLINE fr_vf fr_vzip_high(fr_vf a, fr_vf b) { return FR_SHUFFLE(a, b, FR_LANE_ZIP_HIGH); }
FR_INLINE fr_vf fr_veven(fr_vf a, fr_vf b) { return FR_SHUFFLE(a, b, FR_LANE_EVEN); }
FR_INLINE fr_vf fr_vodd(fr_vf a, fr_vf b) { return FR_SHUFFLE(a, b, FR_LANE_ODD); }

/* fr_veven and fr_vodd at once, which some tiers do in fewer instructions. */
#ifndef FR_OWN_UNZIP
FR_INLINE void fr_vunzip(fr_vf a, fr_vf b, fr_vf *even, fr_vf *odd) {
    *even = fr_veven(a, b);
    *odd = fr_vodd(a, b);
}
#endif

/* Lane i takes lane i ^ distance, for a constant power of two below FR_LANES. */
FR_INLINE fr_vf fr_vswap(fr_vf a, int distance) {
    if (distance == 1) return FR_SHUFFLE(a, a, FR_LANE_SWAP1);
    if (distance == 2) return FR_SHUFFLE(a, a, FR_LANE_SWAP2);
    return distance == 4 ? FR_SHUFFLE(a, a, FR_LANE_SWAP4) : FR_SHUFFLE(a, a, FR_LANE_SWAP8);
}

FR_INLINE float fr_vsum(fr_vf a) {
    FR_UNROLL
    for (int step = 1; step <= FR_LANES_LOG2; step++) a += fr_vswap(a, FR_LANES >> step);
    return a[0];
}

/* Unspecified if a lane is NaN. */
FR_INLINE float fr_vlargest(fr_vf a) {
    FR_UNROLL
    for (int step = 1; step <= FR_LANES_LOG2; step++) a = fr_vmax(a, fr_vswap(a, FR_LANES >> step));
    return a[0];
}

#ifndef FR_OWN_TRANSPOSE
FR_INLINE void fr_vtranspose(fr_vf rows[FR_LANES]) {
    FR_UNROLL
    for (int round = 0; round < FR_LANES_LOG2; round++) {
        fr_vf zipped[FR_LANES];
        FR_UNROLL
        for (int i = 0; i < FR_LANES / 2; i++) {
            zipped[2 * i] = fr_vzip_low(rows[i], rows[i + FR_LANES / 2]);
            zipped[2 * i + 1] = fr_vzip_high(rows[i], rows[i + FR_LANES / 2]);
        }
        FR_UNROLL
        for (int i = 0; i < FR_LANES; i++) rows[i] = zipped[i];
    }
}

/* Lane i of the result is the sum of rows[i]. It overwrites `rows`. */
#define FR_SUM_EACH(name, type)                                                                              \
    FR_INLINE type name(type rows[FR_LANES]) {                                                               \
        FR_UNROLL                                                                                            \
        for (int round = 1; round <= FR_LANES_LOG2; round++) {                                               \
            FR_UNROLL                                                                                        \
            for (int i = 0; i < FR_LANES >> round; i++) {                                                    \
                fr_vf a = (fr_vf)rows[2 * i], b = (fr_vf)rows[2 * i + 1];                                    \
                rows[i] = (type)fr_veven(a, b) + (type)fr_vodd(a, b);                                        \
            }                                                                                                \
        }                                                                                                    \
        return rows[0];                                                                                      \
    }
FR_SUM_EACH(fr_vsum_each, fr_vf)
FR_SUM_EACH(fr_vsum_each_int, fr_vi)
#undef FR_SUM_EACH
#endif

/* Lane i is the sum of lanes 0 to i, added as a tree. Adding -0 changes no float. */
#define FR_PREFIX_SUM(name, type, sum_type, nothing)                                                         \
    FR_INLINE type name(type a) {                                                                            \
        const fr_vf none = fr_vsplat(nothing);                                                               \
        sum_type sum = (sum_type)a;                                                                          \
        sum += (sum_type)FR_SHUFFLE((fr_vf)sum, none, FR_LANE_BACK1);                                        \
        sum += (sum_type)FR_SHUFFLE((fr_vf)sum, none, FR_LANE_BACK2);                                        \
        if (FR_LANES > 4) sum += (sum_type)FR_SHUFFLE((fr_vf)sum, none, FR_LANE_BACK4);                      \
        if (FR_LANES > 8) sum += (sum_type)FR_SHUFFLE((fr_vf)sum, none, FR_LANE_BACK8);                      \
        return (type)sum;                                                                                    \
    }
FR_PREFIX_SUM(fr_vprefix_sum, fr_vf, fr_vf, -0.0f)
FR_PREFIX_SUM(fr_vprefix_sum_int, fr_vi, fr_vu, 0.0f)
#undef FR_PREFIX_SUM

/* Each of these needs those before it. */
#include <ferrule/vec/doubles.h>

#include <ferrule/vec/functions.h>

#include <ferrule/vec/precise.h>

#endif
