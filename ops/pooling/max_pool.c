/* Max pooling. A vector holds channels where those are dense. Otherwise it holds neighbouring outputs of a
 * row, and input rows are first dealt out by column modulo the stride, which makes every tap a dense load. */
#include "ferrule.h"
#include "image.h"

#include "../common/floats.h"

#include <math.h>

enum { WIDEST = 4, BAND_BYTES = 24 << 10, TAPS_PER_THREAD = 1 << 15 };

/* The taps of one output, along one axis, that are inside x. If none is, both are 0. */
typedef struct tap_range {
    int32_t first, end;
} tap_range;

typedef struct pool_axis {
    int64_t kernel, stride, padding, dilation;
    tap_range *inside; /* for each output */
} pool_axis;

typedef struct pool_job {
    image x, values;
    int8_t *offsets; /* laid out as values is */
    fr_dtype dtype;
    pool_axis down, across;
    int64_t tap_row_step, tap_columns[MOST_TAPS]; /* where taps are, in x or in the dealt rows */

    /* A dealt row is `phases` lines of `pitch` floats. Line i has the columns of residues[i], after `margin`.
     */
    int64_t phases, residues[MOST_TAPS], phase_columns[MOST_TAPS], pitch, margin;
    int64_t band, bands, band_floats; /* the output rows of one item, and the scratch that they need */
    int32_t *first_columns;           /* across.inside[i].first, for loading as vectors */
    float *dealt;
} pool_job;

typedef struct window {
    tap_range rows, columns;
    int64_t count, at[MOST_TAPS];
    int32_t number[MOST_TAPS];
} window;

__attribute__((noinline)) static void list_taps(window *w, const pool_job *job, tap_range rows,
                                                tap_range columns) {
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

/* The list changes only at the borders of x. */
FR_INLINE void aim(window *w, const pool_job *job, tap_range rows, tap_range columns) {
    if (rows.first != w->rows.first || rows.end != w->rows.end || columns.first != w->columns.first ||
        columns.end != w->columns.end)
        list_taps(w, job, rows, columns);
}

FR_INLINE void compete(fr_vf seen, fr_vi number, fr_vf *best, fr_vi *winner) {
    fr_vi wins = (seen > *best) | (seen != seen); /* NOLINT(misc-redundant-expression): NaN */
    *best = fr_vblend(wins, seen, *best);
    *winner = (fr_vi)fr_vblend(wins, (fr_vf)number, (fr_vf)*winner);
}

/* Pools `vectors` adjacent vectors. `winners` arrives as the taps to name if nothing exceeds -inf. */
FR_INLINE void scan(const window *w, const void *x, int64_t origin, fr_dtype dtype, int64_t vectors,
                    fr_vf *best, fr_vi *winners) {
    FR_UNROLL
    for (int64_t v = 0; v < vectors; v++) best[v] = fr_vsplat(-INFINITY);
    for (int64_t tap = 0; tap < w->count; tap++) {
        fr_vi number = fr_vsplat_int(w->number[tap]);
        const char *first = (const char *)x + (origin + w->at[tap]) * fr_vwidth(dtype);
        FR_UNROLL
        for (int64_t v = 0; v < vectors; v++)
            compete(fr_vin_register(fr_vload_as(first, v * FR_LANES, dtype)), number, &best[v], &winners[v]);
    }
}

static void store_partly(const pool_job *job, int64_t at, int64_t count, const fr_vf *best,
                         const fr_vi *winners) {
    fr_vstore_some(job->values.data, at, job->dtype, count, *best);
    fr_vstore_some(job->offsets, at, FR_INT8, count, fr_vfrom_int(*winners));
}

/* Lanes that are no result spill into outputs that the same task writes later, but never reach `limit`. */
FR_INLINE void store(const pool_job *job, int64_t at, int64_t limit, fr_dtype dtype, int64_t vectors,
                     const fr_vf *best, const fr_vi *winners) {
    void *values = job->values.data;
    int8_t *offsets = job->offsets;
    FR_UNROLL
    for (int64_t v = 0; v < vectors; v++, at += FR_LANES) {
        if (v + 1 < vectors || at + FR_LANES <= limit) {
            fr_vstore_as(values, at, dtype, best[v]);
            fr_vstore_i8(offsets + at, winners[v]);
        } else {
            store_partly(job, at, limit - at, (fr_vf[]){best[v]}, (fr_vi[]){winners[v]});
        }
    }
}

/* Channels-last. */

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

/* Planes. */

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

static void pixel_rows(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pool_job *job = data;
    WITH_FLOAT(job->dtype, pixel_rows_as, job, begin, end);
}

static void bands(void *data, int64_t begin, int64_t end, int worker) {
    const pool_job *job = data;
    WITH_FLOAT(job->dtype, bands_as, job, begin, end, worker);
}

static void rows_in_float64(void *data, int64_t begin, int64_t end, int worker) {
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
            int64_t winner = w.rows.first * job->across.kernel + w.columns.first,
                    at = pixel_at(out, n, channel, row, column);
            double best = -INFINITY;
            for (int64_t tap = 0; tap < w.count; tap++) {
                double seen = ((const double *)x->data)[origin + w.at[tap]];
                if (seen > best || isnan(seen)) best = seen, winner = w.number[tap];
            }
            ((double *)out->data)[at] = best;
            job->offsets[at] = (int8_t)winner;
        }
    }
}

/* Planning. */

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

static fr_status pool_planes(fr_context *ctx, pool_job *job, int64_t taps) {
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

fr_status max_pool2d_with_offsets_cpu(fr_context *ctx, const ferrule_max_pool2d_with_offsets_args *a) {
    if (fr_numel(&a->values) == 0) return FR_OK;
    pool_job job = {
        .x = image_of(&a->x), .values = image_of(&a->values), .offsets = a->offsets.data, .dtype = a->T};
    FR_TRY(plan_axis(ctx, a, 0, a->H, &job.down));
    FR_TRY(plan_axis(ctx, a, 1, a->W, &job.across));
    const image *out = &job.values;
    int64_t taps = fr_product(a->kernel_size), rows = out->batch * out->height;
    if (a->T != FR_FLOAT64 && !(has_dense_channels(&job.x) && has_dense_channels(out)))
        return pool_planes(ctx, &job, taps);

    job.tap_row_step = job.down.dilation * job.x.row_step;
    for (int64_t tap = 0; tap < job.across.kernel; tap++)
        job.tap_columns[tap] = tap * job.across.dilation * job.x.column_step;
    if (a->T == FR_FLOAT64)
        fr_parallel_for(ctx, rows * a->C, TAPS_PER_THREAD / (out->width * taps), rows_in_float64, &job);
    else
        fr_parallel_for(ctx, rows, TAPS_PER_THREAD / (out->width * a->C * taps), pixel_rows, &job);
    return FR_OK;
}
