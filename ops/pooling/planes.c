/* Pooling with neighbouring outputs of a row across the lanes. Input rows are first dealt out by column
 * modulo the stride, which makes every tap a dense load. */
#include "window.h"

enum { BAND_BYTES = 24 << 10 };

/* Writes only columns of x, so the -inf around them stays. A last vector overlaps the one before. */
FR_INLINE void deal_row(const pool_job *job, const void *x, int64_t at, float *row, fr_dtype dtype) {
    const int64_t lanes = FR_LANES, width = job->x.width, stride = job->across.stride,
                  step = job->x.column_step;
    float *line = row + job->margin, *odd_line = line + (stride == 2 ? job->pitch : 0);
    if (step == 1 && stride == 1 && width >= lanes) {
        for (int64_t next = 0; next < width; next += lanes) {
            int64_t i = fr_min(next, width - lanes);
            fr_vstore(line + i, fr_vload_as(x, at + i, dtype));
        }
    } else if (step == 1 && stride == 2 && width >= 2 * lanes) {
        for (int64_t next = 0; next < width / 2; next += lanes) {
            int64_t i = fr_min(next, width / 2 - lanes);
            fr_vf even, odd;
            fr_vunzip(fr_vload_as(x, at + 2 * i, dtype), fr_vload_as(x, at + 2 * i + lanes, dtype), &even,
                      &odd);
            fr_vstore(line + i, even);
            fr_vstore(odd_line + i, odd);
        }
        if (width % 2) line[width / 2] = fr_load_float(x, at + width - 1, dtype);
    } else {
        for (int64_t phase = 0; phase < job->phases; phase++)
            for (int64_t i = 0; i < job->phase_columns[phase]; i++)
                line[phase * job->pitch + i] =
                    fr_load_float(x, at + (job->residues[phase] + i * stride) * step, dtype);
    }
}

FR_INLINE void pool_columns(const pool_job *job, const window *w, const float *dealt, int64_t origin,
                            int64_t column, int64_t at, int64_t limit, fr_dtype dtype, int64_t vectors) {
    fr_vf best[WIDEST];
    fr_vi winners[WIDEST];
    FR_UNROLL
    for (int64_t v = 0; v < vectors; v++)
        winners[v] = fr_vload_int(job->first_columns + column + v * FR_LANES) +
                     w->rows.first * (int32_t)job->across.kernel;
    scan(w, dealt, origin + column, FR_FLOAT32, vectors, best, winners);
    store(job, at + column, limit, dtype, vectors, best, winners);
}

FR_INLINE void bands_as(fr_dtype dtype, const pool_job *job, int64_t begin, int64_t end, int worker) {
    const image *x = &job->x, *out = &job->values;
    const pool_axis *down = &job->down;
    const int64_t lanes = FR_LANES, area = out->height * out->width;
    int64_t limit = end / job->bands * area + end % job->bands * job->band * out->width;
    float *dealt = job->dealt + worker * job->band_floats;
    for (int64_t i = 0; i < job->band_floats; i++) dealt[i] = -INFINITY;
    window w = {.count = 0};
    for (int64_t item = begin; item < end; item++) {
        int64_t plane = item / job->bands, first = item % job->bands * job->band,
                stop = fr_min(first + job->band, out->height);
        int64_t top = fr_max(first * down->stride - down->padding, 0);
        int64_t bottom = fr_min(
            (stop - 1) * down->stride - down->padding + (down->kernel - 1) * down->dilation + 1, x->height);
        int64_t corner = pixel_at(x, plane / x->channels, plane % x->channels, 0, 0);
        for (int64_t row = top; row < bottom; row++)
            deal_row(job, x->data, corner + row * x->row_step, dealt + (row - top) * job->phases * job->pitch,
                     dtype);
        for (int64_t row = first, next_row = bottom; row < stop; row++) {
            /* The next band's rows arrive meanwhile. */
            for (int64_t i = 0; x->column_step == 1 && i < down->stride && next_row < bottom + (bottom - top);
                 i++)
                prefetch_bytes((const char *)x->data + (corner + next_row++ * x->row_step) * fr_vwidth(dtype),
                               x->width * fr_vwidth(dtype));
            aim(&w, job, down->inside[row], (tap_range){0, (int32_t)job->across.kernel});
            int64_t origin = (row * down->stride - down->padding - top) * job->phases * job->pitch;
            int64_t at = plane * area + row * out->width, column = 0;
            for (; column + (WIDEST - 1) * lanes < out->width; column += WIDEST * lanes)
                pool_columns(job, &w, dealt, origin, column, at, limit, dtype, WIDEST);
            if (column + 2 * lanes < out->width)
                pool_columns(job, &w, dealt, origin, column, at, limit, dtype, 3);
            else if (column + lanes < out->width)
                pool_columns(job, &w, dealt, origin, column, at, limit, dtype, 2);
            else if (column < out->width)
                pool_columns(job, &w, dealt, origin, column, at, limit, dtype, 1);
        }
    }
}

static void bands(void *data, int64_t begin, int64_t end, int worker) {
    const pool_job *job = data;
    WITH_FLOAT(job->dtype, bands_as, job, begin, end, worker);
}

static void plan_phases(pool_job *job) {
    const pool_axis *across = &job->across;
    int64_t stride = across->stride, reach = (across->kernel - 1) * across->dilation / stride;
    job->margin = fr_ceil_div(across->padding, stride);
    job->pitch = fr_round_up(job->margin + fr_max(fr_ceil_div(job->x.width, stride),
                                                  fr_round_up(job->values.width, FR_LANES) + reach),
                             FR_LANES);
    for (; stride <= 2 && job->phases < stride; job->phases++) job->residues[job->phases] = job->phases;
    for (int64_t tap = 0; tap < across->kernel; tap++) {
        int64_t column = job->margin * stride + tap * across->dilation - across->padding, phase = 0;
        while (phase < job->phases && job->residues[phase] != column % stride) phase++;
        if (phase == job->phases) job->residues[job->phases++] = column % stride;
        job->tap_columns[tap] = phase * job->pitch + column / stride;
    }
    for (int64_t phase = 0; phase < job->phases; phase++)
        job->phase_columns[phase] = fr_ceil_div(fr_max(job->x.width - job->residues[phase], 0), stride);
    job->tap_row_step = job->down.dilation * job->phases * job->pitch;
}

fr_status pool_planes(fr_context *ctx, pool_job *job, int64_t taps) {
    plan_phases(job);
    const image *out = &job->values;
    int64_t row_floats = job->phases * job->pitch, reach = (job->down.kernel - 1) * job->down.dilation + 1,
            stride = job->down.stride;
    /* A band fits the first-level cache, unless it would then be mostly rows that the next band deals again.
     */
    int64_t most =
        fr_max((BAND_BYTES / 4 / row_floats - reach) / stride + 1, fr_max(4 * (reach - stride) / stride, 1));
    job->band = fr_ceil_div(out->height, fr_ceil_div(out->height, most));
    job->bands = fr_ceil_div(out->height, job->band);
    job->band_floats = fr_round_up(fr_min((job->band - 1) * stride + reach, job->x.height) * row_floats, 16);
    int64_t columns = fr_round_up(out->width, FR_LANES);
    job->first_columns = fr_scratch(ctx, columns, sizeof(int32_t));
    job->dealt = fr_scratch(ctx, job->band_floats, fr_threads(ctx) * (int64_t)sizeof(float));
    if (!job->first_columns || !job->dealt) return FR_ERROR;
    for (int64_t i = 0; i < columns; i++)
        job->first_columns[i] = i < out->width ? job->across.inside[i].first : 0;
    fr_parallel_for(ctx, out->batch * out->channels * job->bands,
                    TAPS_PER_THREAD / (job->band * columns * taps), bands, job);
    return FR_OK;
}
