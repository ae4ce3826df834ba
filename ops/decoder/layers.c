/* Many layers in one call. Between two calls from Python the weights would push the caller's code out of the
 * caches, which makes each call several times dearer than in a loop. */
#include "blocks.h"

static fr_tensor item_of(fr_tensors list, int64_t index) {
    return index < list.size ? list.data[index] : (fr_tensor){0};
}

static void choose_layer(const ferrule_decoder_layers_args *a, int64_t i,
                         ferrule_attention_block_args *attention, ferrule_mlp_block_args *mlp) {
    attention->x = i == 0 ? a->x : a->out;
    attention->key_cache = a->key_caches.data[i];
    attention->value_cache = a->value_caches.data[i];
    attention->norm_weight = a->attention_norms.data[i];
    attention->q_weight = a->q_weights.data[i];
    attention->k_weight = a->k_weights.data[i];
    attention->v_weight = a->v_weights.data[i];
    attention->o_weight = a->o_weights.data[i];
    attention->q_bias = item_of(a->q_biases, i);
    attention->k_bias = item_of(a->k_biases, i);
    attention->v_bias = item_of(a->v_biases, i);
    attention->q_norm_weight = item_of(a->q_norms, i);
    attention->k_norm_weight = item_of(a->k_norms, i);
    mlp->norm_weight = a->mlp_norms.data[i];
    mlp->gate_weight = a->gate_weights.data[i];
    mlp->up_weight = a->up_weights.data[i];
    mlp->down_weight = a->down_weights.data[i];
}

fr_status decoder_layers_cpu(fr_context *ctx, const ferrule_decoder_layers_args *a) {
    if (a->B * a->S == 0) return FR_OK;
    const fr_tensor between = {.data = fr_scratch(ctx, fr_numel(&a->x), fr_dtype_size(a->T)), .dtype = a->T};
    if (!between.data) return FR_ERROR;
    ferrule_attention_block_args attention = {.cos = a->cos,
                                              .sin = a->sin,
                                              .start_pos = a->start_pos,
                                              .heads = a->heads,
                                              .starts = a->starts,
                                              .mask = a->mask,
                                              .eps = a->eps,
                                              .scale = a->scale,
                                              .has_scale = a->has_scale,
                                              .window = a->window,
                                              .has_window = a->has_window,
                                              .residual = true,
                                              .out = between,
                                              .A = a->A,
                                              .C = a->C,
                                              .Inner = a->Inner,
                                              .KeyWidth = a->KeyWidth,
                                              .B = a->B,
                                              .S = a->S,
                                              .K = a->K,
                                              .L = a->L,
                                              .Hkv = a->Hkv,
                                              .D = a->D};
    ferrule_mlp_block_args mlp = {.x = between,
                                  .intermediate_size = a->intermediate_size,
                                  .eps = a->eps,
                                  .residual = true,
                                  .out = a->out,
                                  .ellipsis = {a->x.sizes, 2},
                                  .K = a->K};
    attention_plan first_half;
    mlp_plan second_half;
    choose_layer(a, 0, &attention, &mlp);
    FR_TRY(plan_attention(ctx, &attention, &first_half));
    FR_TRY(plan_mlp(ctx, &mlp, &second_half));
    for (int64_t i = 0; i < a->Layers; i++) {
        choose_layer(a, i, &attention, &mlp);
        FR_TRY(run_attention(ctx, &first_half));
        run_mlp(ctx, &second_half);
    }
    return FR_OK;
}
