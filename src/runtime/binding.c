#include "binding.h"

#include "geometry.h"

static fr_kernel cpu_kernel(const fr_op *op) {
    return op->kernels[FR_BACKEND_CPU] ? op->kernels[FR_BACKEND_CPU] : op->kernels[FR_BACKEND_COMPOSITE];
}

static bool fits_places(const frame *f, const fr_tensor *places) {
    for (int i = 0; i < f->op->result_count; i++) {
        const fr_param *result = &f->op->results[i];
        if (result->flags != FR_PARAM_DESCRIBED || result->argument >= 0 || *result->type != FR_TYPE_TENSOR)
            return false;
        const fr_tensor *t = (const fr_tensor *)(f->args + result->offset), *place = &places[i];
        if (t->dtype != place->dtype || !same_ints(fr_shape(t), fr_shape(place)) || !same_strides(t, place))
            return false;
    }
    return true;
}

static fr_status check_once(frame *f, const fr_value *in, const fr_tensor *places, bool *fits) {
    const fr_op *op = f->op;
    FR_TRY(load_arguments(f, in, op->argument_count, false));
    FR_TRY(choose_device(f));
    if (op->prepare || !cpu_kernel(op) || ctx_of(f)->device.type != FR_DEVICE_CPU) return FR_OK;
    FR_TRY(fr_current_tier(ctx_of(f), &ctx_of(f)->tier));
    FR_TRY(run_step(f, op->bind));
    FR_TRY(stage_in_place(f, fits));
    if (*fits) FR_TRY(run_step(f, op->describe));
    *fits = *fits && fits_places(f, places);
    if (*fits) FR_TRY(run_plan(f));
    /* What a plan has borrowed, or has taken from the host, lasts only for a call. */
    *fits = *fits && !f->context.tensors && !f->context.borrowed;
    return FR_OK;
}

fr_status bind_call(fr_context *ctx, binding *b, const fr_op *op, const fr_value *in,
                    const fr_tensor *places) {
    unbind(b);
    frame f;
    open_frame(&f, ctx, op);
    f.context.arena = b->memory;
    bool fits = false;
    const fr_status status = check_once(&f, in, places, &fits);
    if (status == FR_OK && fits) {
        *b = (binding){op, f.context.arena, ctx_of(&f)->tier, f.in, f.args, f.operands, f.operand_count};
        f.context.arena.blocks = NULL;
    }
    return close_frame(&f, ctx, status, NULL);
}

fr_status run_bound(fr_context *ctx, const binding *b) {
    frame f;
    open_frame(&f, ctx, b->op);
    ctx_of(&f)->tier = b->tier;
    f.in = b->in, f.out = NULL, f.args = b->args;
    f.operands = b->operands, f.operand_count = b->operand_count;
    fr_status status = run_step(&f, b->op->check_elements);
    if (status == FR_OK) status = run_authors(&f, cpu_kernel(b->op), f.args);
    return close_frame(&f, ctx, status, NULL);
}

void unbind(binding *b) {
    arena_release(&b->memory);
    *b = (binding){.memory.lasts = true};
}
