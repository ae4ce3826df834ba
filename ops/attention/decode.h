/* The state of a decode, which its loops share with the steps that only int8 caches take. */
#ifndef FERRULE_ATTENTION_DECODE_H
#define FERRULE_ATTENTION_DECODE_H

#include "decode_tiles.h"
#include "problem.h"

#define load_integer_query FR_TIERED(load_integer_query)
#define gather_parameters FR_TIERED(gather_parameters)
#define dequantize_scores FR_TIERED(dequantize_scores)
#define scale_weights FR_TIERED(scale_weights)

#ifdef FR_BYTE_DOT
enum { KEY_SUM_ROWS = 1 }; /* a query of ones gives each key's sum, which the query's zero point multiplies */
#else
enum { KEY_SUM_ROWS = 0 };
#endif

typedef struct row_state {
    float peak, total;
    float offset;       /* int8: the weighted sum of the values' zero points */
    float factor;       /* int8: the query's scale times the problem's */
    int32_t sum, shift; /* int8: the query's sum, and what multiplies a key's sum */
} row_state;

/* One item of work: some heads of a batch row, over one part of the context. */
typedef struct item {
    const plan *plan;
    int64_t batch, first_head, heads;
    range keys;
    fr_vf *scores;         /* [head][row][step] */
    float *queries, *sums; /* [head][group of rows][vector][row][lane] */
    float *line;           /* room for one row of queries or of a mask */
    fr_vf *mask;
    fr_vf *key_scales, *key_zeros; /* [head][step] */
    char *spare_tile;
    row_state *states;
} item;

/* Lane i of tile t is key `first + i * lane_keys + t * step_keys`. */
typedef struct block {
    int64_t first, count, steps, lane_keys, step_keys;
} block;

/* Gathers one number for each key of a block, in the block's order. Keys that it lacks get zero. */
FR_INLINE void gather(const void *first, fr_dtype dtype, int64_t stride, block b, fr_vf *to) {
    int64_t step = 0;
    for (; stride == 1 && b.lane_keys == 1 && step < b.count / FR_LANES; step++)
        to[step] = fr_vload_as(first, step * FR_LANES, dtype);
    for (; stride == 1 && step + FR_LANES <= b.steps; step += FR_LANES) {
        fr_vf square[FR_LANES];
        FR_UNROLL
        for (int lane = 0; lane < FR_LANES; lane++)
            square[lane] = fr_vload_as(first, lane * b.steps + step, dtype);
        fr_vtranspose(square);
        FR_UNROLL
        for (int lane = 0; lane < FR_LANES; lane++) to[step + lane] = square[lane];
    }
    for (int64_t lane = 0; lane < FR_LANES; lane++) {
        for (int64_t rest = step; rest < b.steps; rest++) {
            int64_t index = (lane * b.lane_keys + rest * b.step_keys) * stride;
            to[rest][lane] = lane >= b.count    ? 0
                             : dtype == FR_INT8 ? (float)((const int8_t *)first)[index]
                                                : ((const float *)first)[index];
        }
    }
}

/* decode_int8.c */
void load_integer_query(const item *it, const int8_t *query, int zero, row_state *state, float *to,
                        int64_t step);
void gather_parameters(const item *it, const operand *o, block b);
void dequantize_scores(const item *it, block b, int64_t h);
void scale_weights(const item *it, block b, int64_t h);

#endif
