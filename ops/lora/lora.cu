/* The LoRA operators on a GPU: each finds its tokens' adapters, and chooses between tokens.cu and tiles.cu.
 */
#include "ferrule.h"

#include "product.cuh"

/* Runs that are shorter than this on average leave most of a tile empty. */
enum { SHORTEST_RUN = 4 };

struct runs {
    integers adapters, lengths;
    int64_t count;
    fr_reporter bad_length;
};

/* A warp finds the adapters of 32 tokens, going through the runs 32 at a time. A negative length leaves all
 * later tokens with no known place, so they get an index that is out of range. */
static __global__ void __launch_bounds__(THREADS)
    spread_runs(const product p, const runs given, int64_t *found) {
    const int lane = threadIdx.x % WARP;
    const int64_t token = thread_number();
    const bool reports = token < WARP;
    int64_t adapter = -1, before = 0;
    bool placed = false;
    for (int64_t first = 0; first < given.count && (reports || before <= token - lane + WARP);
         first += WARP) {
        const int64_t run = first + lane;
        int64_t own = run < given.count ? integer_at(given.adapters, run) : -1;
        const int64_t length = run < given.count ? integer_at(given.lengths, run) : 0;
        if (reports && own >= p.adapters) fr_report_element(p.reporter, run, own);
        if (reports && length < 0) fr_report_element(given.bad_length, run, length);
        if (length < 0) own = p.adapters;
        int64_t end = length < 0 ? p.tokens : fr_min(length, p.tokens);
        for (int distance = 1; distance < WARP; distance *= 2) {
            const int64_t earlier = __shfl_up_sync(WHOLE_WARP, end, distance);
            if (lane >= distance) end += earlier;
        }
        end += before;
        before = fr_min(__shfl_sync(WHOLE_WARP, end, WARP - 1), p.tokens);
        int holder = 0;
        for (int distance = WARP / 2; distance > 0; distance /= 2)
            if (__shfl_sync(WHOLE_WARP, end, holder + distance - 1) <= token) holder += distance;
        own = __shfl_sync(WHOLE_WARP, own, holder);
        if (!placed && token < before) adapter = own, placed = true;
    }
    if (token < p.tokens) found[token] = adapter;
}

struct half_of_lora {
    const fr_tensor *x, *weight, *y;
    int64_t offset;
    float scale;
    bool expands;
};

static bool has_work(const half_of_lora &h) {
    return h.x->sizes[0] > 0 && h.weight->sizes[1] > 0 && (!h.expands || h.weight->sizes[2] > 0);
}

static product product_of(const half_of_lora &h) {
    product p = {};
    p.x = {h.x->data, h.x->strides[0], h.x->dtype};
    p.weight = {h.weight->data, h.weight->strides[1], h.weight->dtype};
    p.y = {fr_at(h.y, h.offset), h.y->strides[0], h.y->dtype};
    p.adapter_stride = h.weight->strides[0];
    p.adapters = h.weight->sizes[0], p.outputs = h.weight->sizes[1], p.inputs = h.weight->sizes[2];
    p.tokens = h.x->sizes[0];
    p.scale = h.scale;
    return p;
}

static bool reads_in_groups(const half_of_lora &h, int count) {
    return h.weight->sizes[2] % count == 0 && is_aligned(h.x, count) && is_aligned(h.weight, count);
}

static fr_status by_token(fr_context *ctx, const half_of_lora &h, const product &p) {
    return (h.expands ? expand_tokens : shrink_tokens)(ctx, p, reads_in_groups(h, lanes_in(p.weight.dtype)));
}

static fr_status with_indices(fr_context *ctx, const half_of_lora &h, const fr_tensor *indices) {
    if (!has_work(h)) return FR_OK;
    product p = product_of(h);
    p.indices = integers_of(indices);
    FR_TRY(fr_reporter_for(ctx, "indices < N", &p.reporter));
    return by_token(ctx, h, p);
}

static fr_status with_runs(fr_context *ctx, const half_of_lora &h, const fr_tensor *adapters,
                           const fr_tensor *lengths) {
    runs given = {integers_of(adapters), integers_of(lengths), adapters->sizes[0], {}};
    if (!has_work(h) || given.count == 0) return FR_OK;
    product p = product_of(h);
    const device_facts *facts = facts_of(ctx);
    int64_t *found = facts ? (int64_t *)fr_device_scratch(ctx, p.tokens, sizeof *found) : NULL;
    if (!found) return FR_ERROR;
    FR_TRY(fr_reporter_for(ctx, "lora_indices < N", &p.reporter));
    FR_TRY(fr_reporter_for(ctx, "seq_len >= 0", &given.bad_length));
    FR_TRY(FR_LAUNCH(ctx, spread_runs, blocks_for(p.tokens, THREADS), THREADS, 0, p, given, found));
    p.indices = {found, true};
    p.reporter = {};
    const bool fits = h.expands ? reads_in_groups(h, 4) && is_aligned(h.y, 8) && h.offset % 8 == 0 &&
                                      p.outputs % 8 == 0 && p.y.dtype == p.weight.dtype
                                : reads_in_groups(h, 8);
    if (!facts->has_mma || !fits || p.tokens < SHORTEST_RUN * given.count ||
        (p.x.dtype != p.weight.dtype && p.x.dtype != FR_FLOAT32))
        return by_token(ctx, h, p);
    return (h.expands ? expand_tiles : shrink_tiles)(ctx, p);
}

fr_status bgmv_shrink_cuda(fr_context *ctx, const ferrule_bgmv_shrink_args *a) {
    return with_indices(ctx, {&a->x, &a->weight, &a->y, 0, (float)a->scale, false}, &a->indices);
}

fr_status bgmv_expand_cuda(fr_context *ctx, const ferrule_bgmv_expand_args *a) {
    return with_indices(ctx, {&a->x, &a->weight, &a->y, a->slice_offset, 1, true}, &a->indices);
}

fr_status sgmv_shrink_cuda(fr_context *ctx, const ferrule_sgmv_shrink_args *a) {
    return with_runs(ctx, {&a->x, &a->weight, &a->y, 0, (float)a->scale, false}, &a->lora_indices,
                     &a->seq_len);
}

fr_status sgmv_expand_cuda(fr_context *ctx, const ferrule_sgmv_expand_args *a) {
    return with_runs(ctx, {&a->x, &a->weight, &a->y, a->slice_offset, 1, true}, &a->lora_indices,
                     &a->seq_len);
}

fr_status lora_add_cuda(fr_context *ctx, const ferrule_lora_add__args *a) {
    const fr_tensor *inner = fr_allocate(ctx, FR_FLOAT32, FR_INTS(a->T, a->R));
    if (!inner) return FR_ERROR;
    FR_TRY(with_indices(ctx, {&a->x, &a->lora_a, inner, 0, (float)a->scale, false}, &a->indices));
    return with_indices(ctx, {inner, &a->lora_b, &a->y, a->slice_offset, 1, true}, &a->indices);
}
