/* Rows times packed weights, with what comes just before and after: the work of every operator here. */
#ifndef FERRULE_LINEAR_PROJECTION_H
#define FERRULE_LINEAR_PROJECTION_H

#include "../common/windows.h"
#include "../formula/affine.h"
#include "format.h"

#define plan_projection FR_TIERED(plan_projection)
#define start_projection FR_TIERED(start_projection)
#define run_projection FR_TIERED(run_projection)

enum { MOST_MATRICES = 3, MOST_ROWS = 528 /* at a time, which bounds the scratch memory */ };

/* The error of a sum in order grows with its length, so a very long row is summed in segments. */
enum { LONGEST_IN_ORDER = 1 << 15, SEGMENT = 1 << 12 };

/* Contiguous rows. */
typedef struct rows {
    void *data;
    fr_dtype dtype;
} rows;

static inline rows rows_of(const fr_tensor *t) { return (rows){t->data, t->dtype}; }

static inline rows rows_after(rows r, int64_t elements) {
    return r.data ? (rows){(char *)r.data + elements * fr_dtype_size(r.dtype), r.dtype} : r;
}

typedef struct matrix {
    const fr_tensor *packed, *bias; /* the bias may be absent */
    int64_t outputs;
} matrix;

/* A formula at one end of a projection. Its inputs are the row or the products, `vectors`, then `matrices`.
 */
typedef struct stage {
    const bytecode *formula; /* may be NULL */
    fr_tensors vectors, matrices;
} stage;

typedef struct projection {
    int64_t inputs;
    const weight_format *format; /* NULL for that of the weights' dtype */
    const float *input_scales;   /* may be NULL */
    bool rounds_to_bfloat16;     /* x is bfloat16, and what the prologue makes of it may be too */
    const fr_tensor *norm;       /* may be NULL or absent */
    float eps;
    const windows *windows;  /* if not NULL, x is images, and each row is one of these */
    int64_t window_channels; /* those of its group */
    stage prologue, epilogue;
    affine affine;                  /* in place of the epilogue's formula */
    matrix matrices[MOST_MATRICES]; /* of one format; their outputs lie end to end */
    bool gated;   /* or else there are two, which the epilogue combines; by default as silu(first) * second */
    bool of_many; /* as in a decoder: other weights will push these out of the cache */
    bool serial;  /* it runs within a task, and must not fork */
    int64_t pitch;  /* of the result's rows, if that is not their width */
    int64_t origin; /* of its outputs, in the bias and in the epilogue's tensors */

    /* From plan_projection. */
    int64_t outputs, panels, bytes;
    kernels kernels;
    const tuning *tuning;
    bool is_cold; /* the weights will have left the cache by the next call */
    int workers;
    bool by_rows; /* each worker makes passes of its own */
    int64_t pass_rows, pass_words;
    int64_t band; /* blocks that go through the words together */

    /* From start_projection. */
    char *expanded; /* for each worker, a chunk of a block */
    int32_t *words;
    float *sums, *lines;
    int64_t lines_size; /* for each worker: a row, and the stages' working memory */
    lines prologue_inputs[MOST_FORMULA_INPUTS];
} projection;

/* Chooses the kernels and the workers for up to `count` rows. It reads no data. */
void plan_projection(fr_context *ctx, projection *p, int64_t count);

/* Takes all the memory that the plan needs, so that running cannot fail. */
fr_status start_projection(fr_context *ctx, projection *p);

/* The residual's data may be NULL. */
void run_projection(fr_context *ctx, const projection *p, int64_t count, rows x, rows residual, rows out);

static inline void plan_affine(projection *p) {
    if (find_affine(p->epilogue.formula, p->epilogue.vectors, p->epilogue.matrices, &p->affine))
        p->epilogue.formula = NULL;
}

static inline rows residual_of(const projection *p) {
    return p->affine.residual ? rows_of(p->affine.residual) : (rows){0};
}

static inline void plan_rounding(projection *p, fr_dtype x, fr_dtype out) {
    p->rounds_to_bfloat16 =
        x == FR_BFLOAT16 && !(p->norm && fr_present(p->norm)) && (!p->prologue.formula || out == FR_BFLOAT16);
}

static inline fr_status project(fr_context *ctx, projection *p, int64_t count, rows x, rows residual,
                                rows out) {
    plan_rounding(p, x.dtype, out.dtype);
    plan_projection(ctx, p, count);
    FR_TRY(start_projection(ctx, p));
    run_projection(ctx, p, count, x, residual, out);
    return FR_OK;
}

#endif
