/* The LoRA kernels: each groups its tokens, then runs a shrink, an expand, or both. */
#include "ferrule.h"

#include "groups.h"

#include <stdlib.h>

static int by_adapter(const void *left, const void *right) {
    const token *a = left, *b = right;
    return a->adapter != b->adapter ? (a->adapter > b->adapter) - (a->adapter < b->adapter)
                                    : (a->row > b->row) - (a->row < b->row);
}

/* With no `lengths`, each index is for one token. Tokens that have no adapter are left out. */
static fr_status group_tokens(fr_context *ctx, const fr_tensor *indices, const fr_tensor *lengths,
                              product *p) {
    int64_t rows = p->x->sizes[0], count = 0;
    token *tokens = fr_scratch(ctx, rows, sizeof *tokens);
    group *groups = tokens ? fr_scratch(ctx, rows, sizeof *groups) : NULL;
    if (!groups) return FR_ERROR;
    bool sorted = true;
    for (int64_t i = 0, row = 0; i < indices->sizes[0] && row < rows; i++) {
        int64_t adapter = fr_index_at(indices, i),
                end = row + (lengths ? fr_min(fr_index_at(lengths, i), rows - row) : 1);
        for (; adapter >= 0 && row < end; row++) {
            sorted &= count == 0 || tokens[count - 1].adapter <= adapter;
            tokens[count++] = (token){adapter, row};
        }
        row = end;
    }
    if (!sorted) qsort(tokens, (size_t)count, sizeof *tokens, by_adapter);
    p->groups = groups;
    p->token_count = count;
    for (int64_t i = 0; i < count; i++) {
        bool joins = i > 0 && tokens[i].adapter == tokens[i - 1].adapter &&
                     groups[p->group_count - 1].count < GROUP_TOKENS;
        if (!joins) groups[p->group_count++] = (group){tokens + i, 0};
        groups[p->group_count - 1].count++;
    }
    return FR_OK;
}

static fr_status prepare(fr_context *ctx, product *p, void (*plan)(product *)) {
    p->outputs = p->weight->sizes[1];
    p->inputs = p->weight->sizes[2];
    if (p->group_count == 0 || p->outputs == 0) return FR_OK;
    p->workers = workers_for(ctx, (double)p->token_count * (double)p->outputs * (double)p->inputs,
                             PRODUCTS_PER_WORKER);
    plan(p);
    p->blocks = fr_ceil_div(p->outputs, p->block);
    p->scratch = fr_scratch(ctx, p->workers, p->scratch_size);
    return p->scratch ? FR_OK : FR_ERROR;
}

static void run(fr_context *ctx, product *p, fr_task item) {
    fr_parallel_queue(ctx, p->group_count * p->blocks, p->workers, item, p);
}

static fr_status shrink(fr_context *ctx, const fr_tensor *indices, const fr_tensor *lengths, product p) {
    if (fr_numel(p.y) == 0) return FR_OK;
    FR_TRY(group_tokens(ctx, indices, lengths, &p));
    FR_TRY(prepare(ctx, &p, plan_shrink));
    run(ctx, &p, shrink_item);
    return FR_OK;
}

static fr_status expand(fr_context *ctx, const fr_tensor *indices, const fr_tensor *lengths, product p) {
    if (fr_numel(p.y) == 0 || fr_numel(p.weight) == 0) return FR_OK;
    FR_TRY(group_tokens(ctx, indices, lengths, &p));
    FR_TRY(prepare(ctx, &p, plan_expand));
    run(ctx, &p, expand_item);
    return FR_OK;
}

#define PRODUCT_OF(a, ...) ((product){.x = &(a)->x, .weight = &(a)->weight, .y = &(a)->y, __VA_ARGS__})

fr_status bgmv_shrink_cpu(fr_context *ctx, const ferrule_bgmv_shrink_args *a) {
    return shrink(ctx, &a->indices, NULL, PRODUCT_OF(a, .scale = (float)a->scale));
}

fr_status sgmv_shrink_cpu(fr_context *ctx, const ferrule_sgmv_shrink_args *a) {
    return shrink(ctx, &a->lora_indices, &a->seq_len, PRODUCT_OF(a, .scale = (float)a->scale));
}

fr_status bgmv_expand_cpu(fr_context *ctx, const ferrule_bgmv_expand_args *a) {
    return expand(ctx, &a->indices, NULL, PRODUCT_OF(a, .offset = a->slice_offset));
}

fr_status sgmv_expand_cpu(fr_context *ctx, const ferrule_sgmv_expand_args *a) {
    return expand(ctx, &a->lora_indices, &a->seq_len, PRODUCT_OF(a, .offset = a->slice_offset));
}

fr_status lora_add_cpu(fr_context *ctx, const ferrule_lora_add__args *a) {
    if (a->T == 0 || fr_numel(&a->lora_b) == 0) return FR_OK;
    const fr_tensor inner = {.data = fr_scratch(ctx, a->T, a->R * (int64_t)sizeof(float)),
                             .dtype = FR_FLOAT32,
                             .rank = 2,
                             .sizes = (const int64_t[]){a->T, a->R},
                             .strides = (const int64_t[]){a->R, 1}};
    if (!inner.data) return FR_ERROR;
    product down = {
        .x = &a->x, .weight = &a->lora_a, .y = &inner, .scale = (float)a->scale, .is_steady = true};
    FR_TRY(group_tokens(ctx, &a->indices, NULL, &down));
    product up = down;
    up.x = &inner, up.weight = &a->lora_b, up.y = &a->y, up.offset = a->slice_offset;
    FR_TRY(prepare(ctx, &down, plan_shrink));
    FR_TRY(prepare(ctx, &up, plan_expand));
    run(ctx, &down, shrink_item);
    run(ctx, &up, expand_item);
    return FR_OK;
}
