/* LoRA for runs of tokens, where x or y is the traffic and plain arithmetic could not keep up with it.
 *
 * A tile is 16 tokens, and goes through the tensor cores once for each adapter in it. Operands go from memory
 * straight to the registers that the products read, and a float32 one as a high part and a remainder. In the
 * names below, g is lane / 4 and t is lane % 4, as for fr_mma_tf32: a lane has tokens g and g + 8. */
#include "product.cuh"

enum { TILE = 16, SHRINK_WARPS = 8, EXPAND_WARPS = 4, EXPAND_GROUPS = 2 };

/* c += x * w over a lane's N inputs. Tensor cores truncate as they add, so each call's sum starts from zero.
 */
template <fr_dtype X, fr_dtype W, int N>
DEVICE void add_product(float c[4], const float (*x)[N], const packed<N> &weights) {
    float w[N], added[4] = {};
    widen(weights, W, w);
    UNROLL
    for (int e = 0; e < N; e += 2) {
        if (X == FR_FLOAT32)
            fr_mma_tf32(added, tf32_remainder(x[0][e]), tf32_remainder(x[1][e]), tf32_remainder(x[0][e + 1]),
                        tf32_remainder(x[1][e + 1]), w[e], w[e + 1]);
        if (W == FR_FLOAT32)
            fr_mma_tf32(added, x[0][e], x[1][e], x[0][e + 1], x[1][e + 1], tf32_remainder(w[e]),
                        tf32_remainder(w[e + 1]));
        fr_mma_tf32(added, x[0][e], x[1][e], x[0][e + 1], x[1][e + 1], w[e], w[e + 1]);
    }
    UNROLL
    for (int i = 0; i < 4; i++) c[i] += added[i];
}

/* Goes through a tile's adapters. Lanes 0 to 15 hold those of its tokens. */
struct adapters_left {
    int64_t own;
    unsigned tokens;
};

DEVICE adapters_left adapters_in(const product &p, int64_t first_token) {
    const int lane = threadIdx.x % WARP;
    const int64_t own = lane < TILE ? adapter_of(p, first_token + lane, false) : -1;
    return {own, __ballot_sync(WHOLE_WARP, own >= 0)};
}

/* Gives the next adapter's tokens, a bit for each. */
DEVICE unsigned take_adapter(adapters_left *left, int64_t *adapter) {
    *adapter = __shfl_sync(WHOLE_WARP, left->own, __ffs((int)left->tokens) - 1);
    const unsigned tokens = __ballot_sync(WHOLE_WARP, left->own == *adapter);
    left->tokens &= ~tokens;
    return tokens;
}

/* A block has one tile and 8 * COLUMNS outputs, with its warps across the inputs. */
template <fr_dtype X, fr_dtype W, int COLUMNS>
static __global__ void __launch_bounds__(SHRINK_WARPS *WARP)
    shrink(const product p, unsigned blocks_of_tile) {
    constexpr int N = X == FR_FLOAT32 ? 4 : 8, DEPTH = COLUMNS > 2 ? 2 : 4, SPAN = DEPTH * 4 * N;
    __shared__ float partial[SHRINK_WARPS][TILE][8 * COLUMNS + 1];
    const int warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    const int64_t first_token = (int64_t)(blockIdx.x / blocks_of_tile) * TILE,
                  first = (int64_t)(blockIdx.x % blocks_of_tile) * 8 * COLUMNS;
    for (adapters_left left = adapters_in(p, first_token); left.tokens;) {
        int64_t adapter;
        const unsigned tokens = take_adapter(&left, &adapter);
        const int64_t weight_start = adapter * p.adapter_stride + (first + g) * p.weight.stride;
        float sums[COLUMNS][4] = {};
        for (int64_t base = warp * SPAN; base < p.inputs && adapter < p.adapters;
             base += SHRINK_WARPS * SPAN) {
            packed<N> inputs[DEPTH][2], weights[DEPTH][COLUMNS];
            UNROLL
            for (int i = 0; i < DEPTH; i++) {
                const int64_t k = base + (4 * i + t) * N;
                UNROLL
                for (int half = 0; half < 2; half++)
                    inputs[i][half] = fetch<N>(p.x.data, (first_token + g + 8 * half) * p.x.stride + k, X,
                                               k < p.inputs && (tokens >> (g + 8 * half) & 1));
                UNROLL
                for (int j = 0; j < COLUMNS; j++)
                    weights[i][j] = fetch<N>(p.weight.data, weight_start + 8 * j * p.weight.stride + k, W,
                                             k < p.inputs && first + 8 * j + g < p.outputs);
            }
            UNROLL
            for (int i = 0; i < DEPTH; i++) {
                float x[2][N];
                widen(inputs[i][0], X, x[0]);
                widen(inputs[i][1], X, x[1]);
                UNROLL
                for (int j = 0; j < COLUMNS; j++) add_product<X, W, N>(sums[j], x, weights[i][j]);
            }
        }
        __syncthreads();
        UNROLL
        for (int e = 0; e < 4 * COLUMNS; e++)
            partial[warp][g + e % 4 / 2 * 8][e / 4 * 8 + 2 * t + e % 2] = sums[e / 4][e % 4];
        __syncthreads();
        for (int e = threadIdx.x; e < TILE * 8 * COLUMNS; e += SHRINK_WARPS * WARP) {
            const int token = e / (8 * COLUMNS), column = e % (8 * COLUMNS);
            if (!(tokens >> token & 1) || first + column >= p.outputs) continue;
            float sum = adapter < p.adapters ? 0 : NAN;
            UNROLL
            for (int w = 0; w < SHRINK_WARPS; w++) sum += partial[w][token][column];
            store_one(p.y.data, (first_token + token) * p.y.stride + first + column, p.y.dtype,
                      sum * p.scale);
        }
    }
}

/* A warp has one tile and EXPAND_GROUPS groups of 32 outputs. The four products of a group take its outputs
 * in such an order that a lane ends with eight neighbours. */
template <fr_dtype X, fr_dtype W>
static __global__ void __launch_bounds__(EXPAND_WARPS *WARP)
    expand(const product p, unsigned blocks_of_tile) {
    const int warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    const int64_t first_token = (int64_t)(blockIdx.x / blocks_of_tile) * TILE,
                  first = ((int64_t)(blockIdx.x % blocks_of_tile) * EXPAND_WARPS + warp) * EXPAND_GROUPS * 32;
    if (first >= p.outputs) return;
    const int64_t row = (first_token + g) * p.y.stride + first + 8 * t;
    packed<8> old[EXPAND_GROUPS][2];
    UNROLL
    for (int i = 0; i < 2 * EXPAND_GROUPS; i++)
        old[i / 2][i % 2] =
            fetch<8>(p.y.data, row + i % 2 * 8 * p.y.stride + i / 2 * 32, p.y.dtype,
                     first_token + g + i % 2 * 8 < p.tokens && first + i / 2 * 32 + 8 * t < p.outputs);
    for (adapters_left left = adapters_in(p, first_token); left.tokens;) {
        int64_t adapter;
        const unsigned tokens = take_adapter(&left, &adapter);
        const int64_t output = first + g / 2 * 8 + g % 2,
                      weight_start = adapter * p.adapter_stride + output * p.weight.stride;
        float sums[EXPAND_GROUPS][4][4] = {};
        for (int64_t base = 0; base < p.inputs && adapter < p.adapters; base += 16) {
            const int64_t k = base + 4 * t;
            packed<4> weights[EXPAND_GROUPS][4];
            UNROLL
            for (int j = 0; j < 4 * EXPAND_GROUPS; j++)
                weights[j / 4][j % 4] =
                    fetch<4>(p.weight.data, weight_start + (j / 4 * 32 + j % 4 * 2) * p.weight.stride + k, W,
                             k < p.inputs && output + j / 4 * 32 < p.outputs);
            float x[2][4];
            UNROLL
            for (int half = 0; half < 2; half++)
                widen(fetch<4>(p.x.data, (first_token + g + 8 * half) * p.x.stride + k, X,
                               k < p.inputs && (tokens >> (g + 8 * half) & 1)),
                      X, x[half]);
            UNROLL
            for (int j = 0; j < 4 * EXPAND_GROUPS; j++)
                add_product<X, W, 4>(sums[j / 4][j % 4], x, weights[j / 4][j % 4]);
        }
        UNROLL
        for (int i = 0; i < 2 * EXPAND_GROUPS; i++) {
            if (!(tokens >> (g + i % 2 * 8) & 1) || first + i / 2 * 32 + 8 * t >= p.outputs) continue;
            float y[8];
            widen(old[i / 2][i % 2], p.y.dtype, y);
            UNROLL
            for (int e = 0; e < 8; e++)
                y[e] += adapter < p.adapters ? sums[i / 2][e / 2][i % 2 * 2 + e % 2] : NAN;
            store<8>(p.y.data, row + i % 2 * 8 * p.y.stride + i / 2 * 32, p.y.dtype, y);
        }
    }
}

typedef void (*tile_kernel)(product, unsigned);

static fr_status launch(fr_context *ctx, const product &p, tile_kernel kernel, int outputs, int warps) {
    const int64_t blocks_of_tile = fr_ceil_div(p.outputs, outputs);
    return FR_LAUNCH(ctx, kernel, blocks_for(fr_ceil_div(p.tokens, TILE) * blocks_of_tile, 1), warps * WARP,
                     0, p, (unsigned)blocks_of_tile);
}

template <fr_dtype W> static fr_status shrink_with(fr_context *ctx, const product &p) {
    const bool same = p.x.dtype == W;
    if (p.outputs <= 16)
        return launch(ctx, p, same ? shrink<W, W, 2> : shrink<FR_FLOAT32, W, 2>, 16, SHRINK_WARPS);
    return launch(ctx, p, same ? shrink<W, W, 4> : shrink<FR_FLOAT32, W, 4>, 32, SHRINK_WARPS);
}

template <fr_dtype W> static fr_status expand_with(fr_context *ctx, const product &p) {
    return launch(ctx, p, p.x.dtype == W ? expand<W, W> : expand<FR_FLOAT32, W>,
                  EXPAND_WARPS * EXPAND_GROUPS * 32, EXPAND_WARPS);
}

fr_status shrink_tiles(fr_context *ctx, const product &p) {
    return WITH_FLOAT(p.weight.dtype, shrink_with, ctx, p);
}
fr_status expand_tiles(fr_context *ctx, const product &p) {
    return WITH_FLOAT(p.weight.dtype, expand_with, ctx, p);
}
