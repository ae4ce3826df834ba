#include "NAME.h" /* generated from ops.yaml: the argument structs and the kernels' prototypes */

static void scale_some_rows(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const NAME_scale_rows_args *a = data;
    const float *x = a->x.data, *weight = a->weight.data, alpha = (float)a->alpha;
    float *out = a->out.data;
    for (int64_t row = begin; row < end; row++)
        for (int64_t d = 0; d < a->D; d++) out[row * a->D + d] = x[row * a->D + d] * weight[d] * alpha;
}

/* By now the contract holds, the tensors are contiguous and `out` is allocated. */
fr_status scale_rows_cpu(fr_context *ctx, const NAME_scale_rows_args *a) {
    int64_t rows = fr_product(a->ellipsis), rows_worth_a_thread = 32768 / (a->D + 1);
    fr_parallel_for(ctx, rows, rows_worth_a_thread, scale_some_rows, (void *)a);
    return FR_OK;
}
