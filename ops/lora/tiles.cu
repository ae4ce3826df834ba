/* LoRA for runs of tokens, where x or y is the traffic and plain arithmetic could not keep up with it.
 *
 * A warp takes TILES tiles of 16 tokens through the tensor cores, once for each adapter among them. Operands
 * go from memory straight to the registers that the products read, and a float32 one as a high part and a
 * remainder. In the names below, g is lane / 4 and t is lane % 4, as for fr_mma_tf32: a lane has tokens g,
 * g + 8 and so on. At a high rank the weights would fill L2's bandwidth, so two tiles share each load. */
#include "product.cuh"

enum { TILE = 16, LOW_RANK = 16, SHRINK_WARPS = 8, EXPAND_WARPS = 4 };

/* c += x * w over a lane's N inputs of two tokens. Tensor cores truncate as they add, so each call's sum
 * starts from zero. */
template <fr_dtype X, fr_dtype W, int N>
DEVICE void add_product(float c[4], const packed<N> *tokens, const packed<N> &weights) {
    float x[N], y[N], w[N], added[4] = {};
    widen(tokens[0], X, x);
    widen(tokens[1], X, y);
    widen(weights, W, w);
    UNROLL
    for (int e = 0; e < N; e += 2) {
        if (X == FR_FLOAT32)
            fr_mma_tf32(added, tf32_remainder(x[e]), tf32_remainder(y[e]), tf32_remainder(x[e + 1]),
                        tf32_remainder(y[e + 1]), finite_part(w[e]), finite_part(w[e + 1]));
        if (W == FR_FLOAT32)
            fr_mma_tf32(added, finite_part(x[e]), finite_part(y[e]), finite_part(x[e + 1]),
                        finite_part(y[e + 1]), tf32_remainder(w[e]), tf32_remainder(w[e + 1]));
        fr_mma_tf32(added, x[e], y[e], x[e + 1], y[e + 1], w[e], w[e + 1]);
    }
    UNROLL
    for (int i = 0; i < 4; i++) c[i] += added[i];
}

/* Goes through the adapters of a warp's tokens. A lane holds that of one. */
struct adapters_left {
    int64_t own;
    unsigned tokens;
};

DEVICE adapters_left adapters_in(const product &p, int64_t first_token, int count) {
    const int lane = threadIdx.x % WARP;
    const int64_t own = lane < count ? adapter_of(p, first_token + lane, false) : -1;
    return {own, __ballot_sync(WHOLE_WARP, own >= 0)};
}

/* Gives the next adapter's tokens, a bit for each. */
DEVICE unsigned take_adapter(adapters_left *left, int64_t *adapter) {
    *adapter = __shfl_sync(WHOLE_WARP, left->own, __ffs((int)left->tokens) - 1);
    const unsigned tokens = __ballot_sync(WHOLE_WARP, left->own == *adapter);
    left->tokens &= ~tokens;
    return tokens;
}

/* A block has 8 * COLUMNS outputs, with its warps across the inputs. */
template <fr_dtype X, fr_dtype W, int TILES, int COLUMNS>
static __global__ void __launch_bounds__(SHRINK_WARPS *WARP, 2) shrink(const product p, const divisor parts) {
    constexpr int N = X == FR_FLOAT32 ? 4 : 8, DEPTH = TILES == 1 ? 4 : 1, SPAN = DEPTH * 4 * N;
    __shared__ float partial[SHRINK_WARPS][TILE][8 * COLUMNS + 1];
    const int warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    int64_t number = blockIdx.x;
    const int64_t first = split_off(&number, parts) * 8 * COLUMNS, first_token = number * TILES * TILE;
    for (adapters_left left = adapters_in(p, first_token, TILES * TILE); left.tokens;) {
        int64_t adapter;
        const unsigned tokens = take_adapter(&left, &adapter);
        const int64_t x_start = (first_token + g) * p.x.stride,
                      weight_start = adapter * p.adapter_stride + (first + g) * p.weight.stride;
        float sums[TILES][COLUMNS][4] = {};
        for (int64_t base = warp * SPAN; base < p.inputs && adapter < p.adapters;
             base += SHRINK_WARPS * SPAN) {
            packed<N> inputs[DEPTH][2 * TILES], weights[DEPTH][COLUMNS];
            UNROLL
            for (int i = 0; i < DEPTH; i++) {
                const int64_t k = base + (4 * i + t) * N;
                UNROLL
                for (int j = 0; j < 2 * TILES; j++)
                    inputs[i][j] = fetch<N>(p.x.data, x_start + 8 * j * p.x.stride + k, X,
                                            k < p.inputs && (tokens >> (g + 8 * j) & 1));
                UNROLL
                for (int j = 0; j < COLUMNS; j++)
                    weights[i][j] = fetch<N>(p.weight.data, weight_start + 8 * j * p.weight.stride + k, W,
                                             k < p.inputs && first + 8 * j + g < p.outputs);
            }
            UNROLL
            for (int i = 0; i < DEPTH; i++) {
                UNROLL
                for (int j = 0; j < TILES * COLUMNS; j++)
                    add_product<X, W, N>(sums[j / COLUMNS][j % COLUMNS], &inputs[i][j / COLUMNS * 2],
                                         weights[i][j % COLUMNS]);
            }
        }
        UNROLL
        for (int tile = 0; tile < TILES; tile++) {
            __syncthreads();
            UNROLL
            for (int e = 0; e < 4 * COLUMNS; e++)
                partial[warp][g + e % 4 / 2 * 8][e / 4 * 8 + 2 * t + e % 2] = sums[tile][e / 4][e % 4];
            __syncthreads();
            for (int e = threadIdx.x; e < TILE * 8 * COLUMNS; e += SHRINK_WARPS * WARP) {
                const int row = e / (8 * COLUMNS), column = e % (8 * COLUMNS), token = tile * TILE + row;
                if (!(tokens >> token & 1) || first + column >= p.outputs) continue;
                float sum = adapter < p.adapters ? 0 : NAN;
                UNROLL
                for (int w = 0; w < SHRINK_WARPS; w++) sum += partial[w][row][column];
                store_one(p.y.data, (first_token + token) * p.y.stride + first + column, p.y.dtype,
                          sum * p.scale);
            }
        }
    }
}

/* A warp has GROUPS groups of 32 outputs. The four products of a group take its outputs in such an order that
 * a lane ends with eight neighbours. */
template <fr_dtype X, fr_dtype W, int TILES, int GROUPS>
static __global__ void __launch_bounds__(EXPAND_WARPS *WARP, 4) expand(const product p, const divisor parts) {
    const int warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    int64_t number = blockIdx.x;
    const int64_t first = (split_off(&number, parts) * EXPAND_WARPS + warp) * GROUPS * 32,
                  first_token = number * TILES * TILE;
    if (first >= p.outputs) return;
    const int64_t x_start = (first_token + g) * p.x.stride,
                  y_start = (first_token + g) * p.y.stride + first + 8 * t;
    packed<8> old[2 * TILES][GROUPS];
    UNROLL
    for (int i = 0; i < 2 * TILES * GROUPS; i++) {
        const int row = i / GROUPS * 8, column = i % GROUPS * 32;
        old[i / GROUPS][i % GROUPS] =
            fetch<8>(p.y.data, y_start + row * p.y.stride + column, W,
                     first_token + g + row < p.tokens && first + column + 8 * t < p.outputs);
    }
    for (adapters_left left = adapters_in(p, first_token, TILES * TILE); left.tokens;) {
        int64_t adapter;
        const unsigned tokens = take_adapter(&left, &adapter);
        const int64_t output = first + g / 2 * 8 + g % 2,
                      weight_start = adapter * p.adapter_stride + output * p.weight.stride;
        float sums[TILES][4 * GROUPS][4] = {};
        for (int64_t k = 4 * t; k < p.inputs + 4 * t && adapter < p.adapters; k += 16) {
            packed<4> inputs[2 * TILES], weights[4 * GROUPS];
            UNROLL
            for (int j = 0; j < 4 * GROUPS; j++)
                weights[j] =
                    fetch<4>(p.weight.data, weight_start + (j / 4 * 32 + j % 4 * 2) * p.weight.stride + k, W,
                             k < p.inputs && output + j / 4 * 32 < p.outputs);
            UNROLL
            for (int j = 0; j < 2 * TILES; j++)
                inputs[j] = fetch<4>(p.x.data, x_start + 8 * j * p.x.stride + k, X,
                                     k < p.inputs && (tokens >> (g + 8 * j) & 1));
            UNROLL
            for (int j = 0; j < 4 * GROUPS * TILES; j++)
                add_product<X, W, 4>(sums[j % TILES][j / TILES], &inputs[j % TILES * 2], weights[j / TILES]);
        }
        UNROLL
        for (int i = 0; i < 2 * TILES * GROUPS; i++) {
            const int eighth = i / GROUPS, group = i % GROUPS;
            if (!(tokens >> (g + 8 * eighth) & 1) || first + 32 * group + 8 * t >= p.outputs) continue;
            float y[8];
            widen(old[eighth][group], W, y);
            UNROLL
            for (int e = 0; e < 8; e++)
                y[e] +=
                    adapter < p.adapters ? sums[eighth / 2][4 * group + e / 2][eighth % 2 * 2 + e % 2] : NAN;
            store<8>(p.y.data, y_start + 8 * eighth * p.y.stride + 32 * group, W, y);
        }
    }
}

static fr_status launch(fr_context *ctx, const product &p, void (*kernel)(product, divisor), int tiles,
                        int outputs, int warps) {
    const int64_t parts = fr_ceil_div(p.outputs, outputs);
    return FR_LAUNCH(ctx, kernel, blocks_for(fr_ceil_div(p.tokens, tiles * TILE) * parts, 1), warps * WARP, 0,
                     p, divisor_of(parts));
}

template <fr_dtype W, int TILES, int COLUMNS>
static fr_status launch_shrink(fr_context *ctx, const product &p) {
    return launch(ctx, p,
                  p.x.dtype == W ? shrink<W, W, TILES, COLUMNS> : shrink<FR_FLOAT32, W, TILES, COLUMNS>,
                  TILES, 8 * COLUMNS, SHRINK_WARPS);
}

template <fr_dtype W, int TILES, int GROUPS>
static fr_status launch_expand(fr_context *ctx, const product &p) {
    return launch(ctx, p, p.x.dtype == W ? expand<W, W, TILES, GROUPS> : expand<FR_FLOAT32, W, TILES, GROUPS>,
                  TILES, EXPAND_WARPS * GROUPS * 32, EXPAND_WARPS);
}

template <fr_dtype W> static fr_status shrink_with(fr_context *ctx, const product &p) {
    return p.outputs <= LOW_RANK ? launch_shrink<W, 1, 2>(ctx, p) : launch_shrink<W, 2, 4>(ctx, p);
}

template <fr_dtype W> static fr_status expand_with(fr_context *ctx, const product &p) {
    return p.inputs <= LOW_RANK ? launch_expand<W, 1, 2>(ctx, p) : launch_expand<W, 2, 1>(ctx, p);
}

fr_status shrink_tiles(fr_context *ctx, const product &p) {
    return WITH_FLOAT(p.weight.dtype, shrink_with, ctx, p);
}
fr_status expand_tiles(fr_context *ctx, const product &p) {
    return WITH_FLOAT(p.weight.dtype, expand_with, ctx, p);
}
