/* The cache updates, as one strided copy in the widest unit that the addresses allow. */
#include "ferrule.h"

#include "../common/device.cuh"

/* Up to this many tokens, a thread looks through the later indices itself for a repeat of its own. */
enum { FEW_TOKENS = 16, UNITS = 2 };

struct copy {
    const char *from;
    char *to;
    int64_t sizes[4], from_strides[4], to_strides[4]; /* in units, and in bytes */
    divisor divisors[4];

    /* With indices, those give the place in dimension 1. */
    integers indices;
    int64_t capacity;
    long long *last_writers; /* [B, L]; set only at the rows that are written */
    fr_reporter reporter;
};

DEVICE bool is_last_writer(const copy &job, int64_t batch, int64_t token, int64_t row) {
    if (job.last_writers) return job.last_writers[batch * job.capacity + row] == token;
    bool last = true;
#pragma unroll 1
    for (int64_t later = token + 1; later < job.sizes[1]; later++)
        last &= integer_at(job.indices, batch * job.sizes[1] + later) != row;
    return last;
}

/* Two launches: the first clears the rows that are written, and the second leaves each its latest token. */
static __global__ void find_last_writers(const copy job, bool clears) {
    const int64_t number = thread_number(), batch = quotient(number, job.divisors[1]);
    if (batch >= job.sizes[0]) return;
    const int64_t row = integer_at(job.indices, number);
    if (row < 0 || row >= job.capacity) return;
    long long *writer = job.last_writers + batch * job.capacity + row;
    if (clears)
        *writer = 0;
    else
        atomicMax(writer, (long long)(number - batch * job.sizes[1]));
}

template <typename unit> static __global__ void __launch_bounds__(THREADS) copy_units(const copy job) {
    unit values[UNITS];
    char *targets[UNITS];
    UNROLL
    for (int i = 0; i < UNITS; i++) {
        int64_t at[4], source = 0, target = 0;
        at[0] = ((int64_t)blockIdx.x * UNITS + i) * THREADS + threadIdx.x;
        UNROLL
        for (int d = 3; d > 0; d--) at[d] = job.sizes[d] == 1 ? 0 : split_off(&at[0], job.divisors[d]);
        targets[i] = NULL;
        if (at[0] >= job.sizes[0]) continue;
        UNROLL
        for (int d = 0; d < 4; d++) source += at[d] * job.from_strides[d];
        values[i] = *(const unit *)(job.from + source);
        if (job.indices.data) {
            const int64_t element = at[0] * job.sizes[1] + at[1], row = integer_at(job.indices, element);
            const bool known = row >= 0 && row < job.capacity;
            if (!known && at[2] == 0 && at[3] == 0) fr_report_element(job.reporter, element, row);
            if (!known || !is_last_writer(job, at[0], at[1], row)) continue;
            at[1] = row;
        }
        UNROLL
        for (int d = 0; d < 4; d++) target += at[d] * job.to_strides[d];
        targets[i] = job.to + target;
    }
    UNROLL
    for (int i = 0; i < UNITS; i++)
        if (targets[i]) *(unit *)targets[i] = values[i];
}

static bool continues(const copy &job, int outer, int inner) {
    return job.from_strides[outer] == job.sizes[inner] * job.from_strides[inner] &&
           job.to_strides[outer] == job.sizes[inner] * job.to_strides[inner];
}

/* Doubles the unit for as long as the last dimension is dense and everything is a multiple of it. */
static int64_t widen_unit(copy *job, int64_t unit) {
    if (continues(*job, 2, 3)) job->sizes[3] *= job->sizes[2], job->sizes[2] = 1;
    int64_t addresses = (int64_t)((uintptr_t)job->from | (uintptr_t)job->to);
    for (int d = 0; d < 3; d++)
        if (job->sizes[d] > 1 || d == 1) addresses |= job->from_strides[d] | job->to_strides[d];
    while (unit < 16 && job->from_strides[3] == unit && job->to_strides[3] == unit &&
           job->sizes[3] % 2 == 0 && addresses % (2 * unit) == 0) {
        job->sizes[3] /= 2;
        job->from_strides[3] = job->to_strides[3] = unit *= 2;
    }
    return unit;
}

static fr_status copy_into(fr_context *ctx, copy job, const fr_tensor *cache, int64_t offset,
                           const fr_tensor *value) {
    if (fr_numel(value) == 0) return FR_OK;
    int64_t unit = fr_dtype_size(value->dtype);
    job.from = (const char *)value->data;
    job.to = (char *)fr_at(cache, offset);
    for (int d = 0; d < 4; d++) {
        job.sizes[d] = value->sizes[d];
        job.from_strides[d] = value->strides[d] * unit;
        job.to_strides[d] = cache->strides[d] * unit;
    }
    unit = widen_unit(&job, unit);
    for (int d = 0; d < 4; d++) job.divisors[d] = divisor_of(job.sizes[d]);
    const int64_t tokens = job.sizes[0] * job.sizes[1];
    if (job.indices.data && job.sizes[1] > FEW_TOKENS) {
        job.last_writers =
            (long long *)fr_device_scratch(ctx, job.sizes[0] * job.capacity, sizeof(long long));
        if (!job.last_writers) return FR_ERROR;
        FR_TRY(FR_LAUNCH(ctx, find_last_writers, blocks_for(tokens, THREADS), THREADS, 0, job, true));
        FR_TRY(FR_LAUNCH(ctx, find_last_writers, blocks_for(tokens, THREADS), THREADS, 0, job, false));
    }
    void (*kernel)(copy) = unit == 16  ? copy_units<uint4>
                           : unit == 8 ? copy_units<uint64_t>
                           : unit == 4 ? copy_units<uint32_t>
                           : unit == 2 ? copy_units<uint16_t>
                                       : copy_units<uint8_t>;
    return FR_LAUNCH(ctx, kernel, blocks_for(tokens * job.sizes[2] * job.sizes[3], UNITS * THREADS), THREADS,
                     0, job);
}

fr_status update_cache_cuda(fr_context *ctx, const ferrule_update_cache_args *a) {
    return copy_into(ctx, {}, &a->cache, a->start_pos * a->cache.strides[1], &a->value);
}

fr_status update_cross_attn_cache_cuda(fr_context *ctx, const ferrule_update_cross_attn_cache_args *a) {
    return copy_into(ctx, {}, &a->cache, 0, &a->value);
}

fr_status update_cache_with_indices_cuda(fr_context *ctx, const ferrule_update_cache_with_indices_args *a) {
    copy job = {};
    job.indices = integers_of(&a->indices);
    job.capacity = a->L;
    FR_TRY(fr_reporter_for(ctx, "0 <= indices < L", &job.reporter));
    return copy_into(ctx, job, &a->cache, 0, &a->value);
}
