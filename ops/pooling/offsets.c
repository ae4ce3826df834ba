/* From tap offsets back to positions in the input: as indices, and as the gradient. */
#include "ferrule.h"
#include "image.h"

#include <ferrule/half.h>
#include <string.h>

enum { CHANNEL_GROUP = 16, ELEMENTS_PER_THREAD = 1 << 14 };

typedef struct inverse_job {
    image offsets, gradient, out;
    fr_dtype dtype;
    int64_t height, width, row_stride, column_stride;
    int64_t tap_rows[MOST_TAPS], tap_columns[MOST_TAPS]; /* for the first output, so less the padding */
    int64_t group, groups;                               /* an item is `group` channels of one image */
    char *sums;
    int64_t sums_bytes; /* for each worker */
} inverse_job;

static void plan_taps(inverse_job *job, fr_ints kernel, fr_ints input, fr_ints stride, fr_ints padding,
                      fr_ints dilation) {
    job->height = input.data[0];
    job->width = input.data[1];
    job->row_stride = stride.data[0];
    job->column_stride = stride.data[1];
    for (int64_t tap = 0; tap < fr_product(kernel); tap++) {
        job->tap_rows[tap] = tap / kernel.data[1] * dilation.data[0] - padding.data[0];
        job->tap_columns[tap] = tap % kernel.data[1] * dilation.data[1] - padding.data[1];
    }
}

/* -1 for a tap in the padding. */
static inline int64_t index_of(const inverse_job *job, int64_t out_row, int64_t out_column, uint8_t tap) {
    uint64_t row = (uint64_t)(out_row * job->row_stride + job->tap_rows[tap]);
    uint64_t column = (uint64_t)(out_column * job->column_stride + job->tap_columns[tap]);
    bool inside = row < (uint64_t)job->height && column < (uint64_t)job->width;
    return inside ? (int64_t)(row * (uint64_t)job->width + column) : -1;
}

/* An item is one output row: of all channels if those are dense, else of one. */
static void index_rows(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const inverse_job *job = data;
    const image offsets = job->offsets, out = job->out;
    for (int64_t item = begin; item < end; item++) {
        int64_t row = item % out.height, channel = item / out.height % job->groups,
                n = item / out.height / job->groups;
        const uint8_t *taps = (const uint8_t *)offsets.data + pixel_at(&offsets, n, channel, row, 0);
        int64_t *restrict indices = (int64_t *)out.data + pixel_at(&out, n, channel, row, 0);
        if (job->group == 1)
            for (int64_t column = 0; column < out.width; column++)
                indices[column * out.column_step] =
                    index_of(job, row, column, taps[column * offsets.column_step]);
        else
            for (int64_t column = 0; column < out.width; column++)
                for (int64_t c = 0; c < out.channels; c++)
                    indices[column * out.column_step + c] = index_of(
                        job, row, column, taps[column * offsets.column_step + c * offsets.channel_step]);
    }
}

fr_status max_pool2d_offsets_to_indices_cpu(fr_context *ctx,
                                            const ferrule_max_pool2d_offsets_to_indices_args *a) {
    if (fr_numel(&a->out) == 0) return FR_OK;
    inverse_job job = {.offsets = image_of(&a->offsets), .out = image_of(&a->out)};
    plan_taps(&job, a->kernel_size, a->input_size, a->stride, a->padding, a->dilation);
    job.group = has_dense_channels(&job.out) ? a->C : 1;
    job.groups = a->C / job.group;
    fr_parallel_for(ctx, job.out.batch * job.groups * a->OutH, ELEMENTS_PER_THREAD / (job.group * a->OutW),
                    index_rows, &job);
    return FR_OK;
}

#define SPECIALISED static inline __attribute__((always_inline))

/* `sums` is [height * width, count], in float64 for float64 and otherwise in float32. */
SPECIALISED void add_gradients(const inverse_job *job, int64_t n, int64_t channel, int64_t count,
                               void *restrict sums, fr_dtype dtype) {
    const image offsets = job->offsets, gradient = job->gradient;
    for (int64_t row = 0; row < offsets.height; row++) {
        for (int64_t column = 0; column < offsets.width; column++) {
            for (int64_t c = 0; c < count; c++) {
                uint8_t tap =
                    ((const uint8_t *)offsets.data)[pixel_at(&offsets, n, channel + c, row, column)];
                int64_t index = index_of(job, row, column, tap),
                        at = pixel_at(&gradient, n, channel + c, row, column);
                if (index < 0) continue;
                if (dtype == FR_FLOAT64)
                    ((double *)sums)[index * count + c] += ((const double *)gradient.data)[at];
                else
                    ((float *)sums)[index * count + c] += fr_load_float(gradient.data, at, dtype);
            }
        }
    }
}

SPECIALISED void store_sums(void *out, int64_t at, const void *sums, int64_t first, int64_t count,
                            fr_dtype dtype) {
    for (int64_t i = 0; i < count; i++) {
        if (dtype == FR_FLOAT64)
            ((double *)out)[at + i] = ((const double *)sums)[first + i];
        else
            fr_store_float(out, at + i, dtype, ((const float *)sums)[first + i]);
    }
}

SPECIALISED void gradient_groups_as(const inverse_job *job, int64_t begin, int64_t end, void *sums,
                                    fr_dtype dtype) {
    const image out = job->out;
    int64_t area = job->height * job->width;
    for (int64_t item = begin; item < end; item++) {
        int64_t n = item / job->groups, channel = item % job->groups * job->group;
        int64_t count = fr_min(job->group, out.channels - channel), corner = pixel_at(&out, n, channel, 0, 0);
        memset(sums, 0, (size_t)(area * count) * (dtype == FR_FLOAT64 ? 8 : 4));
        if (job->group == 1) {
            add_gradients(job, n, channel, 1, sums, dtype);
            store_sums(out.data, corner, sums, 0, area, dtype);
        } else {
            add_gradients(job, n, channel, count, sums, dtype);
            for (int64_t i = 0; i < area; i++)
                store_sums(out.data, corner + i * out.channels, sums, i * count, count, dtype);
        }
    }
}

static void gradient_groups(void *data, int64_t begin, int64_t end, int worker) {
    const inverse_job *job = data;
    void *sums = job->sums + worker * job->sums_bytes;
    switch (job->dtype) {
    case FR_FLOAT32: gradient_groups_as(job, begin, end, sums, FR_FLOAT32); break;
    case FR_BFLOAT16: gradient_groups_as(job, begin, end, sums, FR_BFLOAT16); break;
    case FR_FLOAT16: gradient_groups_as(job, begin, end, sums, FR_FLOAT16); break;
    default: gradient_groups_as(job, begin, end, sums, FR_FLOAT64);
    }
}

fr_status max_pool2d_backward_cpu(fr_context *ctx, const ferrule_max_pool2d_backward_args *a) {
    if (fr_numel(&a->out) == 0) return FR_OK;
    inverse_job job = {.offsets = image_of(&a->offsets),
                       .gradient = image_of(&a->gradient),
                       .out = image_of(&a->out),
                       .dtype = a->T};
    plan_taps(&job, a->kernel_size, a->input_size, a->stride, a->padding, a->dilation);
    job.group = has_dense_channels(&job.out) ? fr_min(a->C, CHANNEL_GROUP) : 1;
    job.groups = fr_ceil_div(a->C, job.group);
    int64_t elements = job.height * job.width * job.group, items = job.out.batch * job.groups;
    job.sums_bytes = fr_round_up(elements * (a->T == FR_FLOAT64 ? 8 : 4), 64);
    job.sums = fr_scratch(ctx, fr_threads(ctx), job.sums_bytes);
    if (!job.sums) return FR_ERROR;
    fr_parallel_for(ctx, items, ELEMENTS_PER_THREAD / elements, gradient_groups, &job);
    return FR_OK;
}
