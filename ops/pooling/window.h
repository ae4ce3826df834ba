/* What the two ways of pooling share: a window's taps, and the contest among them. */
#ifndef FERRULE_POOLING_WINDOW_H
#define FERRULE_POOLING_WINDOW_H

#include "../common/floats.h"
#include "image.h"

#include <math.h>

#define list_taps FR_TIERED(list_taps)
#define pool_pixel_rows FR_TIERED(pool_pixel_rows)
#define pool_planes FR_TIERED(pool_planes)

enum { WIDEST = 4, TAPS_PER_THREAD = 1 << 15 };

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

void list_taps(window *w, const pool_job *job, tap_range rows, tap_range columns);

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

static inline void store_partly(const pool_job *job, int64_t at, int64_t count, const fr_vf *best,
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

/* pixels.c: a task over the output's rows. */
void pool_pixel_rows(void *data, int64_t begin, int64_t end, int worker);

/* planes.c */
fr_status pool_planes(fr_context *ctx, pool_job *job, int64_t taps);

#endif
