/* The one call path. Every check comes before the first write to an argument. */
#include "frame.h"

#include <ferrule/hooks.h>

static void open_frame(frame *f, fr_context *caller, const fr_op *op) {
    context_start(&f->context, context_of(caller)->host);
    f->context.frame = f;
    f->context.label = op->label;
    f->op = op;
    f->operand_count = 0;
}

static fr_status close_frame(frame *f, fr_context *caller, fr_status status, fr_value *out) {
    if (status != FR_OK)
        pass_error(context_of(caller), &f->context);
    else if (out)
        status = hand_over_results(f, context_of(caller), out);
    fr_context_clear(ctx_of(f));
    return status;
}

/* Reconciles what an author's function returned with whether it called fr_fail. */
static fr_status outcome(frame *f, fr_status status) {
    if (atomic_load_explicit(&f->context.failed, memory_order_relaxed)) return FR_ERROR;
    if (status == FR_OK) return FR_OK;
    const char *inner = f->context.message; /* from an operator that the kernel called */
    return fr_fail(ctx_of(f), "%s", *inner ? inner : "the kernel failed without a message");
}

static fr_status run_step(frame *f, fr_step step) {
    return step ? outcome(f, step(ctx_of(f), f->in, f->args)) : FR_OK;
}

static bool all_on_cpu(const frame *f) { return choose_backend(f) == FR_BACKEND_CPU; }

static fr_status check_call(frame *f) {
    const fr_op *op = f->op;
    FR_TRY(fr_current_tier(ctx_of(f), &ctx_of(f)->tier));
    FR_TRY(run_step(f, op->bind));
    FR_TRY(stage_arguments(f));
    if (op->check_elements && all_on_cpu(f)) FR_TRY(run_step(f, op->check_elements));
    /* `prepare` may read data, so it stays away from devices that only the reference serves. */
    if (op->prepare && !all_on_cpu(f) && !op->kernels[choose_backend(f)] &&
        !op->kernels[FR_BACKEND_COMPOSITE])
        return FR_OK;
    FR_TRY(run_step(f, op->prepare));
    FR_TRY(run_step(f, op->describe));
    return check_outs(f);
}

static fr_status run_kernel(frame *f, fr_backend backend) {
    static const char *const keys[] = {"CPU", "CUDA", "PrivateUse1", "CompositeExplicitAutograd"};
    fr_kernel kernel =
        f->op->kernels[backend] ? f->op->kernels[backend] : f->op->kernels[FR_BACKEND_COMPOSITE];
    if (!kernel)
        return fr_fail(ctx_of(f), "has no kernel for this device; add `%s` under `dispatch`", keys[backend]);
    FR_TRY(check_call(f));
    FR_TRY(announce_writes(f));
    FR_TRY(allocate_results(f));
    FR_TRY(outcome(f, kernel(ctx_of(f), f->args)));
    FR_TRY(copy_back(f));
    return collect_results(f, true);
}

static fr_status dispatch(fr_context *ctx, void *data) {
    (void)ctx;
    return run_kernel(data, choose_backend(data));
}

static fr_status run_with_hooks(frame *f) {
    if (__builtin_expect(!atomic_load_explicit(&active_hooks, memory_order_relaxed), 1))
        return dispatch(ctx_of(f), f);
    return fr_run_hooked(ctx_of(f), f->op, f->in, f->out, dispatch, f);
}

static fr_status run_guarded(frame *f) {
    const fr_host *host = f->context.host;
    if (ctx_of(f)->device.type == FR_DEVICE_CPU || !host->enter_device) return run_with_hooks(f);
    void *guard = NULL;
    FR_TRY(host->enter_device(ctx_of(f), &guard));
    fr_status status = run_with_hooks(f);
    host->leave_device(guard);
    return status;
}

static fr_status begin(frame *f, const fr_value *in, int count, bool with_data) {
    FR_TRY(load_arguments(f, in, count, with_data));
    return choose_device(f);
}

fr_status fr_call(fr_context *ctx, const fr_op *op, const fr_value *in, int count, fr_value *out) {
    frame f;
    open_frame(&f, ctx, op);
    fr_status status = begin(&f, in, count, true);
    return close_frame(&f, ctx, status == FR_OK ? run_guarded(&f) : status, out);
}

fr_status fr_redispatch(fr_context *ctx, fr_backend backend, const fr_op *op, const fr_value *in, int count,
                        fr_value *out) {
    frame f;
    open_frame(&f, ctx, op);
    ctx_of(&f)->stream = ctx->stream;
    ctx_of(&f)->stream_id = ctx->stream_id;
    fr_status status = (unsigned)backend < FR_BACKEND_END
                           ? begin(&f, in, count, true)
                           : fr_fail(ctx_of(&f), "there is no back end %d", (int)backend);
    return close_frame(&f, ctx, status == FR_OK ? run_kernel(&f, backend) : status, out);
}

static fr_status check_shapes(frame *f, const fr_value *in, int count) {
    FR_TRY(begin(f, in, count, false));
    for (int64_t i = 0; i < f->operand_count; i++) f->operands[i].given->data = NULL;
    FR_TRY(run_step(f, f->op->bind));
    if (f->op->flags & FR_OP_DATA_DEPENDENT) return FR_OK;
    FR_TRY(run_step(f, f->op->describe));
    return check_outs(f);
}

fr_status fr_infer(fr_context *ctx, const fr_op *op, const fr_value *in, int count, fr_value *out) {
    frame f;
    open_frame(&f, ctx, op);
    fr_status status = check_shapes(&f, in, count);
    if (status == FR_OK && (op->flags & FR_OP_DATA_DEPENDENT))
        status = fr_fail(ctx_of(&f), "cannot infer results whose sizes depend on the data");
    return close_frame(&f, ctx, status == FR_OK ? collect_results(&f, false) : status, out);
}

fr_status fr_check_shapes(fr_context *ctx, const fr_op *op, const fr_value *in, int count) {
    frame f;
    open_frame(&f, ctx, op);
    ctx_of(&f)->tracing = true;
    return close_frame(&f, ctx, check_shapes(&f, in, count), NULL);
}

fr_status fr_check_call(fr_context *ctx, const fr_op *op, const fr_value *in, int count) {
    frame f;
    open_frame(&f, ctx, op);
    fr_status status = begin(&f, in, count, true);
    return close_frame(&f, ctx, status == FR_OK ? check_call(&f) : status, NULL);
}
