/* x[indices] = values. Each element of x is written by one thread, in the order of the indices. */
#include "selection.h"

#include <ferrule/vec.h>
#include <string.h>

enum {
    PIECE = 1 << 13, /* a longer run is cut, so that threads can share it */
    BATCH = 512,
    ELEMENTS_PER_THREAD = 1 << 14,
    SHORT_RUN = 16,
    CACHED_BYTES = 1 << 20, /* within so little memory, one thread writes short runs faster than several */
};

/* Runs of `length` elements, at the listed offsets from `to` and `from`. */
typedef struct batch {
    char *to;
    const char *from;
    int64_t count, length, to_step, from_step, targets[BATCH], sources[BATCH];
} batch;

typedef void (*writer)(const batch *runs);

typedef struct put_job {
    const ferrule_index_put__args *a;
    selection chosen;
    axis run;
    int64_t pieces, owners;
    writer write;
} put_job;

FR_INLINE void add_floats(char *to, const char *from, int64_t count, fr_dtype dtype) {
    int64_t i = 0;
    for (; i + FR_LANES <= count; i += FR_LANES)
        fr_vstore_as(to, i, dtype, fr_vload_as(to, i, dtype) + fr_vload_as(from, i, dtype));
    for (; i < count; i++)
        fr_store_float(to, i, dtype, fr_load_float(to, i, dtype) + fr_load_float(from, i, dtype));
}

/* `combine` writes `count` dense elements. A constant count of 1 leaves a single move or sum. */
#define WRITER(name, size, combine)                                                                          \
    FR_INLINE void name##_dense(char *restrict to, const char *restrict from, int64_t count) { combine; }    \
    static void name(const batch *runs) {                                                                    \
        char *x = runs->to;                                                                                  \
        const char *values = runs->from;                                                                     \
        int64_t length = runs->length, to_step = runs->to_step * (size),                                     \
                from_step = runs->from_step * (size);                                                        \
        for (int64_t k = 0, count = runs->count; k < count; k++) {                                           \
            char *to = x + runs->targets[k] * (size);                                                        \
            const char *from = values + runs->sources[k] * (size);                                           \
            if (length == 1)                                                                                 \
                name##_dense(to, from, 1);                                                                   \
            else if (to_step == (size) && from_step == (size))                                               \
                name##_dense(to, from, length);                                                              \
            else if (to_step == (size) && from_step == 0)                                                    \
                for (int64_t i = 0; i < length; i++) name##_dense(to + i * (size), from, 1);                 \
            else                                                                                             \
                for (int64_t i = 0; i < length; i++)                                                         \
                    name##_dense(to + i * to_step, from + i * from_step, 1);                                 \
        }                                                                                                    \
    }
#define COPIER(size) WRITER(copy_##size, size, memcpy(to, from, (size_t)count *(size)))
#define ADDER(name, type, parts)                                                                             \
    WRITER(name, (int64_t)sizeof(type) * (parts),                                                            \
           for (int64_t i = 0; i < count * (parts); i++)((type *)to)[i] += ((const type *)from)[i])

COPIER(1)
COPIER(2)
COPIER(4)
COPIER(8)
COPIER(16)
ADDER(add_8, uint8_t, 1)
ADDER(add_16, uint16_t, 1)
ADDER(add_32, uint32_t, 1)
ADDER(add_64, uint64_t, 1)
ADDER(add_float32, float, 1)
ADDER(add_float64, double, 1)
ADDER(add_complex64, float, 2)
ADDER(add_complex128, double, 2)
WRITER(add_bool, 1, for (int64_t i = 0; i < count; i++) to[i] = (char)(to[i] || from[i]))
WRITER(add_bfloat16, 2, add_floats(to, from, count, FR_BFLOAT16))
WRITER(add_float16, 2, add_floats(to, from, count, FR_FLOAT16))

static writer writer_for(fr_dtype dtype, bool accumulate) {
    static const writer copiers[] = {[1] = copy_1, [2] = copy_2, [4] = copy_4, [8] = copy_8, [16] = copy_16};
    static const writer adders[FR_DTYPE_END] = {
        [FR_BOOL] = add_bool,
        [FR_UINT8] = add_8,
        [FR_INT8] = add_8,
        [FR_INT16] = add_16,
        [FR_UINT16] = add_16,
        [FR_INT32] = add_32,
        [FR_UINT32] = add_32,
        [FR_INT64] = add_64,
        [FR_UINT64] = add_64,
        [FR_FLOAT16] = add_float16,
        [FR_BFLOAT16] = add_bfloat16,
        [FR_FLOAT32] = add_float32,
        [FR_FLOAT64] = add_float64,
        [FR_COMPLEX64] = add_complex64,
        [FR_COMPLEX128] = add_complex128,
    };
    return accumulate ? adders[dtype] : copiers[fr_dtype_size(dtype)];
}

/* Scatters neighbourhoods of x evenly over the owners, whatever the pattern of the indices. */
FR_INLINE int64_t owner_of(int64_t target, int64_t owners) {
    return (int64_t)((uint64_t)((uint32_t)(target >> 8) * 0x9E3779B9u) * (uint64_t)owners >> 32);
}

/* Those of the BATCH slices from `first` that are the owner's. */
static void fill_batch(batch *runs, const put_job *job, int64_t first, int64_t owner) {
    const int64_t *targets = job->chosen.targets, *sources = job->chosen.sources;
    int64_t stop = fr_min(first + BATCH, job->chosen.count), scale = job->chosen.scale,
            step = job->chosen.source_step, owners = job->owners, count = 0;
    for (int64_t k = first; k < stop; k++) {
        int64_t target = targets[k] * scale;
        runs->targets[count] = target;
        runs->sources[count] = sources ? sources[k] : k * step;
        count += owners == 1 || owner_of(target, owners) == owner;
    }
    runs->count = count;
}

/* An item is one piece of one run of the slice, in all the slices of one owner. */
static void put_items(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const put_job *job = data;
    int64_t per_owner = positions_in(&job->chosen.slice) * job->pieces;
    batch runs;
    runs.to_step = job->run.to;
    runs.from_step = job->run.from;
    for (int64_t owner = begin / per_owner; owner * per_owner < end; owner++) {
        int64_t start = fr_max(begin - owner * per_owner, 0),
                stop = fr_min(end - owner * per_owner, per_owner);
        for (int64_t first = 0; first < job->chosen.count; first += BATCH) {
            fill_batch(&runs, job, first, owner);
            cursor place;
            seek(&place, &job->chosen.slice, start / job->pieces);
            for (int64_t item = start, column = start % job->pieces * PIECE; item < stop; item++) {
                runs.to = fr_at(&job->a->x, place.to + column * job->run.to);
                runs.from = fr_at(&job->a->values, place.from + column * job->run.from);
                runs.length = fr_min(PIECE, job->run.size - column);
                job->write(&runs);
                column += PIECE;
                if (column < job->run.size) continue;
                column = 0;
                advance(&place, &job->chosen.slice);
            }
        }
    }
}

#define FILL_AS(type)                                                                                        \
    for (int64_t i = begin; i < end; i++) {                                                                  \
        type kept = ((type *)x)[i], taken = (type)(0 - (type)(flags[i] != 0));                               \
        ((type *)x)[i] = (type)(kept ^ ((kept ^ *(const type *)value) & taken));                             \
    }

static void fill_masked_range(void *restrict x, const uint8_t *restrict flags, const void *restrict value,
                              int64_t size, int64_t begin, int64_t end) {
    switch (size) {
    case 1: FILL_AS(uint8_t) break;
    case 2: FILL_AS(uint16_t) break;
    case 4: FILL_AS(uint32_t) break;
    default: FILL_AS(uint64_t)
    }
}

static void fill_masked(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const ferrule_index_put__args *a = data;
    fill_masked_range(a->x.data, a->indices.data[0].data, a->values.data, fr_dtype_size(a->T), begin, end);
}

/* x[mask] = number needs no list of positions. */
static bool is_masked_fill(const ferrule_index_put__args *a) {
    if (a->accumulate || a->indices.size != 1 || fr_numel(&a->values) != 1) return false;
    const fr_tensor *mask = &a->indices.data[0];
    return mask->dtype == FR_BOOL && mask->rank == a->x.rank && a->T <= FR_FLOAT64 &&
           fr_is_contiguous(&a->x) &&
           memcmp(mask->sizes, a->x.sizes, (size_t)mask->rank * sizeof *mask->sizes) == 0;
}

fr_status index_put_cpu(fr_context *ctx, const ferrule_index_put__args *a) {
    if (is_masked_fill(a)) {
        fr_parallel_for(ctx, fr_numel(&a->x), ELEMENTS_PER_THREAD, fill_masked, (void *)a);
        return FR_OK;
    }
    put_job job = {.a = a, .run = {.size = 1}, .owners = 1, .write = writer_for(a->T, a->accumulate)};
    if (!job.write)
        return fr_fail(ctx, "with accumulate, x must have a dtype that can be added; got %s",
                       fr_dtype_name(a->T));
    FR_TRY(select_slices(ctx, a, &job.chosen));
    if (job.chosen.count == 0) return FR_OK;

    /* The innermost loop takes whichever is closer together in x: a slice's elements, or the slices. */
    axes *slice = &job.chosen.slice;
    if (slice->count &&
        (slice->at[slice->count - 1].to < job.chosen.finest_indexed_stride || job.chosen.count < 4))
        job.run = take_innermost(slice);
    job.pieces = fr_ceil_div(job.run.size, PIECE);
    int64_t items = positions_in(slice) * job.pieces, threads = fr_threads(ctx);
    int64_t item_cost = fr_min(job.chosen.count, INT32_MAX) * fr_min(job.run.size, PIECE);
    bool cached = job.run.size < SHORT_RUN && fr_numel(&a->x) * fr_dtype_size(a->T) <= CACHED_BYTES;
    if (items < 4 * threads && job.chosen.count >= 4 * threads && !cached)
        job.owners = fr_max(fr_min(threads, items * item_cost / ELEMENTS_PER_THREAD), 1);
    fr_parallel_for(ctx, items * job.owners,
                    job.owners > 1 ? items : fr_ceil_div(ELEMENTS_PER_THREAD, item_cost), put_items, &job);
    return FR_OK;
}
