/* Kernels that hand back what they were given. */
#include "zoo.h"

fr_status echo_any(fr_context *ctx, const zoo_echo_args *a) {
    const fr_value values[] = {{.integer = a->i}, {.real = a->f},
                               {.boolean = a->b}, {.string = a->s},
                               {.dtype = a->d},   {.device = a->v},
                               {.ints = a->pair}, {.floats = a->fs},
                               {.bools = a->bs},  {.integer = a->oi, .absent = !a->has_oi},
                               {.string = a->os}, {.ints = a->ol, .absent = !a->has_ol}};
    for (int i = 0; i < 12; i++) *fr_result(ctx, i) = values[i];
    return FR_OK;
}

fr_status echo_lists_any(fr_context *ctx, const zoo_echo_lists_args *a) {
    fr_result(ctx, 0)->values = a->nested;
    fr_result(ctx, 1)->values = a->words;
    fr_result(ctx, 2)->values = a->holes;
    fr_result(ctx, 3)->integer = a->layout;
    return FR_OK;
}

fr_status measure_any(fr_context *ctx, const zoo_measure_args *a) {
    fr_result(ctx, 0)->ints = a->ol;
    fr_result(ctx, 1)->integer = a->words.size + a->nested.size;
    return FR_OK;
}

fr_status echo_tensors_cpu(fr_context *ctx, const zoo_echo_tensors_args *a) {
    fr_tensor *present = fr_scratch(ctx, a->xs.size, sizeof *present);
    if (!present) return FR_ERROR;
    int64_t count = 0;
    for (int64_t i = 0; i < a->xs.size; i++)
        if (a->xs.data[i].data) present[count++] = a->xs.data[i];
    fr_result(ctx, 0)->tensor = a->x;
    fr_result(ctx, 1)->tensors = (fr_tensors){present, count};
    fr_result(ctx, 2)->tensor = a->maybe;
    return FR_OK;
}

fr_status tail_cpu(fr_context *ctx, const zoo_tail_args *a) {
    int64_t *size = fr_scratch(ctx, 1, sizeof *size);
    if (!size || a->x.rank != 1 || a->x.sizes[0] == 0)
        return fr_fail(ctx, "x must be a vector with an element");
    fr_tensor *view = &fr_result(ctx, 0)->tensor;
    *size = a->x.sizes[0] - 1;
    *view = a->x;
    view->data = fr_at(&a->x, a->x.strides[0]);
    view->sizes = size;
    return FR_OK;
}

fr_status forgetful_cpu(fr_context *ctx, const zoo_forgetful_args *a) {
    (void)ctx, (void)a;
    return FR_OK;
}

static fr_status return_geometry(fr_context *ctx, fr_tensors seen, int64_t first) {
    int64_t *numbers = fr_scratch(ctx, 64, sizeof *numbers), count = 0;
    if (!numbers) return FR_ERROR;
    numbers[count++] = first;
    for (int64_t i = 0; i < seen.size; i++)
        for (int d = 0; d < seen.data[i].rank; d++) numbers[count++] = seen.data[i].strides[d];
    fr_result(ctx, 0)->ints = (fr_ints){numbers, count};
    return FR_OK;
}

fr_status strides_seen_cpu(fr_context *ctx, const zoo_strides_seen_args *a) {
    return return_geometry(ctx, (fr_tensors){(fr_tensor[]){a->plain, a->last, a->channels, a->any_layout}, 4},
                           0);
}

fr_status views_seen_cpu(fr_context *ctx, const zoo_views_seen_args *a) {
    int64_t code = a->H * 100 + *(const int64_t *)a->cast.data * 10 + (a->mode == ZOO_VIEWS_SEEN_MODE_DOWN);
    return return_geometry(ctx, (fr_tensors){(fr_tensor[]){a->x, a->table, a->cast}, 3}, code);
}

fr_status arithmetic_any(fr_context *ctx, const zoo_arithmetic_args *a) {
    fr_result(ctx, 0)->integer = a->quotient;
    fr_result(ctx, 1)->integer = a->rest;
    fr_result(ctx, 2)->integer = a->ceiling;
    return FR_OK;
}
