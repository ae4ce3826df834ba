/* The projections and the rotation happen here. Attention is a call to the operators of that family. */
#include "../linear/norm.h"
#include "blocks.h"
#include "ferrule_calls.h"

/* A tensor of rank 4 that holds its own geometry. Use it only through `seen`. */
typedef struct view {
    fr_tensor tensor;
    int64_t sizes[4], strides[4];
} view;

static const fr_tensor *seen(view *v) {
    v->tensor.rank = 4;
    v->tensor.sizes = v->sizes;
    v->tensor.strides = v->strides;
    return &v->tensor;
}

/* Heads [first, first + count) of a contiguous [B, S, all, width] array. */
static view heads_of(const attention_plan *plan, void *data, fr_dtype dtype, int64_t all, int64_t width,
                     int64_t first, int64_t count) {
    return (view){{.data = (char *)data + first * width * fr_dtype_size(dtype), .dtype = dtype},
                  {plan->a->B, plan->a->S, count, width},
                  {plan->a->S * all * width, all * width, width, 1}};
}

#define HEADS(plan, data, dtype, width, first, count)                                                        \
    seen((view[]){heads_of(plan, data, dtype, (plan)->all_heads, width, first, count)})

/* The keys' or the values' half of a [2, B, L, Hkv] tensor. */
static view half_of(const fr_tensor *t, int half) {
    return (view){{.data = fr_at(t, half * t->strides[0]), .dtype = t->dtype, .handle = t->handle},
                  {t->sizes[1], t->sizes[2], t->sizes[3], 1},
                  {t->strides[1], t->strides[2], t->strides[3], 1}};
}

static void rotate_head(float *head, const void *cosines, const void *sines, fr_dtype dtype, int64_t half) {
    for (int64_t d = 0; d < half; d += FR_LANES) {
        const int64_t count = half - d;
        fr_vf x = fr_vload_some(head, d, FR_FLOAT32, count),
              y = fr_vload_some(head, half + d, FR_FLOAT32, count);
        fr_vstore_some(head, d, FR_FLOAT32, count,
                       x * fr_vload_some(cosines, d, dtype, count) -
                           y * fr_vload_some(sines, d, dtype, count));
        fr_vstore_some(head, half + d, FR_FLOAT32, count,
                       y * fr_vload_some(cosines, half + d, dtype, count) +
                           x * fr_vload_some(sines, half + d, dtype, count));
    }
}

static void rotate_tokens(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const attention_plan *plan = data;
    const ferrule_attention_block_args *a = plan->a;
    for (int64_t token = begin; token < end; token++) {
        const void *cosines = fr_at(&a->cos, fr_offset(&a->cos, 2, token)),
                   *sines = fr_at(&a->sin, fr_offset(&a->sin, 2, token));
        for (int64_t h = 0; h < a->heads + a->Hkv; h++) {
            float *head = plan->qkv + (token * plan->all_heads + h) * a->D;
            const fr_tensor *norm = h < a->heads ? &a->q_norm_weight : &a->k_norm_weight;
            if (fr_present(norm)) normalize_row(head, FR_FLOAT32, norm, (float)a->eps, head, FR_FLOAT32);
            rotate_head(head, cosines, sines, a->A, a->D / 2);
        }
    }
}

#define GIVEN(a, name) ((a)->has_##name ? &(a)->name : NULL)

static fr_status attend_to_floats(fr_context *ctx, const attention_plan *plan, const fr_tensor *mask,
                                  const fr_tensor *out) {
    const ferrule_attention_block_args *a = plan->a;
    return ferrule_cached_attention_out_call(
        ctx, HEADS(plan, plan->qkv, FR_FLOAT32, a->D, 0, a->heads),
        HEADS(plan, plan->qkv, FR_FLOAT32, a->D, a->heads, a->Hkv),
        HEADS(plan, plan->qkv, FR_FLOAT32, a->D, a->heads + a->Hkv, a->Hkv), &a->key_cache, &a->value_cache,
        a->start_pos, mask, true, GIVEN(a, scale), GIVEN(a, window), NULL,
        fr_present(&a->starts) ? &a->starts : NULL, NULL, out);
}

/* For each token and head. */
typedef struct quantized {
    float *scales;
    int8_t *levels, *zeros;
} quantized;

static fr_status reserve(fr_context *ctx, const attention_plan *plan, quantized *q) {
    const int64_t count = plan->a->B * plan->a->S * plan->all_heads;
    q->scales = fr_scratch(ctx, count, plan->a->D + 5);
    if (!q->scales) return FR_ERROR;
    q->levels = (int8_t *)(q->scales + count);
    q->zeros = q->levels + count * plan->a->D;
    return FR_OK;
}

typedef enum direction { TO_CACHES, FROM_CACHES } direction;

static fr_status copy_rows(fr_context *ctx, direction way, const fr_tensor *cache, int64_t position,
                           const fr_tensor *outside) {
    fr_tensor place = *cache;
    place.data = fr_at(cache, position * cache->strides[1]);
    place.sizes = outside->sizes;
    return way == TO_CACHES ? fr_copy(ctx, &place, outside) : fr_copy(ctx, outside, &place);
}

/* The keys and values at the queries' positions. */
static fr_status copy_tokens(fr_context *ctx, const attention_plan *plan, direction way, const quantized *q) {
    const ferrule_attention_block_args *a = plan->a;
    for (int half = 0; half < 2; half++) {
        const int64_t first = a->heads + half * a->Hkv;
        view zeros = half_of(&a->zero_points, half), scales = half_of(&a->scales, half);
        FR_TRY(copy_rows(ctx, way, half ? &a->value_cache : &a->key_cache, a->start_pos,
                         HEADS(plan, q->levels, FR_INT8, a->D, first, a->Hkv)));
        FR_TRY(copy_rows(ctx, way, seen(&zeros), a->start_pos,
                         HEADS(plan, q->zeros, FR_INT8, 1, first, a->Hkv)));
        FR_TRY(copy_rows(ctx, way, seen(&scales), a->start_pos,
                         HEADS(plan, q->scales, FR_FLOAT32, 1, first, a->Hkv)));
    }
    return FR_OK;
}

static bool is_padding(const ferrule_attention_block_args *a, int64_t row, int64_t position) {
    return (fr_present(&a->starts) && position < fr_index_at(&a->starts, row)) ||
           (fr_present(&a->mask) && !*(const bool *)fr_at(&a->mask, row * a->mask.strides[0] + position));
}

/* Subtracts `offsets` from the keys. At position 0 it first sets them to the mean of those attended. */
static void center_keys(const attention_plan *plan, float *offsets) {
    const ferrule_attention_block_args *a = plan->a;
    const int64_t width = a->KeyWidth, step = plan->all_heads * a->D;
    for (int64_t row = 0; row < a->B; row++, offsets += width) {
        float *keys = plan->qkv + row * a->S * step + a->Inner;
        if (a->start_pos == 0) {
            int64_t count = 0;
            __builtin_memset(offsets, 0, (size_t)width * sizeof(float));
            for (int64_t s = 0; s < a->S; s++) {
                if (is_padding(a, row, s)) continue;
                count++;
                for (int64_t d = 0; d < width; d++) offsets[d] += keys[s * step + d];
            }
            for (int64_t d = 0; d < width; d++) offsets[d] /= (float)fr_max(count, 1);
        }
        for (int64_t s = 0; s < a->S; s++)
            for (int64_t d = 0; d < width; d++) keys[s * step + d] -= offsets[d];
    }
}

static fr_status attend_to_integers(fr_context *ctx, const attention_plan *plan, const fr_tensor *mask,
                                    const fr_tensor *out) {
    const ferrule_attention_block_args *a = plan->a;
    const int64_t all = plan->all_heads;
    quantized fresh, old;
    FR_TRY(reserve(ctx, plan, &fresh));
    FR_TRY(reserve(ctx, plan, &old));
    const bool sets_offsets = fr_present(&a->key_offsets) && a->start_pos == 0;
    float *offsets = sets_offsets ? fr_scratch(ctx, a->B * a->KeyWidth, sizeof(float)) : a->key_offsets.data;
    if (sets_offsets && !offsets) return FR_ERROR;
    if (offsets) center_keys(plan, offsets);
    FR_TRY(ferrule_quantize_per_token_out_call(ctx, HEADS(plan, plan->qkv, FR_FLOAT32, a->D, 0, all),
                                               HEADS(plan, fresh.levels, FR_INT8, a->D, 0, all),
                                               HEADS(plan, fresh.zeros, FR_INT8, 1, 0, all),
                                               HEADS(plan, fresh.scales, FR_FLOAT32, 1, 0, all)));
    FR_TRY(copy_tokens(ctx, plan, FROM_CACHES, &old));
    FR_TRY(copy_tokens(ctx, plan, TO_CACHES, &fresh));
    view zeros[] = {half_of(&a->zero_points, 0), half_of(&a->zero_points, 1)},
         scales[] = {half_of(&a->scales, 0), half_of(&a->scales, 1)};
    const fr_status status = ferrule_quantized_attention_out_call(
        ctx, HEADS(plan, fresh.levels, FR_INT8, a->D, 0, a->heads), &a->key_cache, &a->value_cache,
        a->start_pos, mask, true, GIVEN(a, scale), HEADS(plan, fresh.zeros, FR_INT8, 1, 0, a->heads),
        HEADS(plan, fresh.scales, FR_FLOAT32, 1, 0, a->heads), seen(zeros), seen(scales), seen(zeros + 1),
        seen(scales + 1), GIVEN(a, window), NULL, fr_present(&a->starts) ? &a->starts : NULL, NULL, false,
        out);
    /* Attention may run out of memory, and a call that fails must leave the caches as they were. */
    if (status != FR_OK) FR_TRY(copy_tokens(ctx, plan, TO_CACHES, &old));
    if (status == FR_OK && sets_offsets)
        __builtin_memcpy(a->key_offsets.data, offsets, (size_t)(a->B * a->KeyWidth) * sizeof(float));
    return status;
}

fr_status plan_attention(fr_context *ctx, const ferrule_attention_block_args *a, attention_plan *plan) {
    const int64_t tokens = a->B * a->S, all_heads = a->heads + 2 * a->Hkv;
    *plan = (attention_plan){
        .a = a,
        .qkv = fr_scratch(ctx, tokens, (all_heads + a->heads) * a->D * (int64_t)sizeof(float)),
        .all_heads = all_heads,
        .in = {.of_many = true,
               .inputs = a->K,
               .norm = &a->norm_weight,
               .eps = (float)a->eps,
               .matrices = {{&a->q_weight, &a->q_bias, a->Inner},
                            {&a->k_weight, &a->k_bias, a->KeyWidth},
                            {&a->v_weight, &a->v_bias, a->KeyWidth}}},
        .out = {.of_many = true, .inputs = a->Inner, .matrices = {{&a->o_weight, &a->o_bias, a->K}}}};
    if (!plan->qkv) return FR_ERROR;
    FR_TRY(plan_projection(ctx, &plan->in, tokens));
    return plan_projection(ctx, &plan->out, tokens);
}

fr_status run_attention(fr_context *ctx, const attention_plan *plan) {
    const ferrule_attention_block_args *a = plan->a;
    const int64_t tokens = a->B * a->S;
    const rows attended = {plan->qkv + tokens * plan->all_heads * a->D, FR_FLOAT32};
    run_projection(ctx, &plan->in, tokens, rows_of(&a->x), (rows){0}, (rows){plan->qkv, FR_FLOAT32});
    fr_parallel_for(ctx, tokens, 16384 / (plan->all_heads * a->D), rotate_tokens, (void *)plan);

    view mask = {a->mask, {a->B, 1, 1, a->L}, {fr_present(&a->mask) ? a->mask.strides[0] : 0, 0, 0, 1}},
         result = heads_of(plan, attended.data, FR_FLOAT32, a->heads, a->D, 0, a->heads);
    FR_TRY((a->C == FR_INT8 ? attend_to_integers : attend_to_floats)(
        ctx, plan, fr_present(&a->mask) ? seen(&mask) : NULL, seen(&result)));
    run_projection(ctx, &plan->out, tokens, attended, a->residual ? rows_of(&a->x) : (rows){0},
                   rows_of(&a->out));
    return FR_OK;
}

fr_status attention_block_cpu(fr_context *ctx, const ferrule_attention_block_args *a) {
    if (a->B * a->S == 0) return FR_OK;
    attention_plan plan;
    FR_TRY(plan_attention(ctx, a, &plan));
    return run_attention(ctx, &plan);
}
