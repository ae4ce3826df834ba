#include "ferrule.h"

#include "projection.h"

fr_status linear_cpu(fr_context *ctx, const ferrule_linear_args *a) {
    projection p = {.inputs = a->K,
                    .norm = &a->norm_weight,
                    .eps = (float)a->eps,
                    .matrices = {{&a->weight, &a->bias, a->out_features}}};
    return project(ctx, &p, fr_product(a->ellipsis), rows_of(&a->x), rows_of(&a->residual), rows_of(&a->out));
}

fr_status gated_linear_cpu(fr_context *ctx, const ferrule_gated_linear_args *a) {
    projection p = {.inputs = a->K,
                    .norm = &a->norm_weight,
                    .eps = (float)a->eps,
                    .matrices = {{&a->gate_weight, &a->gate_bias, a->out_features},
                                 {&a->up_weight, &a->up_bias, a->out_features}},
                    .gated = true};
    return project(ctx, &p, fr_product(a->ellipsis), rows_of(&a->x), (rows){0}, rows_of(&a->out));
}
