/* Long dot products into few outputs. A tile of tokens goes through the inputs a stretch at a time, which
 * stays in L1 while the weights pass by; the sums stay in lanes until the end. */
#include "groups.h"

#include <string.h>

enum { STRETCH = 512, PITCH = STRETCH + 16, MOST_OUTPUTS = 32, MOST_AT_ONCE = 4 };

typedef struct workspace {
    float x[TILE_TOKENS][PITCH];
    fr_vf sums[MOST_OUTPUTS][TILE_TOKENS];
} workspace;

typedef struct stretch {
    const char *weights;
    int64_t output_step, outputs, inputs;
    const char *next[TILE_TOKENS]; /* the tokens' next stretch, to prefetch */
    int64_t next_bytes;
} stretch;

FR_INLINE void add_products(fr_dtype dtype, int tokens, int at_once, const workspace *w, const char *rows[],
                            int64_t k, int64_t count, fr_vf sums[][TILE_TOKENS]) {
    fr_vf weights[MOST_AT_ONCE];
    FR_UNROLL
    for (int r = 0; r < at_once; r++) weights[r] = fr_vload_some(rows[r], k, dtype, count);
    FR_UNROLL
    for (int t = 0; t < tokens; t++) {
        fr_vf x = fr_vin_register(fr_vload(w->x[t] + k));
        FR_UNROLL
        for (int r = 0; r < at_once; r++) sums[r][t] = fr_vfma(x, weights[r], sums[r][t]);
    }
}

FR_INLINE void multiply(fr_dtype dtype, int tokens, workspace *w, const stretch *s) {
    const int at_once = tokens <= 2 || FR_REGISTERS > 16 ? MOST_AT_ONCE : 2;
    const int64_t share = fr_round_up(fr_ceil_div(s->next_bytes * at_once, s->outputs), 64);
    for (int64_t first = 0, fetched = 0; first < s->outputs; first += at_once, fetched += share) {
        for (int t = 0; t < tokens && fetched < s->next_bytes; t++)
            prefetch_bytes(s->next[t] + fetched, share);
        const char *rows[MOST_AT_ONCE];
        fr_vf sums[MOST_AT_ONCE][TILE_TOKENS];
        FR_UNROLL
        for (int r = 0; r < at_once; r++) {
            rows[r] = s->weights + fr_min(first + r, s->outputs - 1) * s->output_step;
            FR_UNROLL
            for (int t = 0; t < tokens; t++) sums[r][t] = w->sums[first + r][t];
        }
        int64_t k = 0;
        for (; k + FR_LANES <= s->inputs; k += FR_LANES)
            add_products(dtype, tokens, at_once, w, rows, k, FR_LANES, sums);
        FR_UNROLL
        for (int r = 0; r < at_once; r++) {
            FR_UNROLL
            for (int t = 0; t < tokens; t++) w->sums[first + r][t] = sums[r][t];
        }
    }
}

FR_INLINE void multiply_any(fr_dtype dtype, int64_t tokens, workspace *w, const stretch *s) {
    switch (tokens) {
    case 1: multiply(dtype, 1, w, s); break;
    case 2: multiply(dtype, 2, w, s); break;
    case 3: multiply(dtype, 3, w, s); break;
    case 4: multiply(dtype, 4, w, s); break;
    case 5: multiply(dtype, 5, w, s); break;
    default: multiply(dtype, 6, w, s);
    }
}

/* The inputs past the last whole vector. */
static void multiply_rest(fr_dtype dtype, int64_t tokens, workspace *w, const stretch *s) {
    int64_t count = s->inputs % FR_LANES, k = s->inputs - count;
    for (int64_t r = 0; count > 0 && r < s->outputs; r++) {
        fr_vf weights = fr_vload_some(s->weights + r * s->output_step, k, dtype, count);
        for (int64_t t = 0; t < tokens; t++)
            w->sums[r][t] = fr_vfma(fr_vload(w->x[t] + k), weights, w->sums[r][t]);
    }
}

static void shrink_tile(const product *p, const group *g, int64_t begin, int64_t tokens, int64_t first,
                        workspace *w) {
    const int64_t x_size = fr_dtype_size(p->x->dtype), weight_size = fr_dtype_size(p->weight->dtype);
    stretch s = {.output_step = p->weight->strides[1] * weight_size,
                 .outputs = fr_min(p->block, p->outputs - first)};
    memset(w->sums, 0, (size_t)fr_round_up(s.outputs, MOST_AT_ONCE) * sizeof w->sums[0]);
    for (int64_t k = 0; k < p->inputs; k += STRETCH) {
        s.weights = weights_of(p, g, first) + k * weight_size;
        s.inputs = fr_min(STRETCH, p->inputs - k);
        bool last = k + STRETCH >= p->inputs;
        s.next_bytes = fr_min(STRETCH, last ? p->inputs : p->inputs - k - STRETCH) * x_size;
        for (int64_t t = 0; t < tokens; t++) {
            const char *x = (const char *)row_of(p->x, g->tokens + begin + t) + k * x_size;
            widen_row(x, p->x->dtype, s.inputs, w->x[t]);
            s.next[t] = last ? row_of(p->x, g->tokens + fr_min(begin + tokens + t, g->count - 1))
                             : x + STRETCH * x_size;
        }
        WITH_FLOAT(p->weight->dtype, multiply_any, tokens, w, &s);
        multiply_rest(p->weight->dtype, tokens, w, &s);
    }
    for (int64_t t = 0; t < tokens; t++) {
        void *y = row_of(p->y, g->tokens + begin + t);
        for (int64_t r = 0; r < s.outputs; r++)
            fr_store_float(y, first + r, p->y->dtype, fr_vsum(w->sums[r][t]) * p->scale);
    }
}

void shrink_item(void *data, int64_t index, int64_t end, int worker) {
    (void)end;
    const product *p = data;
    const group *g = p->groups + index / p->blocks;
    int64_t size = even_part(g->count, TILE_TOKENS);
    for (int64_t begin = 0; begin < g->count; begin += size)
        shrink_tile(p, g, begin, fr_min(size, g->count - begin), index % p->blocks * p->block,
                    (workspace *)p->scratch + worker);
}

void plan_shrink(product *p) {
    int64_t fair = fr_ceil_div(p->outputs, fr_ceil_div(p->workers, p->group_count));
    p->block = fr_round_up(even_part(p->outputs, fr_min(fair, MOST_OUTPUTS)), MOST_AT_ONCE);
    p->scratch_size = sizeof(workspace);
}
