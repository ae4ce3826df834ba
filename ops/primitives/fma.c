/* a * b + c with one rounding. The arithmetic sees dense runs; what is broadcast is spread into a buffer. */
#include "../common/stream.h"
#include "axes.h"
#include "ferrule.h"
#include "restride.h"

#include <ferrule/vec.h>
#include <math.h>
#include <string.h>

enum { BUFFER_BYTES = 4096, LONG_ROW = 48, ELEMENTS_PER_THREAD = 1 << 14, SPLIT = 64 };

/* Rounded to odd: an inexact result gets a last bit of 1, so narrowing it cannot meet a false tie. The
 * product of two 16-bit floats is exact in float32, unless it is too large or too small to bring the sum near
 * a tie. */
FR_INLINE fr_vf fma_to_odd(fr_vf a, fr_vf b, fr_vf c) {
    fr_vf product = a * b, sum = fr_vfma_exact(a, b, c), part = sum - product;
    fr_vf error = (product - (sum - part)) + (c - part);
    fr_vi inexact = fr_vabs(error) > 0.0f, overshot = ((fr_vi)sum ^ (fr_vi)error) >> 31;
    return (fr_vf)(((fr_vu)sum + (fr_vu)(inexact & overshot)) | (fr_vu)inexact >> 31);
}

FR_INLINE fr_vf fma_for(fr_dtype dtype, fr_vf a, fr_vf b, fr_vf c) {
    return dtype == FR_FLOAT32 ? fr_vfma_exact(a, b, c) : fma_to_odd(a, b, c);
}

FR_INLINE void fma_vector(void *out, const void *a, const void *b, const void *c, int64_t i, fr_dtype dtype) {
    fr_vstore_as(
        out, i, dtype,
        fma_for(dtype, fr_vload_as(a, i, dtype), fr_vload_as(b, i, dtype), fr_vload_as(c, i, dtype)));
}

FR_INLINE void fma_floats(void *out, const void *a, const void *b, const void *c, int64_t count,
                          fr_dtype dtype) {
    if (count < FR_LANES) {
        fr_vstore_some(out, 0, dtype, count,
                       fma_for(dtype, fr_vload_some(a, 0, dtype, count), fr_vload_some(b, 0, dtype, count),
                               fr_vload_some(c, 0, dtype, count)));
        return;
    }
    const int64_t line = 64 / fr_vwidth(dtype);
    int64_t next = 0;
    for (; next + line <= count; next += line) {
        FR_UNROLL
        for (int64_t i = 0; i < line; i += FR_LANES) fma_vector(out, a, b, c, next + i, dtype);
    }
    /* The last vector overlaps the one before, which is harmless since the result is no input. */
    for (; next < count; next += FR_LANES) fma_vector(out, a, b, c, fr_min(next, count - FR_LANES), dtype);
}

static void stream_fma(float *out, const float *a, const float *b, const float *c) {
    for (int64_t i = 0; i < SPLIT; i += FR_LANES)
        fr_vstream(out + i, fr_vfma_exact(fr_vload(a + i), fr_vload(b + i), fr_vload(c + i)));
}

#define EACH_AS(type, formula)                                                                               \
    for (int64_t i = 0; i < count; i++) {                                                                    \
        type x = ((const type *)a)[i], y = ((const type *)b)[i], z = ((const type *)c)[i];                   \
        ((type *)out)[i] = (type)(formula);                                                                  \
    }

#define EACH_COMPLEX(type)                                                                                   \
    for (int64_t i = 0; i < 2 * count; i += 2) {                                                             \
        const type *x = (const type *)a + i, *y = (const type *)b + i, *z = (const type *)c + i;             \
        ((type *)out)[i] = (type)fma(x[0], y[0], fma(-x[1], y[1], z[0]));                                    \
        ((type *)out)[i + 1] = (type)fma(x[0], y[1], fma(x[1], y[0], z[1]));                                 \
    }

/* NOLINTBEGIN(clang-analyzer-core.uninitialized.Assign): it supposes that a row can be empty */
static void fma_run(void *restrict out, const void *a, const void *b, const void *c, int64_t count,
                    fr_dtype dtype) {
    switch (dtype) {
    case FR_FLOAT32: fma_floats(out, a, b, c, count, FR_FLOAT32); break;
    case FR_BFLOAT16: fma_floats(out, a, b, c, count, FR_BFLOAT16); break;
    case FR_FLOAT16: fma_floats(out, a, b, c, count, FR_FLOAT16); break;
    case FR_FLOAT64: EACH_AS(double, fma(x, y, z)) break;
    /* NOLINTNEXTLINE(performance-type-promotion-in-math-fn): in double, so that it is rounded once */
    case FR_COMPLEX64: EACH_COMPLEX(float) break;
    case FR_COMPLEX128: EACH_COMPLEX(double) break;
    case FR_INT64: EACH_AS(uint64_t, z + x * y) break;
    case FR_INT32: EACH_AS(uint32_t, z + x * y) break;
    case FR_INT16: EACH_AS(uint16_t, z + (uint32_t)x * y) break;
    case FR_BOOL: EACH_AS(uint8_t, ((x != 0) & (y != 0)) | (z != 0)) break;
    default: EACH_AS(uint8_t, z + x * y)
    }
}
/* NOLINTEND(clang-analyzer-core.uninitialized.Assign) */

/* Where all three are contiguous. It fits a cache line, since each line costs another thread a miss. */
typedef struct dense_job {
    _Alignas(64) char *out;
    const char *a, *b, *c;
    int64_t count;
    fr_dtype dtype;
    bool streams;
} dense_job;

static void fma_dense(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const dense_job *job = data;
    const int64_t size = fr_dtype_size(job->dtype), stop = fr_min(end * SPLIT, job->count) * size;
    int64_t at = begin * SPLIT * size;
    if (job->streams) {
        for (; at + SPLIT * size <= stop; at += SPLIT * size)
            stream_fma((float *)(job->out + at), (const float *)(job->a + at), (const float *)(job->b + at),
                       (const float *)(job->c + at));
        fr_end_streams();
    }
    if (at < stop)
        fma_run(job->out + at, job->a + at, job->b + at, job->c + at, (stop - at) / size, job->dtype);
}

/* An argument as rows whose stride is 1, or 0 for a repeated element. */
typedef struct operand {
    const char *data;
    axes rows;
    axis row;
} operand;

typedef struct fma_job {
    operand operands[3];
    const fr_tensor *out;
    int64_t size; /* of an element */
} fma_job;

typedef struct reader {
    _Alignas(64) char buffer[BUFFER_BYTES];
    cursor row;
    int64_t column;
} reader;

static void skip(reader *r, const operand *o, int64_t count) {
    r->column += count;
    if (r->column < o->row.size) return;
    r->column = 0;
    advance(&r->row, &o->rows);
}

FR_INLINE void spread_as(reader *r, const operand *o, int64_t count, int64_t size) {
    for (int64_t done = 0, piece; done < count; done += piece) {
        piece = fr_min(count - done, o->row.size - r->column);
        char *to = r->buffer + done * size, element[16];
        const char *from = o->data + (r->row.from + r->column * o->row.from) * size;
        memcpy(element, from, (size_t)size);
        if (o->row.from)
            memcpy(to, from, (size_t)(piece * size));
        else
            for (int64_t i = 0; i < piece; i++) memcpy(to + i * size, element, (size_t)size);
        skip(r, o, piece);
    }
}

/* The next `count` elements, side by side. */
static const void *read_run(reader *r, const operand *o, int64_t count, int64_t size) {
    if (o->row.from && r->column + count <= o->row.size) {
        const char *run = o->data + (r->row.from + r->column) * size;
        skip(r, o, count);
        return run;
    }
    switch (size) {
    case 1: spread_as(r, o, count, 1); break;
    case 2: spread_as(r, o, count, 2); break;
    case 4: spread_as(r, o, count, 4); break;
    case 8: spread_as(r, o, count, 8); break;
    default: spread_as(r, o, count, 16);
    }
    return r->buffer;
}

static void fma_range(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const fma_job *job = data;
    int64_t size = job->size;
    int64_t at = begin * SPLIT, stop = fr_min(end * SPLIT, fr_numel(job->out));
    reader readers[3];
    for (int i = 0; i < 3; i++) {
        seek(&readers[i].row, &job->operands[i].rows, at / job->operands[i].row.size);
        readers[i].column = at % job->operands[i].row.size;
    }
    while (at < stop) {
        int64_t count = stop - at;
        const void *runs[3];
        for (int i = 0; i < 3; i++) {
            const axis *row = &job->operands[i].row;
            const bool in_place = row->from && row->size >= LONG_ROW;
            count = fr_min(count, in_place ? row->size - readers[i].column : BUFFER_BYTES / size);
        }
        for (int i = 0; i < 3; i++) runs[i] = read_run(&readers[i], &job->operands[i], count, size);
        fma_run(fr_at(job->out, at), runs[0], runs[1], runs[2], count, job->out->dtype);
        at += count;
    }
}

static operand as_rows(const fr_tensor *t) {
    operand o = {.data = t->data};
    for (int d = 0; d < t->rank; d++)
        append_axis(&o.rows, (axis){.size = t->sizes[d], .from = t->strides[d]});
    o.row = take_innermost(&o.rows);
    return o;
}

/* Copies an argument whose rows are not dense, without spreading what is broadcast. */
static fr_status make_dense(fr_context *ctx, const fr_tensor *t, operand *o) {
    int64_t sizes[FR_MAX_RANK], strides[FR_MAX_RANK];
    fr_tensor distinct = *t, expanded = *t;
    for (int d = 0; d < t->rank; d++) sizes[d] = t->strides[d] ? t->sizes[d] : 1;
    distinct.sizes = sizes;
    const fr_tensor *dense = fr_allocate(ctx, t->dtype, fr_shape(&distinct));
    if (!dense) return FR_ERROR;
    for (int d = 0; d < t->rank; d++) strides[d] = t->strides[d] ? dense->strides[d] : 0;
    expanded.data = dense->data;
    expanded.strides = strides;
    *o = as_rows(&expanded);
    return restride(ctx, dense, &distinct);
}

fr_status fma_cpu(fr_context *ctx, const ferrule_fma_args *a) {
    if (fr_numel(&a->out) == 0) return FR_OK;
    const int64_t count = fr_numel(&a->out), parts = fr_ceil_div(count, SPLIT),
                  grain = ELEMENTS_PER_THREAD / SPLIT;
    if (fr_is_contiguous(&a->a) && fr_is_contiguous(&a->b) && fr_is_contiguous(&a->c)) {
        dense_job dense = {
            a->out.data, a->a.data, a->b.data, a->c.data, count, a->T, is_worth_streaming(&a->out)};
        fr_parallel_for(ctx, parts, grain, fma_dense, &dense);
        return FR_OK;
    }
    const fr_tensor *arguments[] = {&a->a, &a->b, &a->c};
    fma_job job = {.out = &a->out, .size = fr_dtype_size(a->T)};
    for (int i = 0; i < 3; i++) {
        job.operands[i] = as_rows(arguments[i]);
        if (job.operands[i].row.from > 1) FR_TRY(make_dense(ctx, arguments[i], &job.operands[i]));
    }
    fr_parallel_for(ctx, parts, grain, fma_range, &job);
    return FR_OK;
}
