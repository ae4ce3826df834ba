/* The runtime's side of a context: its memory, the tensors it owns and its error. */
#ifndef FERRULE_RUNTIME_CONTEXT_H
#define FERRULE_RUNTIME_CONTEXT_H

#include <ferrule/glue.h>
#include <ferrule/host.h>
#include <stdatomic.h>

enum { MESSAGE_SIZE = 1024 };

typedef struct block block;

typedef struct arena {
    char *next, *end;
    block *blocks;
    bool lasts; /* beyond a call, so its blocks are small and its own */
} arena;

typedef struct owned {
    struct owned *next;
    fr_tensor tensor;
} owned;

typedef struct context {
    fr_context base;
    const fr_host *host;
    struct frame *frame; /* the call in progress, or NULL for a context that a program made */
    const char *label;   /* prefixed to messages */
    arena arena;
    owned *tensors;
    struct loan *borrowed; /* state that is exclusive, or has a destructor */
    struct handle *held;
    atomic_bool failed;
    fr_failure failure;
    char message[MESSAGE_SIZE];
    _Alignas(64) char first_block[2816];
} context;

static inline context *context_of(fr_context *ctx) { return (context *)ctx; }

#define HOST_HAS(host, field) ((host)->size > offsetof(fr_host, field) && (host)->field)

void context_start(context *self, const fr_host *host);

/* Fails `to` with the message of `from`, in a way that its owner may recover from. */
fr_status pass_error(context *to, const context *from);

/* Allocates a tensor whose dtype, sizes, strides and device are set, and owns it. */
fr_status allocate_tensor(context *self, fr_tensor *tensor);

/* Allocates a dense tensor on `device`, with its own copy of `sizes`. */
fr_status allocate_dense(context *self, fr_tensor *tensor, fr_dtype dtype, fr_ints sizes, fr_layout layout,
                         fr_device device);

/* arena.c. These return NULL, with no message, when memory has run out. */
void *arena_take(arena *memory, size_t bytes, size_t alignment);
void arena_release(arena *memory);

/* Memory for bookkeeping, aligned to 8. Fails the context and returns NULL if there is none. */
void *take(context *self, int64_t count, size_t size);

/* parallel.c */
int thread_count(fr_context *ctx);
int64_t grain_in_use(fr_context *ctx, int64_t grain);
int64_t range_start(int64_t count, int64_t ranges, int64_t index);
void parallel_ranges(fr_context *ctx, int64_t count, int64_t most_workers, fr_task task, void *data);
void parallel_for(fr_context *ctx, int64_t count, int64_t grain, fr_task task, void *data);
void parallel_queue(fr_context *ctx, int64_t count, int workers, fr_task task, void *data);

/* work.c */
fr_status run_loop(fr_context *ctx, const fr_loop *loop);

/* call.c. Runs code of the library whose call this is, which may throw if it is C++. */
fr_status run_caught(fr_context *ctx, fr_kernel run, const void *data);

/* elements.c */
fr_status take_part(fr_context *ctx, const char *source, fr_tensor *t, const fr_subscript *subscripts,
                    int count);
const int64_t *integer_elements(fr_context *ctx, const char *name, const fr_tensor *t, const fr_tensor *like);
const double *real_elements(fr_context *ctx, const char *name, const fr_tensor *t, const fr_tensor *like);

/* One of a team's threads, other than its leader. */
typedef struct idler {
    int index, count;
    bool has_worked;          /* set whenever it has done a part of a loop */
    int64_t item, part, done; /* for `fill_time` to keep its place */
} idler;

typedef struct team_work {
    void (*lead)(const fr_host *host, void *data);
    bool (*fill_time)(void *data, idler *self); /* a moment's work, or false if there is none */
    void *lead_data, *fill_data;
} team_work;

/* team.c. Calls `lead` on this thread, with a host whose parallel loops go to threads that are already
 * waiting. */
void with_team(const fr_host *host, team_work work);

/* How many of the host's threads would take part in a loop now. */
int threads_present(const fr_host *host);

/* copy.c. `from` broadcasts to the sizes of `to`. */
fr_status copy_tensor(fr_context *ctx, const fr_tensor *to, const fr_tensor *from);
double load_real(const void *element, fr_dtype dtype);

/* device.c. Replaces a tensor that is not on the CPU with a copy that is, so that `reader` can read it. */
fr_status copy_to_host(context *self, const char *name, const char *reader, fr_layout layout, fr_tensor *t);

/* processor.c. With every feature that it has. */
const fr_processor *whole_processor(void);
bool permit_amx(void);

/* tier.c */
fr_processor processor_in_use(fr_context *ctx);

/* state.c */
void *device_state(fr_context *ctx, const fr_state *state);
void return_state(context *self);
bool same_place(fr_device a, fr_device b);
/* Zeroed and initialised, for free(). Fails the context and returns NULL if it cannot be. */
void *new_state(context *self, const fr_state *state);

/* handles.c */
void *handle_state(fr_context *ctx, const fr_tensor *tensor, const fr_state *state);
void return_handles(context *self);

/* reports.c */
const char *watch_report(fr_context *ctx, fr_report *report);

/* promote.c */
fr_dtype promote_tensors(fr_context *ctx, const fr_tensor *tensors, int count);

/* contract.c */
extern const fr_contract_services contract_services;
/* Sets everything but the data of a tensor on the context's device, with its own copy of the lists. */
fr_status lay_out(fr_context *ctx, const char *name, fr_tensor *result, fr_dtype dtype, fr_ints sizes,
                  fr_layout layout, fr_ints strides);

#endif
