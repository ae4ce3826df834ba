/* State that outlives a call. The list only grows, so finding an instance takes no lock. */
#define _GNU_SOURCE
#include "context.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { RETIRED = 1 << 30 };

typedef struct instance {
    struct instance *next;
    const fr_state *state;
    fr_device device;
    atomic_int users; /* the calls that have it, and RETIRED once no more may */
    void *memory;
} instance;

typedef struct loan {
    struct loan *next;
    instance *of;
} loan;

static instance *_Atomic instances;

bool same_place(fr_device a, fr_device b) {
    return a.type == b.type && (a.type == FR_DEVICE_CPU || a.index == b.index);
}

static bool serves(const instance *i, const fr_state *state, fr_device device) {
    return i->state == state && same_place(i->device, device);
}

static bool is_counted(const fr_state *state) { return state->exclusive || state->destroy; }

static bool claim(instance *i) {
    for (int users = atomic_load(&i->users); users < (i->state->exclusive ? 1 : RETIRED);)
        if (atomic_compare_exchange_weak(&i->users, &users, users + 1)) return true;
    return false;
}

static instance *find(const context *self, const fr_state *state) {
    for (instance *i = atomic_load(&instances); i; i = i->next)
        if (serves(i, state, self->base.device) && (!is_counted(state) || claim(i))) return i;
    return NULL;
}

static const void *library_of(const void *address) {
    Dl_info found;
    return dladdr(address, &found) ? found.dli_fbase : NULL;
}

void fr_retire_state(const fr_op *op) {
    for (instance *i = atomic_load(&instances); i; i = i->next)
        if (i->state->destroy && (!op || library_of(op->name) == library_of(i->state)) &&
            atomic_fetch_or(&i->users, RETIRED) == 0)
            i->state->destroy(i->memory);
}

static void retire_all(void) { fr_retire_state(NULL); }

static fr_status initialise(fr_context *ctx, const void *data) {
    const instance *i = data;
    return i->state->init ? i->state->init(ctx, i->memory) : FR_OK;
}

void *new_state(context *self, const fr_state *state) {
    void *memory = NULL;
    if (state->size < 0 || posix_memalign(&memory, 64, (size_t)state->size + 1) != 0) {
        fr_fail(&self->base, "out of memory for state of %lld bytes", (long long)state->size);
        return NULL;
    }
    const instance made = {.state = state, .memory = memset(memory, 0, (size_t)state->size)};
    if (run_caught(&self->base, initialise, &made) == FR_OK) return memory;
    free(memory);
    return NULL;
}

static instance *create(context *self, const fr_state *state) {
    instance *i = malloc(sizeof *i);
    void *memory = i ? new_state(self, state) : NULL;
    if (!memory) {
        if (!i) fr_fail(&self->base, "out of memory for state");
        free(i);
        return NULL;
    }
    *i = (instance){.state = state, .device = self->base.device, .users = 1, .memory = memory};
    /* Each time, so that it runs before the exit handlers of whatever `init` has started. */
    if (state->destroy) (void)atexit(retire_all);
    i->next = atomic_load(&instances);
    atomic_store(&instances, i);
    return i;
}

static instance *find_or_create(context *self, const fr_state *state) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static _Thread_local int depth; /* one state's `init` may ask for another */
    instance *found = find(self, state);
    if (found) return found;
    if (depth++ == 0) pthread_mutex_lock(&lock);
    found = find(self, state);
    if (!found) found = create(self, state);
    if (--depth == 0) pthread_mutex_unlock(&lock);
    return found;
}

void *device_state(fr_context *ctx, const fr_state *state) {
    context *self = context_of(ctx);
    for (const loan *l = self->borrowed; l; l = l->next)
        if (serves(l->of, state, ctx->device)) return l->of->memory;
    loan *l = take(self, 1, sizeof *l);
    instance *found = l ? find_or_create(self, state) : NULL;
    if (found && is_counted(state)) {
        *l = (loan){self->borrowed, found};
        self->borrowed = l;
    }
    return found ? found->memory : NULL;
}

void return_state(context *self) {
    for (const loan *l = self->borrowed; l; l = l->next)
        if (atomic_fetch_sub(&l->of->users, 1) == RETIRED + 1) l->of->state->destroy(l->of->memory);
}
