/* Functions along a row. */
#include "ferrule.h"

#include "runs.h"

#include <ferrule/half.h>

#define FUNCTION(name) FERRULE_REDUCE_INTEGERS_FUNCTION_##name

static int64_t reduce_row(const ferrule_reduce_integers_args *a, int64_t row) {
    const bool least = a->function == FUNCTION(AMIN) || a->function == FUNCTION(ARGMIN);
    int64_t x[RUN], extreme = least ? INT64_MAX : INT64_MIN, place = 0, nonzero = 0;
    uint64_t sum = 0;
    for (int64_t first = 0; first < a->N; first += RUN) {
        const int64_t count = fr_min(RUN, a->N - first);
        load_run(&a->x, row, first, count, x);
        for (int64_t i = 0; i < count; i++) {
            sum += (uint64_t)x[i];
            nonzero += x[i] != 0;
            if (least ? x[i] < extreme : x[i] > extreme) extreme = x[i], place = first + i;
        }
    }
    switch (a->function) {
    case FUNCTION(SUM): return (int64_t)sum;
    case FUNCTION(ANY): return nonzero > 0;
    case FUNCTION(ALL): return nonzero == a->N;
    case FUNCTION(AMAX):
    case FUNCTION(AMIN): return extreme;
    default: return place;
    }
}

static fr_status reduce_rows(const fr_work *work) {
    const ferrule_reduce_integers_args *a = work->args;
    for (int64_t row = work->begin; row < work->end; row++) {
        const int64_t value = reduce_row(a, row);
        store_run(&a->out, row, 1, &value);
    }
    return FR_OK;
}

fr_status reduce_integers_cpu(fr_context *ctx, const ferrule_reduce_integers_args *a) {
    return for_each_row(ctx, a, &a->x, reduce_rows);
}

static fr_status sum_rows(const fr_work *work) {
    const ferrule_cumulative_sum_args *a = work->args;
    const int64_t step = a->x.strides[a->x.rank - 1];
    for (int64_t row = work->begin; row < work->end; row++) {
        const void *x = fr_at(&a->x, fr_offset(&a->x, a->x.rank - 1, row));
        void *out = fr_at(&a->out, row * a->N);
        uint64_t whole = 0;
        double real = 0;
        for (int64_t i = 0; i < a->N; i++)
            if (a->T == FR_INT64)
                ((uint64_t *)out)[i] = whole += ((const uint64_t *)x)[i * step];
            else
                fr_store_float(out, i, a->T, (float)(real += fr_load_float(x, i * step, a->T)));
    }
    return FR_OK;
}

fr_status cumulative_sum_cpu(fr_context *ctx, const ferrule_cumulative_sum_args *a) {
    return fr_numel(&a->out) ? for_each_row(ctx, a, &a->x, sum_rows) : FR_OK;
}
