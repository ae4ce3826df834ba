/* The maximum and the sum of exponentials along one dimension of x, seen as [outer, length, inner].
 * A long dimension is cut into segments of a fixed length, so the result does not depend on the threads. */
#include "ferrule.h"

#include "../common/floats.h"
#include "../common/softmax.h"

#include <math.h>
#include <string.h>

enum {
    SHORT_ROW = 48,   /* rows up to this long are transposed, and then each has a lane */
    ROW_BLOCK = 2048, /* read twice, the second time from the first-level cache */
    ROW_SEGMENT = 16384,
    COLUMN_GROUP = 8, /* rows between two updates of a column's maximum */
    COLUMN_SEGMENT = 512,
    STRIP = 1024, /* columns that go down the rows together */
    ELEMENTS_PER_THREAD = 1 << 14,
};

/* The sum is 0 if every entry is -inf. It is NaN if one is NaN or +inf, and then `max` means nothing. */
typedef struct partial {
    double max, sum;
} partial;

typedef struct softmax_job {
    const ferrule_prepare_softmax_online_args *a;
    int64_t length, inner, total, segments, strips;
    partial *partials; /* [outputs, segments], if there are several segments */
} softmax_job;

static partial merge(partial a, partial b) {
    if (a.max == b.max) return (partial){a.max, a.sum + b.sum};
    return a.max > b.max ? (partial){a.max, a.sum + b.sum * exp(b.max - a.max)}
                         : (partial){b.max, b.sum + a.sum * exp(a.max - b.max)};
}

static int64_t first_entry(const softmax_job *job, int64_t output) {
    return output / job->inner * job->length * job->inner + output % job->inner;
}

static bool holds_nan(const softmax_job *job, int64_t output) {
    const void *x = fr_at(&job->a->x, first_entry(job, output));
    for (int64_t i = 0; i < job->length; i++)
        if (isnan(fr_load_float(x, i * job->inner, job->a->T))) return true;
    return false;
}

static void finish(const softmax_job *job, int64_t output, partial whole) {
    if (isnan(whole.sum)) whole.max = holds_nan(job, output) ? NAN : INFINITY;
    fr_store_float(job->a->amax.data, output, job->a->T, (float)whole.max);
    fr_store_float(job->a->sumexp.data, output, job->a->T, whole.sum == 0 ? NAN : (float)whole.sum);
}

static void record(const softmax_job *job, int64_t output, int64_t segment, partial part) {
    if (job->partials)
        job->partials[output * job->segments + segment] = part;
    else
        finish(job, output, part);
}

FR_INLINE void record_lanes(const softmax_job *job, int64_t output, int64_t segment, int64_t count, fr_vf max,
                            fr_vf sum, fr_dtype dtype) {
    if (job->partials || fr_vany(~(sum > 0.0f))) {
        for (int64_t i = 0; i < fr_min(count, FR_LANES); i++)
            record(job, output + i, segment, (partial){max[i], sum[i]});
        return;
    }
    fr_vstore_some(job->a->amax.data, output, dtype, count, max);
    fr_vstore_some(job->a->sumexp.data, output, dtype, count, sum);
}

/* Entries [begin, end) of x. The last vector is loaded to end at `end`, so a row must be a vector long. */
FR_INLINE partial reduce_block(const void *x, int64_t begin, int64_t end, float so_far, fr_dtype dtype) {
    const int64_t lanes = FR_LANES;
    fr_vf last = fr_vload_as(x, end - lanes, dtype), maxima[4] = {fr_vsplat(so_far), last, last, last};
    int64_t i = begin;
    for (; i + 4 * lanes <= end; i += 4 * lanes) {
        FR_UNROLL
        for (int j = 0; j < 4; j++) maxima[j] = fr_vmax(maxima[j], fr_vload_as(x, i + j * lanes, dtype));
    }
    for (; i + lanes <= end; i += lanes) maxima[0] = fr_vmax(maxima[0], fr_vload_as(x, i, dtype));
    float max = fr_vlargest(fr_vmax(fr_vmax(maxima[0], maxima[1]), fr_vmax(maxima[2], maxima[3])));

    fr_vf shift = shift_for(fr_vsplat(max)), sum = {0};
    for (i = begin; i + 4 * lanes <= end; i += 4 * lanes) {
        /* The next block arrives while this one is computed. An integer, since it may lie beyond x. */
        uintptr_t ahead = (uintptr_t)x + (uintptr_t)((i + ROW_BLOCK) * fr_vwidth(dtype));
        for (int64_t line = 0; line < 4 * lanes * fr_vwidth(dtype); line += 64)
            __builtin_prefetch((const char *)ahead + line); /* NOLINT(performance-no-int-to-ptr) */
        fr_vf four[4];
        FR_UNROLL
        for (int j = 0; j < 4; j++) four[j] = fr_vload_as(x, i + j * lanes, dtype) - shift;
        softmax_weights(four, 4);
        sum += (four[0] + four[1]) + (four[2] + four[3]);
    }
    for (; i + lanes <= end; i += lanes) sum += softmax_weight(fr_vload_as(x, i, dtype) - shift);
    if (i < end)
        sum += (fr_vf)((fr_viota() >= (int32_t)(i + lanes - end)) & (fr_vi)softmax_weight(last - shift));
    return (partial){max, fr_vsum(sum)};
}

FR_INLINE void long_rows_as(fr_dtype dtype, const softmax_job *job, int64_t begin, int64_t end) {
    int64_t row = begin / job->segments, segment = begin % job->segments;
    for (int64_t item = begin; item < end; item++) {
        const void *x = fr_at(&job->a->x, row * job->length);
        int64_t first = segment * ROW_SEGMENT, stop = fr_min(first + ROW_SEGMENT, job->length);
        partial whole = {-INFINITY, 0};
        for (int64_t at = first; at < stop; at += ROW_BLOCK) {
            partial block = reduce_block(x, at, fr_min(at + ROW_BLOCK, stop), (float)whole.max, dtype);
            whole = at == first ? block : merge(whole, block);
        }
        record(job, row, segment, whole);
        if (++segment == job->segments) segment = 0, row++;
    }
}

/* Each item is FR_LANES rows. A load may run on into the next row, whose entries are then left out. */
FR_INLINE void short_rows_as(fr_dtype dtype, const softmax_job *job, int64_t begin, int64_t end) {
    const void *x = job->a->x.data;
    int64_t length = job->length, rows = job->total / length;
    fr_vf entries[SHORT_ROW + FR_LANES];
    for (int64_t row = begin * FR_LANES; row < end * FR_LANES; row += FR_LANES) {
        bool inside = (row + FR_LANES) * length + FR_LANES <= job->total;
        for (int64_t column = 0; column < length; column += FR_LANES) {
            fr_vf *square = entries + column;
            if (inside) {
                FR_UNROLL
                for (int i = 0; i < FR_LANES; i++)
                    square[i] = fr_vload_as(x, (row + i) * length + column, dtype);
            } else {
                for (int64_t i = 0; i < FR_LANES * FR_LANES; i++) {
                    int64_t at = (row + i / FR_LANES) * length + column + i % FR_LANES;
                    square[i / FR_LANES][i % FR_LANES] =
                        at < job->total ? fr_load_float(x, at, job->a->T) : 0;
                }
            }
            fr_vtranspose(square);
        }
        fr_vf max = fr_vsplat(-INFINITY), sum = {0};
        for (int64_t i = 0; i < length; i++) max = fr_vmax(max, entries[i]);
        fr_vf shift = shift_for(max);
        for (int64_t i = 0; i < length; i++) sum += softmax_weight(entries[i] - shift);
        record_lanes(job, row, 0, rows - row, max, sum, dtype);
    }
}

FR_INLINE void add_rows(const fr_vf *entries, int64_t count, fr_vf *max, fr_vf *sum) {
    fr_vf raised = *max, added = {0};
    for (int64_t i = 0; i < count; i++) raised = fr_vmax(raised, entries[i]);
    fr_vf shift = shift_for(raised);
    for (int64_t i = 0; i < count; i++) added += softmax_weight(entries[i] - shift);
    *sum = fr_vfma(*sum, softmax_weight(*max - shift), added);
    *max = raised;
}

/* The last rows of a column, or the last entries of x. */
__attribute__((noinline)) static void add_few_rows(const softmax_job *job, int64_t at, int64_t count,
                                                   fr_vf *max, fr_vf *sum) {
    fr_vf entries[COLUMN_GROUP];
    for (int64_t i = 0; i < count; i++, at += job->inner)
        entries[i] = fr_vload_some(job->a->x.data, at, job->a->T, job->total - at);
    add_rows(entries, count, max, sum);
}

/* Each column has a lane. Lanes beyond the last column hold whatever follows it in x, and are not recorded.
 */
FR_INLINE void columns_as(fr_dtype dtype, const softmax_job *job, int64_t begin, int64_t end) {
    const void *x = job->a->x.data;
    int64_t inner = job->inner;
    fr_vf maxima[STRIP / FR_LANES], sums[STRIP / FR_LANES];
    for (int64_t item = begin; item < end; item++) {
        int64_t column = item % job->strips * STRIP, segment = item / job->strips % job->segments,
                outer = item / job->strips / job->segments;
        int64_t width = fr_min(STRIP, inner - column), vectors = fr_ceil_div(width, FR_LANES);
        int64_t stop = fr_min((segment + 1) * COLUMN_SEGMENT, job->length);
        for (int64_t v = 0; v < vectors; v++) maxima[v] = fr_vsplat(-INFINITY), sums[v] = fr_vsplat(0);
        for (int64_t row = segment * COLUMN_SEGMENT; row < stop; row += COLUMN_GROUP) {
            int64_t count = fr_min(COLUMN_GROUP, stop - row),
                    at = (outer * job->length + row) * inner + column;
            for (int64_t v = 0; v < vectors; v++, at += FR_LANES) {
                if (count < COLUMN_GROUP || at + (COLUMN_GROUP - 1) * inner + FR_LANES > job->total) {
                    add_few_rows(job, at, count, &maxima[v], &sums[v]);
                    continue;
                }
                fr_vf entries[COLUMN_GROUP];
                FR_UNROLL
                for (int i = 0; i < COLUMN_GROUP; i++) entries[i] = fr_vload_as(x, at + i * inner, dtype);
                add_rows(entries, COLUMN_GROUP, &maxima[v], &sums[v]);
            }
        }
        for (int64_t v = 0; v < vectors; v++)
            record_lanes(job, outer * inner + column + v * FR_LANES, segment, width - v * FR_LANES, maxima[v],
                         sums[v], dtype);
    }
}

#define TASK_FOR_EACH_DTYPE(name)                                                                            \
    static void name(void *data, int64_t begin, int64_t end, int worker) {                                   \
        (void)worker;                                                                                        \
        const softmax_job *job = data;                                                                       \
        WITH_FLOAT(job->a->T, name##_as, job, begin, end);                                                   \
    }
TASK_FOR_EACH_DTYPE(long_rows)
TASK_FOR_EACH_DTYPE(short_rows)
TASK_FOR_EACH_DTYPE(columns)

static void merge_segments(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const softmax_job *job = data;
    for (int64_t output = begin; output < end; output++) {
        const partial *parts = job->partials + output * job->segments;
        partial whole = parts[0];
        for (int64_t i = 1; i < job->segments; i++) whole = merge(whole, parts[i]);
        finish(job, output, whole);
    }
}

static void in_float64(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const softmax_job *job = data;
    for (int64_t output = begin; output < end; output++) {
        const double *x = fr_at(&job->a->x, first_entry(job, output));
        double max = -INFINITY, sum = 0;
        for (int64_t i = 0; i < job->length; i++)
            if (x[i * job->inner] > max || isnan(x[i * job->inner])) max = x[i * job->inner];
        for (int64_t i = 0; i < job->length; i++) sum += exp(x[i * job->inner] - max);
        ((double *)job->a->amax.data)[output] = max;
        ((double *)job->a->sumexp.data)[output] = sum;
    }
}

static int64_t integer_at(const fr_tensor *t, int64_t offset) {
    switch (t->dtype) {
    case FR_UINT8: return ((const uint8_t *)t->data)[offset];
    case FR_INT8: return ((const int8_t *)t->data)[offset];
    case FR_INT16: return ((const int16_t *)t->data)[offset];
    default: return fr_index_at(t, offset);
    }
}

/* The distance from the maximum is taken in uint64, where it is exact for any two integers. */
static void of_integers(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const softmax_job *job = data;
    const fr_tensor *x = &job->a->x;
    for (int64_t output = begin; output < end; output++) {
        const int64_t first = first_entry(job, output), last = first + (job->length - 1) * job->inner;
        int64_t best = first;
        for (int64_t i = first; i <= last; i += job->inner)
            if (integer_at(x, i) > integer_at(x, best)) best = i;
        const int64_t max = integer_at(x, best);
        double sum = 0;
        for (int64_t i = first; i <= last; i += job->inner)
            sum += exp(-(double)((uint64_t)max - (uint64_t)integer_at(x, i)));
        memcpy(fr_at(&job->a->amax, output), fr_at(x, best), (size_t)fr_dtype_size(x->dtype));
        ((float *)job->a->sumexp.data)[output] = (float)sum;
    }
}

static void share_out(fr_context *ctx, softmax_job *job, int64_t items, fr_task task) {
    fr_parallel_for(ctx, items, fr_ceil_div(ELEMENTS_PER_THREAD, job->total / items), task, job);
}

fr_status prepare_softmax_online_cpu(fr_context *ctx, const ferrule_prepare_softmax_online_args *a) {
    softmax_job job = {.a = a, .length = a->N, .inner = fr_product(a->Inner), .total = fr_numel(&a->x)};
    int64_t outputs = fr_numel(&a->amax);
    if (outputs == 0) return FR_OK;
    if (a->T == FR_FLOAT64 || a->T != a->Sum) {
        share_out(ctx, &job, outputs, a->T == FR_FLOAT64 ? in_float64 : of_integers);
        return FR_OK;
    }
    job.segments = fr_ceil_div(job.length, job.inner > 1 ? COLUMN_SEGMENT : ROW_SEGMENT);
    job.strips = fr_ceil_div(job.inner, STRIP);
    if (job.segments > 1) {
        job.partials = fr_scratch(ctx, outputs * job.segments, sizeof *job.partials);
        if (!job.partials) return FR_ERROR;
    }
    if (job.inner > 1)
        share_out(ctx, &job, outputs / job.inner * job.segments * job.strips, columns);
    else if (job.length > SHORT_ROW)
        share_out(ctx, &job, outputs * job.segments, long_rows);
    else
        share_out(ctx, &job, fr_ceil_div(outputs, FR_LANES), short_rows);
    if (job.partials) fr_parallel_for(ctx, outputs, 2048 / job.segments, merge_segments, &job);
    return FR_OK;
}
