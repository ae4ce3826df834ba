#include "ferrule.h"

#include "../common/work.h"
#include "../linear/projection.h"

fr_status mlp_block_cpu(fr_context *ctx, const ferrule_mlp_block_args *a) {
    if (fr_numel(&a->out) == 0) return FR_OK;
    const int64_t count = fr_product(a->ellipsis), most = even_part(count, MOST_ROWS),
                  width = a->intermediate_size;
    projection up = {
        .of_many = true,
        .inputs = a->K,
        .norm = &a->norm_weight,
        .eps = (float)a->eps,
        .matrices = {{&a->gate_weight, &a->gate_bias, width}, {&a->up_weight, &a->up_bias, width}},
        .gated = true};
    projection down = {
        .of_many = true, .inputs = width, .matrices = {{&a->down_weight, &a->down_bias, a->K}}};
    const rows inner = {fr_scratch(ctx, width, most * (int64_t)sizeof(float)), FR_FLOAT32};
    if (!inner.data) return FR_ERROR;
    FR_TRY(plan_projection(ctx, &up, most));
    FR_TRY(plan_projection(ctx, &down, most));
    for (int64_t row = 0; row < count; row += most) {
        rows x = rows_after(rows_of(&a->x), row * a->K), out = rows_after(rows_of(&a->out), row * a->K);
        run_projection(ctx, &up, fr_min(most, count - row), x, (rows){0}, inner);
        run_projection(ctx, &down, fr_min(most, count - row), inner, a->residual ? x : (rows){0}, out);
    }
    return FR_OK;
}
