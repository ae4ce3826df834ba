#define _GNU_SOURCE
#include "hosted.h"

#include <ferrule/random.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

fr_status copy_cpu(fr_context *ctx, const hosted_copy_args *a) { return fr_copy(ctx, &a->out, &a->x); }

fr_status addresses_cpu(fr_context *ctx, const hosted_addresses_args *a) {
    const uint64_t facts[] = {(uintptr_t)a->x.data, (uintptr_t)a->y.data, (uint64_t)ctx->tier};
    memcpy(a->out.data, facts, sizeof facts);
    return FR_OK;
}

fr_status ranks_cpu(fr_context *ctx, const hosted_ranks_args *a) {
    (void)ctx;
    for (int64_t i = 0; i < fr_numel(&a->x); i++) ((float *)a->out.data)[i] = (float)a->x.rank;
    return FR_OK;
}

static bool wait_for(atomic_int *flag, int64_t seconds) {
    for (const time_t end = time(NULL) + seconds; !atomic_load(flag) && time(NULL) < end;) usleep(100);
    return atomic_load(flag);
}

fr_status meet_cpu(fr_context *ctx, const hosted_meet_args *a) {
    atomic_int *flags = a->flags.data;
    atomic_store(&flags[0], 1);
    return wait_for(&flags[1], a->seconds) ? FR_OK : fr_fail(ctx, "nobody came");
}

typedef struct meeting {
    const hosted_threads_seen_args *a;
    atomic_int arrived[2];
} meeting;

static void attend(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    meeting *m = data;
    for (int64_t part = begin; part < end; part++) {
        atomic_store(&m->arrived[part], 1);
        if (end - begin == 1) wait_for(&m->arrived[1 - part], 2);
        const float half = *(const float *)m->a->x.data * 0.5f;
        FR_AT(int32_t, &m->a->out, part, 0) = gettid();
        memcpy(&FR_AT(int32_t, &m->a->out, part, 1), &half, sizeof half);
    }
}

fr_status threads_seen_cpu(fr_context *ctx, const hosted_threads_seen_args *a) {
    fr_parallel_for(ctx, 2, 1, attend, &(meeting){.a = a});
    return FR_OK;
}

fr_status describe_cpu(fr_context *ctx, const hosted_describe_args *a) {
    FILE *text = fmemopen(a->out.data, 255, "w");
    if (!text) return fr_fail(ctx, "out of memory");
    for (const fr_value *v = a->values.data; v && v < a->values.data + a->values.size; v++)
        (void)fprintf(text, "%s %lld %.17g %g; ", fr_dtype_name(v->scalar.dtype),
                      (long long)v->scalar.integer, v->scalar.real, v->scalar.imaginary);
    (void)fprintf(text, "<%s> %lld %lld %.17g %d %s", a->text, (long long)a->pair.data[0],
                  (long long)a->pair.data[1], a->real, a->has_flag ? a->flag : -1, fr_dtype_name(a->kind));
    return fclose(text) ? fr_fail(ctx, "the text is too long") : FR_OK;
}

fr_status pick_any(fr_context *ctx, const hosted_pick_args *a) {
    fr_result(ctx, 0)->scalar = a->values.data[a->index].scalar;
    fr_result(ctx, 1)->values = a->values;
    return FR_OK;
}

fr_status deal_cpu(fr_context *ctx, const hosted_deal_args *a) {
    (void)ctx;
    const int64_t each = a->N / a->hands;
    for (int64_t i = 0; i < a->hands; i++)
        memcpy(a->dealt.data[i].data, fr_at(&a->x, i * each), (size_t)each * 4);
    if (a->with_rest) memcpy(a->rest.data, fr_at(&a->x, a->hands * each), (size_t)(a->N % a->hands) * 4);
    return FR_OK;
}

fr_status head_cpu(fr_context *ctx, const hosted_head_args *a) {
    (void)ctx;
    memcpy(a->out.data, a->x.data, (size_t)a->count * 4);
    return FR_OK;
}

fr_status padded_cpu(fr_context *ctx, const hosted_padded_args *a) {
    (void)ctx;
    memcpy(a->out.data, a->x.data, (size_t)a->N * 4);
    return FR_OK;
}

fr_status sum_into_cpu(fr_context *ctx, const hosted_sum_into_args *a) {
    (void)ctx;
    for (int64_t item = 0; item < a->terms.size; item++)
        for (int64_t i = 0; i < fr_numel(&a->terms.data[item]); i++)
            FR_AT(float, &a->totals.data[item], i) += FR_AT(float, &a->terms.data[item], i);
    return FR_OK;
}

fr_status rotate_cpu(fr_context *ctx, const hosted_rotate_args *a) {
    (void)ctx;
    const float *z = a->z.data;
    float *out = a->out.data;
    for (int64_t i = 0; i < 2 * a->N; i += 2) out[i] = -z[i + 1], out[i + 1] = z[i];
    return FR_OK;
}

fr_status squares_cpu(fr_context *ctx, const hosted_squares_args *a) {
    for (int64_t i = 0; i < a->N; i++) {
        const float x = FR_AT(float, &a->x, i);
        FR_AT(float, &a->y, i) = x * x, FR_AT(float, &a->twice, i) = 2 * x;
    }
    return fr_copy(ctx, &a->again, &a->x);
}

fr_status noise_cpu(fr_context *ctx, const hosted_noise__args *a) {
    (void)ctx;
    for (int64_t i = 0; i < a->N; i++) FR_AT(float, &a->x, i) += fr_uniform(a->generator, i);
    return FR_OK;
}
