/* CUDA's language and runtime for the simulated device. C sources get the runtime alone. */
#ifndef FERRULE_SIMULATED_RUNTIME_H
#define FERRULE_SIMULATED_RUNTIME_H

/* `__global__`, `__shared__`, `__launch_bounds__` and launches are left for the build to rewrite. */
#define __host__
#define __device__
#define __constant__
#define __grid_constant__
#define __noinline__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))

#include "cuda_runtime_api.h"

#ifdef __CUDACC__
#include "intrinsics.cuh"
#include "launch.cuh"
#include "threads.cuh"
#endif

#endif
