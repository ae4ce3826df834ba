/* The list of hooks is never changed, only replaced. A call holds the list that it began with. */
#include "frame.h"

#include <ferrule/hooks.h>
#include <pthread.h>
#include <stdlib.h>

typedef struct entry {
    fr_hook hook;
    int64_t id;
    atomic_int holders;
    atomic_bool removed;
} entry;

typedef struct hook_list {
    atomic_int holders;
    int count;
    entry *entries[FR_MAX_HOOKS];
} hook_list;

hook_list *_Atomic active_hooks;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t fork_once = PTHREAD_ONCE_INIT;
static int64_t last_id;
static _Thread_local bool is_muted; /* as it is inside a hook */

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }
static void protect_forks(void) { pthread_atfork(lock, unlock, unlock); }

static void drop(hook_list *list) {
    if (!list || atomic_fetch_sub(&list->holders, 1) > 1) return;
    for (int i = 0; i < list->count; i++) {
        entry *e = list->entries[i];
        if (atomic_fetch_sub(&e->holders, 1) > 1) continue;
        if (e->hook.release) e->hook.release(e->hook.data);
        free(e);
    }
    free(list);
}

static void append(hook_list *list, entry *e) {
    atomic_fetch_add(&e->holders, 1);
    list->entries[list->count++] = e;
}

/* Under the lock: publishes the hooks that are not removed, then `added`. Returns the list to drop. */
static hook_list *publish(hook_list *fresh, entry *added) {
    hook_list *old = atomic_load(&active_hooks);
    atomic_init(&fresh->holders, 1);
    for (int i = 0; old && i < old->count; i++)
        if (!atomic_load(&old->entries[i]->removed)) append(fresh, old->entries[i]);
    if (added) append(fresh, added);
    bool empty = fresh->count == 0;
    atomic_store(&active_hooks, empty ? NULL : fresh);
    if (empty) free(fresh);
    return old;
}

int64_t fr_add_hook(const fr_hook *hook) {
    pthread_once(&fork_once, protect_forks);
    entry *e = calloc(1, sizeof *e);
    hook_list *fresh = calloc(1, sizeof *fresh), *old = NULL;
    int64_t id = 0;
    lock();
    const hook_list *current = atomic_load(&active_hooks);
    if (e && fresh && (!current || current->count < FR_MAX_HOOKS)) {
        e->hook = *hook;
        e->id = id = ++last_id;
        old = publish(fresh, e);
    } else {
        free(e);
        free(fresh);
    }
    unlock();
    drop(old);
    return id;
}

void fr_remove_hook(int64_t id) {
    hook_list *fresh = calloc(1, sizeof *fresh), *old = NULL;
    lock();
    hook_list *current = atomic_load(&active_hooks);
    for (int i = 0; current && i < current->count; i++)
        if (current->entries[i]->id == id) atomic_store(&current->entries[i]->removed, true);
    /* With no memory for a new list, the mark alone keeps the hook from running. */
    if (fresh) old = publish(fresh, NULL);
    unlock();
    drop(old);
}

bool fr_has_hooks(void) { return atomic_load_explicit(&active_hooks, memory_order_relaxed) != NULL; }

bool fr_mute_hooks(bool muted) {
    const bool before = is_muted;
    is_muted = muted;
    return before;
}

fr_status fr_hook_fail(fr_context *ctx, const char *message) { return fr_fail(ctx, "%s", message); }

static fr_status run_hook(fr_context *ctx, fr_hook_function function, const fr_event *event, void *data) {
    if (!function) return FR_OK;
    is_muted = true;
    fr_status status = function(ctx, event, data);
    is_muted = false;
    if (status != FR_OK && !*fr_error(ctx)) fr_fail(ctx, "a hook failed without a message");
    return status != FR_OK || atomic_load(&context_of(ctx)->failed) ? FR_ERROR : FR_OK;
}

fr_status fr_run_hooked(fr_context *ctx, const fr_op *op, const fr_value *in, const fr_value *out,
                        fr_status (*body)(fr_context *ctx, void *data), void *data) {
    lock();
    hook_list *list = is_muted ? NULL : atomic_load(&active_hooks);
    if (list) atomic_fetch_add(&list->holders, 1);
    unlock();
    if (!list) return body(ctx, data);

    const char *outer_label = context_of(ctx)->label;
    context_of(ctx)->label = op->label;
    const entry *started[FR_MAX_HOOKS];
    int64_t notes[FR_MAX_HOOKS] = {0};
    int count = 0;
    fr_status status = FR_OK;
    for (int i = 0; status == FR_OK && i < list->count; i++) {
        const entry *e = list->entries[i];
        if (atomic_load(&e->removed)) continue;
        status = run_hook(ctx, e->hook.before, &(fr_event){op, in, NULL, NULL, &notes[count]}, e->hook.data);
        started[count++] = e;
    }
    if (status == FR_OK) status = body(ctx, data);
    while (count-- > 0) {
        fr_event event = {op, in, status == FR_OK ? out : NULL, status == FR_OK ? NULL : fr_error(ctx),
                          &notes[count]};
        if (run_hook(ctx, started[count]->hook.after, &event, started[count]->hook.data) != FR_OK)
            status = FR_ERROR;
    }
    context_of(ctx)->label = outer_label;
    drop(list);
    return status;
}
