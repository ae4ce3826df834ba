/* Cuts a projection into tiles. A block of panels goes through the inputs a chunk at a time, and each chunk
 * meets every row while the next one is fetched. The panels of a block are that many streams from memory. */
#include "../common/work.h"
#include "norm.h"
#include "projection.h"

#include <math.h>
#include <string.h>

enum { PRODUCTS_PER_WORKER = 1 << 15, PRODUCTS_PER_ITEM = 1 << 21 };

#ifdef FR_STAND_INS
extern uint32_t stand_in_features;
#endif

/* Up to MOST_ROWS rows. */
typedef struct pass {
    const projection *p;
    rows x, residual, out;
    int64_t first_row, count, tile_rows, tiles;
    int64_t spans, chunk_spans;
    bool is_streamed; /* a panel is one chunk, fetched just ahead of its use */
    bool expands;
    bool plain; /* the outputs are whole vectors of float32 */
    int64_t row_items, column_items;
} pass;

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

static lines as_floats(const void *row, fr_dtype dtype, int64_t width, float *buffer) {
    if (dtype == FR_FLOAT32 && width % FR_LANES == 0) return (lines){row, 0, false};
    widen_row(row, dtype, width, buffer);
    return (lines){buffer, 0, false};
}

static int64_t line_length(const projection *p) { return fr_round_up(p->inputs, ROTATION) + ROTATION; }

/* Words lie in the order in which they are read: [chunk][tile][span][row]. */
static int32_t *words_of(const pass *s, int64_t first_span, int64_t first_row) {
    int64_t spans = fr_min(s->chunk_spans, s->spans - first_span);
    return s->p->words + (first_span * s->count + first_row * spans) * s->p->kernels.span_words;
}

static void run_prologue(const projection *p, const void *x, fr_dtype dtype, float *line) {
    lines inputs[MOST_FORMULA_INPUTS];
    memcpy(inputs, p->prologue_inputs, (size_t)(1 + p->prologue.vectors.size) * sizeof *inputs);
    float *widened = line + line_length(p);
    inputs[0] = as_floats(x, dtype, p->inputs, widened);
    run_formula(p->prologue.formula, inputs, 1, p->inputs, widened + line_length(p), line, 0);
    memset(line + p->inputs, 0, FR_LANES * sizeof(float));
}

static void write_inputs(void *data, int64_t begin, int64_t end, int worker) {
    const pass *s = data;
    const projection *p = s->p;
    const int64_t width = p->kernels.span_words, inputs = p->kernels.span_inputs;
    float *line = p->lines + worker * p->lines_size;
    memset(line + p->inputs, 0, ROTATION * sizeof(float));
    for (int64_t row = begin * s->tile_rows; row < fr_min(end * s->tile_rows, s->count); row++) {
        const void *x = (const char *)s->x.data + row * p->inputs * fr_dtype_size(s->x.dtype);
        if (p->prologue.formula)
            run_prologue(p, x, s->x.dtype, line);
        else if (p->norm && fr_present(p->norm))
            normalize_row(x, s->x.dtype, p->norm, p->eps, line, FR_FLOAT32);
        else
            widen_row(x, s->x.dtype, p->inputs, line);
        for (int64_t k = 0; p->input_scales && k < p->inputs; k += FR_LANES)
            fr_vstore(line + k, fr_vload(line + k) * fr_vload_some(p->input_scales, k, FR_FLOAT32, p->inputs - k));
        const int64_t first_row = row - row % s->tile_rows,
                      step = fr_min(s->tile_rows, s->count - first_row) * width;
        for (int64_t first = 0; first < s->spans; first += s->chunk_spans)
            p->kernels.write_spans(line + first * inputs, fr_min(s->chunk_spans * inputs, p->inputs - first * inputs), inputs,
                        words_of(s, first, first_row) + (row - first_row) * width, step);
    }
}

/* One vector of a block's outputs. */
typedef struct outputs {
    fr_vf bias, up_bias;
    int64_t sum, place, count; /* where it is among a row's sums and in the result; its outputs in use */
} outputs;

typedef struct block {
    outputs vectors[TILE_PANELS * PANEL_VECTORS];
    int64_t panels, vector_count;
    const char *weights[TILE_PANELS];
    float *work;    /* the worker's, for the epilogue */
    char *expanded; /* and for a chunk of each panel */
} block;

static fr_vf bias_at(column c, int64_t lane) {
    const fr_tensor *bias = c.matrix->bias;
    return fr_present(bias) ? load_within(bias->data, c.first + lane, bias->dtype, c.matrix->outputs)
                            : fr_vsplat(0);
}

/* Adds a panel, and if gated its partner. */
static void add_panel(const projection *p, int64_t panel, block *b) {
    const column c = column_of(p, panel), up = {c.matrix + 1, c.first, c.place};
    for (int64_t lane = 0; lane < fr_min(PANEL, c.matrix->outputs - c.first); lane += FR_LANES)
        b->vectors[b->vector_count++] =
            (outputs){bias_at(c, lane), p->gated ? bias_at(up, lane) : fr_vsplat(0), b->panels * PANEL + lane,
                      c.place + lane, c.matrix->outputs - c.first - lane};
    b->weights[b->panels++] = panel_of(c.matrix->packed, c.first / PANEL);
    if (p->gated) b->weights[b->panels++] = panel_of(up.matrix->packed, c.first / PANEL);
}

FR_INLINE void write_sums(bool plain, const pass *s, const block *b, int64_t first_row, const tile *t) {
    const int64_t pitch = s->p->pitch, end = (first_row + t->rows) * pitch;
    const rows residual = s->residual, out = s->out;
    const bool gated = s->p->gated;
    for (const outputs *o = b->vectors; o < b->vectors + b->vector_count; o++) {
        const float *sums = t->sums + o->sum;
        const int64_t count = plain ? FR_LANES : o->count;
        for (int64_t at = first_row * pitch + o->place; at < end; at += pitch, sums += SUMS_PITCH) {
            fr_vf v = fr_vload(sums) + o->bias;
            if (gated) v = v / (1 + fr_vexp(-v)) * (fr_vload(sums + PANEL) + o->up_bias);
            if (residual.data)
                v += fr_vload_some(residual.data, at, plain ? FR_FLOAT32 : residual.dtype, count);
            fr_vstore_some(out.data, at, plain ? FR_FLOAT32 : out.dtype, count, v);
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
                      fr_vload_some(from->data, (first + row) * pitch + b->vectors[i].place, from->dtype,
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
        *next++ = gather_columns(b, &p->epilogue.vectors.data[i], 0, 0, 1, work);
    for (int64_t i = 0; i < p->epilogue.matrices.size; i++, work += size)
        *next++ = gather_columns(b, &p->epilogue.matrices.data[i], s->first_row + first_row, p->outputs,
                                 t->rows, work);
    const lines result = run_formula(p->epilogue.formula, inputs, t->rows, width, work, NULL, 0);
    for (int64_t i = 0; i < b->vector_count; i++) {
        const float *from = result.data + (result.uniform ? 0 : i * FR_LANES);
        int64_t at = first_row * p->pitch + b->vectors[i].place;
        for (int64_t row = 0; row < t->rows; row++, at += p->pitch, from += result.pitch)
            if (s->plain)
                fr_vstore((float *)s->out.data + at, fr_vload(from));
            else
                fr_vstore_some(s->out.data, at, s->out.dtype, b->vectors[i].count, fr_vload(from));
    }
}

static void write_outputs(const pass *s, const block *b, int64_t first_row, const tile *t) {
    if (s->p->epilogue.formula)
        run_epilogue(s, b, first_row, t);
    else if (s->plain)
        write_sums(true, s, b, first_row, t);
    else
        write_sums(false, s, b, first_row, t);
}

static int64_t longest_expanded_chunk(const projection *p) {
    return fr_max(p->tuning->longest_chunk, p->kernels.expanded_bytes);
}

static void multiply_expanded(const kernels *k, tile t, const char *const expanded[]) {
    prefetch_share(&t, t.weights);
    memcpy(t.weights, expanded, (size_t)t.panels * sizeof *expanded);
    t.ahead = t.pace = 0;
    k->multiply_expanded(&t);
}

/* Tiles [begin, end) against one block. Between them they fetch the next chunk, which after a panel's last is
 * the start of the next panel. */
static void multiply_block(const pass *s, int64_t begin, int64_t end, const block *b, float *sums) {
    const projection *p = s->p;
    const kernels *k = &p->kernels;
    const int64_t bytes = k->span_bytes, inputs = k->span_inputs;
    tile t = {.dtype = p->format->dtype,
              .panels = b->panels,
              .span_inputs = inputs,
              .span_bytes = bytes,
              .once = s->count == 1 && p->tuning->fetches_once && (p->of_many || p->panels * s->spans * bytes > p->cached_bytes),
              .pace = fr_round_up(fr_ceil_div(bytes, end - begin), STEPS)};
    const int64_t panel_bytes = p->matrices->packed->sizes[1] * PANEL * fr_dtype_size(t.dtype);
    for (int64_t span = 0; span == 0 || span < s->spans; span += s->chunk_spans) {
        const int64_t spans = fr_min(s->chunk_spans, s->spans - span);
        t.first = span == 0;
        t.inputs = fr_min(spans * inputs, p->inputs - span * inputs);
        t.ahead = s->is_streamed ? p->tuning->ahead_of_one_row : fr_min(spans * bytes, panel_bytes - span * bytes);
        const char *expanded[TILE_PANELS];
        for (int64_t i = 0; i < b->panels; i++) {
            t.weights[i] = b->weights[i] + span * bytes;
            if (!s->expands) continue;
            char *to = b->expanded + i * longest_expanded_chunk(p);
            k->expand(t.weights[i], t.inputs, to);
            expanded[i] = to;
        }
        for (int64_t index = begin; index < end; index++, t.ahead += spans * t.pace) {
            const int64_t first_row = index * s->tile_rows;
            t.rows = fr_min(s->tile_rows, s->count - first_row);
            t.words = words_of(s, span, first_row);
            t.sums = sums + (s->chunk_spans < s->spans ? (index - begin) * s->tile_rows * SUMS_PITCH : 0);
            if (s->expands)
                multiply_expanded(k, t, expanded);
            else
                k->multiply(&t);
            if (span + spans == s->spans) write_outputs(s, b, first_row, &t);
        }
    }
}

/* An item's panels are cut into streams, and each block takes the next panel of every stream. */
static void run_item(void *data, int64_t index, int64_t unused, int worker) {
    (void)unused;
    const pass *s = data;
    const projection *p = s->p;
    const int64_t all = p->panels >> p->gated, across = index % s->column_items,
                  down = index / s->column_items;
    const int64_t begin = all * across / s->column_items, end = all * (across + 1) / s->column_items;
    const int64_t blocks = fr_ceil_div(end - begin, TILE_PANELS >> p->gated);
    for (int64_t first = begin; first < begin + blocks; first++) {
        block b;
        b.panels = b.vector_count = 0;
        b.work = p->lines + worker * p->lines_size;
        b.expanded = s->expands ? p->expanded + worker * TILE_PANELS * longest_expanded_chunk(p) : NULL;
        for (int64_t panel = first; panel < end; panel += blocks) add_panel(p, panel, &b);
        multiply_block(s, s->tiles * down / s->row_items, s->tiles * (down + 1) / s->row_items, &b,
                       p->sums + worker * s->count * SUMS_PITCH);
    }
}

static void plan_pass(pass *s) {
    const projection *p = s->p;
    const kernels *k = &p->kernels;
    s->tile_rows = even_part(s->count, k->tile_rows);
    s->tiles = fr_ceil_div(s->count, s->tile_rows);
    s->spans = fr_ceil_div(p->inputs, k->span_inputs);
    s->plain = s->out.dtype == FR_FLOAT32 && (!s->residual.data || s->residual.dtype == FR_FLOAT32) &&
               p->outputs == (p->panels >> p->gated) * PANEL;
    s->expands = k->expand && s->count >= k->expand_from;
    s->is_streamed = !s->expands && (s->count == 1 || (s->tiles == 1 && p->format->quantize));
    const int64_t chunk = fr_min(p->tuning->chunk_for_each_tile * (s->tiles + (p->format->bits <= 8)), p->tuning->longest_chunk),
                  most_spans = fr_max(chunk / (s->expands ? k->expanded_bytes : k->span_bytes), 1);
    s->chunk_spans = fr_max(s->is_streamed ? s->spans : even_part(s->spans, most_spans), 1);
    /* More items than workers make up for a slow core, but each costs a start with nothing prefetched. */
    double products = (double)s->count * (double)p->inputs * (double)p->panels * PANEL;
    int64_t each = p->workers == 1 ? 1 : (int64_t)fmin(products / p->workers / PRODUCTS_PER_ITEM + 1, 16),
            items = p->workers * each;
    s->column_items =
        fr_min(items, fr_max(fr_min(p->workers, p->panels >> p->gated), p->panels / TILE_PANELS));
    s->row_items = fr_min(fr_ceil_div(items, s->column_items), s->tiles);
}

void run_projection(fr_context *ctx, const projection *p, int64_t count, rows x, rows residual, rows out) {
    const int64_t most = even_part(count, MOST_ROWS);
    for (int64_t row = 0; p->panels > 0 && row < count; row += most) {
        pass s = {.p = p,
                  .x = rows_after(x, row * p->inputs),
                  .residual = rows_after(residual, row * p->pitch),
                  .out = rows_after(out, row * p->pitch),
                  .first_row = row,
                  .count = fr_min(most, count - row)};
        plan_pass(&s);
        if (p->workers == 1) {
            write_inputs(&s, 0, s.tiles, 0);
            run_item(&s, 0, 1, 0);
            continue;
        }
        int64_t grain = fr_max(4096 / (s.tile_rows * p->inputs + 1), grain_for(s.tiles, p->workers));
        fr_parallel_for(ctx, s.tiles, grain, write_inputs, &s);
        fr_parallel_queue(ctx, s.row_items * s.column_items, p->workers, run_item, &s);
    }
}

static fr_status plan_stages(fr_context *ctx, projection *p) {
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

fr_status plan_projection(fr_context *ctx, projection *p, int64_t count) {
    if (!p->format) p->format = format_of_dtype(p->matrices->packed->dtype);
    p->outputs = p->panels = 0;
    for (const matrix *m = p->matrices; m < p->matrices + MOST_MATRICES && m->packed; m++) {
        p->outputs = p->gated ? m->outputs : p->outputs + m->outputs;
        p->panels += m->packed->sizes[0];
    }
    if (!p->pitch) p->pitch = p->outputs;
    if (count == 0 || p->panels == 0) return FR_OK;
    count = fr_min(count, MOST_ROWS);
    p->workers = p->serial ? 1
                           : workers_for(ctx, (double)count * (double)p->inputs * (double)p->panels * PANEL,
                                         PRODUCTS_PER_WORKER);
    fr_processor processor = fr_this_processor(ctx);
#ifdef FR_STAND_INS
    processor.features = stand_in_features;
#endif
    p->tuning = tuning_for(&processor);
    p->cached_bytes = processor.cache_bytes[2] / 4 * 3;
    p->kernels = choose_kernels(p->format, processor.features, count, p->rounds_to_bfloat16);
    if (p->kernels.expand && count >= p->kernels.expand_from) {
        p->expanded = fr_scratch(ctx, p->workers * TILE_PANELS, longest_expanded_chunk(p));
        if (!p->expanded) return FR_ERROR;
    }
    p->words = fr_scratch(ctx, count * fr_ceil_div(p->inputs, p->kernels.span_inputs), p->kernels.span_words * 4);
    p->sums = p->words ? fr_scratch(ctx, p->workers * count, SUMS_PITCH * sizeof(float)) : NULL;
    return p->sums ? plan_stages(ctx, p) : FR_ERROR;
}
