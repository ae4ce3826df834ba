/* One attention problem, and what its two algorithms share.
 *
 * A "row" is a query position and one head of its KV head's group: row = position * group + head. */
#ifndef FERRULE_ATTENTION_PROBLEM_H
#define FERRULE_ATTENTION_PROBLEM_H

#include "../common/floats.h"
#include "../common/softmax.h"
#include "../common/work.h"

#include <math.h>

#define attend_by_decode FR_TIERED(attend_by_decode)
#define attend_by_prefill FR_TIERED(attend_by_prefill)
#define choose_splits FR_TIERED(choose_splits)
#define run_items FR_TIERED(run_items)
#define finish_row FR_TIERED(finish_row)
#define load_mask FR_TIERED(load_mask)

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

    /* With the context split, each part's unnormalised output, largest score and sum wait here. */
    int64_t splits;
    float *partials;

    char *scratch;
    int64_t scratch_size; /* for each worker */
} problem;

typedef struct range {
    int64_t begin, end;
} range;

FR_INLINE void *element_at(const fr_tensor *t, int64_t batch, int64_t position, int64_t head) {
    return fr_at(t, batch * t->strides[0] + position * t->strides[1] + head * t->strides[2]);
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

typedef struct work {
    fr_task task;
    void *plan;
    int64_t items, splits;
    int workers;
    int64_t scratch_size;
} work;

/* Runs each part of each item, and merges the parts. */
fr_status run_items(fr_context *ctx, problem *p, work w, preamble before);

/* decode.c and prefill.c */

fr_status attend_by_decode(fr_context *ctx, problem *p, int64_t keys, int workers, preamble before);
fr_status attend_by_prefill(fr_context *ctx, problem *p, int64_t keys, int workers, preamble before);

#endif
