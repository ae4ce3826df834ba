#include "NAME.h" /* generated from ops.yaml: the argument structs and the kernels' prototypes */

static fr_status scale_some_rows(const fr_work *work) {
    const NAME_scale_rows_args *a = work->args;
    const float *x = a->x.data, *weight = a->weight.data, alpha = (float)a->alpha;
    float *out = a->out.data;
    for (int64_t row = work->begin; row < work->end; row++)
        for (int64_t d = 0; d < a->D; d++) out[row * a->D + d] = x[row * a->D + d] * weight[d] * alpha;
    return FR_OK;
}

/* By now the contract holds, the tensors are contiguous and `out` is allocated. */
fr_status scale_rows_cpu(fr_context *ctx, const NAME_scale_rows_args *a) {
    const int64_t rows = fr_product(a->ellipsis), rows_worth_a_thread = 32768 / (a->D + 1);
    return fr_parallel(ctx, a, rows, rows_worth_a_thread, 0, scale_some_rows);
}
