/* The weights are transformed as they are used, a chunk at a time, so they stay packed as any others are. */
#include "winograd.h"

#include "../common/work.h"
#include "../linear/pass.h"

#include <stdatomic.h>

enum {
    SIDE = 4,
    POINTS = SIDE * SIDE,
    CHUNK = 64,
    MOST_SQUARES = 96,
    LEAST_CHANNELS = 32,
    LEAST_SQUARES = 16
};

/* A line between the points' arrays keeps them out of one set of the cache. */
enum { POINT_WEIGHTS = TILE_PANELS * CHUNK * PANEL + PANEL };

typedef struct job {
    pass whole;
    const float *x;
    int64_t down, across, squares; /* of an image, and in all */
    int64_t passes, columns, point_inputs, point_sums, room;
    float *work;
    atomic_bool is_spoiled;
} job;

/* Some squares, and a worker's memory for them. */
typedef struct part {
    int64_t first, count, tile_rows;
    float *inputs;  /* [point][tile][span][row][STEPS] */
    float *weights; /* [point][panel][CHUNK][PANEL] */
    float *sums;    /* [point][square][SUMS_PITCH] */
} part;

static int64_t squares_along(const window_axis *along) { return fr_ceil_div(along->outputs, 2); }

static bool is_plain(const window_axis *along) {
    return along->kernel == 3 && along->stride == 1 && along->dilation == 1;
}

bool suits_winograd(const projection *p, fr_dtype x) {
    const windows *w = p->windows;
    return x == FR_FLOAT32 && p->format->dtype == FR_FLOAT32 && is_plain(&w->down) && is_plain(&w->across) &&
           w->channels == p->window_channels && w->channels % STEPS == 0 && p->inputs <= LONGEST_IN_ORDER &&
           fr_min(w->channels, p->outputs) >= LEAST_CHANNELS &&
           fr_min(w->down.outputs, w->across.outputs) > 3 &&
           squares_along(&w->down) * squares_along(&w->across) >= LEAST_SQUARES;
}

FR_INLINE void of_inputs(fr_vf *v, int step) {
    const fr_vf a = v[0], b = v[step], c = v[2 * step], d = v[3 * step];
    v[0] = a - c, v[step] = b + c, v[2 * step] = c - b, v[3 * step] = b - d;
}

FR_INLINE void of_weights(fr_vf *v, int step) {
    const fr_vf ends = (v[0] + v[2 * step]) * 0.5f, middle = v[step] * 0.5f;
    v[3 * step] = v[2 * step], v[step] = ends + middle, v[2 * step] = ends - middle;
}

FR_INLINE void of_sums(fr_vf *v, int step) {
    const fr_vf b = v[step], c = v[2 * step];
    v[0] += b + c, v[step] = b - c - v[3 * step];
}

static void transform_inputs(const job *j, const part *own, int64_t square) {
    static const float zeros[FR_LANES];
    const windows *w = j->whole.p->windows;
    const int64_t at = own->first + square, line = at / j->across, channels = w->channels;
    const float *pixels[POINTS];
    int64_t masks[POINTS];
    for (int i = 0; i < POINTS; i++) {
        const int64_t row = line % j->down * 2 + i / SIDE - w->down.padding,
                      column = at % j->across * 2 + i % SIDE - w->across.padding;
        masks[i] = -(row >= 0 && row < w->down.inputs && column >= 0 && column < w->across.inputs);
        pixels[i] =
            masks[i] ? j->x + ((line / j->down * w->down.inputs + row) * w->across.inputs + column) * channels
                     : zeros;
    }
    const int64_t first = square - square % own->tile_rows,
                  count = fr_min(own->tile_rows, own->count - first);
    for (int64_t c = 0; c < channels; c += FR_LANES) {
        fr_vf v[POINTS];
        EACH (i, POINTS) v[i] = fr_vload(pixels[i] + (c & masks[i]));
        EACH (i, SIDE) of_inputs(v + i, SIDE);
        EACH (i, SIDE) of_inputs(v + i * SIDE, 1);
        float *to = own->inputs + first * channels + (c / STEPS * count + square - first) * STEPS + c % STEPS;
        EACH (i, POINTS) fr_vstore(to + i * j->point_inputs, v[i]);
    }
}

static void transform_weights(const float *from, int64_t channels, int64_t count, float *to) {
    for (int64_t k = 0; k < count * PANEL; k += FR_LANES) {
        fr_vf v[POINTS];
        EACH (tap, 9) v[tap / 3 * SIDE + tap % 3] = fr_vload(from + tap * channels * PANEL + k);
        EACH (i, 3) of_weights(v + i, SIDE);
        EACH (i, SIDE) of_weights(v + i * SIDE, 1);
        EACH (i, POINTS) fr_vstore(to + i * POINT_WEIGHTS + k, v[i]);
    }
}

/* Meanwhile it fetches the weights of the next chunk, which after the last is in the next block. */
static void multiply_chunk(const job *j, const part *own, const block *b, int64_t first) {
    const projection *p = j->whole.p;
    const int64_t channels = p->windows->channels, tap_bytes = channels * PANEL * (int64_t)sizeof(float);
    tile t = {.dtype = FR_FLOAT32,
              .panels = b->panels,
              .inputs = fr_min(CHUNK, channels - first),
              .span_inputs = STEPS,
              .span_bytes = p->kernels.span_bytes,
              .first = first == 0};
    for (int64_t i = 0; i < b->panels; i++)
        transform_weights((const float *)b->weights[i] + first * PANEL, channels, t.inputs,
                          own->weights + i * CHUNK * PANEL);
    const char *next = b->weights[0] + (first + CHUNK < channels ? (first + CHUNK) * tap_bytes / channels
                                                                 : TILE_PANELS * 9 * tap_bytes);
    const int64_t cache_lines = TILE_PANELS * 9 * CHUNK,
                  share = fr_ceil_div(cache_lines, POINTS * fr_ceil_div(own->count, own->tile_rows));
    for (int64_t point = 0, line = 0; point < POINTS; point++) {
        for (int64_t i = 0; i < b->panels; i++)
            t.weights[i] = (const char *)(own->weights + point * POINT_WEIGHTS + i * CHUNK * PANEL);
        for (int64_t row = 0; row < own->count; row += own->tile_rows) {
            for (const int64_t end = fr_min(line + share, cache_lines); line < end; line++)
                __builtin_prefetch(next + line / CHUNK * tap_bytes + line % CHUNK * 64, 0, 2);
            t.rows = fr_min(own->tile_rows, own->count - row);
            t.words =
                (const int32_t *)(own->inputs + point * j->point_inputs + row * channels + first * t.rows);
            t.sums = own->sums + point * j->point_sums + row * SUMS_PITCH;
            p->kernels.multiply(&t);
        }
    }
}

/* Squares that lie side by side make two rows of a tile. Gives how many it took. */
static int64_t write_squares(job *j, const part *own, const block *b, int64_t square) {
    const windows *w = j->whole.p->windows;
    const int64_t at = own->first + square, line = at / j->across, row = line % j->down * 2,
                  column = at % j->across * 2,
                  count = fr_min(fr_min(TILE_ROWS / 2, own->count - square), j->across - column / 2);
    _Alignas(64) float pixels[2][TILE_ROWS * SUMS_PITCH];
    fr_vf poison = {0};
    for (int64_t s = 0; s < count; s++)
        for (int64_t k = 0; k < b->panels * PANEL; k += FR_LANES) {
            fr_vf v[POINTS];
            EACH (i, POINTS) v[i] = fr_vload(own->sums + i * j->point_sums + (square + s) * SUMS_PITCH + k);
            EACH (i, SIDE) of_sums(v + i, SIDE);
            EACH (i, 2) {
                of_sums(v + i * SIDE, 1);
                EACH (x, 2) fr_vstore(pixels[i] + (2 * s + x) * SUMS_PITCH + k, v[i * SIDE + x]);
                poison = fr_vfma(v[i * SIDE] + v[i * SIDE + 1], fr_vsplat(0), poison);
            }
        }
    if (fr_vany(~(poison == 0))) atomic_store(&j->is_spoiled, true);
    for (int64_t i = 0; i < fr_min(2, w->down.outputs - row); i++)
        write_outputs(&j->whole, b, (line / j->down * w->down.outputs + row + i) * w->across.outputs + column,
                      &(tile){.rows = fr_min(2 * count, w->across.outputs - column), .sums = pixels[i]});
    return count;
}

static void run_parts(void *data, int64_t begin, int64_t end, int worker) {
    job *j = data;
    const projection *p = j->whole.p;
    for (int64_t index = begin; index < end; index++) {
        const int64_t down = index / j->columns, across = index % j->columns;
        part own = {.first = j->squares * down / j->passes, .inputs = j->work + worker * j->room};
        own.count = j->squares * (down + 1) / j->passes - own.first,
        own.tile_rows = even_part(own.count, TILE_ROWS);
        own.weights = own.inputs + POINTS * j->point_inputs, own.sums = own.weights + POINTS * POINT_WEIGHTS;
        for (int64_t square = 0; square < own.count; square++) transform_inputs(j, &own, square);
        const int64_t last = p->panels * (across + 1) / j->columns;
        for (int64_t panel = p->panels * across / j->columns; panel < last;) {
            block b = {.work = p->lines + worker * p->lines_size};
            while (b.panels < TILE_PANELS && panel < last) add_panel(p, panel++, &b);
            for (int64_t first = 0; first < p->windows->channels; first += CHUNK)
                multiply_chunk(j, &own, &b, first);
            for (int64_t square = 0; square < own.count;) square += write_squares(j, &own, &b, square);
        }
    }
}

fr_status run_winograd(fr_context *ctx, const projection *p, int64_t images, const float *x, rows residual,
                       rows out, bool *is_finite) {
    job j = {.whole = {.p = p, .residual = residual, .out = out, .whole = is_whole(p, residual, out)},
             .x = x,
             .down = squares_along(&p->windows->down),
             .across = squares_along(&p->windows->across)};
    j.squares = images * j.down * j.across, j.passes = fr_ceil_div(j.squares, MOST_SQUARES);
    j.columns = fr_min(fr_max(p->workers / j.passes, 1), fr_ceil_div(p->panels, TILE_PANELS));
    j.passes = fr_min(fr_round_up(j.passes, fr_max(p->workers / j.columns, 1)), j.squares);
    const int64_t most = fr_ceil_div(j.squares, j.passes);
    j.point_inputs = most * p->windows->channels + PANEL, j.point_sums = most * SUMS_PITCH + PANEL;
    j.room = POINTS * (j.point_inputs + POINT_WEIGHTS + j.point_sums);
    if (!(j.work = fr_scratch(ctx, p->workers * j.room, sizeof(float)))) return FR_ERROR;
    parallel_among(ctx, j.passes * j.columns, p->workers, run_parts, &j);
    *is_finite = !atomic_load(&j.is_spoiled);
    return FR_OK;
}
