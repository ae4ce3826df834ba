/* A convolution is a projection whose rows are windows, and each group is one of its own. */
#include "ferrule.h"

#include "winograd.h"

typedef struct planned {
    projection p;
    windows windows;
    bytecode epilogue;
    fr_tensor group; /* of the weight */
    int64_t sizes[3];
} planned;

static int64_t pixels_of(const fr_tensor *t) { return t->sizes[0] * t->sizes[1] * t->sizes[2]; }

fr_status plan_convolution(fr_context *ctx, ferrule_convolution_args *a) {
    planned *plan = fr_scratch(ctx, 1, sizeof *plan);
    if (!plan) return FR_ERROR;
    a->planned = plan;
    *plan = (planned){.windows = WINDOWS_OF(a),
                      .group = a->weight,
                      .sizes = {a->weight.sizes[0] / a->groups, a->weight.sizes[1], PANEL}};
    plan->group.sizes = plan->sizes;
    FR_TRY(parse_epilogue(ctx, a->epilogue, 1 + a->vectors.size + a->residuals.size, &plan->epilogue));
    projection *p = &plan->p;
    *p = (projection){.inputs = a->K,
                      .format = find_format(ctx, a->format, a->P),
                      .windows = &plan->windows,
                      .window_channels = a->Each,
                      .epilogue = {&plan->epilogue, a->vectors, a->residuals},
                      .matrices = {{&plan->group, &a->bias, a->out_channels / a->groups}},
                      .of_many = true,
                      .pitch = a->out_channels};
    if (!p->format) return FR_ERROR;
    FR_TRY(check_packed(ctx, "weight", &a->weight, p->format, a->K));
    plan_affine(p);
    plan_rounding(p, a->T, a->out.dtype);
    plan_projection(ctx, p, pixels_of(&a->out));
    return FR_OK;
}

fr_status convolution_cpu(fr_context *ctx, const ferrule_convolution_args *a) {
    const planned *plan = a->planned;
    projection p = plan->p;
    fr_tensor group = plan->group;
    group.data = a->weight.data, p.matrices->packed = &group;
    p.input_scales = a->input_scales.data;
    FR_TRY(start_projection(ctx, &p));
    bool is_done = false;
    if (a->B > 0 && suits_winograd(&p, a->T))
        FR_TRY(run_winograd(ctx, &p, a->B, a->x.data, residual_of(&p), rows_of(&a->out), &is_done));
    for (int64_t g = 0; !is_done && g < a->groups; g++, p.origin += p.outputs) {
        group.data = panel_of(&a->weight, g * p.panels);
        run_projection(ctx, &p, pixels_of(&a->out), rows_after(rows_of(&a->x), g * a->Each),
                       rows_after(residual_of(&p), p.origin), rows_after(rows_of(&a->out), p.origin));
    }
    return FR_OK;
}
