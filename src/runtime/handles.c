/* State behind a handle: a number in a tensor, so that compilers may copy it and still order the calls. */
#define _GNU_SOURCE
#include "frame.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

typedef struct handle {
    int64_t number;
    struct handle *next; /* among those that one call holds */
    const char *name;    /* of that call's argument */
    bool is_held, is_freed;
    const fr_state *state; /* NULL until a kernel asks */
    fr_device device;
    void *memory;
} handle;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *live;

static int by_number(const void *a, const void *b) {
    const int64_t left = ((const handle *)a)->number, right = ((const handle *)b)->number;
    return (left > right) - (left < right);
}

static handle *find(int64_t number) {
    handle **found = (handle **)tfind(&(handle){.number = number}, &live, by_number);
    return found ? *found : NULL;
}

static void destroy(handle *h) {
    if (h->state && h->state->destroy) h->state->destroy(h->memory);
    free(h->memory);
    free(h);
}

/* The number is random, so one that another process saved names nothing here. */
int64_t fr_handle_new(void) {
    handle *h = calloc(1, sizeof *h);
    handle **added = NULL;
    if (h && getentropy(&h->number, sizeof h->number) == 0 && h->number != 0) {
        pthread_mutex_lock(&lock);
        added = (handle **)tsearch(h, &live, by_number);
        if (added && *added != h) added = NULL;
        pthread_mutex_unlock(&lock);
    }
    if (added) return h->number;
    free(h);
    return 0;
}

void fr_handle_free(int64_t number) {
    pthread_mutex_lock(&lock);
    handle *h = find(number);
    const bool is_idle = h && !h->is_held;
    if (h) {
        h->is_freed = true;
        tdelete(h, &live, by_number);
    }
    pthread_mutex_unlock(&lock);
    if (is_idle) destroy(h);
}

static const char *name_of(const context *self, const fr_tensor *tensor) {
    for (int64_t i = 0; self->frame && i < self->frame->operand_count; i++) {
        const operand *o = &self->frame->operands[i];
        if (o->param->flags & FR_PARAM_HANDLE && tensor->data && o->seen->data == tensor->data)
            return o->param->name;
    }
    return NULL;
}

static handle *hold(context *self, const char *name, int64_t number) {
    for (handle *h = self->held; h; h = h->next)
        if (h->name == name || (number && h->number == number)) return h;
    pthread_mutex_lock(&lock);
    handle *h = number == FR_HANDLE_FOR_ONE_CALL ? calloc(1, sizeof *h) : find(number);
    const bool is_busy = h && h->is_held;
    if (h && !is_busy) h->is_held = true;
    pthread_mutex_unlock(&lock);
    if (!h || is_busy) {
        fr_fail(&self->base,
                is_busy ? "%s is in use by another call; a handle serves one call at a time"
                        : "%s is not a live handle; make it with new_handle() in this process, and keep it",
                name);
        return NULL;
    }
    if (number == FR_HANDLE_FOR_ONE_CALL) h->is_freed = true;
    h->name = name;
    h->next = self->held;
    self->held = h;
    return h;
}

void *handle_state(fr_context *ctx, const fr_tensor *tensor, const fr_state *state) {
    context *self = context_of(ctx);
    const char *name = name_of(self, tensor);
    if (!name || tensor->device.type != FR_DEVICE_CPU) {
        fr_fail(ctx, "fr_handle_state needs an argument with the pattern `handle`, given and on the CPU");
        return NULL;
    }
    int64_t number;
    memcpy(&number, tensor->data, sizeof number);
    handle *h = hold(self, name, number);
    if (h && !h->state && (h->memory = new_state(self, state))) {
        h->state = state;
        h->device = ctx->device;
    }
    if (!h || !h->state) return NULL;
    if (h->state == state && same_place(h->device, ctx->device)) return h->memory;
    fr_fail(ctx,
            h->state == state ? "%s holds state for another device"
                              : "%s holds another kind of state, or that of an earlier build of the library",
            name);
    return NULL;
}

void return_handles(context *self) {
    for (handle *h = self->held, *next; h; h = next) {
        pthread_mutex_lock(&lock);
        next = h->next;
        h->is_held = false;
        const bool is_freed = h->is_freed;
        pthread_mutex_unlock(&lock);
        if (is_freed) destroy(h);
    }
}
