/* What a kernel may ask of its context. A library links nothing: every service arrives through `ctx`. */
#ifndef FERRULE_KERNEL_H
#define FERRULE_KERNEL_H

#include <ferrule/tensor.h>
#include <ferrule/tier.h>
#include <stdarg.h>

FR_BEGIN_C

typedef enum fr_status { FR_OK = 0, FR_ERROR = 1 } fr_status;

#define FR_TRY(call)                                                                                         \
    do {                                                                                                     \
        if ((call) != FR_OK) return FR_ERROR;                                                                \
    } while (0)

/* Which kernel a call runs. The numbers are part of the ABI. */
typedef enum fr_backend {
    FR_BACKEND_CPU = 0,
    FR_BACKEND_CUDA = 1,
    FR_BACKEND_PRIVATE_USE1 = 2,
    FR_BACKEND_COMPOSITE = 3, /* serves every device that has no kernel of its own */
    FR_BACKEND_END
} fr_backend;

typedef struct fr_context fr_context;
typedef struct fr_op fr_op;

/* Does items [begin, end). `worker` is below fr_threads(ctx), and no two tasks hold it at once. */
typedef void (*fr_task)(void *data, int64_t begin, int64_t end, int worker);

/* What a job is to do, and with what. */
typedef struct fr_work {
    fr_context *ctx; /* for fr_fail */
    const void *args;
    int64_t begin, end;
    int worker;
    void *scratch; /* this worker's own, aligned to 64 and uninitialised */
    void *partial; /* of a reduction: this job's own, which starts as a copy of the total */
} fr_work;

typedef fr_status (*fr_job)(const fr_work *work);
typedef void (*fr_combine)(void *total, const void *partial, int64_t bytes);

typedef struct fr_loop {
    const void *args;
    int64_t count, grain, scratch_bytes;
    fr_job job;
    void *total;
    int64_t total_bytes;
    fr_combine combine;
} fr_loop;

/* Something that outlives a call, such as a cuBLAS handle. Define one as a static constant. */
typedef struct fr_state {
    int64_t size;
    /* Sets up `size` zeroed bytes, with the device current. After a failure the next call tries again. */
    fr_status (*init)(fr_context *ctx, void *memory);
    bool exclusive; /* a call has it to itself, and calls that run at once get one each */
    /* May be NULL. Runs once no call uses the memory, after the library is replaced or as the process exits.
     */
    void (*destroy)(void *memory);
} fr_state;

/* Where a device reports an element that breaks a clause, after its call has returned. See cuda.cuh. */
enum { FR_REPORT_EMPTY = 0, FR_REPORT_CLAIMED = 1, FR_REPORT_FILED = 2 };
typedef struct fr_report {
    int32_t progress;
    int32_t watched; /* this and `next` belong to the runtime */
    struct fr_report *next;
    const char *label, *clause;
    int64_t element, value;
} fr_report;

/* A call of a built-in operator, as <ferrule/builtins.h> makes it. */
typedef enum fr_route { FR_ROUTE_CALL = 0, FR_ROUTE_REDISPATCH = 1, FR_ROUTE_INFER = 2 } fr_route;
typedef struct fr_named_call {
    const char *name; /* "built-in ferrule::matmul". By its first word, a bundle knows that it needs them */
    fr_route route;
    fr_backend backend;
    int argument_count, result_count;
} fr_named_call;

/* Use the functions below, not this table. It only ever grows at its end. */
typedef struct fr_services {
    const struct fr_contract_services *contract;
    fr_status (*fail)(fr_context *ctx, const char *format, va_list values);
    int (*threads)(fr_context *ctx);
    void (*parallel_for)(fr_context *ctx, int64_t count, int64_t grain, fr_task task, void *data);
    void (*parallel_queue)(fr_context *ctx, int64_t count, int workers, fr_task task, void *data);
    void *(*scratch)(fr_context *ctx, int64_t count, int64_t size);
    const fr_tensor *(*allocate)(fr_context *ctx, fr_dtype dtype, fr_ints sizes);
    fr_status (*copy)(fr_context *ctx, const fr_tensor *to, const fr_tensor *from);
    fr_status (*resize)(fr_context *ctx, const fr_tensor *out, fr_ints sizes);
    fr_value *(*result)(fr_context *ctx, int index);
    fr_status (*call)(fr_context *ctx, const fr_op *op, const fr_value *in, int count, fr_value *out);
    fr_status (*redispatch)(fr_context *ctx, fr_backend backend, const fr_op *op, const fr_value *in,
                            int count, fr_value *out);
    fr_status (*infer)(fr_context *ctx, const fr_op *op, const fr_value *in, int count, fr_value *out);
    /* Since version 2. */
    void *(*device_state)(fr_context *ctx, const fr_state *state);
    const char *(*watch)(fr_context *ctx, fr_report *report); /* gives the operator's label */
    fr_processor (*processor)(fr_context *ctx);
    fr_status (*loop)(fr_context *ctx, const fr_loop *loop);
    /* Since version 3. */
    fr_status (*call_builtin)(fr_context *ctx, const fr_named_call *call, const fr_value *in, fr_value *out);
    void (*free_task_results)(fr_context *ctx);
    void *(*handle_state)(fr_context *ctx, const fr_tensor *handle, const fr_state *state);
} fr_services;

struct fr_context {
    const fr_services *services;
    void *stream;      /* the device's current stream, such as a cudaStream_t, or NULL if the host has none */
    int64_t stream_id; /* the host's number for that stream */
    fr_device device;  /* where results are allocated */
    fr_tier tier;
    uint8_t fault; /* these two belong to generated code */
    bool tracing;
    uint8_t padding[2];
};

/* Fails the call with a message, to which the operator's name is prefixed. A parallel task may call it;
 * the first message wins, and the call fails whatever the kernel then returns. */
FR_PRINTF(2, 3) static inline fr_status fr_fail(fr_context *ctx, const char *format, ...) {
    va_list values;
    va_start(values, format);
    ctx->services->fail(ctx, format, values);
    va_end(values);
    return FR_ERROR;
}

static inline int fr_threads(fr_context *ctx) { return ctx->services->threads(ctx); }

static inline fr_processor fr_this_processor(fr_context *ctx) { return ctx->services->processor(ctx); }

/* Equals task(data, 0, count, 0), cut into one range for each of the host's threads. `grain` is the fewest
 * items that are worth a thread, so a small count stays on this one. The result must not depend on it. */
static inline void fr_parallel_for(fr_context *ctx, int64_t count, int64_t grain, fr_task task, void *data) {
    ctx->services->parallel_for(ctx, count, grain, task, data);
}

/* For items of unequal cost: up to `workers` threads each take the next item until none is left. */
static inline void fr_parallel_queue(fr_context *ctx, int64_t count, int workers, fr_task task, void *data) {
    ctx->services->parallel_queue(ctx, count, workers, task, data);
}

/* fr_parallel_for, for a job that gets `args`, the context and `scratch_bytes` of its own, and may fail. */
static inline fr_status fr_parallel(fr_context *ctx, const void *args, int64_t count, int64_t grain,
                                    int64_t scratch_bytes, fr_job job) {
    const fr_loop loop = {args, count, grain, scratch_bytes, job, NULL, 0, NULL};
    return ctx->services->loop(ctx, &loop);
}

/* The same, with each job's `partial` combined into `total`, which starts as the identity. The cuts and the
 * order depend only on `count` and `grain`, so the result has the same bits whatever the threads. */
static inline fr_status fr_parallel_reduce(fr_context *ctx, const void *args, int64_t count, int64_t grain,
                                           int64_t scratch_bytes, fr_job job, void *total,
                                           int64_t total_bytes, fr_combine combine) {
    const fr_loop loop = {args, count, grain, scratch_bytes, job, total, total_bytes, combine};
    return ctx->services->loop(ctx, &loop);
}

static inline void fr_add_doubles(void *total, const void *partial, int64_t bytes) {
    for (size_t i = 0; i < (size_t)bytes / sizeof(double); i++)
        ((double *)total)[i] += ((const double *)partial)[i];
}

/* The commonest reduction: each job adds to `width` doubles that start at zero, and `sums` gets their totals.
 */
static inline fr_status fr_parallel_sum(fr_context *ctx, const void *args, int64_t count, int64_t grain,
                                        int64_t scratch_bytes, fr_job job, double *sums, int64_t width) {
    for (int64_t i = 0; i < width; i++) sums[i] = 0;
    return fr_parallel_reduce(ctx, args, count, grain, scratch_bytes, job, sums, width * 8, fr_add_doubles);
}

/* A task or job may call operators. They run on its thread, and their results last until it returns or calls
 * this. Anywhere else, this does nothing. */
static inline void fr_free_task_results(fr_context *ctx) { ctx->services->free_task_results(ctx); }

/* The remaining functions are for the kernel's own thread. Those that return a pointer return NULL once
 * they have failed the call, and the kernel should then return FR_ERROR. */

/* Uninitialised CPU memory for `count` items of `size` bytes, aligned to 64. It lasts for the call. */
static inline void *fr_scratch(fr_context *ctx, int64_t count, int64_t size) {
    return ctx->services->scratch(ctx, count, size);
}

/* An uninitialised contiguous tensor on the call's device. It lasts for the call, unless it is returned. */
static inline const fr_tensor *fr_allocate(fr_context *ctx, fr_dtype dtype, fr_ints sizes) {
    return ctx->services->allocate(ctx, dtype, sizes);
}

/* fr_scratch on the call's device. Work that the call has put on ctx->stream may use it until it is done. */
static inline void *fr_device_scratch(fr_context *ctx, int64_t count, int64_t size) {
    const fr_tensor *memory = fr_allocate(ctx, FR_UINT8, FR_INTS(count, size));
    return memory ? memory->data : NULL;
}

/* The call's device's own instance of `state`, made on first use. The CPU is one device. */
static inline void *fr_device_state(fr_context *ctx, const fr_state *state) {
    return ctx->services->device_state(ctx, state);
}

/* The instance of `state` behind an argument whose pattern is `handle`: made on first use, this call's alone,
 * and destroyed with the handle. Not for a parallel task. */
static inline void *fr_handle_state(fr_context *ctx, const fr_tensor *handle, const fr_state *state) {
    return ctx->services->handle_state(ctx, handle, state);
}

/* Copies between tensors of equal sizes that do not overlap, converting the dtype. */
static inline fr_status fr_copy(fr_context *ctx, const fr_tensor *to, const fr_tensor *from) {
    return ctx->services->copy(ctx, to, from);
}

/* Gives a written argument, as in fr_resize(ctx, &a->out, sizes), new sizes and undefined contents. */
static inline fr_status fr_resize(fr_context *ctx, const fr_tensor *out, fr_ints sizes) {
    return ctx->services->resize(ctx, out, sizes);
}

/* The slot of a result that the contract does not describe: fr_result(ctx, 0)->integer = 3. A string or
 * list put there must outlive the kernel, as scratch memory does. */
static inline fr_value *fr_result(fr_context *ctx, int index) { return ctx->services->result(ctx, index); }

/* Allocates result `index` of an operator whose contract does not describe it. */
static inline const fr_tensor *fr_allocate_result(fr_context *ctx, int index, fr_dtype dtype, fr_ints sizes) {
    const fr_tensor *tensor = fr_allocate(ctx, dtype, sizes);
    if (tensor) fr_result(ctx, index)->tensor = *tensor;
    return tensor;
}

FR_END_C

#endif
