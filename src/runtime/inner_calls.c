#include "inner_calls.h"

#include <ferrule/hooks.h>
#include <string.h>

static _Thread_local task_scope *innermost;

void enter_task(task_scope *scope, fr_context *shared) {
    scope->outer = innermost, scope->shared = shared, scope->own = NULL;
    innermost = scope;
}

void leave_task(task_scope *scope) {
    innermost = scope->outer;
    if (scope->own) fr_context_free(scope->own);
}

static task_scope *task_of(const fr_context *ctx) {
    return innermost && innermost->shared == ctx ? innermost : NULL;
}

void free_task_results(fr_context *ctx) {
    const task_scope *task = task_of(ctx);
    if (task) clear_task(task);
}

static int one_thread(void) { return 1; }

static fr_status follow(fr_context *ctx, fr_route route, fr_backend backend, const fr_op *op,
                        const fr_value *in, int count, fr_value *out) {
    if (route == FR_ROUTE_CALL) return fr_call(ctx, op, in, count, out);
    if (route == FR_ROUTE_INFER) return fr_infer(ctx, op, in, count, out);
    return fr_redispatch(ctx, backend, op, in, count, out);
}

/* A task keeps away from the framework and from hooks, which may need a lock that the kernel's thread holds.
 */
static fr_status make_call(fr_context *ctx, fr_route route, fr_backend backend, const fr_op *op,
                           const fr_value *in, int count, fr_value *out) {
    task_scope *task = task_of(ctx);
    if (!task) return follow(ctx, route, backend, op, in, count, out);
    if (!task->own) {
        task->host = *fr_standalone_host();
        task->host.threads = one_thread;
        if (!(task->own = fr_context_new(&task->host))) return fr_fail(ctx, "out of memory");
    }
    const bool was_muted = fr_mute_hooks(true);
    const fr_status status = follow(task->own, route, backend, op, in, count, out);
    fr_mute_hooks(was_muted);
    return status == FR_OK ? FR_OK : fr_fail(ctx, "%s", fr_error(task->own));
}

fr_status call_service(fr_context *ctx, const fr_op *op, const fr_value *in, int count, fr_value *out) {
    return make_call(ctx, FR_ROUTE_CALL, FR_BACKEND_CPU, op, in, count, out);
}

fr_status redispatch_service(fr_context *ctx, fr_backend backend, const fr_op *op, const fr_value *in,
                             int count, fr_value *out) {
    return make_call(ctx, FR_ROUTE_REDISPATCH, backend, op, in, count, out);
}

fr_status infer_service(fr_context *ctx, const fr_op *op, const fr_value *in, int count, fr_value *out) {
    return make_call(ctx, FR_ROUTE_INFER, FR_BACKEND_CPU, op, in, count, out);
}

/* The operator may have gained arguments since the caller was built. Those take their defaults. */
fr_status call_builtin(fr_context *ctx, const fr_named_call *call, const fr_value *in, fr_value *out) {
    const char *name = call->name + strlen("built-in ");
    const fr_op *op = find_builtin(ctx, name);
    if (!op) return FR_ERROR;
    fr_value all[FR_MAX_PARAMS];
    int count = 0;
    for (; count < call->argument_count; count++) all[count] = in[count];
    for (; count < op->argument_count && op->defaults && op->defaults[count]; count++)
        all[count] = *op->defaults[count];
    if (count != op->argument_count || call->result_count != op->result_count)
        return fr_fail(ctx, "was built for another form of %s; rebuild it with this Ferrule", op->schema);
    return make_call(ctx, call->route, call->backend, op, all, count, out);
}
