/* What kernels, launches and shared variables are rewritten to, and the runtime's overloads for C++. */
#ifndef FERRULE_SIMULATED_LAUNCH_CUH
#define FERRULE_SIMULATED_LAUNCH_CUH

#include "vector_types.cuh"

#include <type_traits>

#ifdef __clang__
struct fr_sim_built_with_clang;
#endif

namespace std {
using ::fr_sim_memcpy;
using ::fr_sim_memset;
} // namespace std

/* Each thread runs its own copy of the closure, and so has its own arguments. */
template <typename closure>
void fr_sim_kernel(const closure &body, const char *name, unsigned most_threads = 1024, int = 0, int = 0) {
    auto run = [](const void *arguments) {
        closure own = *(const closure *)arguments;
        own();
    };
    fr_sim_defer(name, run, &body, sizeof body, most_threads);
}

/* Inlined, so that a finding has the launch's line. */
inline __attribute__((always_inline)) void fr_sim_run(dim3 grid, dim3 block, size_t shared_bytes = 0,
                                                      cudaStream_t stream = 0) {
    fr_sim_launch(grid, block, shared_bytes, stream);
}

template <typename array> std::remove_extent_t<array> (&fr_sim_dynamic(const char *name))[] {
    return *(std::remove_extent_t<array>(*)[])fr_sim_shared(name, 0);
}

template <typename type> cudaError_t cudaMalloc(type **memory, size_t bytes) {
    return cudaMalloc((void **)memory, bytes);
}

template <typename type> cudaError_t cudaHostAlloc(type **memory, size_t bytes, unsigned flags) {
    return cudaHostAlloc((void **)memory, bytes, flags);
}

inline cudaError_t cudaMemsetAsync(void *to, int byte, size_t bytes) {
    return cudaMemsetAsync(to, byte, bytes, 0);
}

inline cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind) {
    return cudaMemcpyAsync(to, from, bytes, kind, 0);
}

template <typename type>
cudaError_t cudaMemcpyToSymbolAsync(const type &symbol, const void *from, size_t bytes, size_t offset = 0,
                                    cudaMemcpyKind = cudaMemcpyDefault, cudaStream_t = 0) {
    return offset + bytes > sizeof symbol
               ? cudaErrorInvalidValue
               : cudaMemcpy((char *)&symbol + offset, from, bytes, cudaMemcpyDefault);
}
#define cudaMemcpyToSymbol cudaMemcpyToSymbolAsync

template <typename... types>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *found, void (*kernel)(types...)) {
    return cudaFuncGetAttributes(found, (const void *)kernel);
}

template <typename... types>
cudaError_t cudaFuncSetAttribute(void (*kernel)(types...), cudaFuncAttribute attribute, int value) {
    /* Calling a kernel runs none of it, and tells the simulator which it is. */
    alignas(128) static char zeros[32768];
    if (kernel) kernel(*(types *)zeros...);
    return cudaFuncSetAttribute((const void *)kernel, attribute, value);
}

template <typename function>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, function, int threads, size_t) {
    *blocks = threads > 0 ? 2048 / threads : 0;
    return cudaSuccess;
}

#endif
