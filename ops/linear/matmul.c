/* Products of tensors that nobody packed. A few rows meet a weight where it lies, if that is as nn.Linear
 * holds it. Otherwise a slab of `b` at a time is packed, and projected. */
#include "ferrule.h"

#include "../common/floats.h"
#include "../common/work.h"
#include "layout.h"
#include "projection.h"

enum { PRODUCTS_PER_WORKER = 1 << 15, SLAB_BYTES = 1 << 19, MOST_ROWS_IN_PLACE = 4, AHEAD = 256 };

typedef struct worker_state {
    projection p;
    fr_tensor slab, no_bias;
    int64_t sizes[3];
} worker_state;

typedef struct job {
    fr_context *ctx;
    const ferrule_matmul_args *a;
    int64_t down, across; /* b's strides */
    int64_t slab_columns, slabs;
    worker_state *workers;
} job;

/* Inputs k.. of FR_LANES columns that lie as nn.Linear holds them, with a column in each lane. */
FR_INLINE void load_square(fr_dtype dtype, const job *j, const void *b, int64_t first, int64_t end, int64_t k,
                           fr_vf square[FR_LANES]) {
    const int64_t across = j->across, left = j->a->K - k;
    if (first + FR_LANES <= end && left >= FR_LANES) {
        const char *column = (const char *)b + (first * across + k) * fr_vwidth(dtype);
        FR_UNROLL
        for (int lane = 0; lane < FR_LANES; lane++, column = fr_opaque(column + across * fr_vwidth(dtype))) {
            __builtin_prefetch(column + AHEAD);
            square[lane] = fr_vload_as(column, 0, dtype);
        }
    } else {
        FR_UNROLL
        for (int lane = 0; lane < FR_LANES; lane++)
            square[lane] = first + lane < end ? fr_vload_some(b, (first + lane) * across + k, dtype, left)
                                              : fr_vsplat(0);
    }
    fr_vtranspose(square);
}

/* It sums in order, as a projection does, so a row's bits do not depend on the number of rows. */
FR_INLINE void multiply_in_place(fr_dtype dtype, const job *j, const void *x, const void *b, void *out,
                                 int64_t begin, int64_t end) {
    const int64_t depth = j->a->K, count = j->a->M;
    for (int64_t first = begin; first < end; first += FR_LANES) {
        fr_vf sums[MOST_ROWS_IN_PLACE] = {{0}};
        for (int64_t k = 0; k < depth; k += FR_LANES) {
            fr_vf square[FR_LANES];
            load_square(dtype, j, b, first, end, k, square);
            for (int64_t row = 0; row < count; row++) {
                float inputs[FR_LANES];
                fr_vstore(inputs, fr_vload_some(x, row * depth + k, dtype, depth - k));
                const float *each = fr_opaque(inputs);
                __asm__ volatile("" ::: "memory"); /* so that they are broadcast from memory */
                FR_UNROLL
                for (int i = 0; i < FR_LANES; i++)
                    sums[row] = fr_vfma(fr_vsplat(each[i]), square[i], sums[row]);
            }
        }
        for (int64_t row = 0; row < count; row++)
            fr_vstore_some(out, row * j->a->N + first, j->a->out.dtype, end - first, sums[row]);
    }
}

/* Columns [first, first + FR_LANES) of b, of which those from `end` on are zero. */
FR_INLINE void pack_columns(fr_dtype dtype, const job *j, const void *b, int64_t first, int64_t end,
                            float *to) {
    const int64_t depth = j->a->K;
    for (int64_t k = 0; j->down == 1 && k < depth; k += FR_LANES) {
        fr_vf square[FR_LANES];
        load_square(dtype, j, b, first, end, k, square);
        for (int64_t i = 0; i < fr_min(FR_LANES, depth - k); i++) fr_vstore(to + (k + i) * PANEL, square[i]);
    }
    for (int64_t k = 0; j->down != 1 && k < depth; k++) {
        fr_vf v = {0};
        if (j->across == 1 && first < end) v = fr_vload_some(b, k * j->down + first, dtype, end - first);
        for (int64_t lane = 0; j->across != 1 && lane < fr_min(FR_LANES, end - first); lane++)
            v[lane] = fr_load_float(b, k * j->down + (first + lane) * j->across, dtype);
        fr_vstore(to + k * PANEL, v);
    }
}

static void multiply_slab(void *data, int64_t index, int64_t unused, int worker) {
    (void)unused;
    const job *j = data;
    const ferrule_matmul_args *a = j->a;
    const int64_t batch = index / j->slabs, begin = index % j->slabs * j->slab_columns,
                  end = fr_min(begin + j->slab_columns, a->N);
    void *x = fr_at(&a->a, batch * a->M * a->K), *out = fr_at(&a->out, batch * a->M * a->N);
    const void *b = fr_at(&a->b, fr_offset(&a->b, a->b.rank - 2, batch));
    if (!j->workers) {
        WITH_FLOAT(a->T, multiply_in_place, j, x, b, out, begin, end);
        return;
    }
    worker_state *w = &j->workers[worker];
    w->p.matrices->outputs = w->p.outputs = end - begin;
    w->p.panels = fr_ceil_div(end - begin, PANEL);
    for (int64_t column = 0; column < w->p.panels * PANEL; column += FR_LANES)
        WITH_FLOAT(a->T, pack_columns, j, b, begin + column, end,
                   (float *)panel_of(&w->slab, column / PANEL) + column % PANEL);
    run_projection(j->ctx, &w->p, a->M, (rows){x, a->T}, (rows){0},
                   rows_after((rows){out, a->out.dtype}, begin));
}

fr_status matmul_cpu(fr_context *ctx, const ferrule_matmul_args *a) {
    if (fr_numel(&a->out) == 0) return FR_OK;
    const int64_t batch = fr_product(a->ellipsis);
    const int workers = workers_for(ctx, (double)fr_numel(&a->out) * (double)a->K, PRODUCTS_PER_WORKER);
    job j = {.ctx = ctx, .a = a, .down = a->b.strides[a->b.rank - 2], .across = a->b.strides[a->b.rank - 1]};
    /* Each slab prepares the rows again, so many rows get wide ones. */
    const int64_t widest = fr_max(SLAB_BYTES / (4 * a->K + 1), fr_min(4 * a->M, 1024));
    const int64_t slabs = fr_round_up(fr_ceil_div(a->N, widest), batch >= workers ? 1 : workers);
    j.slab_columns = fr_round_up(fr_ceil_div(a->N, slabs), PANEL);
    j.slabs = fr_ceil_div(a->N, j.slab_columns);
    if (j.down != 1 || a->M > MOST_ROWS_IN_PLACE || a->K > LONGEST_IN_ORDER) {
        j.workers = fr_scratch(ctx, workers, sizeof *j.workers);
        if (!j.workers) return FR_ERROR;
    }
    for (worker_state *w = j.workers; w && w < j.workers + workers; w++) {
        *w = (worker_state){{.inputs = a->K,
                             .matrices = {{&w->slab, &w->no_bias, j.slab_columns}},
                             .serial = true,
                             .pitch = a->N},
                            {.data = fr_scratch(ctx, j.slab_columns, a->K * 4),
                             .dtype = FR_FLOAT32,
                             .rank = 3,
                             .sizes = w->sizes},
                            {0},
                            {j.slab_columns / PANEL, a->K, PANEL}};
        if (!w->slab.data) return FR_ERROR;
        plan_projection(ctx, &w->p, a->M);
        FR_TRY(start_projection(ctx, &w->p));
    }
    fr_parallel_queue(ctx, batch * j.slabs, workers, multiply_slab, &j);
    return FR_OK;
}

fr_status float32_matmul_cpu(fr_context *ctx, const ferrule_float32_matmul_args *a) {
    return matmul_cpu(ctx, &(ferrule_matmul_args){.a = a->a,
                                                  .b = a->b,
                                                  .out = a->out,
                                                  .T = a->T,
                                                  .ellipsis = a->ellipsis,
                                                  .M = a->M,
                                                  .K = a->K,
                                                  .N = a->N});
}
