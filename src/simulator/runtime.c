/* CUDA's runtime for one device, which has an A100's limits and few multiprocessors. */
#include "simulator.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_ARGUMENT_BYTES = 32764 };

static const struct cudaDeviceProp DEVICE = {
    .name = "Ferrule's simulated device",
    .sharedMemPerBlock = STATIC_SHARED,
    .sharedMemPerBlockOptin = MOST_SHARED,
    .maxThreadsPerBlock = MOST_THREADS,
    .warpSize = WARP,
    .multiProcessorCount = 8,
    .maxThreadsPerMultiProcessor = 2048,
    .major = 8,
    .maxThreadsDim = {MOST_THREADS, MOST_THREADS, 64},
    .maxGridSize = {INT32_MAX, 65535, 65535},
};

static struct CUstream_st { char unused; } stream_of_calls;
struct CUstream_st *const current_stream = &stream_of_calls;

static cudaError_t last_error;

static cudaError_t outcome(bool fine, cudaError_t error) { return fine ? cudaSuccess : (last_error = error); }

cudaError_t cudaPeekAtLastError(void) { return pending_finding() ? cudaErrorLaunchFailure : last_error; }

cudaError_t cudaGetLastError(void) {
    const cudaError_t error = cudaPeekAtLastError();
    last_error = cudaSuccess;
    return error;
}

static const char *describe_error(cudaError_t error, bool by_name) {
#define DESCRIBE(name, number, text)                                                                         \
    if (error == (name)) return by_name ? #name : (text);
    FR_SIM_ERRORS(DESCRIBE)
    return "unrecognized error code";
}

const char *cudaGetErrorName(cudaError_t error) { return describe_error(error, true); }
const char *cudaGetErrorString(cudaError_t error) { return describe_error(error, false); }

cudaError_t cudaSetDevice(int index) { return outcome(index == 0, cudaErrorInvalidDevice); }

cudaError_t cudaGetDevice(int *index) {
    *index = 0;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int index) {
    *properties = DEVICE;
    return cudaSetDevice(index);
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int index) {
    const int values[] = {
        [cudaDevAttrMaxThreadsPerBlock] = DEVICE.maxThreadsPerBlock,
        [cudaDevAttrMaxSharedMemoryPerBlock] = STATIC_SHARED,
        [cudaDevAttrMaxSharedMemoryPerBlockOptin] = MOST_SHARED,
        [cudaDevAttrWarpSize] = WARP,
        [cudaDevAttrMultiProcessorCount] = DEVICE.multiProcessorCount,
        [cudaDevAttrMaxThreadsPerMultiProcessor] = DEVICE.maxThreadsPerMultiProcessor,
        [cudaDevAttrComputeCapabilityMajor] = DEVICE.major,
        [cudaDevAttrComputeCapabilityMinor] = DEVICE.minor,
    };
    if ((unsigned)attribute >= sizeof values / sizeof *values) return outcome(false, cudaErrorInvalidValue);
    *value = values[attribute];
    return cudaSetDevice(index);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
    *attributes = (struct cudaFuncAttributes){MOST_THREADS, DEVICE.major * 10, DEVICE.major * 10};
    return outcome(kernel != NULL, cudaErrorInvalidValue);
}

cudaError_t cudaDeviceSynchronize(void) { return pending_finding() ? cudaErrorLaunchFailure : cudaSuccess; }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    (void)stream;
    return cudaDeviceSynchronize();
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    static enum cudaStreamCaptureMode kept;
    const enum cudaStreamCaptureMode old = kept;
    kept = *mode;
    *mode = old;
    return cudaSuccess;
}

static cudaError_t allocate(void **memory, size_t bytes, const char *name, memory_kind kind) {
    if (posix_memalign(memory, 256, bytes + 1) != 0) return outcome(false, cudaErrorMemoryAllocation);
    if (map_region(*memory, name, memset(*memory, 0xFF, bytes), bytes, kind)) return cudaSuccess;
    free(*memory);
    return outcome(false, cudaErrorMemoryAllocation);
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    return allocate(memory, bytes, "memory from cudaMalloc", GLOBAL);
}

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned flags) {
    (void)flags;
    return allocate(memory, bytes, "memory from cudaHostAlloc", PINNED);
}

cudaError_t cudaFree(void *memory) {
    if (memory && !unmap_regions(memory)) return outcome(false, cudaErrorInvalidValue);
    free(memory);
    return cudaSuccess;
}

/* Work on another stream would not wait for the kernels that made its inputs. */
static void check_stream(cudaStream_t stream, const char *what, const void *place) {
    if (stream != current_stream) report(place, "wrong stream: %s is not given ctx->stream", what);
}

/* As with CUDA, a range that starts in device memory must end there. */
static bool is_valid(const void *address, size_t bytes, bool must_be_on_device) {
    const uintptr_t begin = (uintptr_t)address;
    return bytes == 0 || find_region(begin, bytes) || is_in_library(begin) ||
           (!must_be_on_device && !find_region(begin, 1));
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    const bool fine =
        is_valid(to, bytes, kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice) &&
        is_valid(from, bytes, kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice);
    if (fine && bytes) memmove(to, from, bytes);
    return outcome(fine, cudaErrorInvalidValue);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    check_stream(stream, "cudaMemcpyAsync", CALLER);
    return cudaMemcpy(to, from, bytes, kind);
}

cudaError_t cudaMemset(void *to, int byte, size_t bytes) {
    const bool fine = is_valid(to, bytes, true);
    if (fine && bytes) memset(to, byte, bytes);
    return outcome(fine, cudaErrorInvalidValue);
}

cudaError_t cudaMemsetAsync(void *to, int byte, size_t bytes, cudaStream_t stream) {
    check_stream(stream, "cudaMemsetAsync", CALLER);
    return cudaMemset(to, byte, bytes);
}

static struct {
    void (*body)(const void *);
    unsigned most_threads;
    _Alignas(128) char arguments[MOST_ARGUMENT_BYTES];
} deferred;

void fr_sim_defer(const char *name, void (*body)(const void *), const void *arguments, size_t bytes,
                  unsigned most_threads) {
    if (current) report(CALLER, "cannot simulate: a kernel launches %s", name);
    if (bytes > sizeof deferred.arguments) {
        report(CALLER, "too many arguments: %s takes %zu bytes, and the limit is %d", name, bytes,
               MOST_ARGUMENT_BYTES);
        return;
    }
    running.name = name;
    deferred.body = body;
    deferred.most_threads = most_threads;
    memcpy(deferred.arguments, arguments, bytes);
}

/* The overload for C++ has just called the kernel, which says which one it is. */
cudaError_t cudaFuncSetAttribute(const void *kernel, enum cudaFuncAttribute attribute, int value) {
    const bool is_size = attribute == cudaFuncAttributeMaxDynamicSharedMemorySize;
    const bool fine = kernel && value <= MOST_SHARED && (value >= 0 || !is_size);
    if (fine && is_size) allow_shared(deferred.body, value);
    deferred.body = NULL;
    return outcome(fine, cudaErrorInvalidValue);
}

void fr_sim_launch(uint3 grid, uint3 block, size_t shared_bytes, cudaStream_t stream) {
    void (*body)(const void *) = deferred.body;
    deferred.body = NULL;
    if (!body)
        report(CALLER, "cannot simulate: this launches no __global__ function of the library's sources");
    if (body) check_stream(stream, running.name, CALLER);
    if (body) check_launch(&DEVICE, body, deferred.most_threads, grid, block, shared_bytes, CALLER);
    const unsigned count = block.x * block.y * block.z;
    if (pending_finding() || outcome(grid.x && grid.y && grid.z && count, cudaErrorInvalidConfiguration))
        return;
    gridDim = grid;
    blockDim = block;
    running.thread_count = (int)count;
    running.shared_bytes = shared_bytes;
    run_grid(body, deferred.arguments);
}
