/* Short dot products into many outputs. A block of weights is transposed once for a group, so that outputs
 * lie across the lanes and nothing is summed across them. */
#include "groups.h"

/* A few tokens do little with a block, which had then best stay in L1. Many gain from long runs of y. */
enum { SMALL_BLOCK_FLOATS = 4 << 10, LARGE_BLOCK_FLOATS = 48 << 10, AHEAD = 256 };

typedef struct workspace {
    fr_vf *weights; /* [pair of vectors of outputs][input][2] */
    float *x;       /* [tile][input][token] */
    float *line;
    char *spare;
} workspace;

static int64_t lay_out(const product *p, uintptr_t base, workspace *w) {
    int64_t used = 0;
    w->weights = carve(base, &used, (p->block * p->inputs + PAIR * PAIR) * 4);
    w->x = carve(base, &used, GROUP_TOKENS * p->inputs * 4);
    w->line = carve(base, &used, fr_round_up(p->inputs, PAIR) * 4);
    w->spare = carve(base, &used, (PAIR * p->inputs + FR_LANES) * 4);
    return used;
}

static void pack_tokens(const product *p, const group *g, int64_t size, const workspace *w) {
    for (int64_t t = 0; t < g->count; t++) {
        widen_row(row_of(p->x, g->tokens + t), p->x->dtype, p->inputs, w->line);
        float *to = w->x + t / size * TILE_TOKENS * p->inputs + t % size;
        for (int64_t k = 0; k < p->inputs; k++) to[k * TILE_TOKENS] = w->line[k];
    }
}

typedef struct tile {
    const float *x;
    const fr_vf *weights;
    int64_t inputs, outputs;
    char *y[TILE_TOKENS];
    const char *upcoming; /* its share of the next block's weights, `pace` bytes for each pair of vectors */
    int64_t pace;
} tile;

FR_INLINE void multiply(int tokens, const tile *t, const fr_vf *weights, fr_vf sums[][2]) {
    const float *x = t->x, *end = x + t->inputs * TILE_TOKENS;
    FR_UNROLL
    for (int i = 0; i < tokens; i++) sums[i][0] = sums[i][1] = fr_vsplat(0);
    _Pragma("GCC unroll 2") do {
        fr_vf low = fr_vin_register(weights[0]), high = fr_vin_register(weights[1]);
        FR_UNROLL
        for (int i = 0; i < tokens; i++) {
            sums[i][0] = fr_vfma(fr_vsplat(x[i]), low, sums[i][0]);
            sums[i][1] = fr_vfma(fr_vsplat(x[i]), high, sums[i][1]);
        }
        weights += 2;
    }
    while ((x += TILE_TOKENS) < end)
        ;
}

FR_INLINE void add_whole_pairs(fr_dtype dtype, int tokens, const tile *t) {
    for (int64_t d = 0; d + PAIR <= t->outputs; d += PAIR) {
        fr_vf sums[TILE_TOKENS][2], y[2];
        prefetch_bytes(t->upcoming + d / PAIR * t->pace, t->pace);
        multiply(tokens, t, t->weights + d / FR_LANES * t->inputs, sums);
        FR_UNROLL
        for (int i = 0; i < tokens; i++) {
            prefetch_bytes(t->y[i] + d * fr_vwidth(dtype) + AHEAD, PAIR * fr_vwidth(dtype));
            load_pair(t->y[i], d, dtype, y);
            store_pair(t->y[i], d, dtype, (fr_vf[]){y[0] + sums[i][0], y[1] + sums[i][1]});
        }
    }
}

FR_INLINE void add_tile(fr_dtype dtype, int64_t tokens, const tile *t) {
    switch (tokens) {
    case 1: add_whole_pairs(dtype, 1, t); break;
    case 2: add_whole_pairs(dtype, 2, t); break;
    case 3: add_whole_pairs(dtype, 3, t); break;
    case 4: add_whole_pairs(dtype, 4, t); break;
    case 5: add_whole_pairs(dtype, 5, t); break;
    default: add_whole_pairs(dtype, 6, t);
    }
}

/* The outputs past the last whole pair. */
static void add_rest(fr_dtype dtype, int64_t tokens, tile t) {
    int64_t count = t.outputs % PAIR, d = t.outputs - count;
    for (int64_t i = 0; count > 0 && i < tokens; i++, t.x++) {
        fr_vf sums[1][2], y[2];
        multiply(1, &t, t.weights + d / FR_LANES * t.inputs, sums);
        load_part_of_pair(t.y[i], d, dtype, count, y);
        store_part_of_pair(t.y[i], d, dtype, count, (fr_vf[]){y[0] + sums[0][0], y[1] + sums[0][1]});
    }
}

static void add_block(const product *p, const group *g, const workspace *w, int64_t first, int64_t outputs) {
    const int64_t size = even_part(g->count, TILE_TOKENS), y_size = fr_dtype_size(p->y->dtype);
    tile t = {.x = w->x, .weights = w->weights, .inputs = p->inputs, .outputs = outputs};
    const int64_t row_bytes = p->inputs * fr_dtype_size(p->weight->dtype);
    t.upcoming = weights_of(p, g, first) + outputs * row_bytes;
    t.pace = fr_round_up(fr_ceil_div(PAIR * row_bytes * size, g->count), 64);
    transpose_weights(p->weight, weights_of(p, g, first), outputs, p->inputs, p->y->dtype == FR_BFLOAT16,
                      w->spare, w->weights);
    for (int64_t begin = 0; begin < g->count; begin += size, t.x += TILE_TOKENS * p->inputs) {
        int64_t tokens = fr_min(size, g->count - begin);
        for (int64_t i = 0; i < tokens; i++)
            t.y[i] = (char *)row_of(p->y, g->tokens + begin + i) + (p->offset + first) * y_size;
        WITH_FLOAT(p->y->dtype, add_tile, tokens, &t);
        add_rest(p->y->dtype, tokens, t);
        t.upcoming += outputs / PAIR * t.pace;
    }
}

static int64_t outputs_within(const product *p, int64_t floats) {
    return fr_max(floats / p->inputs / PAIR, 1) * PAIR;
}

void expand_item(void *data, int64_t index, int64_t end, int worker) {
    (void)end;
    const product *p = data;
    const group *g = p->groups + index / p->blocks;
    workspace w;
    lay_out(p, (uintptr_t)(p->scratch + worker * p->scratch_size), &w);
    pack_tokens(p, g, even_part(g->count, TILE_TOKENS), &w);
    int64_t first = index % p->blocks * p->block, last = fr_min(first + p->block, p->outputs);
    int64_t step = g->count <= 2 * TILE_TOKENS ? outputs_within(p, SMALL_BLOCK_FLOATS) : p->block;
    for (; first < last; first += step) add_block(p, g, &w, first, fr_min(step, last - first));
}

void plan_expand(product *p) {
    int64_t parts = p->workers == 1 ? 1 : fr_ceil_div(4 * (int64_t)p->workers, p->group_count);
    int64_t most = fr_min(fr_ceil_div(p->outputs, parts), outputs_within(p, LARGE_BLOCK_FLOATS));
    p->block = fr_round_up(even_part(p->outputs, most), PAIR);
    p->scratch_size = lay_out(p, 0, &(workspace){0});
}
