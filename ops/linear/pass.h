/* One pass of a projection, and what comes before and after its products. */
#ifndef FERRULE_LINEAR_PASS_H
#define FERRULE_LINEAR_PASS_H

#include "projection.h"

#define start_stages FR_TIERED(start_stages)
#define write_inputs FR_TIERED(write_inputs)
#define add_panel FR_TIERED(add_panel)
#define write_outputs FR_TIERED(write_outputs)
#define gather_window FR_TIERED(gather_window)
#define last_of_window FR_TIERED(last_of_window)
#define prefetch_images FR_TIERED(prefetch_images)
#define prefetch_outputs FR_TIERED(prefetch_outputs)

/* Bytes that the tiles of a pass fetch between them. */
typedef struct stream {
    const char *first;
    int64_t at, bytes, lines_for_each_tile;
} stream;

/* Up to MOST_ROWS rows. */
typedef struct pass {
    const projection *p;
    rows x, residual, out;
    int32_t *words;
    int64_t first_row, count, tile_rows, tiles;
    int64_t spans, chunk_spans;
    bool is_streamed; /* a panel is one chunk, fetched just ahead of its use */
    bool expands;
    bool whole; /* the outputs are whole vectors, of the residual's dtype */
    int64_t row_items, column_items;
    stream *next; /* the images of the next pass; may be NULL */
} pass;

/* One vector of a block's outputs. */
typedef struct outputs {
    fr_vf bias, up_bias, scale, shift;
    int64_t sum, place, count; /* where it is among a row's sums and in the result; its outputs in use */
} outputs;

typedef struct block {
    outputs vectors[TILE_PANELS * PANEL_VECTORS];
    int64_t panels, vector_count;
    const char *weights[TILE_PANELS];
    float *work;    /* the worker's, for the epilogue */
    char *expanded; /* and for a chunk of each panel */
} block;

/* Words lie in the order in which they are read: [chunk][tile][span][row]. */
static inline int32_t *words_of(const pass *s, int64_t first_span, int64_t first_row) {
    int64_t spans = fr_min(s->chunk_spans, s->spans - first_span);
    return s->words + (first_span * s->count + first_row * spans) * s->p->kernels.span_words;
}

static inline bool is_whole(const projection *p, rows residual, rows out) {
    return (!residual.data || residual.dtype == out.dtype) && p->outputs == (p->panels >> p->gated) * PANEL;
}

fr_status start_stages(fr_context *ctx, projection *p);

/* A task over the tiles of a pass. */
void write_inputs(void *data, int64_t begin, int64_t end, int worker);

/* Adds a panel, and if gated its partner. */
void add_panel(const projection *p, int64_t panel, block *b);
void write_outputs(const pass *s, const block *b, int64_t first_row, const tile *t);

/* Stores to rows that lie far apart would wait for memory, a line at a time. */
void prefetch_outputs(const pass *s, const block *b, int64_t first_row, int64_t count);

/* The row of a pixel of the result: in `line`, or where it lies. */
rows gather_window(const pass *s, int64_t pixel, float *line);
const char *last_of_window(const pass *s, int64_t pixel);

/* One tile's share. */
void prefetch_images(stream *next);

#endif
