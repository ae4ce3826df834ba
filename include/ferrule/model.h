/* Runs a model that `ferrule export` wrote. Link with -lferrule, and with -lferrule_ops for the built-in
 * operators. A function that fails gives NULL or FR_ERROR, and fr_error(ctx) says why. */
#ifndef FERRULE_MODEL_H
#define FERRULE_MODEL_H

#include <ferrule/runtime.h>

FR_BEGIN_C

/* Its programs and its mapped weights. Threads may share one. */
typedef struct fr_model fr_model;

enum {
    FR_TRUST_LIBRARIES = 1 /* load and run the native code in the folder, for operators that are not given */
};

/* `libraries` ends with NULL, as in (const fr_library *[]){ferrule_library(), NULL}. */
FR_EXPORT fr_model *fr_model_open(fr_context *ctx, const char *folder, const fr_library *const *libraries,
                                  unsigned flags);

/* After its sessions have been freed. */
FR_EXPORT void fr_model_close(fr_model *model);

/* The state of some sequences, such as a KV cache. One belongs to one thread at a time. */
typedef struct fr_session fr_session;

FR_EXPORT fr_session *fr_session_new(fr_context *ctx, const fr_model *model);
FR_EXPORT void fr_session_free(fr_session *session);

/* With no strides, a tensor is contiguous. */
typedef struct fr_named_tensor {
    const char *name;
    fr_tensor tensor;
} fr_named_tensor;

/* They are contiguous, and last until the context is cleared. */
typedef struct fr_results {
    const fr_named_tensor *data;
    int64_t size;
    const char *form; /* JSON: how the module nested them, with {"tensor": i} for each */
} fr_results;

/* Calls one of the model's functions, such as "forward" or "step". Its changes to the state are committed
 * only if it succeeds. A call outside what was exported fails with FR_FAILURE_CONDITION. */
FR_EXPORT fr_status fr_session_run(fr_context *ctx, fr_session *session, const char *function,
                                   const fr_named_tensor *arguments, int64_t count, fr_results *results);

/* How many positions the calls so far have appended. */
FR_EXPORT int64_t fr_session_length(const fr_session *session);

/* Returns to an earlier length. A value that calls replace, as a recurrent layer's, can only return to what
 * it was before the latest of them, or to length 0. */
FR_EXPORT fr_status fr_session_roll_back(fr_context *ctx, fr_session *session, int64_t length);

FR_END_C

#endif
