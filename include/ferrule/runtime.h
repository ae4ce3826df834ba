/* The runtime, for programs that load and call operators. Link with -lferrule. */
#ifndef FERRULE_RUNTIME_H
#define FERRULE_RUNTIME_H

#include <ferrule/library.h>

FR_BEGIN_C

typedef struct fr_host fr_host;

/* Memory from malloc, and a pool of threads that serves one call at a time. */
FR_EXPORT const fr_host *fr_standalone_host(void);

/* Sets its number of threads if `count` is above 0, and gives the number. The default is OMP_NUM_THREADS, or
 * one for each core that the process may use. */
FR_EXPORT int fr_standalone_threads(int count);

/* What the process may use: its container's limits, or else INT_MAX cores and the machine's memory. */
typedef struct fr_limits {
    int64_t cores, bytes;
} fr_limits;

/* `root` goes before /proc and /sys, and is usually "". */
FR_EXPORT fr_limits fr_read_limits(const char *root);

/* Contexts. One belongs to one thread at a time, and owns the results of the calls made with it. */

FR_EXPORT fr_context *fr_context_new(const fr_host *host);
FR_EXPORT void fr_context_free(fr_context *ctx);

/* Frees every result, tensor and piece of scratch memory that the context owns, and forgets its error. */
FR_EXPORT void fr_context_clear(fr_context *ctx);

/* Why the latest function failed. */
FR_EXPORT const char *fr_error(const fr_context *ctx);

/* The same for a program to act on, since the words of a message may change. */
typedef enum fr_failure_kind {
    FR_FAILURE_OTHER = 0,
    FR_FAILURE_CLAUSE = 1,   /* the subject is the clause or `let`, as the manifest has it */
    FR_FAILURE_PATTERN = 2,  /* the subject is the name of the argument or result that does not fit */
    FR_FAILURE_HOST = 3,     /* the host holds the cause, such as an exception */
    FR_FAILURE_CONDITION = 4 /* a program was not made for these sizes or values */
} fr_failure_kind;

typedef struct fr_failure {
    fr_failure_kind kind;
    const char *subject; /* or NULL */
} fr_failure;

FR_EXPORT fr_failure fr_failure_of(const fr_context *ctx);

/* Libraries. One stays loaded for the life of the process, since a thread may be running its code. */

/* `path` is the folder of a built library or of a bundle, or the shared object in it. */
FR_EXPORT const fr_library *fr_library_open(fr_context *ctx, const char *path);

/* Finds "demo::scale_rows" or "demo::scale_rows.out", or returns NULL. */
FR_EXPORT const fr_op *fr_library_find(const fr_library *library, const char *name);

/* Destroys the state, of the library that has `op`, that has a destructor. A later call would make it again.
 */
FR_EXPORT void fr_retire_state(const fr_op *op);

/* A number for the int64 tensor that is a `handle` argument, or 0 if memory has run out. Freeing it destroys
 * its state, once no call has that. */
FR_EXPORT int64_t fr_handle_new(void);
FR_EXPORT void fr_handle_free(int64_t number);

/* Calls with boxed values. A library's generated `_calls.h` has typed forms of these three. */

/* The whole path: device check, guard, hooks, contract, allocation and kernel. */
FR_EXPORT fr_status fr_call(fr_context *ctx, const fr_op *op, const fr_value *in, int count, fr_value *out);

/* Runs the back end's kernel, else the composite one, under the contract but with no guard or hooks. */
FR_EXPORT fr_status fr_redispatch(fr_context *ctx, fr_backend backend, const fr_op *op, const fr_value *in,
                                  int count, fr_value *out);

/* Gives the dtypes, sizes and strides of the results. It reads no data and allocates none. */
FR_EXPORT fr_status fr_infer(fr_context *ctx, const fr_op *op, const fr_value *in, int count, fr_value *out);

/* Checks the contract alone, for a tracer: any size or integer may be FR_UNKNOWN, and data may be NULL. */
FR_EXPORT fr_status fr_check_shapes(fr_context *ctx, const fr_op *op, const fr_value *in, int count);

/* Makes every check that a call would make, for a host that is about to run the operator its own way. */
FR_EXPORT fr_status fr_check_call(fr_context *ctx, const fr_op *op, const fr_value *in, int count);

/* Checks shapes and the clauses on elements. Only the tensors that those read need data, on the CPU. */
FR_EXPORT fr_status fr_check_elements(fr_context *ctx, const fr_op *op, const fr_value *in, int count);

/* Fails, once, if a device has reported a bad element since the last look. Each call on a device looks. */
FR_EXPORT fr_status fr_check_reports(fr_context *ctx);

/* CPU tiers. The best one is used, up to the cap in the environment variable FERRULE_CPU_TIER. */

/* NULL for a number that is no tier. */
FR_EXPORT const char *fr_tier_name(fr_tier tier);
FR_EXPORT bool fr_tier_available(fr_tier tier);

/* The names of the tiers that this processor can run, slowest first, and then NULL. An experimental tier has
 * never run on hardware, and is used only if the cap names it. */
FR_EXPORT const char *fr_runnable_tier(int index, bool experimental);

/* These fail if FERRULE_CPU_TIER names no tier. The first gives the build that the tier in use runs. */
FR_EXPORT fr_status fr_current_tier(fr_context *ctx, fr_tier *tier);
FR_EXPORT fr_status fr_current_tier_name(fr_context *ctx, const char **name);

/* Replaces the cap for every later call in the process. */
FR_EXPORT fr_status fr_cap_tier(fr_context *ctx, const char *name);

FR_END_C

#endif
