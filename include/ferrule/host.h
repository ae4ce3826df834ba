/* What a framework supplies to run operators: threads, memory and devices. */
#ifndef FERRULE_HOST_H
#define FERRULE_HOST_H

#include <ferrule/runtime.h>

FR_BEGIN_C

/* A function that returns a status reports its failure with fr_fail. */
struct fr_host {
    size_t size; /* sizeof(fr_host). Fields past it count as NULL, so that the struct can grow */

    int (*threads)(void);
    /* Calls run(data, worker) once for each worker in [0, workers), and returns when all have. */
    void (*parallel)(int workers, void (*run)(void *data, int worker), void *data);
    /* Sets `data` and `handle` of a tensor whose other fields are filled in. It spans `bytes`. */
    fr_status (*allocate)(fr_context *ctx, fr_tensor *tensor, int64_t bytes);
    void (*release)(void *handle);

    /* The rest may be NULL. */

    /* Copies, converts and broadcasts. The runtime does this itself for tensors on the CPU. */
    fr_status (*copy)(fr_context *ctx, const fr_tensor *to, const fr_tensor *from);
    /* Makes the tensor contiguous with the given sizes, and updates its fields. */
    fr_status (*resize)(fr_context *ctx, fr_tensor *tensor, fr_ints sizes);
    /* Identifies the memory that resizing the tensor might move, or gives NULL. */
    const void *(*storage)(const fr_tensor *tensor);
    /* Announces a write to an argument, once every check has passed. */
    fr_status (*will_write)(fr_context *ctx, const char *name, const fr_tensor *tensor);
    /* Makes ctx->device current, and sets ctx->stream and ctx->stream_id. Never called for the CPU. */
    fr_status (*enter_device)(fr_context *ctx, void **guard);
    void (*leave_device)(void *guard);

    bool allocates_scratch; /* scratch memory comes from `allocate` too, for a host that watches it */

    /* Whether ctx->stream is being captured into a graph, so that nothing may wait for it. */
    bool (*capturing)(fr_context *ctx);

    /* Fails if the user has asked to stop, as with Ctrl-C. A program calls it now and then between steps. */
    fr_status (*check_interrupt)(fr_context *ctx);

    bool ignores_grain; /* a kernel's loops are split however short, for a host that tests them */
};

/* Room for a context on the stack. Call fr_context_clear before it goes out of scope. */
typedef struct fr_context_storage {
    __attribute__((aligned(64))) unsigned char bytes[4096];
} fr_context_storage;

FR_EXPORT fr_context *fr_context_init(fr_context_storage *storage, const fr_host *host);

/* Has the context release `handle` when it is cleared. On failure the handle is released at once. */
FR_EXPORT fr_status fr_context_own(fr_context *ctx, void *handle);

/* Says what kind of failure fr_fail has just reported. Gives FR_ERROR. */
FR_EXPORT fr_status fr_classify(fr_context *ctx, fr_failure_kind kind, const char *subject);

/* The host of a call, for a hook that looks at its tensors' handles. */
FR_EXPORT const fr_host *fr_host_of(const fr_context *ctx);

/* fr_call, for a host that has allocated the results. `places` has one tensor for each result, or for each
 * item of a list. A result is computed in its place if that has its dtype, sizes and strides. */
FR_EXPORT fr_status fr_call_into(fr_context *ctx, const fr_op *op, const fr_value *in, int count,
                                 fr_tensors places, fr_value *out);

/* fr_infer, for a tracer. An integer may be FR_UNKNOWN, and a result whose sizes need it is then absent.
 * `names` gets the values of op->names. */
FR_EXPORT fr_status fr_trace(fr_context *ctx, const fr_op *op, const fr_value *in, int count, fr_value *out,
                             fr_value *names);

/* Whether two tensors have a byte in common. With NULL for `b`, whether two elements of `a` do. */
FR_EXPORT bool fr_shares_memory(const fr_tensor *a, const fr_tensor *b);

FR_END_C

#endif
