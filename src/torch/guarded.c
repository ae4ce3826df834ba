/* A host for `ferrule check`. Whatever a call allocates, scratch included, starts out filled with one byte
 * and lies between two bands of it, which are examined when it is released. For one calling thread. */
#include "bridge.h"

#include <stdlib.h>
#include <string.h>

enum { BAND = 4096 };

typedef struct allocation {
    struct allocation *next;
    void *handle;
    const unsigned char *start;
    int64_t bytes;
} allocation;

static allocation *live;
static unsigned char fill;
static int64_t overruns;

static fr_status allocate(fr_context *ctx, fr_tensor *t, int64_t bytes) {
    if (t->device.type != FR_DEVICE_CPU) return torch_host.allocate(ctx, t, bytes);
    int64_t total = bytes + 2 * (int64_t)BAND, count = elements_in(total, t), step = 1;
    fr_tensor whole = {.dtype = t->dtype, .rank = 1, .sizes = &count, .strides = &step, .device = t->device};
    FR_TRY(torch_host.allocate(ctx, &whole, total));
    memset(whole.data, fill, (size_t)total);
    t->data = (char *)whole.data + BAND;
    t->handle = whole.handle;
    allocation *entry = malloc(sizeof *entry);
    t->handle = entry ? wrap_tensor(t) : NULL;
    torch_host.release(whole.handle);
    if (!t->handle) {
        free(entry);
        return fr_fail(ctx, "out of memory for a guarded tensor");
    }
    *entry = (allocation){live, t->handle, whole.data, bytes};
    live = entry;
    return FR_OK;
}

static void release(void *handle) {
    allocation **link = &live;
    while (*link && (*link)->handle != handle) link = &(*link)->next;
    allocation *entry = *link;
    if (entry) {
        bool intact = true;
        for (int i = 0; i < BAND; i++)
            intact &= entry->start[i] == fill && entry->start[BAND + entry->bytes + i] == fill;
        overruns += !intact;
        *link = entry->next;
        free(entry);
    }
    torch_host.release(handle);
}

int64_t fr_torch_guard(int byte) {
    static fr_host guarded;
    guarded = torch_host;
    guarded.allocate = allocate;
    guarded.release = release;
    guarded.allocates_scratch = true;
    fill = (unsigned char)byte;
    host_in_use = byte < 0 ? &torch_host : &guarded;
    int64_t seen = overruns;
    overruns = 0;
    return seen;
}
