/* Scalar conversions between float and the 16-bit formats. Narrowing rounds to nearest even. */
#ifndef FERRULE_HALF_H
#define FERRULE_HALF_H

#include <ferrule/tensor.h>

FR_HOST_DEVICE static inline uint32_t fr_float_bits(float value) {
    uint32_t bits;
    __builtin_memcpy(&bits, &value, sizeof bits);
    return bits;
}

FR_HOST_DEVICE static inline float fr_float_from_bits(uint32_t bits) {
    float value;
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

FR_HOST_DEVICE static inline float fr_from_bfloat16(uint16_t bits) {
    return fr_float_from_bits((uint32_t)bits << 16);
}

FR_HOST_DEVICE static inline uint16_t fr_to_bfloat16(float value) {
    uint32_t bits = fr_float_bits(value);
    if ((bits & 0x7FFFFFFF) > 0x7F800000) return 0x7FC0;
    return (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

FR_HOST_DEVICE static inline float fr_from_float16(uint16_t bits) {
    uint32_t sign = (uint32_t)(bits & 0x8000) << 16, magnitude = bits & 0x7FFFu;
    if (magnitude >= 0x7C00) return fr_float_from_bits(sign | 0x7F800000 | magnitude << 13);
    if (magnitude < 0x400) return fr_float_from_bits(sign | fr_float_bits((float)magnitude * 0x1p-24f));
    return fr_float_from_bits(sign | ((magnitude << 13) + (112u << 23)));
}

FR_HOST_DEVICE static inline uint16_t fr_to_float16(float value) {
    uint32_t sign = fr_float_bits(value) >> 16 & 0x8000, magnitude = fr_float_bits(value) & 0x7FFFFFFF;
    if (magnitude > 0x7F800000) return (uint16_t)(sign | 0x7E00);
    if (magnitude >= 0x47800000) return (uint16_t)(sign | 0x7C00);
    /* Below 2^-14 the spacing is 2^-24, as it is for floats just above a half: the addition rounds. */
    if (magnitude < 0x38800000)
        return (uint16_t)(sign | (fr_float_bits(fr_float_from_bits(magnitude) + 0.5f) - 0x3F000000));
    return (uint16_t)(sign | (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13);
}

/* Element `index` of an array of float32, bfloat16 or float16. */
FR_HOST_DEVICE static inline float fr_load_float(const void *data, int64_t index, fr_dtype dtype) {
    if (dtype == FR_FLOAT32) return ((const float *)data)[index];
    uint16_t bits = ((const uint16_t *)data)[index];
    return dtype == FR_BFLOAT16 ? fr_from_bfloat16(bits) : fr_from_float16(bits);
}

FR_HOST_DEVICE static inline void fr_store_float(void *data, int64_t index, fr_dtype dtype, float value) {
    if (dtype == FR_FLOAT32)
        ((float *)data)[index] = value;
    else
        ((uint16_t *)data)[index] = dtype == FR_BFLOAT16 ? fr_to_bfloat16(value) : fr_to_float16(value);
}

#endif
