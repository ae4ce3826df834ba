/* Max pooling: finds which taps lie inside x, and chooses the loops for its layout. */
#include "ferrule.h"

#include "window.h"

void list_taps(window *w, const pool_job *job, tap_range rows, tap_range columns) {
    w->rows = rows;
    w->columns = columns;
    w->count = (int64_t)(rows.end - rows.first) * (columns.end - columns.first);
    int32_t row = rows.first, column = columns.first;
    for (int64_t tap = 0; tap < w->count; tap++) {
        w->at[tap] = row * job->tap_row_step + job->tap_columns[column];
        w->number[tap] = row * (int32_t)job->across.kernel + column;
        if (++column == columns.end) column = columns.first, row++;
    }
}

#define POOL_ONE(type, least)                                                                                \
    do {                                                                                                     \
        type best = (least);                                                                                 \
        for (int64_t tap = 0; tap < w->count; tap++) {                                                       \
            const type seen = ((const type *)job->x.data)[origin + w->at[tap]];                              \
            if (seen > best || isnan((double)seen)) best = seen, winner = w->number[tap];                    \
        }                                                                                                    \
        ((type *)job->values.data)[at] = best;                                                               \
    } while (0)

static void pool_one(const pool_job *job, const window *w, int64_t origin, int64_t at) {
    int64_t winner = w->rows.first * job->across.kernel + w->columns.first;
    switch (job->dtype) {
    case FR_FLOAT64: POOL_ONE(double, -INFINITY); break;
    case FR_INT64: POOL_ONE(int64_t, INT64_MIN); break;
    case FR_INT32: POOL_ONE(int32_t, INT32_MIN); break;
    case FR_INT16: POOL_ONE(int16_t, INT16_MIN); break;
    case FR_INT8: POOL_ONE(int8_t, INT8_MIN); break;
    default: POOL_ONE(uint8_t, 0);
    }
    job->offsets[at] = (int8_t)winner;
}

/* For the dtypes that the vectors do not hold. */
static void rows_one_by_one(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pool_job *job = data;
    const image *x = &job->x, *out = &job->values;
    window w = {.count = 0};
    for (int64_t item = begin; item < end; item++) {
        int64_t row = item % out->height, channel = item / out->height % x->channels,
                n = item / out->height / x->channels;
        for (int64_t column = 0; column < out->width; column++) {
            aim(&w, job, job->down.inside[row], job->across.inside[column]);
            int64_t origin = pixel_at(x, n, channel, row * job->down.stride - job->down.padding,
                                      column * job->across.stride - job->across.padding);
            pool_one(job, &w, origin, pixel_at(out, n, channel, row, column));
        }
    }
}

static fr_status plan_axis(fr_context *ctx, const ferrule_max_pool2d_with_offsets_args *a, int which,
                           int64_t size, pool_axis *along) {
    int64_t outputs = a->Out.data[which];
    *along = (pool_axis){a->kernel_size.data[which], a->stride.data[which], a->padding.data[which],
                         a->dilation.data[which], fr_scratch(ctx, outputs, sizeof(tap_range))};
    if (!along->inside) return FR_ERROR;
    for (int64_t i = 0; i < outputs; i++) {
        int64_t start = i * along->stride - along->padding;
        tap_range range = {0, (int32_t)along->kernel};
        while (range.first < range.end && start + range.first * along->dilation < 0) range.first++;
        while (range.first < range.end && start + (range.end - 1) * along->dilation >= size) range.end--;
        along->inside[i] = range.first < range.end ? range : (tap_range){0, 0};
    }
    return FR_OK;
}

fr_status max_pool2d_with_offsets_cpu(fr_context *ctx, const ferrule_max_pool2d_with_offsets_args *a) {
    if (fr_numel(&a->values) == 0) return FR_OK;
    pool_job job = {
        .x = image_of(&a->x), .values = image_of(&a->values), .offsets = a->offsets.data, .dtype = a->T};
    FR_TRY(plan_axis(ctx, a, 0, a->H, &job.down));
    FR_TRY(plan_axis(ctx, a, 1, a->W, &job.across));
    const image *out = &job.values;
    int64_t taps = fr_product(a->kernel_size), rows = out->batch * out->height;
    const bool in_vectors = a->T == FR_FLOAT32 || a->T == FR_BFLOAT16 || a->T == FR_FLOAT16;
    if (in_vectors && !(has_dense_channels(&job.x) && has_dense_channels(out)))
        return pool_planes(ctx, &job, taps);

    job.tap_row_step = job.down.dilation * job.x.row_step;
    for (int64_t tap = 0; tap < job.across.kernel; tap++)
        job.tap_columns[tap] = tap * job.across.dilation * job.x.column_step;
    if (!in_vectors)
        fr_parallel_for(ctx, rows * a->C, TAPS_PER_THREAD / (out->width * taps), rows_one_by_one, &job);
    else
        fr_parallel_for(ctx, rows, TAPS_PER_THREAD / (out->width * a->C * taps), pool_pixel_rows, &job);
    return FR_OK;
}
