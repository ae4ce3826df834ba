/* The hook that counts calls and time. */
#include "frame.h"
#include "text.h"

#include <ferrule/hooks.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { BUCKETS = 4096 };

typedef struct record {
    struct record *next_in_bucket;
    fr_profile_row row;
    char strings[];
} record;

struct fr_profile {
    atomic_int holders; /* the hook and the caller */
    int64_t hook;
    record *buckets[BUCKETS];
    record **records;
    int64_t count, capacity;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t fork_once = PTHREAD_ONCE_INIT;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }
static void protect_forks(void) { pthread_atfork(lock, unlock, unlock); }

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static record *find_record(fr_profile *profile, const char *op, const char *shapes) {
    uint32_t hash = 0;
    for (const char *c = shapes; *c; c++) hash = hash * 31 + (unsigned char)*c;
    record **bucket = &profile->buckets[hash % BUCKETS];
    for (record *r = *bucket; r; r = r->next_in_bucket)
        if (strcmp(r->row.op, op) == 0 && strcmp(r->row.shapes, shapes) == 0) return r;

    if (profile->count == profile->capacity) {
        record **grown = realloc(profile->records, (size_t)(2 * profile->capacity + 16) * sizeof(record *));
        if (!grown) return NULL;
        profile->records = grown;
        profile->capacity = 2 * profile->capacity + 16;
    }
    size_t op_size = strlen(op) + 1, shapes_size = strlen(shapes) + 1;
    record *r = calloc(1, sizeof *r + op_size + shapes_size);
    if (!r) return NULL;
    r->row.op = memcpy(r->strings, op, op_size);
    r->row.shapes = memcpy(r->strings + op_size, shapes, shapes_size);
    r->next_in_bucket = *bucket;
    return *bucket = profile->records[profile->count++] = r;
}

static fr_status before(fr_context *ctx, const fr_event *event, void *data) {
    (void)ctx, (void)data;
    *event->note = now();
    return FR_OK;
}

static fr_status after(fr_context *ctx, const fr_event *event, void *data) {
    int64_t elapsed = now() - *event->note;
    char buffer[512];
    text shapes = text_in(buffer, sizeof buffer);
    for (int i = 0; i < event->op->argument_count; i++) {
        fr_tensors tensors = tensors_in(&event->arguments[i], event->op->arguments[i].type);
        for (int64_t j = 0; j < tensors.size; j++) {
            if (shapes.length) text_add(&shapes, ", ");
            text_add_tensor(&shapes, &tensors.data[j]);
        }
    }
    lock();
    record *r = find_record(data, event->op->name, buffer);
    if (r) {
        r->row.calls++;
        r->row.failures += event->error != NULL;
        r->row.nanoseconds += elapsed;
    }
    unlock();
    return r ? FR_OK : fr_fail(ctx, "the profile is out of memory");
}

static void release(void *data) {
    fr_profile *profile = data;
    if (atomic_fetch_sub(&profile->holders, 1) > 1) return;
    for (int64_t i = 0; i < profile->count; i++) free(profile->records[i]);
    free(profile->records);
    free(profile);
}

fr_profile *fr_profile_start(void) {
    pthread_once(&fork_once, protect_forks);
    fr_profile *profile = calloc(1, sizeof *profile);
    if (!profile) return NULL;
    atomic_init(&profile->holders, 2);
    profile->hook = fr_add_hook(&(fr_hook){before, after, release, profile});
    if (profile->hook) return profile;
    free(profile);
    return NULL;
}

void fr_profile_stop(fr_profile *profile) { fr_remove_hook(profile->hook); }

bool fr_profile_row_at(fr_profile *profile, int64_t index, fr_profile_row *row) {
    lock();
    bool exists = index >= 0 && index < profile->count;
    if (exists) *row = profile->records[index]->row;
    unlock();
    return exists;
}

void fr_profile_free(fr_profile *profile) {
    if (!profile) return;
    fr_profile_stop(profile);
    release(profile);
}
