/* One attention problem, and what its two algorithms share.
 *
 * A "row" is a query position and one head of its KV head's group: row = position * group + head. */
#ifndef FERRULE_ATTENTION_PROBLEM_H
#define FERRULE_ATTENTION_PROBLEM_H

#include "../common/floats.h"
#include "../common/pairs.h"
#include "../common/softmax.h"
#include "../common/tuning.h"
#include "../common/work.h"

#include <math.h>

#define plan_problem FR_TIERED(plan_problem)
#define plan_decode FR_TIERED(plan_decode)
#define plan_prefill FR_TIERED(plan_prefill)
#define choose_splits FR_TIERED(choose_splits)
#define run_plans FR_TIERED(run_plans)
#define finish_row FR_TIERED(finish_row)
#define load_mask FR_TIERED(load_mask)

enum { MOST_DECODE_ROWS = 2 * FR_LANES };

/* [B, S or L, H, D], with the parameters of int8 values. */
typedef struct operand {
    const fr_tensor *values, *zero_points, *scales;
} operand;

/* For a batch row: the keys in use, and the position of its first query. */
typedef struct extent {
    int64_t begin, end, position;
} extent;

typedef struct problem {
    operand query, key, value;
    const fr_tensor *mask, *sinks, *out; /* mask and sinks may be NULL */
    int64_t batch, queries, heads, kv_heads, group, width;
    float scale, softcap; /* softcap is 0 for none */
    bool causal;
    int64_t window; /* INT64_MAX for none */
    const extent *extents;

    /* If the caches are pages, this has the first batch row's, from `first_page` on. */
    const fr_tensor *block_tables;
    int64_t first_page;

    /* A prompt's rows come out the same however it is cut into calls, and whatever the threads. */
    bool is_prompt;

    const tuning *tuning;
    bool in_pairs; /* in prefill, bfloat16 queries and keys are multiplied as they are, and the scores scaled
                    */

    /* With the context split, each part's unnormalised output, largest score and sum wait here. */
    int64_t splits;
    float *partials;

    char *scratch;
    int64_t scratch_size; /* for each worker */
} problem;

/* The argument structs of every operator have these names. */
#define SHARED_BY_ALL(a)                                                                                     \
    .out = &(a)->out, .queries = (a)->S, .heads = (a)->Hq, .kv_heads = (a)->Hkv,                             \
    .group = (a)->Hq / (a)->Hkv, .width = (a)->D, .softcap = (float)(a)->softcap,                            \
    .scale = (float)((a)->has_scale ? (a)->scale : 1 / sqrt((double)(a)->D)),                                \
    .window = (a)->has_window ? (a)->window : INT64_MAX

FR_INLINE bool in_pairs(const problem *p) { return WITH_PAIRS && p->in_pairs; }

typedef struct range {
    int64_t begin, end;
} range;

FR_INLINE void *element_at(const fr_tensor *t, int64_t batch, int64_t position, int64_t head) {
    return fr_at(t, batch * t->strides[0] + position * t->strides[1] + head * t->strides[2]);
}

/* Where a key is along a cache's first two dimensions, and how many lie there in a row. */
typedef struct place {
    int64_t batch, position, run;
} place;

FR_INLINE place place_of(const problem *p, int64_t batch, int64_t key) {
    const int64_t size = p->key.values->sizes[1];
    if (!p->block_tables) return (place){batch, key, size - key};
    return (place){fr_index_at(p->block_tables, p->first_page + key / size), key % size, size - key % size};
}

FR_INLINE void *row_at(const fr_tensor *t, place at, int64_t head) {
    return element_at(t, at.batch, at.position, head);
}

FR_INLINE float scale_at(const operand *o, int64_t batch, int64_t position, int64_t head) {
    return *(const float *)element_at(o->scales, batch, position, head);
}

FR_INLINE int zero_point_at(const operand *o, int64_t batch, int64_t position, int64_t head) {
    return *(const int8_t *)element_at(o->zero_points, batch, position, head);
}

/* The keys that one of the queries first..last attends. Empty ranges have begin == end. */
FR_INLINE range keys_of(const problem *p, int64_t batch, int64_t first, int64_t last) {
    extent e = p->extents[batch];
    if (!p->causal) return (range){e.begin, fr_max(e.begin, e.end)};
    int64_t begin =
        e.position + first < p->window ? e.begin : fr_max(e.begin, e.position + first - p->window + 1);
    return (range){begin, fr_max(begin, fr_min(e.end, e.position + last + 1))};
}

/* Part `split` of the keys. Parts are whole vectors, but for the last. */
FR_INLINE range part_of(const problem *p, range keys, int64_t split) {
    int64_t vectors = fr_ceil_div(keys.end - keys.begin, FR_LANES);
    return (range){fr_min(keys.end, keys.begin + vectors * split / p->splits * FR_LANES),
                   fr_min(keys.end, keys.begin + vectors * (split + 1) / p->splits * FR_LANES)};
}

FR_INLINE fr_vf cap_scores(const problem *p, fr_vf scores) {
    return p->softcap * fr_vtanh(scores / p->softcap);
}

/* A boolean mask hides even a score that is NaN; an additive one does not. */
FR_INLINE fr_vf apply_mask(const problem *p, fr_vf scores, fr_vf mask) {
    return p->mask->dtype == FR_BOOL ? fr_vselect(mask != 0, scores, fr_vsplat(-INFINITY)) : scores + mask;
}

/* rows.c */

/* How many parts to cut the context into, so that `items` pieces of work keep every worker busy. */
int64_t choose_splits(int64_t items, int64_t keys, int workers);

/* Takes one part of one row. `sums` has the head's width, padded to whole vectors. */
void finish_row(const problem *p, int64_t batch, int64_t kv_head, int64_t row, int64_t split, float peak,
                float total, const float *sums);

/* `count` entries of a row's mask as floats, padded to whole vectors. */
void load_mask(const problem *p, int64_t batch, int64_t kv_head, int64_t row, int64_t first, int64_t count,
               float *to);

/* What may write the caches, once all memory has been taken. */
typedef struct preamble {
    void (*run)(fr_context *ctx, const void *data);
    const void *data;
} preamble;

/* How one problem is cut up. A "row" count is for one KV head. */
typedef struct plan {
    problem *p;
    void (*run_item)(const struct plan *pl, int64_t index, int worker);
    int64_t items, first_item; /* each part counts; the first is among those of all the plans */
    int workers;
    int64_t scratch_size;
    int64_t rows, padded; /* the head's width in whole loop steps */

    /* Decode. */
    fr_dtype dtype;
    int64_t scored_rows, heads; /* heads that one item takes together */
    bool in_order;              /* a block is one stream */
    int64_t steps, ahead;       /* the most steps in a block; bytes to what a stream reads soon */

    /* Prefill. */
    int64_t tile_rows, tiles, pitch; /* the floats between rows of a packed block */
} plan;

/* Runs each part of each item, and merges the parts. */
fr_status run_plans(fr_context *ctx, plan *plans, int64_t count, preamble before);

/* attention.c, decode.c and prefill.c. The number of query rows picks the algorithm. */

plan plan_problem(fr_context *ctx, problem *p);
plan plan_decode(problem *p, int64_t keys, int workers);
plan plan_prefill(problem *p, int64_t keys, int workers);

#endif
