#include "cuda_add.h"

#include <ferrule/cuda.cuh>

static __global__ void add(const float *x, const float *y, float alpha, float *out, int64_t count) {
    int64_t step = (int64_t)gridDim.x * blockDim.x;
    for (int64_t i = (int64_t)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += step)
        out[i] = x[i] + alpha * y[i];
}

/* The tensors' device is current by now, and FR_LAUNCH uses PyTorch's current stream on it. */
fr_status add_cuda(fr_context *ctx, const cuda_add_add_args *a) {
    int64_t count = fr_numel(&a->x);
    if (count == 0) return FR_OK;
    unsigned threads = 256, blocks = (unsigned)fr_min(fr_ceil_div(count, threads), 65535);
    return FR_LAUNCH(ctx, add, blocks, threads, 0, (const float *)a->x.data, (const float *)a->y.data,
                     (float)a->alpha, (float *)a->out.data, count);
}
