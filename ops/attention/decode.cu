/* Attention on tensor cores, for a tile of eight rows. Keys and values go from memory straight to the
 * registers that the products read, since a product's inner dimension may come in any order.
 *
 * TF32 holds 16-bit floats and int8 differences exactly. Float32 operands, the weights among them, go through
 * as a high part and a remainder. In the names below, g is lane / 4 and t is lane % 4, as for fr_mma_tf32. */
#include "problem.cuh"

/* A warp has about 8 KiB of keys and values in flight: this many groups of eight keys. */
FR_HOST_DEVICE static constexpr int groups_for(fr_dtype dtype, int width) {
    const int groups = 512 / (width * bytes_in(dtype));
    return groups < 1 ? 1 : groups > 4 ? 4 : groups;
}

FR_HOST_DEVICE static constexpr int residents_for(fr_dtype dtype, int width) { return width <= 128 ? 3 : 2; }

/* An int8 becomes the low byte of a float near 2^23, from which `offset` is subtracted. */
#define INT8_BIAS (8388608.0f + 128)

template <int N> DEVICE void unpack(const packed<N> &v, fr_dtype dtype, float offset, float *to) {
    if (dtype == FR_INT8) {
        UNROLL
        for (int i = 0; i < N; i++)
            to[i] = __uint_as_float(__byte_perm(v.words[i / 4] ^ 0x80808080u, 0x4B000000u, 0x7440 + i % 4)) -
                    offset;
    } else {
        widen(v, dtype, to);
    }
}

template <fr_dtype C, int W>
static __global__ void __launch_bounds__(ATTENTION_WARPS *WARP, residents_for(C, W)) decode(const problem p) {
    /* A key is read by four lanes and a value by eight, KN and VN elements at a time. */
    constexpr int GROUPS = groups_for(C, W), KN = lanes_in(C), VN = KN * 8 > W ? W / 8 : KN;
    constexpr int K_LOADS = W / (4 * KN), V_LOADS = W / (8 * VN), STEP = 8 * GROUPS * ATTENTION_WARPS;
    __shared__ union {
        float4 queries[W / 8][WARP]; /* each lane's `a` for each product: rows 8 to 15 are the remainders */
        float sums[ATTENTION_WARPS][TILE_ROWS][W + 1];
    } shared;
    __shared__ float peaks[ATTENTION_WARPS][TILE_ROWS], totals[ATTENTION_WARPS][TILE_ROWS];
    __shared__ int64_t numbers[TILE_ROWS];

    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, g = lane / 4, t = lane % 4,
              width = (int)p.width;
    const item it = item_of(p, STEP);
    const query_row r = row_of(p, it, g);
    constexpr int OWN_PRODUCTS = W / 8 / ATTENTION_WARPS;
    const fr_dtype query_dtype = C == FR_INT8 ? C : p.query.dtype == FR_FLOAT32 ? FR_FLOAT32 : C;
    const int64_t query_base = offset_in(p.query.values, it.batch, r.position, r.head);
    const float query_offset =
        C == FR_INT8 ? INT8_BIAS + zero_point_at(p.query, it.batch, r.position, r.head) : 0;
    packed<1> elements[2 * OWN_PRODUCTS];
    bool wanted[2 * OWN_PRODUCTS];
    UNROLL
    for (int i = 0; i < 2 * OWN_PRODUCTS; i++) {
        const int product = warp * OWN_PRODUCTS + i / 2,
                  d = (product / (KN / 2) * 4 + t) * KN + product % (KN / 2) * 2 + i % 2;
        wanted[i] = r.exists && d < width;
        elements[i] = fetch<1>(p.query.values.data, query_base + d, query_dtype, wanted[i]);
    }
    UNROLL
    for (int i = 0; i < 2 * OWN_PRODUCTS; i += 2) {
        float a, b;
        unpack(elements[i], query_dtype, query_offset, &a);
        unpack(elements[i + 1], query_dtype, query_offset, &b);
        shared.queries[warp * OWN_PRODUCTS + i / 2][lane] =
            wanted[i] ? make_float4(a, tf32_remainder(a), b, tf32_remainder(b)) : make_float4(0, 0, 0, 0);
    }
    if (warp == 0 && t == 0) numbers[g] = r.number;
    const float scale = p.scale * scale_at(p.query, it.batch, r.position, r.head);
    const bool plain = p.softcap == 0 && !p.mask.data, has_remainders = p.query.dtype == FR_FLOAT32;
    const int64_t key_base = offset_in(p.key.values, it.batch, 0, it.kv_head) + t * KN,
                  value_base = offset_in(p.value.values, it.batch, 0, it.kv_head) + g * VN;
    __syncthreads();

    float sums[W / 16][4] = {}, peak = -INFINITY, total = 0;
    for (int64_t first = it.keys.begin + warp * 8 * GROUPS; first < it.keys.end; first += STEP) {
        const int left = (int)fr_min(it.keys.end - first, 8 * GROUPS);
        packed<KN> keys[GROUPS][K_LOADS];
        packed<VN> values[GROUPS][2][V_LOADS];
        /* Of int8 keys and values, each lane fetches the parameters of one. */
        float key_zero = 0, key_scale = 0, value_zero = 0, value_scale = 0;
        if (C == FR_INT8 && lane < left) {
            key_zero = zero_point_at(p.key, it.batch, first + lane, it.kv_head);
            key_scale = scale_at(p.key, it.batch, first + lane, it.kv_head);
            value_zero = zero_point_at(p.value, it.batch, first + lane, it.kv_head);
            value_scale = scale_at(p.value, it.batch, first + lane, it.kv_head);
        }
        UNROLL
        for (int j = 0; j < GROUPS; j++) {
            const int64_t start = key_base + (first + 8 * j + g) * p.key.values.token;
            UNROLL
            for (int i = 0; i < K_LOADS; i++)
                keys[j][i] = fetch<KN>(p.key.values.data, start + i * 4 * KN, C,
                                       8 * j + g < left && (4 * i + t) * KN < width);
        }
        UNROLL
        for (int j = 0; j < 2 * GROUPS; j++) {
            const int key = j / 2 * 8 + 2 * t + j % 2;
            const int64_t start = value_base + (first + key) * p.value.values.token;
            UNROLL
            for (int i = 0; i < V_LOADS; i++)
                values[j / 2][j % 2][i] = fetch<VN>(p.value.values.data, start + i * 8 * VN, C,
                                                    key < left && (8 * i + g) * VN < width);
        }

        float products[GROUPS][4] = {}, offsets[GROUPS][2] = {};
        UNROLL
        for (int j = 0; j < GROUPS && C == FR_INT8; j++)
            offsets[j][0] = INT8_BIAS + __shfl_sync(WHOLE_WARP, key_zero, 8 * j + g);
        UNROLL
        for (int i = 0; i < K_LOADS; i++) {
            float4 q[KN / 2];
            UNROLL
            for (int e = 0; e < KN / 2; e++) q[e] = shared.queries[i * (KN / 2) + e][lane];
            UNROLL
            for (int j = 0; j < GROUPS; j++) {
                float k[KN];
                unpack(keys[j][i], C, offsets[j][0], k);
                UNROLL
                for (int e = 0; e < KN / 2; e++) {
                    fr_mma_tf32(products[j], q[e].x, q[e].y, q[e].z, q[e].w, k[2 * e], k[2 * e + 1]);
                    if (C == FR_FLOAT32)
                        fr_mma_tf32(products[j], q[e].x, q[e].y, q[e].z, q[e].w, tf32_remainder(k[2 * e]),
                                    tf32_remainder(k[2 * e + 1]));
                }
            }
        }

        /* The online softmax. A lane has the scores of row g for keys 2t and 2t + 1 of each group. */
        const bool whole = plain && first >= r.keys.begin && first + 8 * GROUPS <= r.keys.end;
        float weights[GROUPS][2], largest = peak;
        UNROLL
        for (int j = 0; j < 2 * GROUPS; j++) {
            const int key = j / 2 * 8 + 2 * t + j % 2;
            float score =
                (products[j / 2][j % 2] + (has_remainders ? finite_part(products[j / 2][2 + j % 2]) : 0)) *
                scale;
            if (C == FR_INT8) score *= __shfl_sync(WHOLE_WARP, key_scale, key);
            if (!whole && r.exists) score = score_of(p, it.batch, r, first + key, score);
            weights[j / 2][j % 2] = score;
            largest = fmaxf(largest, score);
        }
        largest = fmaxf(largest, __shfl_xor_sync(WHOLE_WARP, largest, 1));
        largest = fmaxf(largest, __shfl_xor_sync(WHOLE_WARP, largest, 2));
        const float decay = weight_of(peak, largest);
        peak = largest;
        total *= decay;
        float remainders[GROUPS][2];
        UNROLL
        for (int j = 0; j < 2 * GROUPS; j++) {
            const int key = j / 2 * 8 + 2 * t + j % 2;
            float weight = weight_of(weights[j / 2][j % 2], peak);
            total += weight;
            if (C == FR_INT8) {
                weight *= __shfl_sync(WHOLE_WARP, value_scale, key);
                offsets[j / 2][j % 2] = INT8_BIAS + __shfl_sync(WHOLE_WARP, value_zero, key);
            }
            weights[j / 2][j % 2] = weight;
            remainders[j / 2][j % 2] = tf32_remainder(weight);
        }

        /* The values are the left operand, so a lane has the sums of rows 2t and 2t + 1. Tensor cores
         * truncate as they add, so each step's sums start from zero. */
        const float decays[] = {__shfl_sync(WHOLE_WARP, decay, 8 * t),
                                __shfl_sync(WHOLE_WARP, decay, 8 * t + 4)};
        UNROLL
        for (int i = 0; i < V_LOADS; i++) {
            float added[VN / 2][4] = {};
            UNROLL
            for (int j = 0; j < GROUPS; j++) {
                float a[VN], b[VN];
                unpack(values[j][0][i], C, offsets[j][0], a);
                unpack(values[j][1][i], C, offsets[j][1], b);
                UNROLL
                for (int e = 0; e < VN; e += 2) {
                    fr_mma_tf32(added[e / 2], a[e], a[e + 1], b[e], b[e + 1], weights[j][0], weights[j][1]);
                    fr_mma_tf32(added[e / 2], finite_part(a[e]), finite_part(a[e + 1]), finite_part(b[e]),
                                finite_part(b[e + 1]), remainders[j][0], remainders[j][1]);
                    if (C == FR_FLOAT32)
                        fr_mma_tf32(added[e / 2], tf32_remainder(a[e]), tf32_remainder(a[e + 1]),
                                    tf32_remainder(b[e]), tf32_remainder(b[e + 1]), weights[j][0],
                                    weights[j][1]);
                }
            }
            UNROLL
            for (int e = 0; e < 2 * VN; e++) {
                float &sum = sums[i * (VN / 2) + e / 4][e % 4];
                sum = sum * decays[e % 2] + added[e / 4][e % 4];
            }
        }
    }

    sum_lanes(&total, 4);
    __syncthreads();
    if (t == 0) peaks[warp][g] = peak, totals[warp][g] = it.span.known ? total : NAN;
    UNROLL
    for (int e = 0; e < W / 4; e++)
        shared.sums[warp][2 * t + e % 2][(e / (2 * VN) * 8 + g) * VN + e % (2 * VN) / 2] = sums[e / 4][e % 4];
    __syncthreads();
    for (int row = warp; row < it.rows; row += ATTENTION_WARPS) {
        float shares[ATTENTION_WARPS];
        peak = -INFINITY, total = 0;
        UNROLL
        for (int w = 0; w < ATTENTION_WARPS; w++) peak = fmaxf(peak, peaks[w][row]);
        UNROLL
        for (int w = 0; w < ATTENTION_WARPS; w++)
            total += (shares[w] = weight_of(peaks[w][row], peak)) * totals[w][row];
        float *partial = p.splits.value > 1 ? partial_of(p, numbers[row], it.split) : NULL;
        if (partial && lane == 0) partial[width] = peak, partial[width + 1] = total;
        for (int d = lane; d < width; d += WARP) {
            float sum = 0;
            UNROLL
            for (int w = 0; w < ATTENTION_WARPS; w++) sum += shares[w] * shared.sums[w][row][d];
            if (partial)
                partial[d] = sum;
            else
                store_result(p, numbers[row], d, sum, total);
        }
    }
}

template <fr_dtype C, int W> static decode_kernel kernel_of() {
    return {decode<C, W>, 8 * groups_for(C, W) * ATTENTION_WARPS, residents_for(C, W)};
}

template <fr_dtype C> static decode_kernel kernel_for(int64_t width) {
    return width <= 64 ? kernel_of<C, 64>() : width <= 128 ? kernel_of<C, 128>() : kernel_of<C, 256>();
}

decode_kernel decode_kernel_for(fr_dtype dtype, int64_t width) {
    return dtype == FR_INT8 ? kernel_for<FR_INT8>(width) : WITH_FLOAT(dtype, kernel_for, width);
}
