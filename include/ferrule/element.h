/* The names of a file under `typed_sources`, which is compiled once for each dtype of a variable.
 * The generated header includes this for it. */
#ifndef FERRULE_ELEMENT_H
#define FERRULE_ELEMENT_H

#include <ferrule/float8.h>
#include <ferrule/tier.h>

/* The element's type, its accumulator's, and the conversions from the first to the second and back. */
#define FR_PLAIN_TRAITS(element, accumulator) element, accumulator, (accumulator), (element)
#define FR_FLOAT_TRAITS(element, name) element, float, fr_from_##name, fr_to_##name
#define FR_TRAITS_BOOL FR_PLAIN_TRAITS(bool, int64_t)
#define FR_TRAITS_UINT8 FR_PLAIN_TRAITS(uint8_t, int64_t)
#define FR_TRAITS_INT8 FR_PLAIN_TRAITS(int8_t, int64_t)
#define FR_TRAITS_INT16 FR_PLAIN_TRAITS(int16_t, int64_t)
#define FR_TRAITS_INT32 FR_PLAIN_TRAITS(int32_t, int64_t)
#define FR_TRAITS_INT64 FR_PLAIN_TRAITS(int64_t, int64_t)
#define FR_TRAITS_UINT16 FR_PLAIN_TRAITS(uint16_t, int64_t)
#define FR_TRAITS_UINT32 FR_PLAIN_TRAITS(uint32_t, int64_t)
#define FR_TRAITS_UINT64 FR_PLAIN_TRAITS(uint64_t, uint64_t)
#define FR_TRAITS_FLOAT16 FR_FLOAT_TRAITS(uint16_t, float16)
#define FR_TRAITS_BFLOAT16 FR_FLOAT_TRAITS(uint16_t, bfloat16)
#define FR_TRAITS_FLOAT32 FR_PLAIN_TRAITS(float, float)
#define FR_TRAITS_FLOAT64 FR_PLAIN_TRAITS(double, double)
#define FR_TRAITS_COMPLEX64 FR_PLAIN_TRAITS(float _Complex, float _Complex)
#define FR_TRAITS_COMPLEX128 FR_PLAIN_TRAITS(double _Complex, double _Complex)
#define FR_TRAITS_FLOAT8_E4M3FN FR_FLOAT_TRAITS(uint8_t, float8_e4m3fn)
#define FR_TRAITS_FLOAT8_E5M2 FR_FLOAT_TRAITS(uint8_t, float8_e5m2)
#define FR_TRAITS_FLOAT8_E4M3FNUZ FR_FLOAT_TRAITS(uint8_t, float8_e4m3fnuz)
#define FR_TRAITS_FLOAT8_E5M2FNUZ FR_FLOAT_TRAITS(uint8_t, float8_e5m2fnuz)
#define FR_TRAITS_FLOAT8_E8M0FNU FR_FLOAT_TRAITS(uint8_t, float8_e8m0fnu)
/* An element of these holds two numbers, so it stays as its bits. */
#define FR_TRAITS_COMPLEX32 FR_PLAIN_TRAITS(uint32_t, uint32_t)
#define FR_TRAITS_FLOAT4_E2M1FN_X2 FR_PLAIN_TRAITS(uint8_t, uint8_t)

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define FR_DECLARE_TRAITS(element, accumulator, widen, narrow)                                               \
    typedef element fr_element;                                                                              \
    typedef accumulator fr_accumulator;                                                                      \
    FR_HOST_DEVICE static inline fr_accumulator fr_widen(fr_element value) { return widen(value); }          \
    FR_HOST_DEVICE static inline fr_element fr_narrow(fr_accumulator value) { return narrow(value); }
/* NOLINTEND(bugprone-macro-parentheses) */
#define FR_EXPAND_TRAITS(...) FR_DECLARE_TRAITS(__VA_ARGS__)

/* The build defines FR_ELEMENT, as FLOAT32, and FR_ELEMENT_SUFFIX, as T_FLOAT32. */
FR_EXPAND_TRAITS(FR_JOIN(FR_TRAITS, FR_ELEMENT))
#define FR_DTYPE FR_JOIN(FR, FR_ELEMENT)

/* For a helper that other files call: `#define helper FR_TYPED(helper)`. */
#define FR_TYPED(name) FR_TIERED(FR_JOIN(name, FR_ELEMENT_SUFFIX))

/* The element `offset` elements past the first of a tensor whose dtype is FR_DTYPE. */
FR_HOST_DEVICE static inline fr_accumulator fr_load(const fr_tensor *t, int64_t offset) {
    return fr_widen(((const fr_element *)t->data)[offset]);
}

FR_HOST_DEVICE static inline void fr_store(const fr_tensor *t, int64_t offset, fr_accumulator value) {
    ((fr_element *)t->data)[offset] = fr_narrow(value);
}

#endif
