/* A host for `ferrule check`. Whatever a call allocates, scratch included, starts out filled with one byte
 * and lies between two bands of it, which are examined when it is released. For one calling thread. */
#include "bridge.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

enum { BAND = 4096 };

typedef struct allocation {
    struct allocation *next;
    void *handle;
    unsigned char *start;
    int64_t bytes;
    fr_device device;
} allocation;

static allocation *live;
static unsigned char fill;
static int64_t overruns;

/* AddressSanitizer's, if the process has it. Then reading a band is a fault too. */
typedef void (*marker)(const volatile void *start, size_t bytes);
static marker poison, unpoison;

static void mark_bands(const allocation *entry, marker mark) {
    if (!mark || entry->device.type != FR_DEVICE_CPU) return;
    mark(entry->start, BAND);
    mark(entry->start + BAND + entry->bytes, BAND);
}

static const fr_device CPU = {FR_DEVICE_CPU, -1};

static fr_status copy_bytes(fr_context *ctx, void *to, fr_device to_device, void *from, fr_device from_device,
                            int64_t count, int64_t from_step) {
    const int64_t step = 1;
    return torch_host.copy(ctx, &(fr_tensor){to, FR_UINT8, 1, &count, &step, to_device, NULL},
                           &(fr_tensor){from, FR_UINT8, 1, &count, &from_step, from_device, NULL});
}

static fr_status allocate(fr_context *ctx, fr_tensor *t, int64_t bytes) {
    if (t->device.type != FR_DEVICE_CPU && t->device.type != FR_DEVICE_CUDA)
        return torch_host.allocate(ctx, t, bytes);
    int64_t total = bytes + 2 * (int64_t)BAND, count = elements_in(total, t), step = 1;
    fr_tensor whole = {.dtype = t->dtype, .rank = 1, .sizes = &count, .strides = &step, .device = t->device};
    FR_TRY(torch_host.allocate(ctx, &whole, total));
    t->data = (char *)whole.data + BAND;
    t->handle = whole.handle;
    allocation *entry = malloc(sizeof *entry);
    t->handle = entry && copy_bytes(ctx, whole.data, t->device, &fill, CPU, total, 0) == FR_OK
                    ? wrap_tensor(t)
                    : NULL;
    torch_host.release(whole.handle);
    if (!t->handle) {
        free(entry);
        return fr_fail(ctx, "out of memory for a guarded tensor");
    }
    *entry = (allocation){live, t->handle, whole.data, bytes, t->device};
    mark_bands(live = entry, poison);
    return FR_OK;
}

/* A band that cannot be fetched is on a device that has faulted, which the call's next step reports. */
static bool is_intact(unsigned char *band, fr_device device) {
    unsigned char copy[BAND];
    if (device.type != FR_DEVICE_CPU) {
        fr_context_storage storage;
        fr_context *ctx = fr_context_init(&storage, &torch_host);
        fr_status fetched = copy_bytes(ctx, copy, CPU, band, device, BAND, 1);
        fr_context_clear(ctx);
        if (fetched != FR_OK) return true;
        band = copy;
    }
    return band[0] == fill && memcmp(band, band + 1, BAND - 1) == 0;
}

static void release(void *handle) {
    allocation **link = &live;
    while (*link && (*link)->handle != handle) link = &(*link)->next;
    allocation *entry = *link;
    if (entry) {
        mark_bands(entry, unpoison);
        overruns += !is_intact(entry->start, entry->device) ||
                    !is_intact(entry->start + BAND + entry->bytes, entry->device);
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
    guarded.threads = scheduled_threads;
    guarded.parallel = scheduled_parallel;
    guarded.allocates_scratch = guarded.ignores_grain = true;
    void *program = dlopen(NULL, RTLD_NOW);
    find_symbol(program, "__asan_poison_memory_region", &poison);
    find_symbol(program, "__asan_unpoison_memory_region", &unpoison);
    fill = (unsigned char)byte;
    host_in_use = byte < 0 ? &torch_host : &guarded;
    int64_t seen = overruns;
    overruns = 0;
    return seen;
}
