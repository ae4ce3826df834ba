/* Scalar conversions between float and the 8-bit and 4-bit floats. Narrowing rounds to nearest even. */
#ifndef FERRULE_FLOAT8_H
#define FERRULE_FLOAT8_H

#include <ferrule/half.h>

/* These two are for a magnitude, in a format with `digits` bits of mantissa and no top to its exponent. */
FR_HOST_DEVICE static inline float fr_widen_float(uint32_t code, uint32_t digits, uint32_t bias) {
    if (code >> digits == 0) return (float)code * fr_float_from_bits((128 - bias - digits) << 23);
    return fr_float_from_bits((code << (23 - digits)) + ((127 - bias) << 23));
}

FR_HOST_DEVICE static inline uint32_t fr_narrow_float(float value, uint32_t digits, uint32_t bias) {
    const uint32_t bits = fr_float_bits(value) & 0x7FFFFFFF, dropped = 23 - digits;
    /* Just above this float the spacing is that of the format's subnormals, so the addition rounds. */
    const uint32_t anchor = (128 - bias + dropped) << 23;
    if (bits < (128 - bias) << 23)
        return fr_float_bits(fr_float_from_bits(bits) + fr_float_from_bits(anchor)) - anchor;
    return (bits - ((127 - bias) << 23) + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

FR_HOST_DEVICE static inline uint32_t fr_sign_bit(float value) { return fr_float_bits(value) >> 31; }

FR_HOST_DEVICE static inline float fr_signed_float8(uint8_t bits, uint32_t digits, uint32_t bias,
                                                    bool is_nan) {
    const float magnitude = is_nan ? __builtin_nanf("") : fr_widen_float(bits & 0x7Fu, digits, bias);
    return bits & 0x80 ? -magnitude : magnitude;
}

/* It has no infinity, and saturates at 448. */
FR_HOST_DEVICE static inline float fr_from_float8_e4m3fn(uint8_t bits) {
    return fr_signed_float8(bits, 3, 7, (bits & 0x7F) == 0x7F);
}

FR_HOST_DEVICE static inline uint8_t fr_to_float8_e4m3fn(float value) {
    const int64_t code = __builtin_isnan(value) ? 0x7F : fr_min(fr_narrow_float(value, 3, 7), 0x7E);
    return (uint8_t)(fr_sign_bit(value) << 7 | code);
}

FR_HOST_DEVICE static inline float fr_from_float8_e5m2(uint8_t bits) {
    return fr_from_float16((uint16_t)(bits << 8));
}

FR_HOST_DEVICE static inline uint8_t fr_to_float8_e5m2(float value) {
    const int64_t code = __builtin_isnan(value) ? 0x7F : fr_min(fr_narrow_float(value, 2, 15), 0x7C);
    return (uint8_t)(fr_sign_bit(value) << 7 | code);
}

/* In the two `fnuz` formats, the bits of -0 are NaN, and so is whatever is too large. */
FR_HOST_DEVICE static inline uint8_t fr_to_fnuz(float value, uint32_t digits, uint32_t bias) {
    const uint32_t code = fr_narrow_float(value, digits, bias);
    return (uint8_t)(code > 0x7F ? 0x80 : code == 0 ? 0 : fr_sign_bit(value) << 7 | code);
}

FR_HOST_DEVICE static inline float fr_from_float8_e4m3fnuz(uint8_t bits) {
    return fr_signed_float8(bits, 3, 8, bits == 0x80);
}

FR_HOST_DEVICE static inline float fr_from_float8_e5m2fnuz(uint8_t bits) {
    return fr_signed_float8(bits, 2, 16, bits == 0x80);
}

FR_HOST_DEVICE static inline uint8_t fr_to_float8_e4m3fnuz(float value) { return fr_to_fnuz(value, 3, 8); }
FR_HOST_DEVICE static inline uint8_t fr_to_float8_e5m2fnuz(float value) { return fr_to_fnuz(value, 2, 16); }

/* A power of two, with no sign and no zero. A tie goes up. */
FR_HOST_DEVICE static inline float fr_from_float8_e8m0fnu(uint8_t bits) {
    return fr_float_from_bits(bits == 0 ? 0x400000 : bits == 0xFF ? 0x7FC00000 : (uint32_t)bits << 23);
}

FR_HOST_DEVICE static inline uint8_t fr_to_float8_e8m0fnu(float value) {
    const uint32_t bits = fr_float_bits(value) & 0x7FFFFFFF;
    return (uint8_t)(bits < 0x600000 ? 0 : fr_min((bits + 0x400000) >> 23, 0xFF));
}

/* Half of an element of float4_e2m1fn_x2, whose low half comes first. It saturates at 6, and has no NaN. */
FR_HOST_DEVICE static inline float fr_from_float4_e2m1fn(uint8_t bits) {
    const float magnitude = fr_widen_float(bits & 7u, 1, 1);
    return bits & 8 ? -magnitude : magnitude;
}

FR_HOST_DEVICE static inline uint8_t fr_to_float4_e2m1fn(float value) {
    return (uint8_t)(fr_sign_bit(value) << 3 | fr_min(fr_narrow_float(value, 1, 1), 7));
}

#endif
