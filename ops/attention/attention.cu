/* The attention operators on a GPU: the plan, the kernel for heads that decode.cu cannot take, and the merge.
 */
#include "ferrule.h"

#include "problem.cuh"

enum { WIDEST_HEAD = 256, MERGE_WARPS = 8 };

/* A warp takes 32 keys at a time: a lane for each to score it, and then lanes across the values. Its sums
 * stay in `partials`, so a head may have any width. */
static __global__ void __launch_bounds__(WARP) attend_any_width(const problem p) {
    __shared__ float weights[TILE_ROWS][WARP], decays[TILE_ROWS], peaks[TILE_ROWS], totals[TILE_ROWS];
    __shared__ query_row tile[TILE_ROWS];
    const int lane = threadIdx.x;
    const item it = item_of(p, WARP);
    if (lane < TILE_ROWS)
        tile[lane] = row_of(p, it, lane), peaks[lane] = -INFINITY, totals[lane] = it.span.known ? 0 : NAN;
    __syncthreads();
    for (int row = 0; row < it.rows; row++)
        for (int64_t d = lane; d < p.width; d += WARP) partial_of(p, tile[row].number, it.split)[d] = 0;

    for (int64_t first = it.keys.begin; first < it.keys.end; first += WARP) {
        const int64_t key = first + lane;
        const int count = (int)fr_min(WARP, it.keys.end - first);
        float products[TILE_ROWS] = {};
        for (int64_t d = 0; d < p.width && lane < count; d++) {
            const float k = element_at(p.key, it.batch, key, it.kv_head, d);
            UNROLL
            for (int row = 0; row < TILE_ROWS; row++)
                if (row < it.rows)
                    products[row] += k * element_at(p.query, it.batch, tile[row].position, tile[row].head, d);
        }
        const float key_scale = lane < count ? scale_at(p.key, it.batch, key, it.kv_head) : 0,
                    value_scale = lane < count ? scale_at(p.value, it.batch, key, it.kv_head) : 0;
        UNROLL
        for (int row = 0; row < TILE_ROWS; row++) {
            if (row >= it.rows) break;
            const query_row &r = tile[row];
            const float scale = p.scale * scale_at(p.query, it.batch, r.position, r.head),
                        before = peaks[row];
            const float score = score_of(p, it.batch, r, key, products[row] * scale * key_scale);
            float peak = fmaxf(before, score);
            for (int distance = WARP / 2; distance > 0; distance /= 2)
                peak = fmaxf(peak, __shfl_xor_sync(WHOLE_WARP, peak, distance));
            const float weight = weight_of(score, peak);
            float total = weight;
            sum_lanes(&total, WARP);
            weights[row][lane] = weight * value_scale;
            __syncthreads();
            if (lane > 0) continue;
            decays[row] = weight_of(before, peak);
            totals[row] = totals[row] * decays[row] + total;
            peaks[row] = peak;
        }
        __syncthreads();
        for (int64_t d = lane; d < p.width; d += WARP) {
            float sums[TILE_ROWS] = {};
            for (int i = 0; i < count; i++) {
                const float v = element_at(p.value, it.batch, first + i, it.kv_head, d);
                UNROLL
                for (int row = 0; row < TILE_ROWS; row++)
                    if (row < it.rows) sums[row] += weights[row][i] * v;
            }
            UNROLL
            for (int row = 0; row < TILE_ROWS; row++) {
                if (row >= it.rows) break;
                float *sum = partial_of(p, tile[row].number, it.split) + d;
                *sum = *sum * decays[row] + sums[row];
            }
        }
        __syncthreads();
    }
    if (lane >= it.rows) return;
    float *partial = partial_of(p, tile[lane].number, it.split);
    partial[p.width] = peaks[lane], partial[p.width + 1] = totals[lane];
}

/* A block merges 32 elements of one row, with its warps across the splits. */
static __global__ void __launch_bounds__(MERGE_WARPS *WARP) merge_splits(const problem p) {
    __shared__ float sums[MERGE_WARPS][WARP], totals[MERGE_WARPS];
    const unsigned parts = (unsigned)fr_ceil_div(p.width, WARP);
    const int64_t row = blockIdx.x / parts, d = (int64_t)(blockIdx.x % parts) * WARP + threadIdx.x;
    float peak = -INFINITY, sum = 0, total = 0;
    for (int64_t split = threadIdx.x; split < p.splits.value; split += WARP)
        peak = fmaxf(peak, partial_of(p, row, split)[p.width]);
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        peak = fmaxf(peak, __shfl_xor_sync(WHOLE_WARP, peak, distance));
#pragma unroll 4
    for (int64_t split = threadIdx.y; split < p.splits.value; split += blockDim.y) {
        const float *partial = partial_of(p, row, split), share = weight_of(partial[p.width], peak);
        total += share * partial[p.width + 1];
        sum += share * partial[d < p.width ? d : 0];
    }
    sums[threadIdx.y][threadIdx.x] = sum;
    if (threadIdx.x == 0) totals[threadIdx.y] = total;
    __syncthreads();
    if (threadIdx.y > 0 || d >= p.width) return;
    for (unsigned w = 1; w < blockDim.y; w++) sum += sums[w][threadIdx.x], total += totals[w];
    store_result(p, row, d, sum, total);
}

static __global__ void __launch_bounds__(THREADS)
    write_caches(const problem p, const operand key, const operand value, const divisor width) {
    int64_t batch = thread_number();
    const int64_t d = split_off(&batch, width), head = split_off(&batch, p.kv_heads),
                  token = split_off(&batch, p.queries);
    if (batch >= p.batch) return;
    const extent e = extent_of(p, batch, false);
    if (!e.known) return;
    store_one(p.key.values.data, offset_in(p.key.values, batch, e.position + token, head) + d, p.key.dtype,
              element_at(key, batch, token, head, d));
    store_one(p.value.values.data, offset_in(p.value.values, batch, e.position + token, head) + d,
              p.value.dtype, element_at(value, batch, token, head, d));
}

static strided strided_of(const fr_tensor *t) {
    return {t->data, t->strides[0], t->strides[1], t->strides[2]};
}
static operand floats_of(const fr_tensor *t) { return {strided_of(t), {}, {}, t->dtype}; }

static operand quantized_of(const fr_tensor *t, const fr_tensor *zero_points, const fr_tensor *scales) {
    return {strided_of(t), strided_of(zero_points), strided_of(scales), t->dtype};
}

/* The three argument structs have these names in common. */
template <typename arguments> static problem problem_of(const arguments *a, bool cross) {
    problem p = {};
    if (fr_present(&a->mask))
        p.mask = {a->mask.data, a->mask.strides[0], a->mask.strides[2], a->mask.strides[1]};
    p.out = a->out.data;
    p.mask_dtype = a->mask.dtype, p.out_dtype = a->out.dtype;
    p.batch = a->B, p.width = a->D;
    p.queries = divisor_of(a->S), p.kv_heads = divisor_of(a->Hkv), p.group = divisor_of(a->Hq / a->Hkv);
    p.capacity = a->L;
    p.scale = (float)(a->has_scale ? a->scale : 1 / sqrt((double)a->D));
    p.softcap = (float)a->softcap;
    p.causal = a->is_causal;
    p.all_keys = cross || (p.mask.data && !p.causal);
    p.start_pos = a->start_pos;
    p.window = a->has_window ? a->window : INT64_MAX;
    p.starts = integers_of(&a->starts), p.lengths = integers_of(&a->lengths);
    return p;
}

/* The most keys that a tile can attend. With `lengths` only the device knows, so this is a bound. */
static int64_t most_keys(const problem &p) {
    const int64_t keys = p.lengths.data || p.all_keys ? p.capacity : p.start_pos + p.queries.value;
    return p.window < keys ? fr_min(keys, p.window + TILE_ROWS) : keys;
}

/* As many splits as fill the device once. With more items than that, a few even out the last wave. */
static int64_t splits_for(int64_t items, int64_t steps, int64_t residents) {
    const int64_t wanted = items * 2 <= residents ? residents / items : fr_ceil_div(4 * residents, items);
    return fr_max(1, fr_min(wanted, steps / (items * 2 <= residents ? 1 : 8)));
}

/* All memory is taken before `new_rows`, if given, are written to the caches. */
static fr_status attend(fr_context *ctx, problem p, const fr_tensor *key, const fr_tensor *value,
                        const operand *new_rows) {
    const int64_t rows = p.batch * p.queries.value * p.kv_heads.value * p.group.value;
    if (rows == 0 || p.width == 0) return FR_OK;
    const device_facts *facts = facts_of(ctx);
    if (!facts) return FR_ERROR;
    FR_TRY(fr_reporter_for(ctx, "0 <= starts <= L", &p.bad_start));
    FR_TRY(fr_reporter_for(ctx, new_rows ? "S <= lengths <= L - starts" : "0 <= lengths <= L - starts",
                           &p.bad_length));
    const int lanes = lanes_in(key->dtype);
    const bool on_tensor_cores = facts->has_mma && p.width <= WIDEST_HEAD && p.width % lanes == 0 &&
                                 is_aligned(key, lanes) && is_aligned(value, lanes);
    const decode_kernel kernel =
        on_tensor_cores ? decode_kernel_for(key->dtype, p.width) : decode_kernel{attend_any_width, WARP, 16};
    p.tiles = divisor_of(fr_ceil_div(p.queries.value * p.group.value, TILE_ROWS));
    const int64_t items = p.batch * p.kv_heads.value * p.tiles.value;
    p.splits = divisor_of(
        splits_for(items, fr_ceil_div(most_keys(p), kernel.step), facts->multiprocessors * kernel.residents));
    if (p.splits.value > 1 || !on_tensor_cores) {
        p.partials =
            (float *)fr_device_scratch(ctx, rows * p.splits.value, (p.width + 2) * (int64_t)sizeof(float));
        if (!p.partials) return FR_ERROR;
    }
    if (new_rows)
        FR_TRY(FR_LAUNCH(ctx, write_caches, blocks_for(rows / p.group.value * p.width, THREADS), THREADS, 0,
                         p, new_rows[0], new_rows[1], divisor_of(p.width)));
    FR_TRY(FR_LAUNCH(ctx, kernel.function, blocks_for(items * p.splits.value, 1),
                     on_tensor_cores ? ATTENTION_WARPS * WARP : WARP, 0, p));
    if (!p.partials) return FR_OK;
    const dim3 block(WARP, lanes_for(fr_ceil_div(p.splits.value, 4), MERGE_WARPS));
    return FR_LAUNCH(ctx, merge_splits, blocks_for(rows * fr_ceil_div(p.width, WARP), 1), block, 0, p);
}

fr_status attention_cuda(fr_context *ctx, const ferrule_attention_args *a) {
    problem p = problem_of(a, a->cross);
    p.query = floats_of(&a->query), p.key = floats_of(&a->key), p.value = floats_of(&a->value);
    return attend(ctx, p, &a->key, &a->value, NULL);
}

fr_status quantized_attention_cuda(fr_context *ctx, const ferrule_quantized_attention_args *a) {
    problem p = problem_of(a, a->cross);
    p.query = quantized_of(&a->query, &a->q_zero_points, &a->q_scales);
    p.key = quantized_of(&a->key, &a->k_zero_points, &a->k_scales);
    p.value = quantized_of(&a->value, &a->v_zero_points, &a->v_scales);
    return attend(ctx, p, &a->key, &a->value, NULL);
}

fr_status cached_attention_cuda(fr_context *ctx, const ferrule_cached_attention_args *a) {
    problem p = problem_of(a, false);
    p.query = floats_of(&a->query), p.key = floats_of(&a->key_cache), p.value = floats_of(&a->value_cache);
    p.least_length = a->S;
    const operand new_rows[] = {floats_of(&a->key), floats_of(&a->value)};
    return attend(ctx, p, &a->key_cache, &a->value_cache, new_rows);
}
