/* CUDA's arithmetic beyond <math.h>. The fast approximations are exact here. */
#ifndef FERRULE_SIMULATED_INTRINSICS_CUH
#define FERRULE_SIMULATED_INTRINSICS_CUH

#include "vector_types.cuh"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <type_traits>

template <typename to, typename from> inline __attribute__((always_inline)) to fr_sim_cast(from value) {
    to bits = {};
    __builtin_memcpy((void *)&bits, &value, sizeof bits < sizeof value ? sizeof bits : sizeof value);
    return bits;
}

inline unsigned __float_as_uint(float value) { return fr_sim_cast<unsigned>(value); }
inline int __float_as_int(float value) { return fr_sim_cast<int>(value); }
inline float __uint_as_float(unsigned bits) { return fr_sim_cast<float>(bits); }
inline float __int_as_float(int bits) { return fr_sim_cast<float>(bits); }
inline long long __double_as_longlong(double value) { return fr_sim_cast<long long>(value); }
inline double __longlong_as_double(long long bits) { return fr_sim_cast<double>(bits); }

template <typename first, typename second, typename common = std::common_type_t<first, second>,
          typename = std::enable_if_t<std::is_arithmetic<common>::value || std::is_enum<common>::value>>
constexpr common min(first a, second b) {
    return a != a || (common)b < (common)a ? (common)b : (common)a;
}

template <typename first, typename second, typename common = std::common_type_t<first, second>,
          typename = std::enable_if_t<std::is_arithmetic<common>::value || std::is_enum<common>::value>>
constexpr common max(first a, second b) {
    return a != a || (common)b > (common)a ? (common)b : (common)a;
}

/* For these types, CUDA's own overloads win over std::min and std::max. */
#define FR_SIM_EXTREMES(type)                                                                                \
    inline type min(type a, type b) { return min<type, type, type>(a, b); }                                  \
    inline type max(type a, type b) { return max<type, type, type>(a, b); }
FR_SIM_EXTREMES(int)
FR_SIM_EXTREMES(unsigned)
FR_SIM_EXTREMES(long)
FR_SIM_EXTREMES(float)
FR_SIM_EXTREMES(double)

/* The C library declares these names for itself. */
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __tanhf tanhf
#define __sincosf sincosf
#define rsqrtf(x) (1 / sqrtf(x))
#define rsqrt(x) (1 / sqrt(x))
#define __frsqrt_rn rsqrtf
#define __fsqrt_rn sqrtf
#define __fmaf_rn fmaf

inline float __fdividef(float a, float b) { return a / b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __frcp_rn(float a) { return 1 / a; }
inline float __saturatef(float a) { return a > 0 ? fminf(a, 1) : 0; }
inline float normcdff(float a) { return erfcf(-a * (float)M_SQRT1_2) / 2; }
inline float __int2float_rn(int a) { return (float)a; }
inline float __uint2float_rn(unsigned a) { return (float)a; }
inline int __float2int_rz(float a) { return a != a ? 0 : (int)fmin(fmax(a, INT32_MIN), INT32_MAX); }
inline int __float2int_rn(float a) { return __float2int_rz(rintf(a)); }
inline int __float2int_rd(float a) { return __float2int_rz(floorf(a)); }
inline int __float2int_ru(float a) { return __float2int_rz(ceilf(a)); }

inline int __popc(unsigned a) { return __builtin_popcount(a); }
inline int __popcll(unsigned long long a) { return __builtin_popcountll(a); }
inline int __ffs(int a) { return __builtin_ffs(a); }
inline int __ffsll(long long a) { return __builtin_ffsll(a); }
inline int __clz(int a) { return a ? __builtin_clz((unsigned)a) : 32; }
inline int __clzll(long long a) { return a ? __builtin_clzll((unsigned long long)a) : 64; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned)((uint64_t)a * b >> 32); }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}
inline int __mulhi(int a, int b) { return (int)((int64_t)a * b >> 32); }

inline unsigned __brev(unsigned a) {
    unsigned reversed = 0;
    for (int bit = 0; bit < 32; bit++) reversed |= (a >> bit & 1) << (31 - bit);
    return reversed;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    unsigned picked = 0;
    for (int i = 0; i < 4; i++)
        picked |= (unsigned)(((uint64_t)high << 32 | low) >> (selectors >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
    return picked;
}

inline int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (int8_t)(a >> shift) * (int8_t)(b >> shift);
    return sum;
}

inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 0xFF) * (b >> shift & 0xFF);
    return sum;
}

/* Hints for the caches. */
template <typename type> inline type __ldg(const type *address) { return *address; }
template <typename type> inline void __stcs(type *address, std::common_type_t<type> value) {
    *address = value;
}
#define __ldca __ldg
#define __ldcg __ldg
#define __ldcs __ldg
#define __ldlu __ldg
#define __stcg __stcs
#define __stwb __stcs

#endif
