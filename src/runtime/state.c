/* State that outlives a call. The list only grows, so finding an instance takes no lock. */
#include "context.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

typedef struct instance {
    struct instance *next, *next_borrowed;
    const fr_state *state;
    fr_device device;
    atomic_bool lent;
    _Alignas(64) char memory[];
} instance;

static instance *_Atomic instances;

static bool serves(const instance *i, const fr_state *state, fr_device device) {
    return i->state == state && i->device.type == device.type &&
           (device.type == FR_DEVICE_CPU || i->device.index == device.index);
}

static instance *borrow(context *self, instance *i) {
    i->next_borrowed = self->borrowed;
    return self->borrowed = i;
}

static instance *find(context *self, const fr_state *state) {
    for (instance *i = self->borrowed; i; i = i->next_borrowed)
        if (serves(i, state, self->base.device)) return i;
    for (instance *i = atomic_load(&instances); i; i = i->next) {
        if (!serves(i, state, self->base.device)) continue;
        if (!state->exclusive) return i;
        if (!atomic_exchange(&i->lent, true)) return borrow(self, i);
    }
    return NULL;
}

static instance *create(context *self, const fr_state *state) {
    void *memory = NULL;
    if (state->size < 0 || posix_memalign(&memory, 64, sizeof(instance) + (size_t)state->size) != 0) {
        fr_fail(&self->base, "out of memory for state of %lld bytes", (long long)state->size);
        return NULL;
    }
    instance *i = memset(memory, 0, sizeof(instance) + (size_t)state->size);
    i->state = state;
    i->device = self->base.device;
    atomic_init(&i->lent, true);
    if (state->init && state->init(&self->base, i->memory) != FR_OK) {
        free(i);
        return NULL;
    }
    i->next = atomic_load(&instances);
    atomic_store(&instances, i);
    return state->exclusive ? borrow(self, i) : i;
}

void *device_state(fr_context *ctx, const fr_state *state) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static _Thread_local int depth; /* one state's `init` may ask for another */
    context *self = context_of(ctx);
    instance *found = find(self, state);
    if (found) return found->memory;
    if (depth++ == 0) pthread_mutex_lock(&lock);
    found = find(self, state);
    if (!found) found = create(self, state);
    if (--depth == 0) pthread_mutex_unlock(&lock);
    return found ? found->memory : NULL;
}

void return_state(context *self) {
    for (instance *i = self->borrowed, *next; i; i = next) {
        next = i->next_borrowed;
        atomic_store(&i->lent, false);
    }
}
