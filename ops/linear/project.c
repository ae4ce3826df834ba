/* Cuts a projection into tiles. A block of panels goes through the inputs a chunk at a time, and each chunk
 * meets every row while the next one is fetched. The panels of a block are that many streams from memory. */
#include "../common/work.h"
#include "norm.h"
#include "projection.h"
#include "tiles.h"

#include <stdlib.h>
#include <string.h>

enum { PRODUCTS_PER_WORKER = 1 << 15, PRODUCTS_PER_ITEM = 1 << 21 };

FR_EXPORT int64_t FR_TIERED(knobs)[16] = {8, 2048, 4, 24576, 512, 48};
#define KNOB FR_TIERED(knobs)

/* Up to MOST_ROWS rows. */
typedef struct pass {
    const projection *p;
    rows x, residual, out;
    int64_t count, tile_rows, tiles;
    int64_t spans, chunk_spans, block_panels;
    int64_t row_items, column_items;
} pass;

typedef struct column {
    const matrix *matrix;
    int64_t first, place; /* its first output in the matrix, and in the result */
} column;

/* The matrices' panels are numbered end to end, or in turns if gated. */
static column column_of(const projection *p, int64_t panel) {
    if (p->gated) return (column){p->matrices + panel % 2, panel / 2 * PANEL, panel / 2 * PANEL};
    column c = {p->matrices, panel * PANEL, 0};
    for (; c.first >= c.matrix->outputs; c.matrix++) {
        c.first -= fr_round_up(c.matrix->outputs, PANEL);
        c.place += c.matrix->outputs;
    }
    c.place += c.first;
    return c;
}

static const char *weights_of(const projection *p, int64_t panel) {
    column c = column_of(p, panel);
    return panel_of(c.matrix->packed, c.first / PANEL);
}

static int64_t line_length(const projection *p) { return fr_round_up(p->inputs, GROUP) + GROUP; }

/* Words lie in the order in which they are read: [chunk][tile][span][row]. */
static int32_t *words_of(const pass *s, int64_t first_span, int64_t first_row) {
    int64_t spans = fr_min(s->chunk_spans, s->spans - first_span);
    return s->p->words + (first_span * s->count + first_row * spans) * span_words(s->p->dtype);
}

static void write_inputs(void *data, int64_t begin, int64_t end, int worker) {
    const pass *s = data;
    const projection *p = s->p;
    const int64_t width = span_words(p->dtype), inputs = span_inputs(p->dtype);
    float *line = p->lines + worker * line_length(p);
    memset(line + p->inputs, 0, GROUP * sizeof(float));
    for (int64_t row = begin * s->tile_rows; row < fr_min(end * s->tile_rows, s->count); row++) {
        const void *x = rows_after(s->x, row * p->inputs).data;
        if (p->norm && fr_present(p->norm))
            normalize_row(x, s->x.dtype, p->norm, p->eps, line, FR_FLOAT32);
        else
            widen_row(x, s->x.dtype, p->inputs, line);
        const int64_t first_row = row - row % s->tile_rows,
                      step = fr_min(s->tile_rows, s->count - first_row) * width;
        for (int64_t first = 0; first < s->spans; first += s->chunk_spans) {
            int32_t *to = words_of(s, first, first_row) + (row - first_row) * width;
            for (int64_t span = first; span < fr_min(first + s->chunk_spans, s->spans); span++, to += step)
                write_span(line + span * inputs, p->dtype, to);
        }
    }
}

static fr_vf bias_at(column c, int64_t lane) {
    const fr_tensor *bias = c.matrix->bias;
    return fr_present(bias) ? load_within(bias->data, c.first + lane, bias->dtype, c.matrix->outputs)
                            : fr_vsplat(0);
}

static void write_outputs(const pass *s, int64_t first_panel, int64_t panels, int64_t first_row,
                          int64_t count, const float *sums) {
    const projection *p = s->p;
    const bool gated = p->gated;
    const rows residual = s->residual, out = s->out;
    struct {
        fr_vf bias, up_bias;
        int64_t from, place, count;
    } vectors[BLOCK_PANELS * PANEL_VECTORS];
    int used = 0;
    for (int64_t i = 0; i < panels; i += 1 + gated) {
        column c = column_of(p, first_panel + i);
        for (int64_t lane = 0; lane < fr_min(PANEL, c.matrix->outputs - c.first); lane += FR_LANES, used++) {
            vectors[used].bias = bias_at(c, lane);
            vectors[used].up_bias = gated ? bias_at(column_of(p, first_panel + i + 1), lane) : fr_vsplat(0);
            vectors[used].from = i * PANEL + lane;
            vectors[used].place = c.place + lane;
            vectors[used].count = c.matrix->outputs - c.first - lane;
        }
    }
    for (int64_t row = first_row; row < first_row + count; row++, sums += SUMS_PITCH) {
        for (int i = 0; i < used; i++) {
            int64_t at = row * p->outputs + vectors[i].place;
            fr_vf v = fr_vload(sums + vectors[i].from) + vectors[i].bias;
            if (gated)
                v = v / (1 + fr_vexp(-v)) * (fr_vload(sums + vectors[i].from + PANEL) + vectors[i].up_bias);
            if (residual.data) v += fr_vload_some(residual.data, at, residual.dtype, vectors[i].count);
            fr_vstore_some(out.data, at, out.dtype, vectors[i].count, v);
        }
    }
}

/* Tiles [begin, end) against one block. `next` is the first panel of the block that follows. */
static void multiply_block(const pass *s, int64_t begin, int64_t end, int64_t first_panel, int64_t panels,
                           float *sums) {
    const projection *p = s->p;
    const int64_t bytes = span_bytes(p->dtype), inputs = span_inputs(p->dtype);
    const char *starts[BLOCK_PANELS], *next_starts[BLOCK_PANELS];
    for (int64_t i = 0; i < panels; i++) {
        starts[i] = weights_of(p, first_panel + i);
        next_starts[i] = weights_of(p, fr_min(first_panel + panels + i, p->panels - 1));
    }
    tile t = {
        .dtype = p->dtype, .panels = panels, .pace = fr_round_up(fr_ceil_div(bytes, end - begin), STEPS)};
    for (int64_t span = 0; span == 0 || span < s->spans; span += s->chunk_spans) {
        const int64_t spans = fr_min(s->chunk_spans, s->spans - span);
        const bool last = span + spans == s->spans;
        t.first = span == 0;
        t.inputs = fr_min(spans * inputs, p->inputs - span * inputs);
        for (int64_t i = 0; i < panels; i++) {
            t.weights[i] = starts[i] + span * bytes;
            t.upcoming[i] = last ? next_starts[i] : t.weights[i] + spans * bytes;
            if (s->tiles == 1 && KNOB[4]) t.upcoming[i] = t.weights[i] + KNOB[4];
        }
        for (int64_t index = begin; index < end; index++) {
            const int64_t first_row = index * s->tile_rows;
            t.rows = fr_min(s->tile_rows, s->count - first_row);
            t.words = words_of(s, span, first_row);
            t.sums = sums + (s->chunk_spans < s->spans ? (index - begin) * s->tile_rows * SUMS_PITCH : 0);
            multiply_tile(&t);
            if (last) write_outputs(s, first_panel, panels, first_row, t.rows, t.sums);
            for (int64_t i = 0; i < panels; i++) t.upcoming[i] += spans * t.pace;
        }
    }
}

static void run_item(void *data, int64_t index, int64_t unused, int worker) {
    (void)unused;
    const pass *s = data;
    const int64_t unit = s->p->gated ? 2 : 1, units = s->p->panels / unit;
    const int64_t across = index % s->column_items, down = index / s->column_items;
    const int64_t begin = units * across / s->column_items * unit,
                  end = units * (across + 1) / s->column_items * unit;
    float *sums = s->p->sums + worker * s->count * SUMS_PITCH;
    for (int64_t panel = begin; panel < end; panel += s->block_panels)
        multiply_block(s, s->tiles * down / s->row_items, s->tiles * (down + 1) / s->row_items, panel,
                       fr_min(s->block_panels, end - panel), sums);
}

static void plan_pass(pass *s) {
    const projection *p = s->p;
    s->tile_rows = even_part(s->count, TILE_ROWS);
    s->tiles = fr_ceil_div(s->count, s->tile_rows);
    s->spans = fr_ceil_div(p->inputs, span_inputs(p->dtype));
    const bool few = s->count <= KNOB[5];
    s->block_panels = few ? KNOB[0] : KNOB[2];
    int64_t chunk_bytes = s->count == 1 ? KNOB[6] ? KNOB[6] : 1 << 30 : few ? KNOB[1] : KNOB[3];
    s->chunk_spans = fr_max(even_part(s->spans, fr_max(chunk_bytes / span_bytes(p->dtype), 1)), 1);
    /* More items than workers make up for a slow core, but each costs a start with nothing prefetched. */
    double products = (double)s->count * (double)p->inputs * (double)p->panels * PANEL;
    int64_t blocks = fr_ceil_div(p->panels, s->block_panels),
            items = p->workers == 1
                        ? 1
                        : p->workers * fr_min((int64_t)(products / p->workers / PRODUCTS_PER_ITEM) + 1, 8);
    s->column_items = few ? fr_min(items, p->panels >> p->gated) : fr_min(items, blocks);
    s->row_items = fr_min(fr_ceil_div(items, s->column_items), s->tiles);
}

void run_projection(fr_context *ctx, const projection *p, int64_t count, rows x, rows residual, rows out) {
    const int64_t most = even_part(count, MOST_ROWS);
    for (int64_t row = 0; p->panels > 0 && row < count; row += most) {
        pass s = {.p = p,
                  .x = rows_after(x, row * p->inputs),
                  .residual = rows_after(residual, row * p->outputs),
                  .out = rows_after(out, row * p->outputs),
                  .count = fr_min(most, count - row)};
        plan_pass(&s);
        int64_t grain = fr_max(8192 / (s.tile_rows * p->inputs + 1), fr_ceil_div(s.tiles, p->workers));
        fr_parallel_for(ctx, s.tiles, grain, write_inputs, &s);
        fr_parallel_queue(ctx, s.row_items * s.column_items, p->workers, run_item, &s);
    }
}

fr_status plan_projection(fr_context *ctx, projection *p, int64_t count) {
    p->dtype = p->matrices->packed->dtype;
    p->outputs = p->panels = 0;
    for (const matrix *m = p->matrices; m < p->matrices + MOST_MATRICES && m->packed; m++) {
        p->outputs = p->gated ? m->outputs : p->outputs + m->outputs;
        p->panels += m->packed->sizes[0];
    }
    if (count == 0 || p->panels == 0) return FR_OK;
    count = fr_min(count, MOST_ROWS);
    p->workers =
        workers_for(ctx, (double)count * (double)p->inputs * (double)p->panels * PANEL, PRODUCTS_PER_WORKER);
    p->words =
        fr_scratch(ctx, count * fr_ceil_div(p->inputs, span_inputs(p->dtype)), span_words(p->dtype) * 4);
    p->sums = p->words ? fr_scratch(ctx, p->workers * count, SUMS_PITCH * sizeof(float)) : NULL;
    p->lines = p->sums ? fr_scratch(ctx, p->workers * line_length(p), sizeof(float)) : NULL;
    return p->lines ? FR_OK : FR_ERROR;
}
