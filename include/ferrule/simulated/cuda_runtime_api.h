/* The part of CUDA's runtime that the simulated device has. Work is done at once, so there is nothing to wait
 * for. These headers stand in for CUDA's own under `ferrule check --device simulated`. */
#ifndef FERRULE_SIMULATED_RUNTIME_API_H
#define FERRULE_SIMULATED_RUNTIME_API_H

#include <ferrule/tensor.h>

FR_BEGIN_C
#pragma GCC visibility push(hidden)

#define CUDART_VERSION 12000

#define FR_SIM_ERRORS(X)                                                                                     \
    X(cudaSuccess, 0, "no error")                                                                            \
    X(cudaErrorInvalidValue, 1, "invalid argument")                                                          \
    X(cudaErrorMemoryAllocation, 2, "out of memory")                                                         \
    X(cudaErrorInvalidConfiguration, 9, "invalid configuration argument")                                    \
    X(cudaErrorInvalidDevice, 101, "invalid device ordinal")                                                 \
    X(cudaErrorLaunchFailure, 719, "unspecified launch failure")

typedef enum cudaError {
#define FR_SIM_ERROR(name, number, text) name = (number),
    FR_SIM_ERRORS(FR_SIM_ERROR)
#undef FR_SIM_ERROR
} cudaError_t;

typedef struct CUstream_st *cudaStream_t;

enum cudaMemcpyKind {
    cudaMemcpyHostToHost,
    cudaMemcpyHostToDevice,
    cudaMemcpyDeviceToHost,
    cudaMemcpyDeviceToDevice,
    cudaMemcpyDefault
};

enum cudaDeviceAttr {
    cudaDevAttrMaxThreadsPerBlock,
    cudaDevAttrMaxSharedMemoryPerBlock,
    cudaDevAttrMaxSharedMemoryPerBlockOptin,
    cudaDevAttrWarpSize,
    cudaDevAttrMultiProcessorCount,
    cudaDevAttrMaxThreadsPerMultiProcessor,
    cudaDevAttrComputeCapabilityMajor,
    cudaDevAttrComputeCapabilityMinor
};

struct cudaDeviceProp {
    char name[256];
    size_t sharedMemPerBlock, sharedMemPerBlockOptin;
    int maxThreadsPerBlock, warpSize, multiProcessorCount, maxThreadsPerMultiProcessor, major, minor;
    int maxThreadsDim[3], maxGridSize[3];
};

enum cudaFuncAttribute {
    cudaFuncAttributeMaxDynamicSharedMemorySize,
    cudaFuncAttributePreferredSharedMemoryCarveout
};

struct cudaFuncAttributes {
    int maxThreadsPerBlock, ptxVersion, binaryVersion;
};

enum cudaStreamCaptureMode {
    cudaStreamCaptureModeGlobal,
    cudaStreamCaptureModeThreadLocal,
    cudaStreamCaptureModeRelaxed
};
enum { cudaHostAllocDefault = 0, cudaHostAllocPortable = 1, cudaHostAllocMapped = 2 };

cudaError_t cudaGetLastError(void);
cudaError_t cudaPeekAtLastError(void);
const char *cudaGetErrorName(cudaError_t error);
const char *cudaGetErrorString(cudaError_t error);

cudaError_t cudaGetDevice(int *index);
cudaError_t cudaSetDevice(int index);
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int index);
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int index);
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel);
cudaError_t cudaFuncSetAttribute(const void *kernel, enum cudaFuncAttribute attribute, int value);
cudaError_t cudaDeviceSynchronize(void);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode);

cudaError_t cudaMalloc(void **memory, size_t bytes);
cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned flags);
cudaError_t cudaFree(void *memory);
cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind);
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaMemset(void *to, int byte, size_t bytes);
cudaError_t cudaMemsetAsync(void *to, int byte, size_t bytes, cudaStream_t stream);
#define cudaMallocAsync(memory, bytes, stream) cudaMalloc(memory, bytes)
#define cudaFreeAsync(memory, stream) cudaFree(memory)
#define cudaMallocHost(memory, bytes) cudaHostAlloc(memory, bytes, cudaHostAllocDefault)
#define cudaFreeHost cudaFree

/* The simulator's own, for device code and for what the build rewrites. */

typedef struct uint3 {
    unsigned x, y, z;
} uint3;

typedef enum fr_sim_collective {
    FR_SIM_SYNCWARP,
    FR_SIM_SHUFFLE,
    FR_SIM_SHUFFLE_UP,
    FR_SIM_SHUFFLE_DOWN,
    FR_SIM_SHUFFLE_XOR,
    FR_SIM_BALLOT,
    FR_SIM_MATCH,
    FR_SIM_ACTIVE,
    FR_SIM_MMA
} fr_sim_collective;

/* Calling a kernel only leaves its body and arguments here, for the launch that follows. */
void fr_sim_defer(const char *name, void (*body)(const void *arguments), const void *arguments, size_t bytes,
                  unsigned most_threads);
void fr_sim_launch(uint3 grid, uint3 block, size_t shared_bytes, cudaStream_t stream);

/* Gives the number of threads whose predicate holds. */
int fr_sim_barrier(int predicate, int line);
uint64_t fr_sim_warp(fr_sim_collective kind, unsigned mask, uint64_t value, int operand, int width);
void fr_sim_mma_tf32(float *c, float a0, float a1, float a2, float a3, float b0, float b1);
void fr_sim_fence(void);
void fr_sim_yield(void);
void fr_sim_before_atomic(const void *address, size_t bytes);
void fr_sim_stop(const char *finding);

/* With no bytes, the launch's dynamic shared memory. */
void *fr_sim_shared(const char *name, size_t bytes);
bool fr_sim_use_shared(const volatile void *variable);

void *fr_sim_memcpy(void *to, const void *from, size_t bytes);
void *fr_sim_memset(void *to, int byte, size_t bytes);

#pragma GCC visibility pop
FR_END_C

#endif
