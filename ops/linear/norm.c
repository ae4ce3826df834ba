#include "norm.h"

#include "ferrule.h"

#include <ferrule/half.h>
#include <math.h>

enum { CHUNK = 128 * 4 * FR_LANES }; /* summed in float32, whose error grows with the count */

FR_INLINE float sum_of_squares(fr_dtype dtype, const void *row, int64_t d, int64_t end) {
    fr_vf sums[4] = {{0}};
    for (; d + 4 * FR_LANES <= end; d += 4 * FR_LANES) {
        FR_UNROLL
        for (int i = 0; i < 4; i++) {
            fr_vf v = fr_vload_as(row, d + i * FR_LANES, dtype);
            sums[i] = fr_vfma(v, v, sums[i]);
        }
    }
    for (; d < end; d += FR_LANES) {
        fr_vf v = fr_vload_some(row, d, dtype, end - d);
        sums[0] = fr_vfma(v, v, sums[0]);
    }
    return fr_vsum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

/* For a row whose squares overflow float32. */
static float wide_factor(fr_dtype dtype, const void *row, int64_t width, float eps) {
    double sum = 0;
    for (int64_t d = 0; d < width; d++) sum += pow(fr_load_float(row, d, dtype), 2);
    return (float)(1 / sqrt(sum / (double)width + eps));
}

FR_INLINE void normalize_row_of(fr_dtype dtype, const void *from, const fr_tensor *weight, float eps,
                                void *to, fr_dtype to_dtype) {
    const int64_t width = weight->sizes[0];
    const void *weights = weight->data;
    const fr_dtype weight_dtype = weight->dtype;
    double total = 0;
    for (int64_t d = 0; d < width; d += CHUNK)
        total += sum_of_squares(dtype, from, d, fr_min(d + CHUNK, width));
    const float sum = (float)total;
    const float factor =
        isinf(sum) ? wide_factor(dtype, from, width, eps) : 1 / sqrtf(sum / (float)width + eps);
    int64_t d = 0;
    for (; d + FR_LANES <= width; d += FR_LANES)
        fr_vstore_as(to, d, to_dtype,
                     fr_vload_as(from, d, dtype) * factor * fr_vload_as(weights, d, weight_dtype));
    if (d < width)
        fr_vstore_some(to, d, to_dtype, width - d,
                       fr_vload_some(from, d, dtype, width - d) * factor *
                           fr_vload_some(weights, d, weight_dtype, width - d));
}

void normalize_row(const void *from, fr_dtype from_dtype, const fr_tensor *weight, float eps, void *to,
                   fr_dtype to_dtype) {
    WITH_FLOAT(from_dtype, normalize_row_of, from, weight, eps, to, to_dtype);
}

static void normalize_rows(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const ferrule_rms_norm_args *a = data;
    for (int64_t row = begin; row < end; row++)
        normalize_row(fr_at(&a->x, fr_offset(&a->x, a->x.rank - 1, row)), a->T, &a->weight, (float)a->eps,
                      fr_at(&a->out, row * a->D), a->T);
}

fr_status rms_norm_cpu(fr_context *ctx, const ferrule_rms_norm_args *a) {
    if (a->D > 0) fr_parallel_for(ctx, fr_numel(&a->x) / a->D, 16384 / a->D, normalize_rows, (void *)a);
    return FR_OK;
}
