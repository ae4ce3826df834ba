#include "ferrule.h"

#include <string.h>

enum { ELEMENTS_PER_THREAD = 1 << 14 };

static const char *row_of(const fr_tensor *t, int64_t row) {
    return fr_at(t, fr_offset(t, t->rank - 1, row));
}

static void take_rows(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const ferrule_take_rows_args *a = data;
    for (int64_t i = begin; i < end; i++)
        memcpy(fr_at(&a->out, i * a->D), row_of(&a->table, fr_index_at(&a->ids, i)),
               (size_t)(a->D * fr_dtype_size(a->T)));
}

fr_status take_rows_cpu(fr_context *ctx, const ferrule_take_rows_args *a) {
    if (a->D > 0) fr_parallel_for(ctx, fr_numel(&a->ids), ELEMENTS_PER_THREAD / a->D, take_rows, (void *)a);
    return FR_OK;
}

static void take_along(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const ferrule_take_along_rows_args *a = data;
    const int64_t size = fr_dtype_size(a->T);
    for (int64_t row = begin; row < end; row++) {
        const char *x = row_of(&a->x, row);
        for (int64_t i = row * a->K; i < (row + 1) * a->K; i++)
            memcpy(fr_at(&a->out, i), x + fr_index_at(&a->indices, i) * size, (size_t)size);
    }
}

fr_status take_along_rows_cpu(fr_context *ctx, const ferrule_take_along_rows_args *a) {
    if (a->K > 0)
        fr_parallel_for(ctx, fr_product(a->ellipsis), ELEMENTS_PER_THREAD / a->K, take_along, (void *)a);
    return FR_OK;
}

static void put_along(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const ferrule_put_along_rows_args *a = data;
    const int64_t size = fr_dtype_size(a->T);
    for (int64_t row = begin; row < end; row++) {
        char *out = memcpy(fr_at(&a->out, row * a->N), row_of(&a->x, row), (size_t)(a->N * size));
        for (int64_t i = row * a->K; i < (row + 1) * a->K; i++)
            memcpy(out + fr_index_at(&a->indices, i) * size, fr_at(&a->values, i), (size_t)size);
    }
}

fr_status put_along_rows_cpu(fr_context *ctx, const ferrule_put_along_rows_args *a) {
    if (a->N > 0)
        fr_parallel_for(ctx, fr_product(a->ellipsis), ELEMENTS_PER_THREAD / (a->N + a->K), put_along,
                        (void *)a);
    return FR_OK;
}
