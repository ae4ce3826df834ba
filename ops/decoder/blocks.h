/* The two halves of a decoder layer. Each is planned once, which takes its scratch memory, and can then run
 * again and again on arguments that change in place and keep their sizes. */
#ifndef FERRULE_DECODER_BLOCKS_H
#define FERRULE_DECODER_BLOCKS_H

#include "ferrule.h"

#include "../linear/projection.h"

#define plan_attention FR_TIERED(plan_attention)
#define run_attention FR_TIERED(run_attention)
#define plan_mlp FR_TIERED(plan_mlp)
#define run_mlp FR_TIERED(run_mlp)

typedef struct attention_plan {
    const ferrule_attention_block_args *a;
    float *qkv; /* [B, S, all_heads, D], and then what attention gives */
    int64_t all_heads;
    projection in, out;
} attention_plan;

fr_status plan_attention(fr_context *ctx, const ferrule_attention_block_args *a, attention_plan *plan);
fr_status run_attention(fr_context *ctx, const attention_plan *plan);

typedef struct mlp_plan {
    const ferrule_mlp_block_args *a;
    int64_t count, most; /* rows in all, and at a time */
    rows inner;
    projection up, down;
} mlp_plan;

fr_status plan_mlp(fr_context *ctx, const ferrule_mlp_block_args *a, mlp_plan *plan);
void run_mlp(fr_context *ctx, const mlp_plan *plan);

#endif
