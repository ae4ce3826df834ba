/* Copies between strided tensors, converting as PyTorch does. */
#include "context.h"
#include "geometry.h"

#include <ferrule/half.h>
#include <string.h>

enum { TILE = 16, RUN = 4096, ELEMENTS_PER_THREAD = 1 << 15 };

static bool is_integer(fr_dtype dtype) { return dtype >= FR_BOOL && dtype <= FR_UINT64; }
static bool is_convertible(fr_dtype dtype) { return dtype >= FR_BOOL && dtype <= FR_FLOAT64; }

static int64_t load_integer(const void *element, fr_dtype dtype) {
    switch (dtype) {
    case FR_BOOL: return *(const uint8_t *)element != 0;
    case FR_UINT8: return *(const uint8_t *)element;
    case FR_INT8: return *(const int8_t *)element;
    case FR_INT16: return *(const int16_t *)element;
    case FR_UINT16: return *(const uint16_t *)element;
    case FR_INT32: return *(const int32_t *)element;
    case FR_UINT32: return *(const uint32_t *)element;
    default: return *(const int64_t *)element;
    }
}

double load_real(const void *element, fr_dtype dtype) {
    if (dtype == FR_FLOAT64) return *(const double *)element;
    if (dtype == FR_UINT64) return (double)*(const uint64_t *)element;
    return is_integer(dtype) ? (double)load_integer(element, dtype) : fr_load_float(element, 0, dtype);
}

static void store_integer(void *element, fr_dtype dtype, int64_t value) {
    switch (fr_dtype_size(dtype)) {
    case 1: *(uint8_t *)element = (uint8_t)value; break;
    case 2: *(uint16_t *)element = (uint16_t)value; break;
    case 4: *(uint32_t *)element = (uint32_t)value; break;
    default: *(int64_t *)element = value;
    }
}

static void convert(void *to, fr_dtype to_dtype, const void *from, fr_dtype from_dtype) {
    double real = load_real(from, from_dtype);
    if (to_dtype == FR_BOOL)
        *(uint8_t *)to = real != 0;
    else if (to_dtype == FR_FLOAT64)
        *(double *)to = real;
    else if (!is_integer(to_dtype)) /* straight from int64, to round once */
        fr_store_float(to, 0, to_dtype, from_dtype == FR_INT64 ? (float)*(const int64_t *)from : (float)real);
    else if (is_integer(from_dtype))
        store_integer(to, to_dtype, load_integer(from, from_dtype));
    else
        store_integer(to, to_dtype, real >= -0x1p63 && real < 0x1p63 ? (int64_t)real : INT64_MIN);
}

/* Both tensors with their dimensions ordered by the destination's strides, merged where possible, and padded
 * to rank 2 or more. Strides are in bytes. */
typedef struct copy_job {
    fr_tensor to, from;
    int64_t sizes[FR_MAX_RANK], to_strides[FR_MAX_RANK], from_strides[FR_MAX_RANK];
    int64_t rows, columns, tile_columns; /* of the last two dimensions */
} copy_job;

static inline void move_elements(char *to, int64_t to_step, const char *from, int64_t from_step,
                                 int64_t count, size_t size) {
    for (int64_t i = 0; i < count; i++) memcpy(to + i * to_step, from + i * from_step, size);
}

/* The widenings that promotion and clauses on elements need most have loops of their own. */
static void convert_run(char *to, fr_dtype to_dtype, int64_t to_step, const char *from, fr_dtype from_dtype,
                        int64_t from_step, int64_t count) {
    bool to_floats = to_dtype == FR_FLOAT32 && to_step == 4 && from_step == 2,
         to_longs = to_dtype == FR_INT64 && to_step == 8;
    if (to_floats && from_dtype == FR_BFLOAT16)
        for (int64_t i = 0; i < count; i++) ((float *)to)[i] = fr_load_float(from, i, FR_BFLOAT16);
    else if (to_floats && from_dtype == FR_FLOAT16)
        for (int64_t i = 0; i < count; i++) ((float *)to)[i] = fr_load_float(from, i, FR_FLOAT16);
    else if (to_longs && from_dtype == FR_INT8)
        for (int64_t i = 0; i < count; i++) ((int64_t *)to)[i] = load_integer(from + i * from_step, FR_INT8);
    else if (to_longs && from_dtype == FR_INT32)
        for (int64_t i = 0; i < count; i++) ((int64_t *)to)[i] = load_integer(from + i * from_step, FR_INT32);
    else
        for (int64_t i = 0; i < count; i++)
            convert(to + i * to_step, to_dtype, from + i * from_step, from_dtype);
}

static void copy_run(const copy_job *job, char *to, const char *from, int64_t count) {
    int64_t to_step = job->to_strides[job->to.rank - 1], from_step = job->from_strides[job->to.rank - 1];
    int64_t size = fr_dtype_size(job->to.dtype);
    if (job->to.dtype != job->from.dtype)
        convert_run(to, job->to.dtype, to_step, from, job->from.dtype, from_step, count);
    else if (to_step == size && from_step == size)
        memcpy(to, from, (size_t)(count * size));
    else if (size == 4) /* constant sizes become single moves */
        move_elements(to, to_step, from, from_step, count, 4);
    else if (size == 2)
        move_elements(to, to_step, from, from_step, count, 2);
    else if (size == 8)
        move_elements(to, to_step, from, from_step, count, 8);
    else
        move_elements(to, to_step, from, from_step, count, (size_t)size);
}

static void copy_tiles(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const copy_job *job = data;
    int outer = job->to.rank - 2;
    int64_t across = fr_ceil_div(job->columns, job->tile_columns), down = fr_ceil_div(job->rows, TILE);
    for (int64_t tile = begin; tile < end; tile++) {
        int64_t column = tile % across * job->tile_columns, first_row = tile / across % down * TILE,
                plane = tile / across / down;
        char *to =
            (char *)job->to.data + fr_offset(&job->to, outer, plane) + column * job->to_strides[outer + 1];
        const char *from = (char *)job->from.data + fr_offset(&job->from, outer, plane) +
                           column * job->from_strides[outer + 1];
        for (int64_t row = first_row; row < fr_min(first_row + TILE, job->rows); row++)
            copy_run(job, to + row * job->to_strides[outer], from + row * job->from_strides[outer],
                     fr_min(job->tile_columns, job->columns - column));
    }
}

static void plan_copy(copy_job *job, const fr_tensor *to, const fr_tensor *from) {
    int64_t from_strides[FR_MAX_RANK];
    expand_strides(from, fr_shape(to), from_strides);
    int order[FR_MAX_RANK], count = 0, rank = 0;
    for (int d = 0; d < to->rank; d++) {
        if (to->sizes[d] == 1) continue;
        int at = count++;
        for (; at > 0 && to->strides[order[at - 1]] < to->strides[d]; at--) order[at] = order[at - 1];
        order[at] = d;
    }
    for (int i = 0; i < count; i++) {
        int64_t size = to->sizes[order[i]], to_stride = to->strides[order[i]] * fr_dtype_size(to->dtype),
                from_stride = from_strides[order[i]] * fr_dtype_size(from->dtype);
        if (rank > 0 && job->to_strides[rank - 1] == size * to_stride &&
            job->from_strides[rank - 1] == size * from_stride)
            size *= job->sizes[--rank];
        job->sizes[rank] = size;
        job->to_strides[rank] = to_stride;
        job->from_strides[rank++] = from_stride;
    }
    for (; rank < 2; rank++) {
        job->sizes[1] = rank ? job->sizes[0] : 1;
        job->to_strides[1] = job->to_strides[0];
        job->from_strides[1] = job->from_strides[0];
        job->sizes[0] = 1;
    }
    job->to = (fr_tensor){
        .data = to->data, .dtype = to->dtype, .rank = rank, .sizes = job->sizes, .strides = job->to_strides};
    job->from = (fr_tensor){.data = from->data,
                            .dtype = from->dtype,
                            .rank = rank,
                            .sizes = job->sizes,
                            .strides = job->from_strides};
    job->rows = job->sizes[rank - 2];
    job->columns = job->sizes[rank - 1];
    /* A transpose goes in small tiles, so that each line of the source is used up while it is cached. */
    bool transposes = job->rows > 1 && job->from_strides[rank - 1] > job->from_strides[rank - 2];
    job->tile_columns = fr_min(job->columns, transposes ? TILE : RUN);
}

fr_status copy_tensor(fr_context *ctx, const fr_tensor *to, const fr_tensor *from) {
    int64_t count = fr_numel(to);
    if (count == 0) return FR_OK;
    bool on_cpu = to->device.type == FR_DEVICE_CPU && from->device.type == FR_DEVICE_CPU;
    if (!on_cpu ||
        (to->dtype != from->dtype && !(is_convertible(to->dtype) && is_convertible(from->dtype)))) {
        const fr_host *host = context_of(ctx)->host;
        if (host->copy) return host->copy(ctx, to, from);
        if (!on_cpu) return fr_fail(ctx, "this host cannot copy a tensor that is not on the CPU");
        return fr_fail(ctx, "this host cannot convert %s to %s", fr_dtype_name(from->dtype),
                       fr_dtype_name(to->dtype));
    }
    copy_job job = {.rows = 0};
    plan_copy(&job, to, from);
    int64_t tiles = count / job.rows / job.columns * fr_ceil_div(job.rows, TILE) *
                    fr_ceil_div(job.columns, job.tile_columns);
    const int64_t grain = fr_max(ELEMENTS_PER_THREAD / (fr_min(job.rows, TILE) * job.tile_columns), 1);
    parallel_ranges(ctx, tiles, tiles / grain, copy_tiles, &job);
    return FR_OK;
}
