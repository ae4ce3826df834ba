#include "ferrule.h"

#include "projection.h"

#include <string.h>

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

/* "x0 + x1" or "x1 + x0", which needs no interpreter. */
static bool adds_two_inputs(const bytecode *f) {
    return f->count == 3 && f->result == 2 && f->code[2].operation == OP_ADD &&
           f->code[0].operation == OP_INPUT && f->code[1].operation == OP_INPUT &&
           f->code[0].operands[0] + f->code[1].operands[0] == 1;
}

static bool is_swiglu(const char *formula) { return strcmp(formula, "silu(x0) * x1") == 0; }

fr_status project_cpu(fr_context *ctx, const ferrule_project_args *a) {
    bytecode before, after;
    const int64_t extras = a->output_vectors.size + a->residuals.size;
    FR_TRY(parse_formula(ctx, "prologue", a->prologue, 1 + a->input_vectors.size, &before));
    FR_TRY(parse_formula(ctx, "epilogue", a->epilogue, 1 + a->gated + extras, &after));
    if (after.reads_rows)
        return fr_fail(ctx, "epilogue must not look along the row, got \"%.200s\"", a->epilogue);
    if (before.rotates && a->K % 2)
        return fr_fail(ctx, "prologue rotates, so x must have an even width, got %lld", (long long)a->K);
    projection p = {
        .inputs = a->K,
        .format = find_format(ctx, a->format, a->W),
        .input_scales = a->input_scales.data,
        .prologue = {is_first_input(&before) || a->K == 0 ? NULL : &before, a->input_vectors, {NULL, 0}},
        .epilogue = {&after, a->output_vectors, a->residuals},
        .matrices = {{&a->weight, &a->bias, a->out_features}},
        .gated = a->gated,
        .of_many = true};
    if (!p.format) return FR_ERROR;
    FR_TRY(check_packed(ctx, "weight", &a->weight, p.format, a->K));
    matrix *last = p.matrices;
    if (fr_present(&a->second)) *++last = (matrix){&a->second, &a->second_bias, a->second_features};
    if (fr_present(&a->third)) *++last = (matrix){&a->third, &a->third_bias, a->third_features};
    const bool adds = adds_two_inputs(&after) && !a->gated && a->output_vectors.size == 0;
    /* The commonest epilogues are applied as the sums are stored. */
    if (a->gated ? is_swiglu(a->epilogue) : adds || is_first_input(&after)) p.epilogue.formula = NULL;
    return project(ctx, &p, fr_product(a->ellipsis), rows_of(&a->x),
                   adds ? rows_of(a->residuals.data) : (rows){0}, rows_of(&a->out));
}
