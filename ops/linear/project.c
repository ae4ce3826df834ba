/* Cuts a projection into tiles. A block of panels goes through the inputs a chunk at a time, and each chunk
 * meets every row while the next one is fetched. The panels of a block are that many streams from memory. */
#include "../common/work.h"
#include "pass.h"

#include <math.h>
#include <string.h>

enum { PRODUCTS_PER_WORKER = 1 << 15, PRODUCTS_PER_ITEM = 1 << 21 };

enum { INPUTS_PER_WORKER = 4096 };

/* With enough rows, workers share those and not the panels, so that no input crosses between cores. */
enum { LEAST_OWN_ROWS = 96, LEAST_OWN_ROWS_IF_SMALL = 24, SMALL_BYTES = 2 << 20, MOST_OWN_ROWS = 144 };

/* Words that outgrow the cache are read once for a band of blocks, and not for each. */
enum { CACHED_WORDS = 1 << 19, WIDEST_BAND = 8 };

static bool has_segments(const projection *p) { return p->inputs > LONGEST_IN_ORDER; }

static int64_t longest_expanded_chunk(const projection *p) {
    return fr_max(p->tuning->longest_chunk, p->kernels.expanded_bytes);
}

static void multiply_expanded(const kernels *k, tile t, const char *const expanded[]) {
    prefetch_share(&t, t.weights);
    memcpy(t.weights, expanded, (size_t)t.panels * sizeof *expanded);
    t.ahead = t.pace = 0;
    k->multiply_expanded(&t);
}

/* Adds the earlier segments' sums to this one's, and keeps the total for the next. */
static void add_segments(const tile *t, float *totals, bool is_first) {
    for (int64_t row = 0; row < t->rows; row++)
        for (int64_t i = row * SUMS_PITCH; i < row * SUMS_PITCH + t->panels * PANEL; i++)
            totals[i] = t->sums[i] += is_first ? 0 : totals[i];
}

/* Tiles [begin, end) against the chunk of a block that starts at `span`. Between them they fetch the chunk
 * that lies `ahead` bytes further on. */
static void multiply_chunk(const pass *s, int64_t begin, int64_t end, const block *b, int64_t span,
                           int64_t ahead, float *sums) {
    const projection *p = s->p;
    const kernels *k = &p->kernels;
    const int64_t bytes = k->span_bytes, inputs = k->span_inputs,
                  spans = fr_min(s->chunk_spans, s->spans - span);
    const bool is_last = span + spans == s->spans;
    tile t = {.dtype = p->format->dtype,
              .panels = b->panels,
              .inputs = fr_min(spans * inputs, p->inputs - span * inputs),
              .span_inputs = inputs,
              .span_bytes = bytes,
              .read_terms = p->format->read_terms,
              .once = s->count == 1 && p->tuning->fetches_once && p->is_cold,
              .first = span == 0 || (has_segments(p) && span * inputs % SEGMENT == 0),
              .ahead = s->is_streamed ? p->tuning->ahead : ahead,
              .pace = fr_round_up(fr_ceil_div(bytes, end - begin), STEPS)};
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
        if (s->next) prefetch_images(s->next);
        if (is_last && s->tiles > 1) prefetch_outputs(s, b, first_row, t.rows);
        if (s->expands)
            multiply_expanded(k, t, expanded);
        else
            k->multiply(&t);
        if (has_segments(p) && (is_last || (span + spans) * inputs % SEGMENT == 0))
            add_segments(&t, t.sums + p->workers * p->band * p->pass_rows * SUMS_PITCH,
                         span * inputs < SEGMENT);
        if (is_last) write_outputs(s, b, first_row, &t);
    }
}

/* Each chunk of the words meets all the blocks of a band while it is in the cache. The next block's panels
 * lie just after a block's own. */
static void multiply_band(const pass *s, int64_t begin, int64_t end, const block *band, int64_t count,
                          float *sums) {
    const projection *p = s->p;
    const int64_t bytes = p->kernels.span_bytes,
                  panel_bytes = p->matrices->packed->sizes[1] * PANEL * fr_dtype_size(p->format->dtype);
    for (int64_t span = 0; span == 0 || span < s->spans; span += s->chunk_spans) {
        const int64_t after_band = span + s->chunk_spans < s->spans
                                       ? s->chunk_spans * bytes - (count - 1) * panel_bytes
                                       : panel_bytes - span * bytes;
        for (int64_t i = 0; i < count; i++)
            multiply_chunk(s, begin, end, band + i, span, i + 1 < count ? panel_bytes : after_band,
                           sums + i * p->pass_rows * SUMS_PITCH);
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
    for (int64_t first = begin; first < begin + blocks;) {
        block band[WIDEST_BAND];
        const int64_t count = fr_min(p->band, begin + blocks - first);
        for (block *b = band; b < band + count; b++, first++) {
            b->panels = b->vector_count = 0;
            b->work = p->lines + worker * p->lines_size;
            b->expanded = s->expands ? p->expanded + worker * TILE_PANELS * longest_expanded_chunk(p) : NULL;
            for (int64_t panel = first; panel < end; panel += blocks) add_panel(p, panel, b);
        }
        multiply_band(s, s->tiles * down / s->row_items, s->tiles * (down + 1) / s->row_items, band, count,
                      p->sums + worker * p->band * p->pass_rows * SUMS_PITCH);
    }
}

static void plan_pass(pass *s, int64_t workers) {
    const projection *p = s->p;
    const kernels *k = &p->kernels;
    s->tile_rows = even_part(s->count, k->tile_rows);
    s->tiles = fr_ceil_div(s->count, s->tile_rows);
    s->spans = fr_ceil_div(p->inputs, k->span_inputs);
    s->whole = is_whole(p, s->residual, s->out);
    s->expands = k->expand && s->count >= k->expand_from;
    s->is_streamed =
        !s->expands && s->tiles == 1 && (p->format->quantize || s->count <= p->tuning->streamed_rows);
    const int64_t chunk = fr_min(p->tuning->chunk_for_each_tile * (s->tiles + (p->format->bits <= 8)),
                                 p->tuning->longest_chunk),
                  most_spans = fr_max(chunk / (s->expands ? k->expanded_bytes : k->span_bytes), 1);
    s->chunk_spans = fr_max(s->is_streamed ? s->spans : even_part(s->spans, most_spans), 1);
    if (has_segments(p)) { /* chunks must divide one, and a span is a power of two */
        const int64_t most = s->chunk_spans;
        s->chunk_spans = SEGMENT / k->span_inputs;
        while (s->chunk_spans > most) s->chunk_spans /= 2;
    }
    /* More items than workers make up for a slow core, but each costs a start with nothing prefetched. */
    double products = (double)s->count * (double)p->inputs * (double)p->panels * PANEL;
    int64_t each = workers == 1 ? 1 : (int64_t)fmin(products / (double)workers / PRODUCTS_PER_ITEM + 1, 16),
            items = workers * each;
    s->column_items = fr_min(items, fr_max(fr_min(workers, p->panels >> p->gated), p->panels / TILE_PANELS));
    s->row_items = fr_min(fr_ceil_div(items, s->column_items), s->tiles);
}

typedef struct job {
    const projection *p;
    rows x, residual, out;
    int64_t count, pass_rows;
} job;

static pass pass_of(const job *all, int64_t index, int workers) {
    const projection *p = all->p;
    const int64_t row = index * all->pass_rows;
    pass s = {.p = p,
              .x = p->windows ? all->x : rows_after(all->x, row * p->inputs),
              .residual = rows_after(all->residual, row * p->pitch),
              .out = rows_after(all->out, row * p->pitch),
              .words = p->words,
              .first_row = row,
              .count = fr_min(all->pass_rows, all->count - row)};
    plan_pass(&s, workers);
    return s;
}

static stream images_after(const job *all, const pass *s) {
    const int64_t end = s->first_row + s->count;
    const char *first = last_of_window(s, end - 1);
    const int64_t bytes = last_of_window(s, fr_min(end + all->pass_rows, all->count) - 1) - first,
                  tiles = s->tiles * fr_ceil_div(s->p->panels, TILE_PANELS) *
                          fr_ceil_div(s->spans, s->chunk_spans);
    return (stream){first, 0, bytes, bytes / 64 / tiles + 1};
}

static void run_passes_alone(void *all, int64_t begin, int64_t end, int worker) {
    for (int64_t index = begin; index < end; index++) {
        pass s = pass_of(all, index, 1);
        s.words += worker * s.p->pass_words;
        write_inputs(&s, 0, s.tiles, worker);
        stream next;
        if (s.p->windows && index + 1 < end) next = images_after(all, &s), s.next = &next;
        run_item(&s, 0, 1, worker);
    }
}

void run_projection(fr_context *ctx, const projection *p, int64_t count, rows x, rows residual, rows out) {
    if (count == 0 || p->panels == 0) return;
    /* Passes are of whole tiles, unless that would leave one worker's only pass longer than another's. */
    const int64_t parts = fr_round_up(fr_ceil_div(count, p->pass_rows), p->by_rows ? p->workers : 1),
                  unit = p->by_rows && parts == p->workers ? 1 : p->kernels.tile_rows,
                  even = fr_min(fr_round_up(fr_ceil_div(count, parts), unit), p->pass_rows),
                  passes = fr_ceil_div(count, even);
    job all = {p, x, residual, out, count, even};
    if (p->workers == 1)
        run_passes_alone(&all, 0, passes, 0);
    else if (p->by_rows && p->windows) /* a worker then finds much of the last layer in its own cache */
        parallel_among(ctx, passes, p->workers, run_passes_alone, &all);
    else if (p->by_rows)
        fr_parallel_queue(ctx, passes, p->workers, run_passes_alone, &all);
    for (int64_t index = 0; !p->by_rows && index < passes; index++) {
        pass s = pass_of(&all, index, p->workers);
        const int64_t shares = fr_max(s.count * p->inputs / INPUTS_PER_WORKER, 1);
        parallel_among(ctx, s.tiles, fr_min(shares, p->workers), write_inputs, &s);
        fr_parallel_queue(ctx, s.row_items * s.column_items, p->workers, run_item, &s);
    }
}

void plan_projection(fr_context *ctx, projection *p, int64_t count) {
    if (!p->format) p->format = format_of_dtype(p->matrices->packed->dtype);
    p->outputs = p->panels = p->bytes = 0;
    for (const matrix *m = p->matrices; m < p->matrices + MOST_MATRICES && m->packed; m++) {
        p->outputs = p->gated ? m->outputs : p->outputs + m->outputs;
        p->panels += m->packed->sizes[0];
        p->bytes += fr_numel(m->packed) * fr_dtype_size(m->packed->dtype);
    }
    if (!p->pitch) p->pitch = p->outputs;
    p->pass_rows = 0;
    if (count == 0 || p->panels == 0) return;
    const double products = (double)fr_min(count, MOST_ROWS) * (double)p->inputs * (double)p->panels * PANEL;
    p->workers = p->serial ? 1 : workers_for(ctx, products, PRODUCTS_PER_WORKER);
    const fr_processor processor = processor_of(ctx);
    p->tuning = tuning_for(&processor);
    p->is_cold = p->of_many || p->bytes > processor.cache_bytes[2] / 4 * 3;
    p->kernels = choose_kernels(p->format, processor.features, p->tuning, count, p->rounds_to_bfloat16);
    p->by_rows = p->workers == 1 ||
                 count >= (p->bytes <= SMALL_BYTES ? LEAST_OWN_ROWS_IF_SMALL : LEAST_OWN_ROWS) * p->workers;
    count = p->pass_rows = fr_min(count, p->by_rows && p->workers > 1 ? MOST_OWN_ROWS : MOST_ROWS);
    p->pass_words = count * fr_ceil_div(p->inputs, p->kernels.span_inputs) * p->kernels.span_words;
    p->band = p->pass_words > CACHED_WORDS ? WIDEST_BAND : 1;
}

fr_status start_projection(fr_context *ctx, projection *p) {
    const int64_t count = p->pass_rows;
    if (count == 0) return FR_OK;
    if (p->kernels.expand && count >= p->kernels.expand_from) {
        p->expanded = fr_scratch(ctx, p->workers * TILE_PANELS, longest_expanded_chunk(p));
        if (!p->expanded) return FR_ERROR;
    }
    p->words = fr_scratch(ctx, p->pass_words, (p->by_rows ? p->workers : 1) * (int64_t)sizeof *p->words);
    p->sums = p->words ? fr_scratch(ctx, (has_segments(p) ? 2 : 1) * p->workers * p->band * count,
                                    SUMS_PITCH * sizeof(float))
                       : NULL;
    return p->sums ? start_stages(ctx, p) : FR_ERROR;
}
