/* Half and bfloat16 for the simulated device. Each operation is done in float and rounded. */
#ifndef FERRULE_SIMULATED_HALF_TYPES_CUH
#define FERRULE_SIMULATED_HALF_TYPES_CUH

#include "cuda_runtime.h"

#include <ferrule/half.h>

template <fr_dtype dtype> struct fr_sim_half {
    uint16_t bits;
    fr_sim_half() = default;
    template <typename number, typename = std::enable_if_t<std::is_arithmetic<number>::value>>
    fr_sim_half(number value) {
        bits = dtype == FR_FLOAT16 ? fr_to_float16((float)value) : fr_to_bfloat16((float)value);
    }
    operator float() const { return dtype == FR_FLOAT16 ? fr_from_float16(bits) : fr_from_bfloat16(bits); }
};

template <fr_dtype dtype> struct alignas(4) fr_sim_half2 { fr_sim_half<dtype> x, y; };

#define FR_SIM_ONE template <fr_dtype dtype> inline fr_sim_half<dtype>
#define FR_SIM_TWO template <fr_dtype dtype> inline fr_sim_half2<dtype>

#define FR_SIM_BINARY(one, two, result)                                                                      \
    FR_SIM_ONE one(fr_sim_half<dtype> first, fr_sim_half<dtype> second) {                                    \
        const float a = first, b = second;                                                                   \
        return result;                                                                                       \
    }                                                                                                        \
    FR_SIM_TWO two(fr_sim_half2<dtype> a, fr_sim_half2<dtype> b) { return {one(a.x, b.x), one(a.y, b.y)}; }

#define FR_SIM_OPERATOR(symbol, one, two)                                                                    \
    FR_SIM_BINARY(one, two, a symbol b)                                                                      \
    FR_SIM_BINARY(operator symbol, operator symbol, a symbol b)                                              \
    FR_SIM_ONE &operator symbol##=(fr_sim_half<dtype> &a, std::common_type_t<fr_sim_half<dtype>> b) {        \
        return a = one(a, b);                                                                                \
    }                                                                                                        \
    FR_SIM_TWO &operator symbol##=(fr_sim_half2<dtype> &a, fr_sim_half2<dtype> b) { return a = two(a, b); }

FR_SIM_OPERATOR(+, __hadd, __hadd2)
FR_SIM_OPERATOR(-, __hsub, __hsub2)
FR_SIM_OPERATOR(*, __hmul, __hmul2)
FR_SIM_OPERATOR(/, __hdiv, __h2div)
FR_SIM_BINARY(__hmax, __hmax2, fmaxf(a, b))
FR_SIM_BINARY(__hmin, __hmin2, fminf(a, b))

#define FR_SIM_UNARY(one, two, function)                                                                     \
    FR_SIM_ONE one(fr_sim_half<dtype> a) { return function((float)a); }                                      \
    FR_SIM_TWO two(fr_sim_half2<dtype> a) { return {one(a.x), one(a.y)}; }

FR_SIM_UNARY(operator-, operator-, -)
FR_SIM_UNARY(__hneg, __hneg2, -)
FR_SIM_UNARY(__habs, __habs2, fabsf)
FR_SIM_UNARY(hexp, h2exp, expf)
FR_SIM_UNARY(hlog, h2log, logf)
FR_SIM_UNARY(hsqrt, h2sqrt, sqrtf)
FR_SIM_UNARY(hrsqrt, h2rsqrt, rsqrtf)
FR_SIM_UNARY(hrcp, h2rcp, 1 /)

#define FR_SIM_COMPARISON(name, symbol)                                                                      \
    template <fr_dtype dtype> inline bool name(fr_sim_half<dtype> a, fr_sim_half<dtype> b) {                 \
        return (float)a symbol(float) b;                                                                     \
    }

FR_SIM_COMPARISON(__heq, ==)
FR_SIM_COMPARISON(__hlt, <)
FR_SIM_COMPARISON(__hle, <=)
FR_SIM_COMPARISON(__hgt, >)
FR_SIM_COMPARISON(__hge, >=)

FR_SIM_ONE __hfma(fr_sim_half<dtype> a, fr_sim_half<dtype> b, fr_sim_half<dtype> c) { return fmaf(a, b, c); }
FR_SIM_TWO __hfma2(fr_sim_half2<dtype> a, fr_sim_half2<dtype> b, fr_sim_half2<dtype> c) {
    return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)};
}
template <fr_dtype dtype> inline bool __hisnan(fr_sim_half<dtype> a) { return isnan((float)a); }
template <fr_dtype dtype> inline float __low2float(fr_sim_half2<dtype> a) { return a.x; }
template <fr_dtype dtype> inline float __high2float(fr_sim_half2<dtype> a) { return a.y; }

/* The conversions, whose names spell the format. */
#define FR_SIM_CONVERSIONS(word, one, two)                                                                   \
    inline one __float2##word(float a) { return a; }                                                         \
    inline one __float2##word##_rn(float a) { return a; }                                                    \
    inline one __double2##word(double a) { return a; }                                                       \
    inline one __int2##word##_rn(int a) { return a; }                                                        \
    inline float __##word##2float(one a) { return a; }                                                       \
    inline two __float2##word##2_rn(float a) { return {a, a}; }                                              \
    inline two __floats2##word##2_rn(float a, float b) { return {a, b}; }                                    \
    inline two __float22##word##2_rn(float2 a) { return {a.x, a.y}; }                                        \
    inline float2 __##word##22float2(two a) { return {a.x, a.y}; }                                           \
    inline two __##word##2##word##2(one a) { return {a, a}; }                                                \
    inline two __halves2##word##2(one a, one b) { return {a, b}; }                                           \
    inline two make_##word##2(one a, one b) { return {a, b}; }                                               \
    inline one __low2##word(two a) { return a.x; }                                                           \
    inline one __high2##word(two a) { return a.y; }                                                          \
    inline one __ushort_as_##word(unsigned short bits) { return fr_sim_cast<one>(bits); }                    \
    inline one __short_as_##word(short bits) { return fr_sim_cast<one>(bits); }                              \
    inline unsigned short __##word##_as_ushort(one a) { return a.bits; }                                     \
    inline short __##word##_as_short(one a) { return (short)a.bits; }

#endif
