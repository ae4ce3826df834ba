/* LoRA where each token may have an adapter of its own, so the weights are the traffic. A run of threads
 * (threadIdx.x) shares the inputs of a few outputs. */
#include "product.cuh"

enum { OUTPUTS = 4 };

template <fr_dtype W, int N>
DEVICE void add_products(const product &p, int64_t token, int64_t adapter, int64_t first, int64_t step,
                         float *sums) {
    const bool known = adapter >= 0 && adapter < p.adapters;
    const int64_t start = adapter * p.adapter_stride + first * p.weight.stride;
#pragma unroll 2
    for (int64_t k = threadIdx.x * N; known && k < p.inputs; k += blockDim.x * N) {
        packed<N> weights[OUTPUTS];
        UNROLL
        for (int i = 0; i < OUTPUTS; i++)
            weights[i] = fetch<N>(p.weight.data, start + i * step * p.weight.stride + k, W,
                                  first + i * step < p.outputs);
        float x[N], w[N];
        load<N>(p.x.data, token * p.x.stride + k, p.x.dtype, x);
        UNROLL
        for (int i = 0; i < OUTPUTS; i++) {
            widen(weights[i], W, w);
            UNROLL
            for (int e = 0; e < N; e++) sums[i] += x[e] * w[e];
        }
    }
}

/* A block has OUTPUTS * blockDim.y outputs of one token, interleaved so that neighbours read neighbours. */
template <fr_dtype W, int N, bool EXPANDS>
static __global__ void __launch_bounds__(THREADS) multiply(const product p, const divisor parts) {
    int64_t token = blockIdx.x;
    const int64_t first = split_off(&token, parts) * OUTPUTS * blockDim.y + threadIdx.y;
    const int64_t adapter = adapter_of(p, token, first == 0 && threadIdx.x == 0),
                  row = token * p.y.stride + first;
    if (adapter < 0) return;
    float sums[OUTPUTS] = {};
    packed<1> old[OUTPUTS];
    UNROLL
    for (int i = 0; i < OUTPUTS; i++)
        old[i] = fetch<1>(p.y.data, row + i * blockDim.y, p.y.dtype,
                          EXPANDS && threadIdx.x == 0 && first + i * blockDim.y < p.outputs);
    add_products<W, N>(p, token, adapter, first, blockDim.y, sums);
    sum_over_x<OUTPUTS>(sums);
    UNROLL
    for (int i = 0; i < OUTPUTS; i++) {
        if (threadIdx.x > 0 || first + i * blockDim.y >= p.outputs) return;
        float y;
        widen(old[i], p.y.dtype, &y);
        y = EXPANDS ? y + sums[i] : sums[i] * p.scale;
        store_one(p.y.data, row + i * blockDim.y, p.y.dtype, adapter < p.adapters ? y : NAN);
    }
}

template <fr_dtype W> static fr_status launch(fr_context *ctx, const product &p, bool wide, bool expands) {
    constexpr int N = lanes_in(W);
    const int lanes = lanes_for(fr_ceil_div(p.inputs, 2 * (wide ? N : 1)), THREADS);
    const dim3 block(lanes, THREADS / lanes);
    const int64_t blocks_of_token = fr_ceil_div(p.outputs, OUTPUTS * block.y);
    void (*kernel)(product, divisor) = expands ? (wide ? multiply<W, N, true> : multiply<W, 1, true>)
                                               : (wide ? multiply<W, N, false> : multiply<W, 1, false>);
    return FR_LAUNCH(ctx, kernel, blocks_for(p.tokens * blocks_of_token, 1), block, 0, p,
                     divisor_of(blocks_of_token));
}

fr_status shrink_tokens(fr_context *ctx, const product &p, bool wide) {
    return WITH_FLOAT(p.weight.dtype, launch, ctx, p, wide, false);
}

fr_status expand_tokens(fr_context *ctx, const product &p, bool wide) {
    return WITH_FLOAT(p.weight.dtype, launch, ctx, p, wide, true);
}
