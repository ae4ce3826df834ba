#include "groups.h"

#include <ferrule/cuda.cuh>

template <int floats> static __global__ void use_shared(const float *x) {
    __shared__ float first[floats], second[floats];
    if (threadIdx.x == 0) first[0] = second[0] = *x;
}

/* It drops CUDA's error, so only a finding can tell. Only the last kernel is allowed more memory. */
fr_status launch_cuda(fr_context *ctx, const groups_launch_args *a) {
    void (*const kernels[])(const float *) = {use_shared<1>, use_shared<4096>,
#ifdef FR_SIMULATED /* nvcc refuses it */
                                              use_shared<8192>,
#endif
                                              use_shared<2>};
    const int64_t *grid = a->grid.data, *block = a->block.data;
    cudaFuncSetAttribute(use_shared<2>, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)a->allowed);
    kernels[a->kernel]<<<dim3(grid[0], grid[1], grid[2]), dim3(block[0], block[1], block[2]), a->dynamic,
                         fr_stream(ctx)>>>((const float *)a->x.data);
    cudaGetLastError();
    return FR_OK;
}
