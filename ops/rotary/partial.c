/* Rotations of a slice by tables that are as wide as it, and that broadcast over the other dimensions. */
#include "ferrule.h"

#include "turn.h"

typedef struct job {
    turn shape;
    const fr_tensor *cos, *sin, *from, *to;
    bool transposed;
} job;

static void *row_of(const fr_tensor *t, int64_t token, int64_t head) {
    return fr_at(t, fr_offset(t, 2, token) + head * t->strides[2]);
}

static void lay_out_tables(const job *j, const turn *t, const void *cosines, const void *sines) {
    const fr_vf signs = fr_vfrom_int((fr_viota() & 1) * 2 - 1);
    fr_vf *table = t->tables;
    for (int64_t next = 0; next < t->width; next += PAIR, table += 4) {
        const int64_t d = pair_start(next, t->width);
        fr_vf c[2], s[2];
        for (int i = 0; i < 2; i++) {
            c[i] = load_within(cosines, d + i * FR_LANES, j->cos->dtype, t->width);
            s[i] = load_within(sines, d + i * FR_LANES, j->sin->dtype, t->width) * signs;
            if (j->transposed) s[i] = fr_vswap(s[i], 1);
        }
        arrange_as_pair(table, t->dtype, c[0], c[1]);
        arrange_as_pair(table + 2, t->dtype, s[0], s[1]);
    }
}

static void turn_rows(void *data, int64_t begin, int64_t end, int worker) {
    const job *j = data;
    turn t = j->shape;
    t.tables += worker * table_vectors(t.width);
    const int64_t heads = j->from->sizes[2];
    const bool shared = t.width == 0 || (j->cos->strides[2] == 0 && j->sin->strides[2] == 0);
    for (int64_t row = begin, count; row < end; row += count) {
        int64_t token = row / heads, head = row % heads;
        count = shared ? fr_min(heads - head, end - row) : 1;
        if (t.width > 0) lay_out_tables(j, &t, row_of(j->cos, token, head), row_of(j->sin, token, head));
        turn_heads(&t, row_of(j->from, token, head), j->from->strides[2], row_of(j->to, token, head),
                   j->to->strides[2], count);
    }
}

static fr_status run(fr_context *ctx, job *j) {
    int64_t touched = j->from == j->to ? j->shape.width : j->shape.head_size;
    if (fr_numel(j->from) == 0 || touched == 0) return FR_OK;
    j->shape.tables = fr_scratch(ctx, fr_threads(ctx) * table_vectors(j->shape.width), sizeof(fr_vf));
    if (!j->shape.tables) return FR_ERROR;
    fr_parallel_for(ctx, fr_numel(j->from) / j->shape.head_size, ELEMENTS_PER_THREAD / touched, turn_rows, j);
    return FR_OK;
}

#define JOB_OF(a, from, to, transposed)                                                                      \
    (&(job){{(a)->T, false, (a)->start, (a)->end - (a)->start, (a)->D, NULL},                                \
            &(a)->cos,                                                                                       \
            &(a)->sin,                                                                                       \
            from,                                                                                            \
            to,                                                                                              \
            transposed})

fr_status partial_rotary_mul_in_place_cpu(fr_context *ctx, const ferrule_partial_rotary_mul__args *a) {
    return run(ctx, JOB_OF(a, &a->x, &a->x, false));
}

fr_status partial_rotary_mul_cpu(fr_context *ctx, const ferrule_partial_rotary_mul_args *a) {
    return run(ctx, JOB_OF(a, &a->x, &a->out, false));
}

fr_status partial_rotary_mul_backward_cpu(fr_context *ctx,
                                          const ferrule_partial_rotary_mul_backward_args *a) {
    return run(ctx, JOB_OF(a, &a->grad_output, &a->out, true));
}
