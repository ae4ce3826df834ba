/* Pooling where channels are dense, and lie across the lanes. */
#include "window.h"

FR_INLINE void pool_channels(const pool_job *job, const window *w, int64_t origin, int64_t at, int64_t limit,
                             fr_vi first, fr_dtype dtype, int64_t vectors) {
    fr_vf best[WIDEST];
    fr_vi winners[WIDEST] = {first, first, first, first};
    scan(w, job->x.data, origin, dtype, vectors, best, winners);
    store(job, at, limit, dtype, vectors, best, winners);
}

/* For the last channels of windows so near the end of x that a whole vector would pass it. */
static void pool_last_channels(const pool_job *job, const window *w, int64_t origin, int64_t at,
                               int64_t count, int32_t first) {
    fr_vf best = fr_vsplat(-INFINITY);
    fr_vi winners = fr_vsplat_int(first);
    for (int64_t tap = 0; tap < w->count; tap++)
        compete(fr_vload_some(job->x.data, origin + w->at[tap], job->dtype, count),
                fr_vsplat_int(w->number[tap]), &best, &winners);
    store_partly(job, at, count, &best, &winners);
}

/* The pixels that only the window below this one needs. Several rows at once outrun the hardware's fetching.
 */
FR_INLINE void prefetch_below(fr_dtype dtype, const pool_job *job, int64_t origin) {
    const pool_axis *down = &job->down, *across = &job->across;
    const char *below =
        (const char *)job->x.data + (origin + down->stride * job->x.row_step) * fr_vwidth(dtype);
    for (int64_t row = fr_max(down->kernel - down->stride, 0); row < down->kernel; row++)
        for (int64_t column = fr_max(across->kernel - across->stride, 0); column < across->kernel; column++)
            prefetch_bytes(below + (row * job->tap_row_step + job->tap_columns[column]) * fr_vwidth(dtype),
                           job->x.channels * fr_vwidth(dtype));
}

FR_INLINE void pixel_rows_as(fr_dtype dtype, const pool_job *job, int64_t begin, int64_t end) {
    const image *x = &job->x, *out = &job->values;
    const int64_t lanes = FR_LANES, channels = x->channels, limit = end * out->width * channels;
    int64_t extent = pixel_at(x, x->batch - 1, channels, x->height - 1, x->width - 1);
    window w = {.count = 0};
    for (int64_t item = begin, at = begin * out->width * channels; item < end; item++) {
        int64_t row = item % out->height;
        int64_t origin = pixel_at(x, item / out->height, 0, row * job->down.stride - job->down.padding,
                                  -job->across.padding);
        for (int64_t column = 0; column < out->width;
             column++, at += channels, origin += job->across.stride * x->column_step) {
            aim(&w, job, job->down.inside[row], job->across.inside[column]);
            prefetch_below(dtype, job, origin);
            int32_t number = w.rows.first * (int32_t)job->across.kernel + w.columns.first;
            fr_vi first = fr_vsplat_int(number);
            int64_t c = 0;
            for (; c + WIDEST * lanes <= channels; c += WIDEST * lanes)
                pool_channels(job, &w, origin + c, at + c, limit, first, dtype, WIDEST);
            if (c + 2 * lanes <= channels) {
                pool_channels(job, &w, origin + c, at + c, limit, first, dtype, 2);
                c += 2 * lanes;
            }
            for (; c < channels; c += lanes) {
                if (w.count == 0 || origin + c + w.at[w.count - 1] + lanes <= extent)
                    pool_channels(job, &w, origin + c, at + c, limit, first, dtype, 1);
                else
                    pool_last_channels(job, &w, origin + c, at + c, channels - c, number);
            }
        }
    }
}

void pool_pixel_rows(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pool_job *job = data;
    WITH_FLOAT(job->dtype, pixel_rows_as, job, begin, end);
}
