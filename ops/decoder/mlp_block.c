#include "../common/work.h"
#include "blocks.h"

fr_status plan_mlp(fr_context *ctx, const ferrule_mlp_block_args *a, mlp_plan *plan) {
    const int64_t count = fr_product(a->ellipsis), most = even_part(count, MOST_ROWS),
                  width = a->intermediate_size;
    *plan = (mlp_plan){
        .a = a,
        .count = count,
        .most = most,
        .inner = {fr_scratch(ctx, width, most * (int64_t)sizeof(float)), FR_FLOAT32},
        .up = {.of_many = true,
               .inputs = a->K,
               .norm = &a->norm_weight,
               .eps = (float)a->eps,
               .matrices = {{&a->gate_weight, &a->gate_bias, width}, {&a->up_weight, &a->up_bias, width}},
               .gated = true},
        .down = {.of_many = true, .inputs = width, .matrices = {{&a->down_weight, &a->down_bias, a->K}}}};
    if (!plan->inner.data) return FR_ERROR;
    FR_TRY(plan_projection(ctx, &plan->up, most));
    return plan_projection(ctx, &plan->down, most);
}

void run_mlp(fr_context *ctx, const mlp_plan *plan) {
    const ferrule_mlp_block_args *a = plan->a;
    for (int64_t row = 0; row < plan->count; row += plan->most) {
        const int64_t count = fr_min(plan->most, plan->count - row);
        rows x = rows_after(rows_of(&a->x), row * a->K), out = rows_after(rows_of(&a->out), row * a->K);
        run_projection(ctx, &plan->up, count, x, (rows){0}, plan->inner);
        run_projection(ctx, &plan->down, count, plan->inner, a->residual ? x : (rows){0}, out);
    }
}

fr_status mlp_block_cpu(fr_context *ctx, const ferrule_mlp_block_args *a) {
    if (fr_numel(&a->out) == 0) return FR_OK;
    mlp_plan plan;
    FR_TRY(plan_mlp(ctx, a, &plan));
    run_mlp(ctx, &plan);
    return FR_OK;
}
