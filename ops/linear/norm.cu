/* RMS norm. A row belongs to a run of threads that keep it in registers, so it is read once. */
#include "ferrule.h"

#include "../common/device.cuh"

enum { KEPT = 4 };

struct normalization {
    rows x;
    const void *weight;
    void *out;
    int64_t count, width;
    fr_dtype weight_dtype;
    float eps;
};

template <int N> DEVICE float sum_of_squares(const packed<N> &v, fr_dtype dtype) {
    float x[N], sum = 0;
    widen(v, dtype, x);
    UNROLL
    for (int i = 0; i < N; i++) sum += x[i] * x[i];
    return sum;
}

/* For a row whose squares overflow float32. That is so rare that each thread reads all of it. */
static __device__ __noinline__ float wide_factor(const void *x, int64_t start, int64_t width, fr_dtype dtype,
                                                 float eps) {
    double sum = 0;
    for (int64_t d = 0; d < width; d++) {
        const double value = load_one(x, start + d, dtype);
        sum += value * value;
    }
    return (float)(1 / sqrt(sum / (double)width + eps));
}

template <int N>
DEVICE void scale(const normalization &job, fr_dtype dtype, const packed<N> &v, int64_t row, int64_t d,
                  float factor) {
    float x[N], weight[N];
    widen(v, dtype, x);
    load<N>(job.weight, d, job.weight_dtype == FR_FLOAT32 ? FR_FLOAT32 : dtype, weight);
    UNROLL
    for (int i = 0; i < N; i++) x[i] = x[i] * factor * weight[i];
    store<N>(job.out, row * job.width + d, dtype, x);
}

template <fr_dtype T, int N>
static __global__ void __launch_bounds__(1024) normalize(const normalization job) {
    const int64_t row = (int64_t)blockIdx.x * blockDim.y + threadIdx.y,
                  width = row < job.count ? job.width : 0;
    const int64_t start = row_start(job.x, row), first = threadIdx.x * N, step = blockDim.x * N;
    packed<N> kept[KEPT];
    UNROLL
    for (int i = 0; i < KEPT; i++)
        kept[i] = fetch<N>(job.x.data, start + first + i * step, T, first + i * step < width);
    float sum = 0;
    for (int64_t d = first + KEPT * step; d < width; d += step)
        sum += sum_of_squares(fetch<N>(job.x.data, start + d, T), T);
    UNROLL
    for (int i = 0; i < KEPT; i++) sum += sum_of_squares(kept[i], T);
    sum_over_x<1>(&sum);
    const float factor = isinf(sum) ? wide_factor(job.x.data, start, width, T, job.eps)
                                    : 1 / sqrtf(sum / (float)job.width + job.eps);
    UNROLL
    for (int i = 0; i < KEPT; i++)
        if (first + i * step < width) scale(job, T, kept[i], row, first + i * step, factor);
    for (int64_t d = first + KEPT * step; d < width; d += step)
        scale(job, T, fetch<N>(job.x.data, start + d, T), row, d, factor);
}

template <fr_dtype T>
static fr_status launch(fr_context *ctx, const ferrule_rms_norm_args *a, const normalization &job) {
    constexpr int N = lanes_in(T);
    const bool wide =
        a->D % N == 0 && is_aligned(&a->x, N) && is_aligned(&a->weight, N) && is_aligned(&a->out, N);
    /* With few rows, more threads on each get its loads out sooner. */
    const int lanes = lanes_for(fr_ceil_div(a->D, (wide ? N : 1) * (job.count < 256 ? 1 : KEPT)), 1024);
    const dim3 block(lanes, (unsigned)fr_max(128 / lanes, 1));
    void (*kernel)(normalization) = wide ? normalize<T, N> : normalize<T, 1>;
    return FR_LAUNCH(ctx, kernel, blocks_for(job.count, block.y), block, 0, job);
}

fr_status rms_norm_cuda(fr_context *ctx, const ferrule_rms_norm_args *a) {
    if (fr_numel(&a->x) == 0) return FR_OK;
    normalization job = {{}, a->weight.data, a->out.data, fr_numel(&a->x) / a->D, a->D, a->W, (float)a->eps};
    FR_TRY(rows_of(ctx, &a->x, &job.x));
    return WITH_FLOAT(a->T, launch, ctx, a, job);
}
