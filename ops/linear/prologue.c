/* From a projection's rows to the words that its tiles read. */
#include "norm.h"
#include "pass.h"

#include <string.h>

static lines as_floats(const void *row, fr_dtype dtype, int64_t width, float *buffer) {
    if (dtype == FR_FLOAT32 && width % FR_LANES == 0) return (lines){row, 0, false};
    widen_row(row, dtype, width, buffer);
    return (lines){buffer, 0, false};
}

static int64_t line_length(const projection *p) { return fr_round_up(p->inputs, ROTATION) + ROTATION; }

fr_status start_stages(fr_context *ctx, projection *p) {
    const stage *before = &p->prologue, *after = &p->epilogue;
    p->lines_size = line_length(p) * (before->formula ? 2 + before->formula->slots : 1);
    if (after->formula)
        p->lines_size =
            fr_max(p->lines_size, (2 + after->vectors.size + after->matrices.size + after->formula->slots) *
                                      p->kernels.tile_rows * SUMS_PITCH);
    p->lines =
        fr_scratch(ctx, p->workers * p->lines_size + before->vectors.size * line_length(p), sizeof(float));
    if (!p->lines) return FR_ERROR;
    for (int64_t i = 0; i < before->vectors.size; i++)
        p->prologue_inputs[1 + i] =
            as_floats(before->vectors.data[i].data, before->vectors.data[i].dtype, p->inputs,
                      p->lines + p->workers * p->lines_size + i * line_length(p));
    return FR_OK;
}

static void run_prologue(const projection *p, const void *x, fr_dtype dtype, float *line) {
    lines inputs[MOST_FORMULA_INPUTS];
    memcpy(inputs, p->prologue_inputs, (size_t)(1 + p->prologue.vectors.size) * sizeof *inputs);
    float *widened = line + line_length(p);
    inputs[0] = as_floats(x, dtype, p->inputs, widened);
    run_formula(p->prologue.formula, inputs, 1, p->inputs, widened + line_length(p), line, 0);
    memset(line + p->inputs, 0, FR_LANES * sizeof(float));
}

/* The row as floats, with the zeros after it that its words need. */
static const float *prepare_row(const pass *s, int64_t row, float *line) {
    const projection *p = s->p;
    const rows x =
        p->windows ? gather_window(s, s->first_row + row, line) : rows_after(s->x, row * p->inputs);
    if (p->prologue.formula)
        run_prologue(p, x.data, x.dtype, line);
    else if (p->norm && fr_present(p->norm))
        normalize_row(x.data, x.dtype, p->norm, p->eps, line, FR_FLOAT32);
    else if (x.dtype == FR_FLOAT32 && !p->input_scales &&
             !(p->inputs & (fr_min(p->kernels.span_inputs, ROTATION) - 1)))
        return x.data;
    else if (x.data != line)
        widen_row(x.data, x.dtype, p->inputs, line);
    for (int64_t k = 0; p->input_scales && k < p->inputs; k += FR_LANES)
        fr_vstore(line + k,
                  fr_vload(line + k) * fr_vload_some(p->input_scales, k, FR_FLOAT32, p->inputs - k));
    return line;
}

void write_inputs(void *data, int64_t begin, int64_t end, int worker) {
    const pass *s = data;
    const projection *p = s->p;
    const int64_t width = p->kernels.span_words, inputs = p->kernels.span_inputs;
    float *line = p->lines + worker * p->lines_size;
    memset(line + p->inputs, 0, ROTATION * sizeof(float));
    for (int64_t first_row = begin * s->tile_rows; first_row < end * s->tile_rows;
         first_row += s->tile_rows) {
        const int64_t count = fr_min(s->tile_rows, s->count - first_row);
        for (int64_t row = 0; row < count; row++) {
            const float *floats = prepare_row(s, first_row + row, line);
            if (!p->windows && first_row + row + 1 < s->count) /* it arrives while this one is rounded */
                prefetch_for_later(rows_after(s->x, (first_row + row + 1) * p->inputs).data,
                                   p->inputs * fr_vwidth(s->x.dtype));
            for (int64_t first = 0; first < s->spans; first += s->chunk_spans)
                p->kernels.write_spans(floats + first * inputs,
                                       fr_min(s->chunk_spans * inputs, p->inputs - first * inputs), inputs,
                                       words_of(s, first, first_row) + row * width, count * width);
        }
    }
}
