#include "ferrule.h"

#include <ferrule/vec.h>
#include <float.h>
#include <math.h>

FR_INLINE void quantize_row(const void *x, fr_dtype dtype, int64_t width, int8_t *values, int8_t *zero_point,
                            float *scale) {
    fr_vf low = {0}, high = {0}, poison = {0};
    for (int64_t d = 0; d < width; d += FR_LANES) {
        fr_vf v = fr_vload_some(x, d, dtype, width - d);
        low = fr_vmin(low, v);
        high = fr_vmax(high, v);
        poison += v * 0.0f; /* NaN for a NaN or an infinity */
    }
    if (isnan(fr_vsum(poison))) {
        for (int64_t d = 0; d < width; d++) values[d] = INT8_MIN;
        *zero_point = INT8_MIN;
        *scale = NAN;
        return;
    }
    float below = fr_vlargest(-low), step = (float)(((double)fr_vlargest(high) + below) / 255);
    if (step < FLT_MIN) step = FLT_MIN;
    float zero = (float)fr_min(fr_vround(fr_vsplat(below / step))[0] + INT8_MIN, INT8_MAX);
    for (int64_t d = 0; d < width; d += FR_LANES) {
        fr_vf level = fr_vfrom_int(fr_vround(fr_vload_some(x, d, dtype, width - d) / step)) + zero;
        fr_vstore_some(values, d, FR_INT8, width - d,
                       fr_vmin(fr_vmax(level, fr_vsplat(INT8_MIN)), fr_vsplat(INT8_MAX)));
    }
    *zero_point = (int8_t)zero;
    *scale = step;
}

static void quantize_rows(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const ferrule_quantize_per_token_args *a = data;
    for (int64_t row = begin; row < end; row++) {
        const void *x = fr_at(&a->x, a->D ? fr_offset(&a->x, a->x.rank - 1, row) : 0);
        quantize_row(x, a->T, a->D, fr_at(&a->values, row * a->D), fr_at(&a->zero_points, row),
                     fr_at(&a->scales, row));
    }
}

fr_status quantize_per_token_cpu(fr_context *ctx, const ferrule_quantize_per_token_args *a) {
    fr_parallel_for(ctx, fr_numel(&a->scales), 16384 / (a->D + 16), quantize_rows, (void *)a);
    return FR_OK;
}
