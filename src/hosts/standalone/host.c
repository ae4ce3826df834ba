/* The host for programs with no framework. */
#include "standalone.h"

#include <ferrule/host.h>
#include <stdatomic.h>
#include <stdlib.h>

int fr_standalone_threads(int count) {
    static atomic_int chosen;
    if (count <= 0 && atomic_load_explicit(&chosen, memory_order_relaxed) == 0) {
        const char *asked = getenv("OMP_NUM_THREADS");
        count = asked ? (int)fr_min(fr_max(strtol(asked, NULL, 10), 0), MOST_THREADS) : 0;
        if (count == 0) count = usable_cores();
    }
    if (count > 0) atomic_store(&chosen, (int)fr_min(count, MOST_THREADS));
    return atomic_load_explicit(&chosen, memory_order_relaxed);
}

static int threads(void) { return fr_standalone_threads(0); }

static fr_status allocate(fr_context *ctx, fr_tensor *tensor, int64_t bytes) {
    if (tensor->device.type != FR_DEVICE_CPU)
        return fr_fail(ctx, "the standalone host allocates on the CPU only");
    if (posix_memalign(&tensor->handle, 64, (size_t)fr_max(bytes, 1)) != 0)
        return fr_fail(ctx, "out of memory for a tensor of %lld bytes", (long long)bytes);
    tensor->data = tensor->handle;
    return FR_OK;
}

const fr_host *fr_standalone_host(void) {
    static const fr_host host = {.size = sizeof host,
                                 .threads = threads,
                                 .parallel = pool_parallel,
                                 .allocate = allocate,
                                 .release = free};
    return &host;
}
