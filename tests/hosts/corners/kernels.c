#include "corners.h"

fr_status times_cpu(fr_context *ctx, const corners_times_args *a) {
    (void)ctx;
    for (int64_t i = 0; i < a->N; i++)
        FR_AT(float, &a->out, i) = FR_AT(float, &a->x, i) * FR_AT(float, &a->factor, i);
    return FR_OK;
}

fr_status times_number_cpu(fr_context *ctx, const corners_times_number_args *a) {
    (void)ctx;
    for (int64_t i = 0; i < a->N; i++) FR_AT(float, &a->out, i) = FR_AT(float, &a->x, i) * (float)a->factor;
    return FR_OK;
}

fr_status counted_cpu(fr_context *ctx, const corners_counted_args *a) {
    (void)ctx;
    static float calls;
    FR_AT(float, &a->out, 0) = ++calls;
    return FR_OK;
}

fr_status both_cpu(fr_context *ctx, const corners_both_args *a) {
    FR_TRY(fr_copy(ctx, &a->first, &a->x));
    return fr_copy(ctx, &a->second, &a->x);
}

fr_status promoted_cpu(fr_context *ctx, const corners_promoted_args *a) {
    return fr_copy(ctx, &a->out, &a->x);
}

fr_status pixels_cpu(fr_context *ctx, const corners_pixels__args *a) {
    (void)ctx, (void)a;
    return FR_OK;
}
