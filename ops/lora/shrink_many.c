/* The shrink for many tokens, which repay a transposing of the weights. Their inputs are then only broadcast,
 * so each is read once, and from where it lies if it is float32.
 *
 * A step takes two vectors of weights: PAIR outputs of one input or, if the outputs are `few`, FR_LANES
 * outputs of two inputs, side by side. */
#include "groups.h"

#include <string.h>

enum { STRETCH = 512, PITCH = STRETCH + 16, LEAST_TOKENS = 48 };

typedef struct workspace {
    fr_vf weights[2 * (STRETCH + PAIR)], sums[GROUP_TOKENS][2];
    float x[TILE_TOKENS][PITCH];
    char spare[(PAIR * STRETCH + FR_LANES) * 4];
} workspace;

typedef struct tile {
    const float *x[TILE_TOKENS];
    const char *next_x[TILE_TOKENS];
    int64_t inputs, x_size;
} tile;

static bool are_few(int64_t outputs) { return outputs <= FR_LANES; }

/* The first `count` of two floats, in every two lanes. */
FR_INLINE fr_vf splat_two(const float *x, size_t count) {
    uint64_t bits = 0;
    memcpy(&bits, x, count * sizeof *x);
    return (fr_vf)(bits + (fr_vwide){0});
}

FR_INLINE void add_products(bool few, size_t count, const tile *t, int64_t k, const fr_vf *weights,
                            fr_vf sums[][2]) {
    const fr_vf *step = weights + (few ? k : 2 * k), low = fr_vin_register(step[0]),
                high = fr_vin_register(step[1]);
    FR_UNROLL
    for (int i = 0; i < TILE_TOKENS; i++) {
        const fr_vf x = few ? splat_two(t->x[i] + k, count) : fr_vsplat(t->x[i][k]);
        sums[i][0] = fr_vfma(x, low, sums[i][0]);
        sums[i][1] = fr_vfma(x, high, sums[i][1]);
    }
}

FR_INLINE void multiply_with(bool few, const tile *t, const fr_vf *weights, fr_vf kept[][2]) {
    const int64_t step = few ? 2 : 1;
    fr_vf sums[TILE_TOKENS][2] = {{{0}}};
    int64_t k = 0;
    while (k + 16 <= t->inputs) {
        const char *const *next_x = fr_opaque(t->next_x);
        FR_UNROLL
        for (int i = 0; i < TILE_TOKENS; i++) __builtin_prefetch(next_x[i] + k * t->x_size, 0, 2);
        _Pragma("GCC unroll 1") for (const int64_t end = k + 16; k < end; k += 2 * step) {
            add_products(few, 2, t, k, weights, sums);
            add_products(few, 2, t, k + step, weights, sums);
        }
    }
    for (; k + step <= t->inputs; k += step) add_products(few, 2, t, k, weights, sums);
    if (few && k < t->inputs) add_products(few, 1, t, k, weights, sums);
    FR_UNROLL
    for (int i = 0; i < TILE_TOKENS; i++) kept[i][0] += sums[i][0], kept[i][1] += sums[i][1];
}

__attribute__((noinline)) static void multiply(bool few, const tile *t, const fr_vf *weights,
                                               fr_vf kept[][2]) {
    if (few)
        multiply_with(true, t, weights, kept);
    else
        multiply_with(false, t, weights, kept);
}

/* Lanes past the last output repeat it. */
FR_INLINE void pack_few(fr_dtype dtype, const char *rows, int64_t step, int64_t outputs, int64_t inputs,
                        fr_vf *to) {
    for (int64_t k = 0; k < inputs; k += FR_LANES) {
        fr_vf square[FR_LANES];
        FR_UNROLL
        for (int lane = 0; lane < FR_LANES; lane++)
            square[lane] = fr_vload_some(rows, fr_min(lane, outputs - 1) * step + k, dtype, inputs - k);
        fr_vtranspose(square);
        FR_UNROLL
        for (int i = 0; i < FR_LANES; i += 2) {
            to[k + i] = fr_vzip_low(square[i], square[i + 1]);
            to[k + i + 1] = fr_vzip_high(square[i], square[i + 1]);
        }
    }
}

/* A last tile repeats the group's last token. */
static const char *inputs_of(const product *p, const group *g, int64_t index, int64_t k) {
    return (const char *)row_of(p->x, g->tokens + fr_min(index, g->count - 1)) + k * fr_vwidth(p->x->dtype);
}

static void add_stretch(const product *p, const group *g, int64_t k, bool few, workspace *w) {
    tile t = {.inputs = fr_min(STRETCH, p->inputs - k), .x_size = fr_vwidth(p->x->dtype)};
    for (int64_t begin = 0; begin < g->count; begin += TILE_TOKENS) {
        const bool last = begin + TILE_TOKENS >= g->count;
        for (int i = 0; i < TILE_TOKENS; i++) {
            const void *x = inputs_of(p, g, begin + i, k);
            t.next_x[i] =
                last ? inputs_of(p, g, i, k + t.inputs) : inputs_of(p, g, begin + TILE_TOKENS + i, k);
            t.x[i] = p->x->dtype == FR_FLOAT32 ? x : w->x[i];
            if (p->x->dtype != FR_FLOAT32) widen_row(x, p->x->dtype, t.inputs, w->x[i]);
        }
        multiply(few, &t, w->weights, w->sums + begin);
    }
}

void shrink_many(const product *p, const group *g, int64_t first, int64_t outputs, void *scratch) {
    workspace *w = scratch;
    for (const int64_t end = first + outputs; first < end; first += PAIR) {
        const int64_t count = fr_min(PAIR, end - first);
        memset(w->sums, 0, sizeof w->sums);
        for (int64_t k = 0; k < p->inputs; k += STRETCH) {
            const char *rows = weights_of(p, g, first) + k * fr_vwidth(p->weight->dtype);
            const int64_t inputs = fr_min(STRETCH, p->inputs - k);
            if (are_few(count))
                WITH_FLOAT(p->weight->dtype, pack_few, rows, p->weight->strides[1], count, inputs,
                           w->weights);
            else
                transpose_weights(p->weight, rows, count, inputs, false, w->spare, w->weights);
            add_stretch(p, g, k, are_few(count), w);
        }
        for (fr_vf(*sums)[2] = w->sums; are_few(count) && sums < w->sums + g->count; sums++)
            (*sums)[0] = fr_veven((*sums)[0], (*sums)[1]) + fr_vodd((*sums)[0], (*sums)[1]);
        for (int64_t t = 0; t < g->count; t++)
            narrow_row((const float *)w->sums[t], count, p->scale,
                       (char *)row_of(p->y, g->tokens + t) + first * fr_vwidth(p->y->dtype), p->y->dtype);
    }
}

bool suits_shrink_many(int64_t tokens, int64_t outputs) {
    return tokens >= LEAST_TOKENS && 8 * outputs >= 7 * fr_round_up(outputs, FR_LANES);
}

int64_t shrink_many_scratch(void) { return sizeof(workspace); }
