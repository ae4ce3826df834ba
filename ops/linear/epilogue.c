/* From the sums of a block of panels to a projection's result. */
#include "pass.h"

typedef struct column {
    const matrix *matrix;
    int64_t first, place; /* its first output in the matrix, and in the result */
} column;

/* The matrices' panels are numbered end to end. */
static column column_of(const projection *p, int64_t panel) {
    column c = {p->matrices, panel * PANEL, 0};
    for (; c.first >= c.matrix->outputs; c.matrix++) {
        c.first -= fr_round_up(c.matrix->outputs, PANEL);
        c.place += c.matrix->outputs;
    }
    c.place += c.first;
    return c;
}

void add_panel(const projection *p, int64_t panel, block *b) {
    const column c = column_of(p, panel), up = {c.matrix + 1, c.first, c.place};
    for (int64_t lane = 0; lane < fr_min(PANEL, c.matrix->outputs - c.first); lane += FR_LANES) {
        const int64_t first = p->origin + c.first + lane, place = p->origin + c.place + lane,
                      count = c.matrix->outputs - c.first - lane;
        b->vectors[b->vector_count++] = (outputs){load_or(c.matrix->bias, first, count, 0),
                                                  load_or(p->gated ? up.matrix->bias : NULL, first, count, 0),
                                                  load_or(p->affine.scale, place, count, 1),
                                                  load_or(p->affine.shift, place, count, -0.0f),
                                                  b->panels * PANEL + lane,
                                                  c.place + lane,
                                                  count};
    }
    b->weights[b->panels++] = panel_of(c.matrix->packed, c.first / PANEL);
    if (p->gated) b->weights[b->panels++] = panel_of(up.matrix->packed, c.first / PANEL);
}

FR_INLINE void write_sums(bool whole, fr_dtype dtype, const pass *s, const block *b, int64_t first_row,
                          const tile *t) {
    const int64_t pitch = s->p->pitch, end = (first_row + t->rows) * pitch;
    const rows residual = s->residual, out = s->out;
    const affine *own = &s->p->affine;
    const bool gated = s->p->gated, scales = own->scale || own->shift, clamps = own->clamps;
    const fr_vf low = fr_vsplat(own->low), high = fr_vsplat(own->high);
    for (const outputs *o = b->vectors, *last = o + b->vector_count; o < last; o++) {
        const float *sums = t->sums + o->sum;
        const int64_t count = whole ? FR_LANES : o->count;
        const fr_vf bias = o->bias, scale = o->scale, shift = o->shift; /* or each store would reload them */
        for (int64_t at = first_row * pitch + o->place; at < end; at += pitch, sums += SUMS_PITCH) {
            fr_vf v = fr_vload(sums) + bias;
            if (gated) v = v / (1 + fr_vexp(-v)) * (fr_vload(sums + PANEL) + o->up_bias);
            if (scales) v = v * scale + shift;
            if (residual.data) v += fr_vload_some(residual.data, at, whole ? dtype : residual.dtype, count);
            fr_vstore_some(out.data, at, dtype, count, clamps ? clamped(v, low, high) : v);
        }
    }
}

/* The block's columns of a tensor, which lie far apart, side by side. */
static lines gather_columns(const block *b, const fr_tensor *from, int64_t first, int64_t pitch,
                            int64_t count, float *to) {
    const int64_t width = b->vector_count * FR_LANES;
    for (int64_t row = 0; row < count; row++)
        for (int64_t i = 0; i < b->vector_count; i++)
            fr_vstore(to + row * width + i * FR_LANES,
                      fr_vload_some(from->data, first + row * pitch + b->vectors[i].place, from->dtype,
                                    b->vectors[i].count));
    return (lines){to, count > 1 ? width : 0, false};
}

static void run_epilogue(const pass *s, const block *b, int64_t first_row, const tile *t) {
    const projection *p = s->p;
    const int64_t width = b->vector_count * FR_LANES, size = t->rows * width;
    lines inputs[MOST_FORMULA_INPUTS], *next = inputs;
    float *work = b->work;
    for (int second = 0; second <= p->gated; second++, work += size) {
        for (int64_t i = 0; i < b->vector_count; i++) {
            const fr_vf bias = second ? b->vectors[i].up_bias : b->vectors[i].bias;
            const float *sums = t->sums + b->vectors[i].sum + second * PANEL;
            for (int64_t row = 0; row < t->rows; row++)
                fr_vstore(work + row * width + i * FR_LANES, fr_vload(sums + row * SUMS_PITCH) + bias);
        }
        *next++ = (lines){work, width, false};
    }
    for (int64_t i = 0; i < p->epilogue.vectors.size; i++, work += size)
        *next++ = gather_columns(b, &p->epilogue.vectors.data[i], p->origin, 0, 1, work);
    for (int64_t i = 0; i < p->epilogue.matrices.size; i++, work += size)
        *next++ = gather_columns(b, &p->epilogue.matrices.data[i],
                                 p->origin + (s->first_row + first_row) * p->pitch, p->pitch, t->rows, work);
    const lines result = run_formula(p->epilogue.formula, inputs, t->rows, width, work, NULL, 0);
    for (int64_t i = 0; i < b->vector_count; i++) {
        const float *from = result.data + (result.uniform ? 0 : i * FR_LANES);
        int64_t at = first_row * p->pitch + b->vectors[i].place;
        for (int64_t row = 0; row < t->rows; row++, at += p->pitch, from += result.pitch)
            if (s->whole && s->out.dtype == FR_FLOAT32)
                fr_vstore((float *)s->out.data + at, fr_vload(from));
            else
                fr_vstore_some(s->out.data, at, s->out.dtype, b->vectors[i].count, fr_vload(from));
    }
}

void write_outputs(const pass *s, const block *b, int64_t first_row, const tile *t) {
    if (s->p->epilogue.formula)
        run_epilogue(s, b, first_row, t);
    else if (s->whole && s->out.dtype == FR_FLOAT32)
        write_sums(true, FR_FLOAT32, s, b, first_row, t);
    else if (s->whole && s->out.dtype == FR_BFLOAT16)
        write_sums(true, FR_BFLOAT16, s, b, first_row, t);
    else
        write_sums(false, s->out.dtype, s, b, first_row, t);
}

void prefetch_outputs(const pass *s, const block *b, int64_t first_row, int64_t count) {
    const int64_t pitch = s->p->pitch;
    for (int64_t i = 0; i < b->vector_count; i += PANEL_VECTORS) {
        const int64_t first = first_row * pitch + b->vectors[i].place;
        for (int64_t at = first; at < first + count * pitch; at += pitch) {
            __builtin_prefetch((char *)s->out.data + at * fr_vwidth(s->out.dtype), 1);
            if (s->residual.data)
                __builtin_prefetch((char *)s->residual.data + at * fr_vwidth(s->residual.dtype));
        }
    }
}
