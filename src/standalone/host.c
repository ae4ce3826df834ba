/* The host for programs with no framework. */
#include <ferrule/host.h>

#include <stdlib.h>
#ifdef _OPENMP
#include <omp.h>
#endif

static int threads(void) {
#ifdef _OPENMP
    return omp_get_max_threads();
#else
    return 1;
#endif
}

static void parallel(int workers, void (*run)(void *data, int worker), void *data) {
#ifdef _OPENMP
#pragma omp parallel for num_threads(workers) schedule(static, 1)
#endif
    for (int worker = 0; worker < workers; worker++) run(data, worker);
}

static fr_status allocate(fr_context *ctx, fr_tensor *tensor, int64_t bytes) {
    if (tensor->device.type != FR_DEVICE_CPU)
        return fr_fail(ctx, "the standalone host allocates on the CPU only");
    if (posix_memalign(&tensor->handle, 64, (size_t)fr_max(bytes, 1)) != 0)
        return fr_fail(ctx, "out of memory for a tensor of %lld bytes", (long long)bytes);
    tensor->data = tensor->handle;
    return FR_OK;
}

const fr_host *fr_standalone_host(void) {
    static const fr_host host = {
        .size = sizeof host, .threads = threads, .parallel = parallel, .allocate = allocate, .release = free};
    return &host;
}
