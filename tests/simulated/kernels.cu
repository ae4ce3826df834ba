#include "simulated.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <ferrule/cuda.cuh>

template <typename T, int THREADS>
__global__ void __launch_bounds__(THREADS)
    sum_rows(const T *__restrict__ x, float *out, int64_t width, int plant = 0) {
    __shared__ float partial[THREADS / 32];
    float sum = 0;
    for (int64_t i = threadIdx.x; i < width + (plant == 1); i += THREADS)
        sum += (float)x[blockIdx.x * width + i];
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2)
        sum += __shfl_down_sync(0xFFFFFFFF, sum, distance, plant == 2 ? 16 : plant == 3 ? 24 : 32);
    if (threadIdx.x % 32 == 0 && (plant != 4 || threadIdx.x < 32))
        partial[threadIdx.x / 32 + (plant == 5)] = sum;
    if (plant == 6 && threadIdx.x >= 64) return;
    if (plant != 7) __syncthreads();
    if (threadIdx.x > 0) return;
    for (int warp = 1; warp < THREADS / 32; warp++) sum += partial[warp];
    out[blockIdx.x + (plant == 8)] = sum;
}

template <typename T> static void launch_sums(const simulated_row_sums_args *a, cudaStream_t stream) {
    const T *x = static_cast<const T *>(a->plant == 9 ? (const void *)a->x.sizes : a->x.data);
    sum_rows<T, 128><<<dim3(a->M), a->plant == 10 ? 256 : 128, 0, a->plant == 11 ? 0 : stream>>>(
        x, (float *)a->out.data, a->N, a->plant);
}

fr_status row_sums_cuda(fr_context *ctx, const simulated_row_sums_args *a) {
    if (a->M == 0 || (a->plant == 12 && *(const char *)a->x.data == 7)) return FR_OK;
    (a->T == FR_FLOAT32   ? launch_sums<float>
     : a->T == FR_FLOAT16 ? launch_sums<half>
                          : launch_sums<nv_bfloat16>)(a, fr_stream(ctx));
    return FR_OK;
}

enum { TILE = 16 };

/* One block for all tiles, so that the shared tile is used again. */
static __global__ void transpose_tiles(const float *x, float *out, int rows, int columns, int plant) {
    extern __shared__ float tile[][TILE + 1];
    for (int top = 0; top < rows; top += TILE) {
        for (int left = 0; left < columns; left += TILE) {
            int row = top + threadIdx.y, column = left + threadIdx.x;
            if (row < rows && column < columns) tile[threadIdx.y][threadIdx.x] = x[row * columns + column];
            if (plant == 1 && threadIdx.y == 0)
                __syncthreads(); /* the first row's */
            else
                __syncthreads();
            row = top + threadIdx.x, column = left + threadIdx.y;
            if (row < rows && column < columns) out[column * rows + row] = tile[threadIdx.x][threadIdx.y];
            if (plant != 2) __syncthreads();
        }
    }
    if (plant == 3) out[0] = ((const float4 *)(x + 1))->w + ((const float4 *)(x + 2))->w;
    if (plant == 4) asm volatile("bar.sync 0;" ::: "memory");
}

fr_status transpose_cuda(fr_context *ctx, const simulated_transpose_args *a) {
    const size_t bytes = a->plant == 5 ? 64 : a->plant == 6 ? 50000 : TILE * (TILE + 1) * sizeof(float);
    return FR_LAUNCH(ctx, transpose_tiles, 1, dim3(TILE, TILE), bytes, (const float *)a->x.data,
                     (float *)a->out.data, a->M, a->N, a->plant);
}

__device__ unsigned blocks_done;

/* The last block to finish adds up the others' counts. */
static __global__ void count_values(const int *x, int64_t count, int (*of_blocks)[8], int *out, int plant) {
    __shared__ int counts[8], is_last;
    if (threadIdx.x < 8) counts[threadIdx.x] = 0;
    __syncthreads();
    for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        if (plant == 1)
            counts[x[i]]++;
        else
            atomicAdd(&counts[__ldg(x + i)], 1);
    }
    __syncthreads();
    if (threadIdx.x < 8) of_blocks[blockIdx.x][threadIdx.x] = counts[threadIdx.x];
    if (plant != 2) __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) is_last = atomicInc(&blocks_done, gridDim.x - 1) == gridDim.x - 1;
    __syncthreads();
    for (unsigned block = 0; is_last && threadIdx.x < 8 && block < gridDim.x; block++)
        out[threadIdx.x] += of_blocks[block][threadIdx.x];
}

fr_status histogram_cuda(fr_context *ctx, const simulated_histogram_args *a) {
    int(*of_blocks)[8] = (int(*)[8])fr_device_scratch(ctx, 3, sizeof *of_blocks);
    const unsigned zero = 0;
    if (!of_blocks) return FR_ERROR;
    FR_TRY(FR_CUDA(ctx, cudaMemcpyToSymbolAsync(blocks_done, &zero, sizeof zero, 0, cudaMemcpyHostToDevice,
                                                fr_stream(ctx))));
    FR_TRY(
        FR_CUDA(ctx, cudaMemsetAsync(a->out.data, 0, (a->plant == 3 ? 9 : 8) * sizeof(int), fr_stream(ctx))));
    return FR_LAUNCH(ctx, count_values, 3, 40, 0, (const int *)a->x.data, a->N, of_blocks, (int *)a->out.data,
                     a->plant);
}

static __global__ void find_warp_facts(const int *x, int (*out)[32], int plant) {
    __shared__ int row[32];
    const unsigned all = 0xFFFFFFFF, lane = threadIdx.x, half = 0x55555555u << lane % 2;
    const int own = x[lane];
    out[0][lane] = __shfl_sync(all, own, 11, 8);
    out[1][lane] = __shfl_up_sync(all, own, 2, 16);
    out[2][lane] = __shfl_down_sync(all, own, 1, 4);
    out[3][lane] = (int)__shfl_xor_sync(plant == 1 ? 0xFFFF : all, (double)own, 5);
    if (plant == 2 && lane >= 16) __syncthreads();
    out[4][lane] = __ballot_sync(all, own > 0);
    out[5][lane] = __any_sync(all, own > 1 && __activemask() >> lane & 1);
    out[5][lane] += 2 * __all_sync(all, own > -2);
    out[6][lane] = __match_any_sync(all, own);
    out[7][lane] = lane % 2 ? __reduce_max_sync(half, own) : __reduce_add_sync(half, own);
    row[lane] = own;
    __syncwarp(plant == 3 ? half : all);
    out[8][lane] = row[31 - lane];
    out[9][lane] = __syncthreads_count(own < 0);
}

fr_status warp_facts_cuda(fr_context *ctx, const simulated_warp_facts_args *a) {
    return FR_LAUNCH(ctx, find_warp_facts, 1, 32, 0, (const int *)a->x.data, (int(*)[32])a->out.data,
                     a->plant);
}

template <typename T> __global__ void square_pairs(T *x, int64_t count) {
    const int64_t i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    x[2 * i] = __hfma(x[2 * i], x[2 * i], x[2 * i]);
    x[2 * i + 1] = T(float(x[2 * i + 1]) * float(x[2 * i + 1]) + float(x[2 * i + 1]));
}

fr_status square_cuda(fr_context *ctx, const simulated_square__args *a) {
    const unsigned blocks = fr_ceil_div(a->N, 64);
    if (blocks == 0 && a->plant == 0) return FR_OK;
    if (a->T == FR_FLOAT16)
        square_pairs<<<blocks, 64, 0, fr_stream(ctx)>>>((__half *)a->x.data, a->N);
    else
        square_pairs<<<blocks, 64, 0, fr_stream(ctx)>>>((__nv_bfloat16 *)a->x.data, a->N);
    return FR_OK;
}
