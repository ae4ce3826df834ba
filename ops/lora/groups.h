/* Tokens grouped by adapter, so that an adapter's weights are read once for many of them. */
#ifndef FERRULE_LORA_GROUPS_H
#define FERRULE_LORA_GROUPS_H

#include "../common/floats.h"
#include "../common/work.h"

#define plan_shrink FR_TIERED(plan_shrink)
#define shrink_item FR_TIERED(shrink_item)
#define plan_expand FR_TIERED(plan_expand)
#define expand_item FR_TIERED(expand_item)
#define shrink_many FR_TIERED(shrink_many)
#define suits_shrink_many FR_TIERED(suits_shrink_many)
#define shrink_many_scratch FR_TIERED(shrink_many_scratch)
#define transpose_weights FR_TIERED(transpose_weights)

enum { TILE_TOKENS = 6, GROUP_TOKENS = 22 * TILE_TOKENS, PRODUCTS_PER_WORKER = 1 << 15 };

typedef struct token {
    int64_t adapter, row;
} token;

/* Up to GROUP_TOKENS tokens of one adapter. */
typedef struct group {
    const token *tokens;
    int64_t count;
} group;

/* One of the two products: y = x times weight[adapter], which is [outputs, inputs]. */
typedef struct product {
    const group *groups;
    int64_t group_count, token_count;
    const fr_tensor *x, *weight, *y;
    float scale;    /* of a shrink */
    bool is_steady; /* of a shrink: a token's bits must not depend on how many there are */
    int64_t offset; /* of an expand, in y's columns */

    /* The plan. An item of work is one group, for `block` outputs. */
    int64_t inputs, outputs, block, blocks, scratch_size;
    int workers;
    char *scratch;
} product;

FR_INLINE void *row_of(const fr_tensor *t, const token *which) {
    return fr_at(t, which->row * t->strides[0]);
}

FR_INLINE const char *weights_of(const product *p, const group *g, int64_t output) {
    return fr_at(p->weight, g->tokens->adapter * p->weight->strides[0] + output * p->weight->strides[1]);
}

/* Each sets `block` and `scratch_size`. */
void plan_shrink(product *p);
void plan_expand(product *p);
void shrink_item(void *data, int64_t index, int64_t end, int worker);
void expand_item(void *data, int64_t index, int64_t end, int worker);

/* What shrink_item does with a large group, for `outputs` outputs from `first`. */
bool suits_shrink_many(int64_t tokens, int64_t outputs);
int64_t shrink_many_scratch(void);
void shrink_many(const product *p, const group *g, int64_t first, int64_t outputs, void *scratch);

/* `count` rows of `weight`, from `rows`, become [pair of vectors of outputs][input][2], and up to PAIR inputs
 * after that are overwritten. An `interleaved` pair is in bfloat16's order. `spare` has room for PAIR rows
 * and a vector. */
void transpose_weights(const fr_tensor *weight, const char *rows, int64_t count, int64_t inputs,
                       bool interleaved, char *spare, fr_vf *to);

#endif
