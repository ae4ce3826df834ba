/* Hooks run before and after every operator call in the process. Link with -lferrule. */
#ifndef FERRULE_HOOKS_H
#define FERRULE_HOOKS_H

#include <ferrule/runtime.h>

FR_BEGIN_C

/* Valid during the hook only. Names and types are in op->arguments and op->results. */
typedef struct fr_event {
    const fr_op *op;
    const fr_value *arguments;
    const fr_value *results; /* NULL before the call, and after one that failed */
    const char *error;       /* after a call that failed, its message; otherwise NULL */
    int64_t *note;           /* this hook's own word for this call, 0 at first */
} fr_event;

/* Returning fr_fail(ctx, ...) fails the call. Operators that a hook calls run no hooks. */
typedef fr_status (*fr_hook_function)(fr_context *ctx, const fr_event *event, void *data);

/* `before` functions run in the order they were added and `after` functions in reverse. A hook whose turn
 * came before the call is always told how it ended. Each function may be NULL, and may run on any thread. */
typedef struct fr_hook {
    fr_hook_function before;
    fr_hook_function after;
    void (*release)(void *data); /* runs once the hook is removed and the last call that saw it has ended */
    void *data;
} fr_hook;

#define FR_MAX_HOOKS 64

/* Gives a number for fr_remove_hook, or 0 if FR_MAX_HOOKS are in place or memory has run out. */
FR_EXPORT int64_t fr_add_hook(const fr_hook *hook);
FR_EXPORT void fr_remove_hook(int64_t id);
FR_EXPORT bool fr_has_hooks(void);
/* While muted, this thread's calls run no hook. Returns the setting before. */
FR_EXPORT bool fr_mute_hooks(bool muted);

/* fr_fail for a hook in a language that cannot call an inline or variadic function. */
FR_EXPORT fr_status fr_hook_fail(fr_context *ctx, const char *message);

/* Runs `body` between the hooks, for a host that runs an operator its own way. `body` fills in `out`. */
FR_EXPORT fr_status fr_run_hooked(fr_context *ctx, const fr_op *op, const fr_value *in, const fr_value *out,
                                  fr_status (*body)(fr_context *ctx, void *data), void *data);

/* Fails the first call that leaves a NaN or infinity in a result or written tensor, or, with `inputs`, that
 * is given one to read. Float8 tensors are not examined. */
FR_EXPORT int64_t fr_detect_nonfinite(bool inputs);

/* Counts calls and time for each operator and set of argument shapes. */
typedef struct fr_profile fr_profile;

typedef struct fr_profile_row {
    const char *op; /* both strings last as long as the profile */
    const char *shapes;
    int64_t calls;
    int64_t failures;
    int64_t nanoseconds;
} fr_profile_row;

/* NULL if no hook could be added. */
FR_EXPORT fr_profile *fr_profile_start(void);
FR_EXPORT void fr_profile_stop(fr_profile *profile);
/* Copies out row `index`, or returns false past the last. */
FR_EXPORT bool fr_profile_row_at(fr_profile *profile, int64_t index, fr_profile_row *row);
FR_EXPORT void fr_profile_free(fr_profile *profile);

FR_END_C

#endif
