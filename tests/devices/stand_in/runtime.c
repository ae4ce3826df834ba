/* Enough of CUDA's runtime and driver for PyTorch to start, allocate, copy and switch between two devices,
 * when it is preloaded. The host faults if it reads their memory. PyTorch's own kernels do nothing. */
#include <cuda_runtime_api.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { DEVICES = 2 };
#define CAPACITY ((size_t)1 << 30)
#define DEVICE_BIT ((uintptr_t)1 << 54)

struct CUstream_st {
    int device, capturing;
};

static _Thread_local int current;
static _Thread_local cudaError_t last_error;
cudaStream_t stand_in_last_stream; /* of a copy */

static void *reachable(const void *address) {
    return (void *)((uintptr_t)address & ~DEVICE_BIT); /* NOLINT(performance-no-int-to-ptr) */
}

/* NOLINTBEGIN(misc-unused-parameters, bugprone-*, cert-*) */
#define SUCCEEDS(name, parameters, effect)                                                                   \
    cudaError_t name parameters {                                                                            \
        effect;                                                                                              \
        return cudaSuccess;                                                                                  \
    }

SUCCEEDS(cudaGetDeviceCount, (int *count), *count = DEVICES)
SUCCEEDS(cudaGetDevice, (int *device), *device = current)
SUCCEEDS(cudaDriverGetVersion, (int *version), *version = CUDART_VERSION)
SUCCEEDS(cudaDeviceGetStreamPriorityRange, (int *least, int *greatest), (*least = 0, *greatest = -1))
SUCCEEDS(cudaDeviceCanAccessPeer, (int *can, int device, int peer), *can = 0)
SUCCEEDS(cudaMemGetInfo, (size_t * unused, size_t *total), *unused = *total = CAPACITY)
SUCCEEDS(cudaFree, (void *memory), free(reachable(memory)))
SUCCEEDS(cudaDeviceSynchronize, (void), )
SUCCEEDS(cudaStreamSynchronize, (cudaStream_t stream), )
SUCCEEDS(cudaThreadExchangeStreamCaptureMode, (enum cudaStreamCaptureMode * mode), )
SUCCEEDS(cudaStreamBeginCapture, (cudaStream_t stream, enum cudaStreamCaptureMode mode),
         stream->capturing = 1)
SUCCEEDS(cudaStreamEndCapture, (cudaStream_t stream, cudaGraph_t *graph), stream->capturing = 0)
SUCCEEDS(cudaStreamIsCapturing, (cudaStream_t stream, enum cudaStreamCaptureStatus *status),
         *status = stream && stream->capturing)
SUCCEEDS(cudaEventCreateWithFlags, (cudaEvent_t * event, unsigned flags), *event = (cudaEvent_t)&current)
SUCCEEDS(cudaEventRecord, (cudaEvent_t event, cudaStream_t stream), )
SUCCEEDS(cudaEventRecordWithFlags, (cudaEvent_t event, cudaStream_t stream, unsigned flags), )
SUCCEEDS(cudaStreamWaitEvent, (cudaStream_t stream, cudaEvent_t event, unsigned flags), )
SUCCEEDS(cudaEventDestroy, (cudaEvent_t event), )

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    const cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= DEVICES) return last_error = cudaErrorInvalidDevice;
    current = device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){.name = "Stand-in",
                                          .totalGlobalMem = CAPACITY,
                                          .major = 8,
                                          .warpSize = 32,
                                          .multiProcessorCount = 1,
                                          .maxThreadsPerMultiProcessor = 2048};
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    *stream = calloc(1, sizeof **stream);
    if (!*stream) return last_error = cudaErrorMemoryAllocation;
    (*stream)->device = current;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    if (bytes > CAPACITY || posix_memalign(memory, 512, bytes) != 0)
        return last_error = cudaErrorMemoryAllocation;
    *memory = (char *)*memory + DEVICE_BIT;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *address) {
    *found = (struct cudaPointerAttributes){
        .type = (uintptr_t)address & DEVICE_BIT ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered,
        .device = current};
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    if (stream && stream->device != current) return last_error = cudaErrorInvalidResourceHandle;
    memmove(reachable(to), reachable(from), bytes);
    stand_in_last_stream = stream;
    return cudaSuccess;
}

/* What nvcc makes of a launch. */
SUCCEEDS(__cudaGetKernel, (void **kernel, const void *function), *kernel = &current)
SUCCEEDS(__cudaLaunchKernel, (void), )
SUCCEEDS(cudaLaunchKernel,
         (const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream), )

/* The driver's, which PyTorch looks for in a library named libcuda.so.1. */
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0;
    *active = 1;
    return 0;
}
/* NOLINTEND(misc-unused-parameters, bugprone-*, cert-*) */
