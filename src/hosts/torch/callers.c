/* For `ferrule check`: two threads in one kernel at once, which shows what it keeps in static memory. */
#define _GNU_SOURCE
#include "checker.h"

#include <stdatomic.h>
#include <stddef.h>
#include <string.h>
#include <time.h>

enum { MOST_WAITS = 20000, WAIT_NANOSECONDS = 50000, GAVE_UP = 1 << 20 };

typedef struct call {
    fr_kernel kernel;
    fr_context *ctx;
    const void *args;
    fr_status status;
} call;

static atomic_int arrived;
static _Atomic fr_kernel own_kernel;

static void run_call(void *data, int worker) {
    (void)worker;
    call *c = data;
    c->status = c->kernel(c->ctx, c->args);
}

/* The other call may have been refused, or be waiting for a lock that this one holds. */
static bool is_joined(void) {
    for (int wait = 0; wait < MOST_WAITS && atomic_load(&arrived) == 1; wait++)
        nanosleep(&(struct timespec){.tv_nsec = WAIT_NANOSECONDS}, NULL);
    return !atomic_compare_exchange_strong(&arrived, &(int){1}, GAVE_UP);
}

static fr_status paired_kernel(fr_context *ctx, const void *args) {
    call c = {atomic_load(&own_kernel), ctx, args, FR_OK};
    const int worker = atomic_fetch_add(&arrived, 1);
    if (worker == 1 || (worker == 0 && is_joined()))
        run_as_one_of_two(worker, run_call, &c);
    else
        run_call(&c, 0);
    return c.status;
}

static fr_status paired_call(fr_context *ctx, const fr_op *op, const fr_value *in, int count, fr_value *out) {
    const fr_backend backend = op->kernels[FR_BACKEND_CPU] ? FR_BACKEND_CPU : FR_BACKEND_COMPOSITE;
    fr_op copy = {0};
    memcpy(&copy, op,
           op->abi_version < 2   ? offsetof(fr_op, catcher)
           : op->abi_version < 3 ? offsetof(fr_op, plan)
                                 : sizeof copy);
    fr_kernel first = NULL;
    atomic_compare_exchange_strong(&own_kernel, &first, op->kernels[backend]);
    /* Not for another operator that the kernel calls. */
    if (op->kernels[backend] && op->kernels[backend] == atomic_load(&own_kernel))
        copy.kernels[backend] = paired_kernel;
    return fr_call(ctx, &copy, in, count, out);
}

static fr_host alone;

static int one_thread(void) { return 1; }

static const fr_host *with_one_thread(const fr_host *host) {
    (void)host;
    return &alone;
}

void fr_torch_pair_callers(bool is_on) {
    alone = torch_host;
    alone.threads = one_thread;
    atomic_store(&arrived, 0);
    atomic_store(&own_kernel, NULL);
    prepare_lockstep();
    fr_torch_intercept(is_on ? with_one_thread : NULL, is_on ? paired_call : NULL);
}
