/* The operators that a kernel, or one of its tasks, calls. */
#ifndef FERRULE_RUNTIME_INNER_CALLS_H
#define FERRULE_RUNTIME_INNER_CALLS_H

#include "context.h"

/* Tasks share their kernel's context, so each makes its calls with another, which it gets at the first. */
typedef struct task_scope {
    struct task_scope *outer;
    fr_context *shared, *own;
    fr_host host;
} task_scope;

void enter_task(task_scope *scope, fr_context *shared);
void leave_task(task_scope *scope);

static inline void clear_task(const task_scope *scope) {
    if (scope->own) fr_context_clear(scope->own);
}

/* The services. */
fr_status call_service(fr_context *ctx, const fr_op *op, const fr_value *in, int count, fr_value *out);
fr_status redispatch_service(fr_context *ctx, fr_backend backend, const fr_op *op, const fr_value *in,
                             int count, fr_value *out);
fr_status infer_service(fr_context *ctx, const fr_op *op, const fr_value *in, int count, fr_value *out);
fr_status call_builtin(fr_context *ctx, const fr_named_call *call, const fr_value *in, fr_value *out);
void free_task_results(fr_context *ctx);

/* builtins.c. Fails the context and gives NULL if there is no such operator. */
const fr_op *find_builtin(fr_context *ctx, const char *name);

#endif
