/* PyTorch's type promotion. */
#include "context.h"

typedef enum category { NOTHING, BOOLEAN, INTEGER, FLOATING, COMPLEX } category;

static category category_of(fr_dtype dtype) {
    if (dtype <= FR_BOOL) return dtype == FR_BOOL ? BOOLEAN : NOTHING;
    if (dtype <= FR_UINT64) return INTEGER;
    return dtype >= FR_COMPLEX32 && dtype <= FR_COMPLEX128 ? COMPLEX : FLOATING;
}

static fr_dtype complex_for(fr_dtype real) {
    return real == FR_FLOAT16 ? FR_COMPLEX32 : real == FR_FLOAT64 ? FR_COMPLEX128 : FR_COMPLEX64;
}

static bool is_wide_unsigned(fr_dtype dtype) { return dtype >= FR_UINT16 && dtype <= FR_UINT64; }

static fr_dtype promote_pair(fr_context *ctx, fr_dtype a, fr_dtype b) {
    fr_dtype low = a < b ? a : b, high = a < b ? b : a;
    if (low == high || low == FR_NO_DTYPE) return high;
    if (high > FR_COMPLEX128 || is_wide_unsigned(high) ||
        (is_wide_unsigned(low) && category_of(high) != FLOATING))
        return (fr_dtype)fr_faulted(ctx, FR_FAULT_PROMOTION);
    if (low == FR_UINT8 && high == FR_INT8) return FR_INT16;
    if (low == FR_FLOAT16 && high == FR_BFLOAT16) return FR_FLOAT32;
    if (category_of(high) == COMPLEX && category_of(low) == FLOATING && complex_for(low) > high)
        return complex_for(low);
    return high;
}

/* A 0-dim tensor counts only if it is of a higher category than all that have dimensions. */
fr_dtype promote_tensors(fr_context *ctx, const fr_tensor *tensors, int count) {
    fr_dtype shaped = FR_NO_DTYPE, scalar = FR_NO_DTYPE;
    for (int i = 0; i < count; i++) {
        fr_dtype *group = tensors[i].rank > 0 ? &shaped : &scalar;
        *group = promote_pair(ctx, *group, tensors[i].dtype);
    }
    if (category_of(scalar) <= category_of(shaped)) return shaped;
    if (category_of(scalar) == COMPLEX) return category_of(shaped) == FLOATING ? complex_for(shaped) : scalar;
    return promote_pair(ctx, shaped, scalar);
}
