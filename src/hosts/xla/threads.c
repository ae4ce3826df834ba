/* Loops on XLA's pool, which can start a task but not wait for one. The caller may itself be of that pool, so
 * it waits only for parts that have been claimed, and a late task finds none left. */
#include "../../runtime/parts.h"
#include "ffi.h"

#include <fenv.h>
#include <stdlib.h>

typedef struct loop {
    void (*run)(void *data, int worker);
    void *data;
    int count;
    atomic_int claimed, finished, holders;
} loop;

static _Thread_local const xla_frame *current; /* NULL within a loop */
static _Thread_local fenv_t callers_environment;

static bool failed(const xla_frame *frame, void *error) {
    if (error) frame->api->Error_Destroy(&(xla_old_error){sizeof(xla_old_error), NULL, error});
    return error != NULL;
}

static int threads(void) {
    int64_t count = 1;
    if (!current) return 1;
    xla_thread_count question = {sizeof question, NULL, current->ctx, &count};
    return failed(current, current->api->ThreadPool_NumThreads(&question)) ? 1 : (int)count;
}

/* XLA's threads flush subnormal numbers to zero, which no kernel was written or checked for. */
static void keep_subnormals(fenv_t *before) {
    (void)fegetenv(before);
    (void)fesetenv(FE_DFL_ENV);
}

static void do_parts(loop *l) {
    for (int part; (part = atomic_fetch_add(&l->claimed, 1)) < l->count; atomic_fetch_add(&l->finished, 1))
        l->run(l->data, part);
}

static void let_go(loop *l) {
    if (atomic_fetch_sub(&l->holders, 1) == 1) free(l);
}

static void help(void *l) {
    fenv_t before;
    keep_subnormals(&before);
    do_parts(l);
    (void)fesetenv(&before);
    let_go(l);
}

static void parallel(int workers, void (*run)(void *data, int worker), void *data) {
    const xla_frame *frame = current;
    loop *l = frame ? malloc(sizeof *l) : NULL;
    if (!l) {
        for (int worker = 0; worker < workers; worker++) run(data, worker);
        return;
    }
    *l = (loop){run, data, workers, 1, 1, workers};
    current = NULL;
    for (int i = 1; i < workers; i++)
        if (failed(frame,
                   frame->api->ThreadPool_Schedule(&(xla_task){sizeof(xla_task), NULL, frame->ctx, help, l})))
            atomic_fetch_sub(&l->holders, 1);
    run(data, 0);
    do_parts(l);
    for (unsigned turns = 0; atomic_load(&l->finished) < workers;) wait_a_little(&turns);
    current = frame;
    let_go(l);
}

fr_host enter_frame(const xla_frame *frame) {
    current = frame;
    keep_subnormals(&callers_environment);
    fr_host host = *fr_standalone_host();
    host.threads = threads, host.parallel = parallel;
    return host;
}

void leave_frame(void) {
    current = NULL;
    (void)fesetenv(&callers_environment);
}
