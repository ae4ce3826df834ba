/* Functions of each element. Arithmetic is unsigned, so that it wraps as PyTorch's does. */
#include "ferrule.h"

#include "runs.h"

#define FUNCTION(name) FERRULE_COMBINE_INTEGERS_FUNCTION_##name

fr_status arange_cpu(fr_context *ctx, const ferrule_arange_args *a) {
    (void)ctx;
    for (int64_t i = 0; i < a->count; i++)
        ((uint64_t *)a->out.data)[i] = (uint64_t)a->start + (uint64_t)i * (uint64_t)a->step;
    return FR_OK;
}

static int64_t divide(int function, int64_t x, int64_t y) {
    const int64_t quotient = y == -1 ? (int64_t)(0 - (uint64_t)x) : x / y, rest = y == -1 ? 0 : x % y;
    const bool went_up = rest != 0 && (rest < 0) != (y < 0);
    if (function == FUNCTION(FLOOR_DIVIDE)) return quotient - went_up;
    if (function == FUNCTION(REMAINDER)) return went_up ? rest + y : rest;
    return function == FUNCTION(FMOD) ? rest : quotient;
}

static fr_status combine_partial(fr_context *ctx, int function, int64_t count, int64_t *x, const int64_t *y) {
    for (int64_t i = 0; i < count; i++) {
        if (function != FUNCTION(INDEX)) {
            if (y[i] == 0) return fr_fail(ctx, "b must not hold 0, which nothing can be divided by");
            x[i] = divide(function, x[i], y[i]);
        } else if (y[i] > 0 && x[i] >= -y[i] && x[i] < y[i]) {
            x[i] += x[i] < 0 ? y[i] : 0;
        } else {
            return fr_fail(ctx, "a must be an index among %lld items, got %lld", (long long)y[i],
                           (long long)x[i]);
        }
    }
    return FR_OK;
}

static fr_status combine_run(fr_context *ctx, int function, int64_t count, int64_t *x, const int64_t *y) {
    switch (function) {
    case FUNCTION(ADD): EACH_IN_RUN(x[i] = (int64_t)((uint64_t)x[i] + (uint64_t)y[i]));
    case FUNCTION(SUB): EACH_IN_RUN(x[i] = (int64_t)((uint64_t)x[i] - (uint64_t)y[i]));
    case FUNCTION(MUL): EACH_IN_RUN(x[i] = (int64_t)((uint64_t)x[i] * (uint64_t)y[i]));
    case FUNCTION(MINIMUM): EACH_IN_RUN(x[i] = fr_min(x[i], y[i]));
    case FUNCTION(MAXIMUM): EACH_IN_RUN(x[i] = fr_max(x[i], y[i]));
    case FUNCTION(BITWISE_AND): EACH_IN_RUN(x[i] &= y[i]);
    case FUNCTION(BITWISE_OR): EACH_IN_RUN(x[i] |= y[i]);
    case FUNCTION(BITWISE_XOR): EACH_IN_RUN(x[i] ^= y[i]);
    case FUNCTION(GT): EACH_IN_RUN(x[i] = x[i] > y[i]);
    case FUNCTION(GE): EACH_IN_RUN(x[i] = x[i] >= y[i]);
    case FUNCTION(EQ): EACH_IN_RUN(x[i] = x[i] == y[i]);
    case FUNCTION(NE): EACH_IN_RUN(x[i] = x[i] != y[i]);
    default: return combine_partial(ctx, function, count, x, y);
    }
    return FR_OK;
}

static fr_status combine_rows(const fr_work *work) {
    const ferrule_combine_integers_args *a = work->args;
    const int64_t width = width_of(&a->out);
    int64_t x[RUN], y[RUN];
    for (int64_t row = work->begin; row < work->end; row++)
        for (int64_t first = 0; first < width; first += RUN) {
            const int64_t count = fr_min(RUN, width - first);
            load_run(&a->a, row, first, count, x);
            load_run(&a->b, row, first, count, y);
            FR_TRY(combine_run(work->ctx, a->function, count, x, y));
            store_run(&a->out, row * width + first, count, x);
        }
    return FR_OK;
}

fr_status combine_integers_cpu(fr_context *ctx, const ferrule_combine_integers_args *a) {
    return fr_numel(&a->out) ? for_each_row(ctx, a, &a->out, combine_rows) : FR_OK;
}

static fr_status choose_rows(const fr_work *work) {
    const ferrule_choose_args *a = work->args;
    const int64_t width = width_of(&a->out);
    int64_t test[RUN], x[RUN], y[RUN];
    for (int64_t row = work->begin; row < work->end; row++)
        for (int64_t first = 0; first < width; first += RUN) {
            const int64_t count = fr_min(RUN, width - first);
            load_run(&a->test, row, first, count, test);
            load_run(&a->a, row, first, count, x);
            load_run(&a->b, row, first, count, y);
            for (int64_t i = 0; i < count; i++) x[i] = test[i] ? x[i] : y[i];
            store_run(&a->out, row * width + first, count, x);
        }
    return FR_OK;
}

fr_status choose_cpu(fr_context *ctx, const ferrule_choose_args *a) {
    return fr_numel(&a->out) ? for_each_row(ctx, a, &a->out, choose_rows) : FR_OK;
}

fr_status convert_cpu(fr_context *ctx, const ferrule_convert_args *a) { return fr_copy(ctx, &a->out, &a->x); }
