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

fr_status quantized_linear_cpu(fr_context *ctx, const ferrule_quantized_linear_args *a) {
    projection p = {.inputs = a->K,
                    .format = find_format(ctx, a->format, FR_UINT8),
                    .input_scales = a->input_scales.data,
                    .matrices = {{&a->weight, &a->bias, a->out_features}}};
    if (!p.format) return FR_ERROR;
    FR_TRY(check_packed(ctx, "weight", &a->weight, p.format, a->K));
    return project(ctx, &p, fr_product(a->ellipsis), rows_of(&a->x), (rows){0}, rows_of(&a->out));
}

static bool is_input(const bytecode *f, int at, int number) {
    return f->code[at].operation == OP_INPUT && f->code[at].operands[0] == number;
}

static bool is_silu_of_first(const bytecode *f, int at) {
    return f->code[at].operation == OP_SILU && is_input(f, f->code[at].operands[0], 0);
}

/* Whether it is silu(x0) * x1, in either order. */
static bool is_swiglu(const bytecode *f) {
    const instruction *last = &f->code[f->result];
    if (last->operation != OP_MUL) return false;
    const int swapped = is_input(f, last->operands[0], 1);
    return is_input(f, last->operands[!swapped], 1) && is_silu_of_first(f, last->operands[swapped]);
}

typedef struct planned {
    projection p;
    bytecode before, after;
} planned;

fr_status plan_project(fr_context *ctx, ferrule_project_args *a) {
    planned *plan = fr_scratch(ctx, 1, sizeof *plan);
    if (!plan) return FR_ERROR;
    a->planned = plan;
    bytecode *before = &plan->before, *after = &plan->after;
    const int64_t extras = a->output_vectors.size + a->residuals.size;
    FR_TRY(parse_formula(ctx, "prologue", a->prologue, 1 + a->input_vectors.size, before));
    FR_TRY(parse_epilogue(ctx, a->epilogue, 1 + a->gated + extras, after));
    if (before->rotates && a->K % 2)
        return fr_fail(ctx, "prologue rotates, so x must have an even width, got %lld", (long long)a->K);
    projection *p = &plan->p;
    *p = (projection){
        .inputs = a->K,
        .format = find_format(ctx, a->format, a->W),
        .prologue = {is_first_input(before) || a->K == 0 ? NULL : before, a->input_vectors, {NULL, 0}},
        .epilogue = {after, a->output_vectors, a->residuals},
        .matrices = {{&a->weight, &a->bias, a->out_features}},
        .gated = a->gated,
        .of_many = true};
    if (!p->format) return FR_ERROR;
    FR_TRY(check_packed(ctx, "weight", &a->weight, p->format, a->K));
    matrix *last = p->matrices;
    if (fr_present(&a->second)) *++last = (matrix){&a->second, &a->second_bias, a->second_features};
    if (fr_present(&a->third)) *++last = (matrix){&a->third, &a->third_bias, a->third_features};
    if (!a->gated)
        plan_affine(p);
    else if (is_swiglu(after)) /* which is applied as the sums are stored */
        p->epilogue.formula = NULL;
    plan_rounding(p, a->T, a->dtype);
    plan_projection(ctx, p, fr_product(a->ellipsis));
    return FR_OK;
}

fr_status project_cpu(fr_context *ctx, const ferrule_project_args *a) {
    const planned *plan = a->planned;
    projection p = plan->p;
    p.input_scales = a->input_scales.data;
    FR_TRY(start_projection(ctx, &p));
    run_projection(ctx, &p, fr_product(a->ellipsis), rows_of(&a->x), residual_of(&p), rows_of(&a->out));
    return FR_OK;
}

fr_status describe_format_cpu(fr_context *ctx, const ferrule_describe_format_args *a) {
    const weight_format *f = find_format(ctx, a->format, FR_NO_DTYPE);
    if (!f) return FR_ERROR;
    const int64_t facts[] = {f->bits, f->kernels.span_inputs, packed_depth(f, a->inputs)};
    for (int i = 0; i < 3; i++) fr_result(ctx, i)->integer = facts[i];
    return FR_OK;
}
