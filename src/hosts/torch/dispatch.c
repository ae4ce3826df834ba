/* Registration with PyTorch's dispatcher, and the kernel that every slot runs. */
#include "../common/cpython.h"
#include "bridge.h"

#include <stdatomic.h>
#include <stdio.h>

static const fr_op *_Atomic slots[SLOT_COUNT];
static atomic_int slots_taken;

const fr_host *host_in_use = &torch_host;
static host_wrapper wrap_host;
static op_caller call_op = fr_call;

void fr_torch_intercept(host_wrapper wrap, op_caller caller) {
    wrap_host = wrap;
    call_op = caller ? caller : fr_call;
}

static fr_status box_results(fr_context *ctx, const fr_op *op, const fr_value *out, boxed *stack) {
    for (int i = 0; i < op->result_count; i++) {
        if (box(&(site){ctx, op, &op->results[i]}, op->results[i].type, &out[i], &stack[i]) == FR_OK)
            continue;
        while (i-- > 0) discard(op->results[i].type, stack[i]);
        return FR_ERROR;
    }
    return FR_OK;
}

static fr_status call(fr_context *ctx, const fr_op *op, op_caller caller, boxed *stack) {
    fr_value in[FR_MAX_PARAMS], out[FR_MAX_PARAMS];
    for (int i = 0; i < op->argument_count; i++) {
        if (unbox(&(site){ctx, op, &op->arguments[i]}, op->arguments[i].type, stack[i], &in[i]) == FR_OK)
            continue;
        while (++i < op->argument_count) discard(op->arguments[i].type, stack[i]);
        return FR_ERROR;
    }
    FR_TRY(caller(ctx, op, in, op->argument_count, out));
    return box_results(ctx, op, out, stack);
}

void run_boxed(boxed *stack, const fr_host *host, const fr_op *op, op_caller caller) {
    fr_context_storage storage;
    fr_context *ctx = fr_context_init(&storage, host);
    if (call(ctx, op, caller, stack) == FR_OK) {
        fr_context_clear(ctx);
        return;
    }
    /* Raising unwinds through this frame, so everything is freed first and the message is on the stack. */
    failed_in_python = fr_failure_of(ctx).kind == FR_FAILURE_HOST;
    char message[1024];
    (void)snprintf(message, sizeof message, "%s", fr_error(ctx));
    fr_context_clear(ctx);
    shim.aoti_torch_check(false, "ferrule", "ferrule", 0, message);
}

void run_slot(boxed *stack, int slot) {
    run_boxed(stack, wrap_host ? wrap_host(host_in_use) : host_in_use,
              atomic_load_explicit(&slots[slot], memory_order_acquire), call_op);
}

const fr_host *fr_torch_host(void) { return &torch_host; }

fr_status fr_torch_attach(fr_context *ctx, const fr_library *library) {
    if (library) FR_TRY(check_hostable(ctx, library));
    return shim.dtypes[FR_FLOAT32] ? FR_OK : shim_load(ctx);
}

fr_status fr_torch_start(fr_context *ctx) {
    return fr_torch_attach(ctx, NULL) == FR_OK ? python_load(ctx) : FR_ERROR;
}
int fr_torch_free_slots(void) { return (int)fr_max(SLOT_COUNT - atomic_load(&slots_taken), 0); }

int fr_torch_take_slot(void) {
    const int slot = atomic_fetch_add(&slots_taken, 1);
    return slot < SLOT_COUNT ? slot : -1;
}

void fr_torch_set_slot(int slot, const fr_op *op) {
    atomic_store_explicit(&slots[slot], op, memory_order_release);
}

static void *register_kernel(fr_context *ctx, boxed_kernel kernel, const char *ns, const char *name,
                             const char *key) {
    void *library = NULL;
    if (shim.aoti_torch_library_init_impl(ns, key, "ferrule", 0, &library) == 0 &&
        shim.torch_library_impl(library, name, kernel, TORCH_ABI) == 0)
        return library;
    fr_fail(ctx, "cannot register %s::%s for %s: %s", ns, name, key, shim_error());
    if (library) shim.aoti_torch_delete_library_object(library);
    return NULL;
}

void *fr_torch_register(fr_context *ctx, int slot, const char *ns, const char *name, const char *key) {
    return register_kernel(ctx, trampoline_for(slot), ns, name, key);
}

void fr_torch_unregister(void *registration) { shim.aoti_torch_delete_library_object(registration); }

static void borrow(boxed *stack, uint64_t arguments, uint64_t results) {
    (void)arguments, (void)results;
    void *handle = wrap_tensor(unbox_pointer(stack[0]));
    shim.aoti_torch_check(handle != NULL, "ferrule", "ferrule", 0, "cannot show this tensor to Python");
    stack[0] = box_pointer(handle);
}

/* The argument's handle is already in the slot from which the integer result is read. */
static void lend(boxed *stack, uint64_t arguments,
                 uint64_t results) { /* NOLINT(readability-non-const-parameter) */
    (void)stack, (void)arguments, (void)results;
}

fr_status fr_torch_register_handle_ops(fr_context *ctx, const char *ns) {
    const char *key = "CompositeExplicitAutograd";
    return register_kernel(ctx, borrow, ns, "borrow", key) && register_kernel(ctx, lend, ns, "lend", key) &&
                   register_kernel(ctx, run_program, ns, "run", key)
               ? FR_OK
               : FR_ERROR;
}

fr_status fr_torch_adopt(fr_context *ctx, const char *subject, void *handle, fr_tensor *t) {
    FR_TRY(fr_context_own(ctx, handle));
    const char *problem = read_tensor(handle, false, t);
    return problem ? fr_fail(ctx, "%s %s", subject, problem) : FR_OK;
}
