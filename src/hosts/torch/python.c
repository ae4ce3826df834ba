/* Calls into Python. A ctypes callback loses any exception that it does not catch, and Ctrl-C arrives before
 * its first line. So the calls are made here, and an exception is held until the operator's caller asks. */
#include "../common/cpython.h"
#include "bridge.h"

#include <ferrule/hooks.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static _Thread_local void *held[3];
_Thread_local bool failed_in_python;
static void *allocation_observer;

static void count_reference(void (*change)(void *), void *object) {
    const int state = python.PyGILState_Ensure();
    change(object);
    python.PyGILState_Release(state);
}

static void hold_exception(void) {
    void *old[3];
    memcpy(old, held, sizeof old);
    python.PyErr_Fetch(&held[0], &held[1], &held[2]);
    for (int i = 0; i < 3; i++) python.Py_DecRef(old[i]);
}

/* A call that has failed already keeps its own cause, and Ctrl-C is delivered again. */
static void drop_exception(void) {
    if (python.PyErr_ExceptionMatches(*python.PyExc_KeyboardInterrupt)) python.PyErr_SetInterrupt();
    python.PyErr_Clear();
}

static fr_status call(fr_context *ctx, void *callable, const void *address, int64_t number, bool too_late) {
    const int state = python.PyGILState_Ensure();
    void *result = python.PyObject_CallFunction(callable, "LLL", (long long)(intptr_t)ctx,
                                                (long long)(intptr_t)address, (long long)number);
    if (!result) (too_late ? drop_exception : hold_exception)();
    python.Py_DecRef(result);
    python.PyGILState_Release(state);
    if (result || too_late) return FR_OK;
    if (!*fr_error(ctx)) fr_fail(ctx, "was interrupted");
    return fr_classify(ctx, FR_FAILURE_HOST, NULL);
}

fr_status python_check_signals(fr_context *ctx) {
    if (syscall(SYS_gettid) != getpid()) return FR_OK; /* Python handles them on the main thread alone */
    const int state = python.PyGILState_Ensure();
    const bool raised = python.PyErr_CheckSignals() != 0;
    if (raised) hold_exception();
    python.PyGILState_Release(state);
    if (!raised) return FR_OK;
    fr_fail(ctx, "a program was interrupted");
    return fr_classify(ctx, FR_FAILURE_HOST, NULL);
}

/* A Python hook takes each handle for PyTorch's. A host that is made from ours keeps this function. */
static bool is_pytorchs(const fr_context *ctx) {
    const fr_host *host = fr_host_of(ctx);
    return host->size > offsetof(fr_host, check_interrupt) && host->check_interrupt == python_check_signals;
}

static fr_status before(fr_context *ctx, const fr_event *event, void *callable) {
    return is_pytorchs(ctx) ? call(ctx, callable, event, 0, false) : FR_OK;
}

static fr_status after(fr_context *ctx, const fr_event *event, void *callable) {
    return is_pytorchs(ctx) ? call(ctx, callable, event, 1, event->error != NULL) : FR_OK;
}

static void release(void *callable) { count_reference(python.Py_DecRef, callable); }

int64_t fr_python_add_hook(void *callable, bool has_before, bool has_after) {
    count_reference(python.Py_IncRef, callable);
    const int64_t id =
        fr_add_hook(&(fr_hook){has_before ? before : NULL, has_after ? after : NULL, release, callable});
    if (!id) release(callable);
    return id;
}

static fr_status run_body(fr_context *ctx, void *callable) { return call(ctx, callable, NULL, 0, false); }

fr_status fr_python_run_hooked(fr_context *ctx, const fr_op *op, const fr_value *in, const fr_value *out,
                               void *body) {
    const fr_status status = fr_run_hooked(ctx, op, in, out, run_body, body);
    failed_in_python = status != FR_OK && fr_failure_of(ctx).kind == FR_FAILURE_HOST;
    return status;
}

void fr_python_observe_allocations(void *callable) {
    count_reference(python.Py_IncRef, callable);
    allocation_observer = callable;
}

void python_observe_allocation(fr_context *ctx, fr_device device, int64_t bytes) {
    if (allocation_observer) call(ctx, allocation_observer, &device, bytes, false);
}

void fr_python_raise_cause(void) {
    if (!failed_in_python) return;
    failed_in_python = false;
    python.PyErr_Restore(held[0], held[1], held[2]);
    memset(held, 0, sizeof held);
}
