/* The operators that only move bytes. */
#include "ferrule.h"

/* Copies `value` over the block of `cache` that starts `offset` elements in. */
static fr_status copy_into(fr_context *ctx, const fr_tensor *cache, int64_t offset, const fr_tensor *value) {
    if (fr_numel(value) == 0) return FR_OK;
    fr_tensor block = *cache;
    block.data = fr_at(cache, offset);
    block.sizes = value->sizes;
    return fr_copy(ctx, &block, value);
}

fr_status update_cache_cpu(fr_context *ctx, const ferrule_update_cache_args *a) {
    return copy_into(ctx, &a->cache, a->start_pos * a->cache.strides[1], &a->value);
}

fr_status update_cross_attn_cache_cpu(fr_context *ctx, const ferrule_update_cross_attn_cache_args *a) {
    return copy_into(ctx, &a->cache, 0, &a->value);
}

/* In order, so that the last of a repeated index wins; a run of consecutive indices is one copy. */
fr_status update_cache_with_indices_cpu(fr_context *ctx, const ferrule_update_cache_with_indices_args *a) {
    if (fr_numel(&a->value) == 0) return FR_OK;
    for (int64_t b = 0; b < a->B; b++) {
        for (int64_t s = 0, run; s < a->S; s += run) {
            int64_t first = fr_index_at(&a->indices, b * a->S + s);
            for (run = 1; s + run < a->S && fr_index_at(&a->indices, b * a->S + s + run) == first + run;)
                run++;
            fr_tensor rows = a->value;
            rows.data = fr_at(&a->value, b * rows.strides[0] + s * rows.strides[1]);
            rows.sizes = (const int64_t[]){1, run, a->H, a->D};
            FR_TRY(copy_into(ctx, &a->cache, b * a->cache.strides[0] + first * a->cache.strides[1], &rows));
        }
    }
    return FR_OK;
}

/* In order, so that the last of a repeated place wins. */
fr_status update_pages_cpu(fr_context *ctx, const ferrule_update_pages_args *a) {
    (void)ctx;
    const int64_t *to = a->pages.strides, *from = a->value.strides;
    for (int64_t s = 0; a->D > 0 && s < a->S; s++) {
        const int64_t position = fr_index_at(&a->positions, s),
                      page = fr_index_at(&a->block_tables,
                                         fr_index_at(&a->sequences, s) * a->M + position / a->N);
        for (int64_t h = 0; h < a->H; h++)
            __builtin_memcpy(fr_at(&a->pages, page * to[0] + position % a->N * to[1] + h * to[2]),
                             fr_at(&a->value, s * from[0] + h * from[1]),
                             (size_t)(a->D * fr_dtype_size(a->T)));
    }
    return FR_OK;
}

fr_status alias_cpu(fr_context *ctx, const ferrule_alias_args *a) {
    FR_TRY(fr_copy(ctx, &a->out0, &a->x));
    return fr_copy(ctx, &a->out1, &a->y);
}
