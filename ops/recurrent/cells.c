/* LSTM and GRU. Each token is one projection of the hidden state, and then the gates. */
#include "ferrule.h"

#include "../linear/projection.h"

typedef struct sequence {
    const fr_tensor *products, *weight, *bias, *first, *y;
    float *cell; /* NULL for a GRU */
    bool reverse;
} sequence;

/* Of one row. `given` and `own` are the products of the input and of the hidden state. */
static void apply_gates(int64_t width, const float *given, const float *own, float *hidden, float *cell) {
    for (int64_t d = 0; d < width; d += FR_LANES) {
        fr_vf x[4] = {{0}}, h[4] = {{0}}, next;
        for (int gate = 0; gate < (cell ? 4 : 3); gate++) {
            x[gate] = fr_vload_some(given, gate * width + d, FR_FLOAT32, width - d);
            h[gate] = fr_vload_some(own, gate * width + d, FR_FLOAT32, width - d);
        }
        const fr_vf first = fr_vsigmoid(x[0] + h[0]), second = fr_vsigmoid(x[1] + h[1]),
                    old = fr_vload_some(cell ? cell : hidden, d, FR_FLOAT32, width - d);
        if (cell) {
            const fr_vf kept = second * old + first * fr_vtanh(x[2] + h[2]);
            fr_vstore_some(cell, d, FR_FLOAT32, width - d, kept);
            next = fr_vsigmoid(x[3] + h[3]) * fr_vtanh(kept);
        } else {
            const fr_vf candidate = fr_vtanh(x[2] + first * h[2]);
            next = candidate + second * (old - candidate);
        }
        fr_vstore_some(hidden, d, FR_FLOAT32, width - d, next);
    }
}

static fr_status run_sequence(fr_context *ctx, const sequence *s) {
    const int64_t length = s->y->sizes[0], batch = s->y->sizes[1], width = s->y->sizes[2],
                  gates = s->products->sizes[2];
    projection p = {.inputs = width, .matrices = {{s->weight, s->bias, gates}}};
    plan_projection(ctx, &p, batch);
    FR_TRY(start_projection(ctx, &p));
    float *hidden = fr_scratch(ctx, batch * width + FR_LANES, sizeof(float)),
          *own = hidden ? fr_scratch(ctx, batch * gates, sizeof(float)) : NULL;
    if (!own) return FR_ERROR;
    widen_row(s->first->data, s->first->dtype, batch * width, hidden);
    for (int64_t step = 0; step < length; step++) {
        const int64_t first_row = (s->reverse ? length - 1 - step : step) * batch;
        run_projection(ctx, &p, batch, (rows){hidden, FR_FLOAT32}, (rows){0}, (rows){own, FR_FLOAT32});
        for (int64_t row = 0; row < batch; row++)
            apply_gates(width, fr_at(s->products, (first_row + row) * gates), own + row * gates,
                        hidden + row * width, s->cell ? s->cell + row * width : NULL);
        narrow_row(hidden, batch * width, 1, fr_at(s->y, first_row * width), s->y->dtype);
    }
    return FR_OK;
}

fr_status lstm_cpu(fr_context *ctx, const ferrule_lstm_args *a) {
    const int64_t size = a->B * a->H;
    if (size == 0) return FR_OK;
    float *cell = fr_scratch(ctx, size + FR_LANES, sizeof(float));
    if (!cell) return FR_ERROR;
    widen_row(a->cell.data, a->T, size, cell);
    FR_TRY(run_sequence(
        ctx, &(sequence){&a->products, &a->weight, &a->bias, &a->hidden, &a->y, cell, a->reverse}));
    narrow_row(cell, size, 1, a->final_cell.data, a->T);
    return FR_OK;
}

fr_status gru_cpu(fr_context *ctx, const ferrule_gru_args *a) {
    if (a->B * a->H == 0) return FR_OK;
    return run_sequence(
        ctx, &(sequence){&a->products, &a->weight, &a->bias, &a->hidden, &a->out, NULL, a->reverse});
}
