/* Long dot products into few outputs. The inputs go by a stretch at a time. A tile of tokens stays in L1
 * while that stretch of the weights passes, and the sums stay in lanes until the end. */
#include "groups.h"

#include <string.h>

enum { STRETCH = 512, PITCH = STRETCH + 16, MOST_OUTPUTS = 32, MOST_AT_ONCE = 4 };

typedef fr_vf tile_sums[TILE_TOKENS];

typedef struct workspace {
    float x[TILE_TOKENS][PITCH];
    tile_sums sums[GROUP_TOKENS / TILE_TOKENS * MOST_OUTPUTS]; /* [tile][output] */
} workspace;

typedef struct stretch {
    const char *weights, *next_weights;
    int64_t output_step, outputs, inputs;
    const char *next_x[TILE_TOKENS];
    int64_t x_size;
} stretch;

FR_INLINE void add_products(fr_dtype dtype, int tokens, int at_once, const workspace *w, const char *rows[],
                            int64_t k, tile_sums sums[]) {
    fr_vf weights[MOST_AT_ONCE];
    FR_UNROLL
    for (int r = 0; r < at_once; r++) weights[r] = fr_vload_as(rows[r], k, dtype);
    FR_UNROLL
    for (int t = 0; t < tokens; t++) {
        fr_vf x = fr_vin_register(fr_vload(w->x[t] + k));
        FR_UNROLL
        for (int r = 0; r < at_once; r++) sums[r][t] = fr_vfma(x, weights[r], sums[r][t]);
    }
}

/* Each pass over the tile fetches the next pass's weights, and one token of the next tile. */
FR_INLINE void multiply(fr_dtype dtype, int tokens, const workspace *w, tile_sums *kept, const stretch *s) {
    const int at_once = tokens <= 2 || FR_REGISTERS > 16 ? MOST_AT_ONCE : 2;
    const int64_t whole = s->inputs / PAIR * PAIR, step = s->output_step, x_size = s->x_size;
    for (int64_t first = 0, pass = 0; first < s->outputs; first += at_once, pass++) {
        const char *rows[MOST_AT_ONCE], *next_x = s->next_x[fr_min(pass, tokens - 1)];
        const char *next =
            first + at_once < s->outputs ? s->weights + (first + at_once) * step : s->next_weights;
        tile_sums sums[MOST_AT_ONCE];
        FR_UNROLL
        for (int r = 0; r < at_once; r++) {
            rows[r] = s->weights + fr_min(first + r, s->outputs - 1) * step;
            FR_UNROLL
            for (int t = 0; t < tokens; t++) sums[r][t] = kept[first + r][t];
        }
        for (int64_t k = 0; k < whole; k += PAIR, next += PAIR * fr_vwidth(dtype), next_x += PAIR * x_size) {
            __builtin_prefetch(next_x, 0, 2);
            FR_UNROLL
            for (int r = 0; r < at_once; r++) prefetch_bytes(next + r * step, PAIR * fr_vwidth(dtype));
            add_products(dtype, tokens, at_once, w, rows, k, sums);
            add_products(dtype, tokens, at_once, w, rows, k + FR_LANES, sums);
        }
        FR_UNROLL
        for (int r = 0; r < at_once; r++) {
            FR_UNROLL
            for (int t = 0; t < tokens; t++) kept[first + r][t] = sums[r][t];
        }
    }
}

FR_INLINE void multiply_any(fr_dtype dtype, int64_t tokens, const workspace *w, tile_sums *sums,
                            const stretch *s) {
    switch (tokens) {
    case 1: multiply(dtype, 1, w, sums, s); break;
    case 2: multiply(dtype, 2, w, sums, s); break;
    case 3: multiply(dtype, 3, w, sums, s); break;
    case 4: multiply(dtype, 4, w, sums, s); break;
    case 5: multiply(dtype, 5, w, sums, s); break;
    default: multiply(dtype, 6, w, sums, s);
    }
}

static void multiply_stretch(fr_dtype dtype, int64_t tokens, const workspace *w, tile_sums *sums,
                             const stretch *s) {
    WITH_FLOAT(dtype, multiply_any, tokens, w, sums, s);
    for (int64_t k = s->inputs / PAIR * PAIR; k < s->inputs; k += FR_LANES) {
        for (int64_t r = 0; r < s->outputs; r++) {
            fr_vf weights = fr_vload_some(s->weights + r * s->output_step, k, dtype, s->inputs - k);
            for (int64_t t = 0; t < tokens; t++)
                sums[r][t] = fr_vfma(fr_vload(w->x[t] + k), weights, sums[r][t]);
        }
    }
}

void shrink_item(void *data, int64_t index, int64_t end, int worker) {
    (void)end;
    const product *p = data;
    const group *g = p->groups + index / p->blocks;
    workspace *w = (workspace *)(p->scratch + worker * p->scratch_size);
    const int64_t first = index % p->blocks * p->block, size = even_part(g->count, TILE_TOKENS);
    const int64_t weight_size = fr_dtype_size(p->weight->dtype);
    stretch s = {.output_step = p->weight->strides[1] * weight_size,
                 .outputs = fr_min(p->block, p->outputs - first),
                 .x_size = fr_dtype_size(p->x->dtype)};
    if (!p->is_steady && suits_shrink_many(g->count, s.outputs)) {
        shrink_many(p, g, first, s.outputs, w);
        return;
    }
    memset(w->sums, 0, (size_t)(fr_ceil_div(g->count, size) * p->block) * sizeof(tile_sums));
    for (int64_t k = 0; k < p->inputs; k += STRETCH) {
        s.weights = weights_of(p, g, first) + k * weight_size;
        s.inputs = fr_min(STRETCH, p->inputs - k);
        for (int64_t begin = 0; begin < g->count; begin += size) {
            const int64_t tokens = fr_min(size, g->count - begin), last = begin + size >= g->count;
            const int64_t next_k = last && k + STRETCH < p->inputs ? k + STRETCH : k;
            s.next_weights = s.weights + (next_k - k) * weight_size;
            for (int64_t t = 0; t < tokens; t++) {
                const char *x = row_of(p->x, g->tokens + begin + t);
                const char *next =
                    row_of(p->x, g->tokens + (last ? t : fr_min(begin + size + t, g->count - 1)));
                widen_row(x + k * s.x_size, p->x->dtype, s.inputs, w->x[t]);
                s.next_x[t] = next + next_k * s.x_size;
            }
            multiply_stretch(p->weight->dtype, tokens, w, w->sums + begin / size * p->block, &s);
        }
    }
    for (int64_t t = 0; t < g->count; t++) {
        void *y = row_of(p->y, g->tokens + t);
        tile_sums *sums = w->sums + t / size * p->block;
        for (int64_t r = 0, lane = t % size; r < s.outputs; r++)
            fr_store_float(y, first + r, p->y->dtype, fr_vsum(sums[r][lane]) * p->scale);
    }
}

void plan_shrink(product *p) {
    int64_t fair = fr_ceil_div(p->outputs, fr_ceil_div(p->workers, p->group_count));
    p->block = fr_round_up(even_part(p->outputs, fr_min(fair, MOST_OUTPUTS)), MOST_AT_ONCE);
    p->scratch_size = fr_round_up(fr_max(sizeof(workspace), shrink_many_scratch()), 64);
}
