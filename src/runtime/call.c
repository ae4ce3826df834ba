/* The one call path. Every check comes before the first write to an argument. */
#include "frame.h"

#include <ferrule/hooks.h>

void open_frame(frame *f, fr_context *caller, const fr_op *op) {
    context_start(&f->context, context_of(caller)->host);
    f->context.frame = f;
    f->context.label = op->label;
    f->op = op;
    f->operand_count = f->last_viewed = 0;
    f->index = NULL;
    f->places = (fr_tensors){NULL, 0};
}

fr_status close_frame(frame *f, fr_context *caller, fr_status status, fr_value *out) {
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
    const bool hosts = f->context.failure.kind == FR_FAILURE_HOST;
    fr_fail(ctx_of(f), "%s", *inner ? inner : "the kernel failed without a message");
    return fr_classify(ctx_of(f), hosts ? FR_FAILURE_HOST : FR_FAILURE_OTHER, NULL);
}

fr_status run_step(frame *f, fr_step step) {
    return step ? outcome(f, step(ctx_of(f), f->in, f->args)) : FR_OK;
}

fr_status run_caught(fr_context *ctx, fr_kernel run, const void *data) {
    const frame *f = context_of(ctx)->frame;
    return f && f->op->abi_version > 1 && f->op->catcher ? f->op->catcher(ctx, run, data) : run(ctx, data);
}

static fr_status call_prepare(fr_context *ctx, const void *data) {
    const frame *f = data;
    return f->op->prepare(ctx, f->in, f->args);
}

fr_status run_authors(frame *f, fr_kernel run, const void *data) {
    return outcome(f, run_caught(ctx_of(f), run, data));
}

static fr_status run_prepare(frame *f) { return run_authors(f, call_prepare, f); }

static fr_status call_plan(fr_context *ctx, const void *data) {
    const frame *f = data;
    return f->op->plan(ctx, f->in, f->args);
}

/* A program keeps a plan while the data changes. So that a plain call behaves alike, none shows it any. */
fr_status run_plan(frame *f) {
    if (f->op->abi_version < 3 || !f->op->plan) return FR_OK;
    void **hidden = take(&f->context, f->operand_count, sizeof *hidden);
    if (!hidden) return FR_ERROR;
    for (int64_t i = 0; i < f->operand_count; i++) {
        hidden[i] = f->operands[i].seen->data;
        f->operands[i].seen->data = NULL;
    }
    const fr_status status = run_authors(f, call_plan, f);
    for (int64_t i = 0; i < f->operand_count; i++) f->operands[i].seen->data = hidden[i];
    return status;
}

/* A `prepare` that was not written for the device gets host copies, and a context that says so. */
static fr_status prepare_on_host(frame *f) {
    fr_context *ctx = ctx_of(f);
    const fr_device device = ctx->device;
    fr_tensor *kept = take(&f->context, f->operand_count, sizeof *kept);
    if (!kept) return FR_ERROR;
    for (int64_t i = 0; i < f->operand_count; i++) {
        const operand *o = &f->operands[i];
        kept[i] = *o->seen;
        if (!is_generated_out(o))
            FR_TRY(copy_to_host(&f->context, o->param->name, "`prepare`; name one for the device instead",
                                o->param->layout, o->seen));
    }
    ctx->device = (fr_device){FR_DEVICE_CPU, -1};
    fr_status status = run_prepare(f);
    ctx->device = device;
    for (int64_t i = 0; i < f->operand_count; i++) *f->operands[i].seen = kept[i];
    return status;
}

static fr_status prepare(frame *f) {
    const fr_device device = kernel_device(f);
    const bool own = device.type == FR_DEVICE_CPU || (f->op->flags & FR_OP_PREPARES(fr_backend_of(device)) &&
                                                      same_device(device, ctx_of(f)->device));
    return own ? run_prepare(f) : prepare_on_host(f);
}

static fr_backend serving(const frame *f, fr_backend backend) {
    return f->op->kernels[backend] ? backend : FR_BACKEND_COMPOSITE;
}

static fr_status check_call(frame *f, fr_backend backend) {
    const fr_op *op = f->op;
    FR_TRY(fr_current_tier(ctx_of(f), &ctx_of(f)->tier));
    FR_TRY(run_step(f, op->bind));
    FR_TRY(stage_arguments(f));
    if (backend == FR_BACKEND_CPU || !(op->flags & FR_OP_GUARDS_ELEMENTS(serving(f, backend))))
        FR_TRY(run_step(f, op->check_elements));
    if (op->prepare) FR_TRY(prepare(f));
    FR_TRY(run_step(f, op->describe));
    return check_outs(f);
}

static fr_status run_kernel(frame *f, fr_backend backend) {
    static const char *const keys[] = {"CPU", "CUDA", "PrivateUse1", "CompositeExplicitAutograd"};
    fr_kernel kernel = f->op->kernels[serving(f, backend)];
    if (!kernel)
        return fr_fail(ctx_of(f), "has no kernel for this device; add `%s` under `dispatch`", keys[backend]);
    FR_TRY(check_call(f, backend));
    if (serving(f, backend) == FR_BACKEND_CPU) FR_TRY(run_plan(f));
    FR_TRY(announce_writes(f));
    FR_TRY(allocate_results(f));
    FR_TRY(run_authors(f, kernel, f->args));
    FR_TRY(copy_back(f));
    return collect_results(f, true);
}

static fr_status dispatch(fr_context *ctx, void *data) {
    (void)ctx;
    return run_kernel(data, fr_backend_of(kernel_device(data)));
}

static fr_status run_with_hooks(frame *f) {
    if (__builtin_expect(!atomic_load_explicit(&active_hooks, memory_order_relaxed), 1))
        return dispatch(ctx_of(f), f);
    return fr_run_hooked(ctx_of(f), f->op, f->in, f->out, dispatch, f);
}

static fr_status run_guarded(frame *f) {
    const fr_host *host = f->context.host;
    fr_context *ctx = ctx_of(f);
    const fr_device device = kernel_device(f), of_results = ctx->device;
    if (device.type == FR_DEVICE_CPU) return run_with_hooks(f);
    FR_TRY(fr_check_reports(ctx));
    if (!host->enter_device) return run_with_hooks(f);
    void *guard = NULL;
    ctx->device = device;
    FR_TRY(host->enter_device(ctx, &guard));
    if (device.type != of_results.type) ctx->device = of_results;
    fr_status status = run_with_hooks(f);
    host->leave_device(guard);
    return status;
}

static fr_status begin(frame *f, const fr_value *in, int count, bool with_data) {
    FR_TRY(load_arguments(f, in, count, with_data));
    return choose_device(f);
}

fr_status fr_call_into(fr_context *ctx, const fr_op *op, const fr_value *in, int count, fr_tensors places,
                       fr_value *out) {
    frame f;
    open_frame(&f, ctx, op);
    f.places = places;
    fr_status status = begin(&f, in, count, true);
    return close_frame(&f, ctx, status == FR_OK ? run_guarded(&f) : status, out);
}

fr_status fr_call(fr_context *ctx, const fr_op *op, const fr_value *in, int count, fr_value *out) {
    return fr_call_into(ctx, op, in, count, (fr_tensors){NULL, 0}, out);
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
    if (f->op->flags & FR_OP_DATA_DEPENDENT)
        return ctx_of(f)->tracing && f->op->abi_version > 1 ? run_step(f, f->op->describe) : FR_OK;
    FR_TRY(run_step(f, f->op->describe));
    return check_outs(f);
}

static fr_status infer(frame *f, const fr_value *in, int count) {
    FR_TRY(check_shapes(f, in, count));
    if (f->op->flags & FR_OP_DATA_DEPENDENT)
        return fr_fail(ctx_of(f), "cannot infer results whose sizes depend on the data");
    return collect_results(f, false);
}

fr_status fr_infer(fr_context *ctx, const fr_op *op, const fr_value *in, int count, fr_value *out) {
    frame f;
    open_frame(&f, ctx, op);
    return close_frame(&f, ctx, infer(&f, in, count), out);
}

fr_status fr_trace(fr_context *ctx, const fr_op *op, const fr_value *in, int count, fr_value *out,
                   fr_value *names) {
    frame f;
    open_frame(&f, ctx, op);
    ctx_of(&f)->tracing = true;
    const fr_status status = infer(&f, in, count);
    return close_frame(&f, ctx, status == FR_OK ? hand_over_names(&f, context_of(ctx), names) : status, out);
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
    return close_frame(&f, ctx, status == FR_OK ? check_call(&f, FR_BACKEND_CPU) : status, NULL);
}

static fr_status check_elements(frame *f, const fr_value *in, int count) {
    FR_TRY(load_arguments(f, in, count, false));
    FR_TRY(run_step(f, f->op->bind));
    FR_TRY(stage_views(f));
    return run_step(f, f->op->check_elements);
}

fr_status fr_check_elements(fr_context *ctx, const fr_op *op, const fr_value *in, int count) {
    frame f;
    open_frame(&f, ctx, op);
    return close_frame(&f, ctx, check_elements(&f, in, count), NULL);
}
