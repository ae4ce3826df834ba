#include "zoo.h"

#include "zoo_calls.h"

static double get(const fr_tensor *t, int64_t i) {
    return t->dtype == FR_FLOAT64 ? ((double *)t->data)[i] : ((float *)t->data)[i];
}

static void set(const fr_tensor *t, int64_t i, double value) {
    if (t->dtype == FR_FLOAT64)
        ((double *)t->data)[i] = value;
    else
        ((float *)t->data)[i] = (float)value;
}

static fr_status multiply(const fr_tensor *out, const fr_tensor *x, const fr_tensor *y) {
    for (int64_t i = 0; i < fr_numel(x); i++) set(out, i, get(x, i) * (y ? get(y, i) : 2));
    return FR_OK;
}

fr_status twice_cpu(fr_context *ctx, const zoo_twice_args *a) {
    if (a->self.dtype != FR_FLOAT32)
        return fr_fail(ctx, "self must be float32, got %s", fr_dtype_name(a->self.dtype));
    const fr_tensor *out = fr_allocate_result(ctx, 0, FR_FLOAT32, fr_shape(&a->self));
    return out ? multiply(out, &a->self, NULL) : FR_ERROR;
}

fr_status twice_out_cpu(fr_context *ctx, const zoo_twice_out_args *a) {
    FR_TRY(fr_resize(ctx, &a->out, fr_shape(&a->self)));
    return multiply(&a->out, &a->self, NULL);
}

fr_status twice_number(fr_context *ctx, const zoo_twice_number_args *a) {
    fr_result(ctx, 0)->integer = 2 * a->n;
    return FR_OK;
}

fr_status twice_traced_cpu(fr_context *ctx, const zoo_twice_traced_args *a) {
    return zoo_twice_call(ctx, &a->x, &fr_result(ctx, 0)->tensor);
}

fr_status mul_cpu(fr_context *ctx, const zoo_mul_args *a) {
    (void)ctx;
    return multiply(&a->out, &a->x, &a->y);
}

fr_status mul_inlined_cpu(fr_context *ctx, const zoo_mul_inlined_args *a) {
    (void)ctx;
    return multiply(&a->out, &a->x, &a->y);
}

fr_status mul_in_place_cpu(fr_context *ctx, const zoo_mul__args *a) {
    (void)ctx;
    return multiply(&a->x, &a->x, &a->y);
}

fr_status square_in_place_cpu(fr_context *ctx, const zoo_square__args *a) {
    (void)ctx;
    return multiply(&a->self, &a->self, &a->self);
}

fr_status mix_cpu(fr_context *ctx, const zoo_mix__args *a) {
    (void)ctx;
    for (int64_t i = 0; i < fr_numel(&a->x); i++) {
        double x = get(&a->x, i), y = get(&a->y, i);
        set(&a->x, i, x + y);
        set(&a->y, i, x * y);
    }
    return FR_OK;
}

fr_status reverse_into_cpu(fr_context *ctx, const zoo_reverse_into_args *a) {
    (void)ctx;
    for (int64_t i = 0; i < a->N; i++) set(&a->to, i, get(&a->source, a->N - 1 - i));
    return FR_OK;
}

fr_status moments_cpu(fr_context *ctx, const zoo_moments_args *a) {
    (void)ctx;
    for (int64_t i = 0, inner = fr_product(a->Inner); i < fr_numel(&a->mean); i++) {
        double sum = 0, squares = 0;
        for (int64_t n = 0; n < a->N; n++) {
            double value = get(&a->x, (i / inner * a->N + n) * inner + i % inner);
            sum += value;
            squares += value * value;
        }
        set(&a->mean, i, sum / (double)a->N);
        set(&a->square, i, squares / (double)a->N);
    }
    return FR_OK;
}

fr_status count_positives(fr_context *ctx, zoo_positives_args *a) {
    (void)ctx;
    for (int64_t i = 0; i < a->N; i++) a->Kept += get(&a->x, i) > 0;
    return FR_OK;
}

fr_status positives_cpu(fr_context *ctx, const zoo_positives_args *a) {
    (void)ctx;
    for (int64_t i = 0, kept = 0; i < a->N; i++)
        if (get(&a->x, i) > 0) set(&a->out, kept++, get(&a->x, i));
    return FR_OK;
}
