/* Attention for many query rows, where the cost is arithmetic: two register-tiled matrix products around an
 * online softmax, a block of keys at a time.
 *
 * Query rows lie across the lanes. So keys and values are only ever broadcast and need no transposing, and
 * the softmax has no sums across lanes. A strip is as many rows as the registers hold. */
#include "prefill_tiles.h"
#include "problem.h"

#include <string.h>

enum {
    PADDING = FR_LANES > 8 ? FR_LANES : 8, /* a multiple of that and of COLUMNS */
    BLOCK = 128,                           /* keys */
    TILE_FLOATS = 48 << 10 /* of queries, and as many of sums: with a block, they stay in L2 */
};

typedef struct strip_state {
    fr_vf peak[VECTORS], total[VECTORS];
} strip_state;

/* One item of work: a tile of rows of one KV head, over one part of the context. */
typedef struct item {
    const plan *plan;
    int64_t batch, head;
    fr_vf *queries, *sums; /* [strip][element][vector] */
    fr_vf *scores;         /* [key][vector] */
    float *keys, *values;  /* [key][element] */
    float *lines;          /* FR_LANES rows on their way to or from the lanes */
    strip_state *states;
    upcoming *next;
} item;

typedef struct strip {
    int64_t first_row, rows;
    int vectors;
    fr_vf *queries, *sums;
    strip_state *state;
} strip;

static int64_t words_in_a_key(const problem *p) { return in_pairs(p) ? (p->width + 1) / 2 : p->width; }

static int64_t line_length(const plan *pl) { return fr_max(pl->padded, BLOCK); }

/* Returns the bytes needed. */
static int64_t lay_out(const plan *pl, uintptr_t base, item *it) {
    int64_t used = 0, strips = fr_ceil_div(pl->tile_rows, STRIP);
    it->queries = carve(base, &used, strips * STRIP * pl->padded * 4);
    it->sums = carve(base, &used, strips * STRIP * pl->padded * 4);
    it->scores = carve(base, &used, (int64_t)(BLOCK + PADDING) * STRIP * 4);
    it->keys = carve(base, &used, (BLOCK + PADDING) * pl->pitch * 4);
    it->values = carve(base, &used, BLOCK * pl->pitch * 4);
    it->lines = carve(base, &used, FR_LANES * line_length(pl) * 4);
    it->states = carve(base, &used, strips * (int64_t)sizeof(strip_state));
    return used;
}

static strip strip_at(const item *it, range rows, int64_t index) {
    int64_t first = rows.begin + index * STRIP, count = fr_min(STRIP, rows.end - first),
            offset = index * VECTORS * it->plan->padded;
    return (strip){first,
                   count,
                   (int)fr_ceil_div(count, FR_LANES),
                   it->queries + offset,
                   it->sums + offset,
                   it->states + index};
}

FR_INLINE void widen_rows(const item *it, const operand *o, fr_dtype dtype, place at, int64_t count,
                          int64_t head, float *to, int64_t pitch) {
    const int64_t width = it->plan->p->width, padded = it->plan->padded,
                  step = o->values->strides[1] * fr_vwidth(dtype);
    const char *row = row_at(o->values, at, head);
    for (int64_t j = 0; j < count; j++, row += step, to += pitch) {
        float zero = dtype == FR_INT8 ? (float)zero_point_at(o, at.batch, at.position + j, head) : 0;
        float scale = dtype == FR_INT8 ? scale_at(o, at.batch, at.position + j, head) : 1;
        for (int64_t line = 0; count > 1 && line < width * fr_vwidth(dtype); line += 64)
            __builtin_prefetch(row + 4 * step + line);
        int64_t d = 0;
        for (; d < width; d += FR_LANES) {
            fr_vf v = fr_vload_some(row, d, dtype, width - d);
            fr_vstore(to + d, dtype == FR_INT8 ? (v - zero) * scale : v);
        }
        for (; d < padded; d += FR_LANES) fr_vstore(to + d, fr_vsplat(0));
    }
}

static void copy_pairs(const item *it, const operand *o, place at, int64_t count, int64_t head, float *to,
                       int64_t pitch) {
    const int64_t width = it->plan->p->width;
    const char *row = row_at(o->values, at, head);
    for (int64_t j = 0; j < count; j++, row += 2 * o->values->strides[1], to += pitch)
        for (int64_t i = 0; i * PAIR < width; i++)
            fr_vstore_int(to + i * FR_LANES, load_pairs(row, i, width));
}

/* Copies rows to float32, or to pairs. Even float32 rows gain: in a KV cache, one head's rows often share
 * their sets in the CPU's. */
static void pack(const item *it, const operand *o, place at, int64_t count, int64_t head, float *to,
                 int64_t pitch) {
    if (in_pairs(it->plan->p) && o != &it->plan->p->value) {
        copy_pairs(it, o, at, count, head, to, pitch);
        return;
    }
    switch (o->values->dtype) {
    case FR_FLOAT32: widen_rows(it, o, FR_FLOAT32, at, count, head, to, pitch); break;
    case FR_BFLOAT16: widen_rows(it, o, FR_BFLOAT16, at, count, head, to, pitch); break;
    case FR_FLOAT16: widen_rows(it, o, FR_FLOAT16, at, count, head, to, pitch); break;
    default: widen_rows(it, o, FR_INT8, at, count, head, to, pitch);
    }
}

/* Elements first.. of the rows in it->lines, with a row in each lane. */
FR_INLINE void lines_to_lanes(const item *it, int64_t first, fr_vf square[FR_LANES]) {
    int64_t length = line_length(it->plan);
    FR_UNROLL
    for (int lane = 0; lane < FR_LANES; lane++) square[lane] = fr_vload(it->lines + lane * length + first);
    fr_vtranspose(square);
}

/* Lanes past a strip's last row repeat it. */
static int64_t row_in_lane(const strip *pn, int vector, int lane) {
    return pn->first_row + fr_min(vector * FR_LANES + lane, pn->rows - 1);
}

/* The scale's power of two. Queries in pairs take it exactly, so that their sums overflow no sooner than the
 * scores would. */
static float power_of(const problem *p) { return ((fr_vf)((fr_vu)fr_vsplat(p->scale) & 0xFF800000))[0]; }

FR_INLINE fr_vf scale_pairs(fr_vf words, float power) {
    const fr_vu high = (fr_vu)((fr_vf)((fr_vu)words & 0xFFFF0000) * power),
                low = (fr_vu)((fr_vf)((fr_vu)words << 16) * power);
    return (fr_vf)((high & 0xFFFF0000) | low >> 16);
}

static void start_strip(const item *it, const strip *pn) {
    const plan *pl = it->plan;
    const problem *p = pl->p;
    for (int v = 0; v < pn->vectors; v++) {
        for (int lane = 0; lane < FR_LANES; lane++) {
            int64_t row = row_in_lane(pn, v, lane);
            pack(it, &p->query, (place){it->batch, row / p->group, 1}, 1,
                 it->head * p->group + row % p->group, it->lines + lane * line_length(pl), 0);
        }
        for (int64_t d = 0; d < words_in_a_key(p); d += FR_LANES) {
            fr_vf square[FR_LANES];
            lines_to_lanes(it, d, square);
            FR_UNROLL
            for (int i = 0; i < FR_LANES; i++)
                pn->queries[(d + i) * VECTORS + v] =
                    in_pairs(p) ? scale_pairs(square[i], power_of(p)) : square[i] * p->scale;
        }
        pn->state->peak[v] = fr_vsplat(-INFINITY);
        pn->state->total[v] = fr_vsplat(0);
    }
    memset(pn->sums, 0, (size_t)(pl->padded * VECTORS) * sizeof(fr_vf));
}

static void finish_strip(const item *it, const strip *pn, int64_t split) {
    const plan *pl = it->plan;
    int64_t length = line_length(pl);
    for (int v = 0; v < pn->vectors; v++) {
        for (int64_t d = 0; d < pl->padded; d += FR_LANES) {
            fr_vf square[FR_LANES];
            FR_UNROLL
            for (int i = 0; i < FR_LANES; i++) square[i] = pn->sums[(d + i) * VECTORS + v];
            fr_vtranspose(square);
            FR_UNROLL
            for (int lane = 0; lane < FR_LANES; lane++)
                fr_vstore(it->lines + lane * length + d, square[lane]);
        }
        for (int lane = 0; lane < fr_min(FR_LANES, pn->rows - v * FR_LANES); lane++)
            finish_row(pl->p, it->batch, it->head, row_in_lane(pn, v, lane), split, pn->state->peak[v][lane],
                       pn->state->total[v][lane], it->lines + lane * length);
    }
}

__attribute__((noinline)) static void score_strip(const item *it, const strip *pn, int64_t offset,
                                                  int64_t count) {
    const problem *p = it->plan->p;
    broadcast keys = {it->keys + offset * it->plan->pitch, it->plan->pitch, 1, it->next, false, 1};
    if (in_pairs(p)) {
        keys.in_pairs = true; /* a constant, for a loop of its own */
        if (power_of(p) != 0) keys.scale = p->scale / power_of(p);
        multiply_any(pn->vectors, keys, pn->queries, words_in_a_key(p), it->scores, count, NULL);
    } else {
        multiply_any(pn->vectors, keys, pn->queries, p->width, it->scores, count, NULL);
    }
}

__attribute__((noinline, nonnull)) static void weigh_strip(const item *it, const strip *pn, int64_t offset,
                                                           int64_t count, const fr_vf *keep) {
    broadcast values = {it->values + offset * it->plan->pitch, 1, it->plan->pitch, it->next, false, 1};
    multiply_any(pn->vectors, values, it->scores, count, pn->sums, it->plan->p->width, keep);
}

static void add_mask(const item *it, const strip *pn, int v, range keys) {
    const problem *p = it->plan->p;
    int64_t count = keys.end - keys.begin;
    for (int lane = 0; lane < FR_LANES; lane++)
        load_mask(p, it->batch, it->head, row_in_lane(pn, v, lane), keys.begin, count,
                  it->lines + lane * line_length(it->plan));
    for (int64_t j = 0; j < count; j += FR_LANES) {
        fr_vf square[FR_LANES], *scores = it->scores + j * VECTORS + v;
        lines_to_lanes(it, j, square);
        for (int64_t i = 0; i < fr_min(FR_LANES, count - j); i++)
            scores[i * VECTORS] = apply_mask(p, scores[i * VECTORS], square[i]);
    }
}

static void hide_unattended(const item *it, const strip *pn, int v, range keys) {
    const problem *p = it->plan->p;
    int64_t count = keys.end - keys.begin;
    fr_vi begin = {0}, end = {0};
    for (int lane = 0; lane < FR_LANES; lane++) {
        int64_t position = row_in_lane(pn, v, lane) / p->group;
        range own = keys_of(p, it->batch, position, position);
        begin[lane] = (int32_t)fr_min(fr_max(own.begin - keys.begin, 0), count);
        end[lane] = (int32_t)fr_min(fr_max(own.end - keys.begin, 0), count);
    }
    fr_vf *scores = it->scores + v;
    for (int32_t j = 0; j < count; j++, scores += VECTORS)
        *scores = fr_vselect((j >= begin) & (j < end), *scores, fr_vsplat(-INFINITY));
}

/* Turns scores into weights, relative to each row's largest score so far. Gives what earlier sums shrink by.
 */
static fr_vf online_softmax(fr_vf *scores, int64_t count, fr_vf *peak, fr_vf *total) {
    fr_vf even = *peak, odd = scores[(count - 1) * VECTORS];
    for (int64_t j = 0; j + 1 < count; j += 2) {
        even = fr_vmax(even, scores[j * VECTORS]);
        odd = fr_vmax(odd, scores[(j + 1) * VECTORS]);
    }
    fr_vf largest = fr_vmax(even, odd), shift = shift_for(largest), shrink = fr_vexp_negative(*peak - shift);
    fr_vf sum = weigh_scores(scores, count, VECTORS, shift);
    *peak = largest;
    *total = fr_vfma(*total, shrink, sum);
    return shrink;
}

static void attend_strip(const item *it, const strip *pn, range block) {
    const problem *p = it->plan->p;
    int64_t first = pn->first_row / p->group, last = (pn->first_row + pn->rows - 1) / p->group;
    range any = keys_of(p, it->batch, first, last),
          keys = {fr_max(any.begin, block.begin), fr_min(any.end, block.end)};
    int64_t count = keys.end - keys.begin;
    if (count <= 0) return;
    range all = keys_of(p, it->batch, last, first);
    score_strip(it, pn, keys.begin - block.begin, count);
    fr_vf keep[VECTORS];
    for (int v = 0; v < pn->vectors; v++) {
        for (int64_t j = 0; p->softcap != 0 && j < count; j++)
            it->scores[j * VECTORS + v] = cap_scores(p, it->scores[j * VECTORS + v]);
        if (p->mask) add_mask(it, pn, v, keys);
        if (keys.begin < all.begin || keys.end > all.end) hide_unattended(it, pn, v, keys);
        keep[v] = online_softmax(it->scores + v, count, &pn->state->peak[v], &pn->state->total[v]);
    }
    weigh_strip(it, pn, keys.begin - block.begin, count, keep);
}

static void expect_block(const item *it, range keys, int64_t strips) {
    const problem *p = it->plan->p;
    const fr_tensor *key = p->key.values, *value = p->value.values;
    const int64_t size = fr_dtype_size(key->dtype);
    upcoming *next = it->next;
    next->rows = fr_min(BLOCK, keys.end - keys.begin);
    if (next->rows == 0) return;
    const place at = place_of(p, it->batch, keys.begin);
    next->rows = fr_min(next->rows, at.run);
    next->rows_a_turn = fr_ceil_div(next->rows * COLUMNS, strips * (BLOCK + p->width));
    next->key = row_at(key, at, it->head);
    next->value = row_at(value, at, it->head);
    next->key_step = key->strides[1] * size;
    next->value_step = value->strides[1] * size;
    next->bytes = p->width * size;
}

/* A strip's rows of the queries or of the output. */
static void expect_rows(const item *it, const fr_tensor *t, strip pn) {
    const int64_t group = it->plan->p->group;
    for (int64_t row = pn.first_row + pn.rows - 1; row >= pn.first_row; row--)
        it->next->ends[it->next->end_count++] =
            element_at(t, it->batch, row / group, it->head * group + row % group);
}

/* Takes each strip through one block. A strip starts with the first block and finishes with the last that it
 * attends, so that the waits for its queries and its output hide behind other arithmetic. */
static void attend_block(const item *it, range rows, range keys, range block, int64_t split) {
    const problem *p = it->plan->p;
    const int64_t strips = fr_ceil_div(rows.end - rows.begin, STRIP);
    const bool is_first = block.begin == keys.begin;
    for (int64_t i = 0; i < strips; i++) {
        const strip pn = strip_at(it, rows, i);
        const int64_t last = (pn.first_row + pn.rows - 1) / p->group,
                      end = fr_min(keys_of(p, it->batch, last, last).end, keys.end);
        if (!is_first && end <= block.begin) continue;
        it->next->end_count = 0;
        if (is_first) start_strip(it, &pn);
        if (end <= block.end) expect_rows(it, p->out, pn);
        if (is_first && i + 1 < strips) expect_rows(it, p->query.values, strip_at(it, rows, i + 1));
        attend_strip(it, &pn, block);
        if (end <= block.end) finish_strip(it, &pn, split);
    }
}

static void run_item(const plan *pl, int64_t index, int worker) {
    const problem *p = pl->p;
    /* The last rows attend the most keys, so they go first and the short items fill the gaps at the end. */
    int64_t split = index % p->splits, tile = pl->tiles - 1 - index / p->splits % pl->tiles,
            sequence = index / p->splits / pl->tiles;
    upcoming next = {.end_bytes = p->width * fr_dtype_size(p->out->dtype)};
    item it = {.plan = pl, .next = &next, .batch = sequence / p->kv_heads, .head = sequence % p->kv_heads};
    lay_out(pl, (uintptr_t)(p->scratch + worker * p->scratch_size), &it);
    range rows = {tile * pl->tile_rows, fr_min((tile + 1) * pl->tile_rows, pl->rows)};
    range keys = part_of(p, keys_of(p, it.batch, rows.begin / p->group, (rows.end - 1) / p->group), split);
    int64_t strips = fr_ceil_div(rows.end - rows.begin, STRIP);

    range block = {keys.begin, keys.begin};
    do {
        /* Blocks end at the same keys for every tile, so that a row's sums do not depend on its tile. */
        const int64_t into = (block.end - p->extents[it.batch].begin) % BLOCK;
        block = (range){block.end, fr_min(block.end + BLOCK - into, keys.end)};
        int64_t count = block.end - block.begin;
        for (int64_t done = 0, run; done < count; done += run) {
            const place at = place_of(p, it.batch, block.begin + done);
            run = fr_min(at.run, count - done);
            pack(&it, &p->key, at, run, it.head, it.keys + done * pl->pitch, pl->pitch);
            pack(&it, &p->value, at, run, it.head, it.values + done * pl->pitch, pl->pitch);
        }
        expect_block(&it, (range){block.end, keys.end}, strips);
        /* A register tile may run past the last key. Its scores go unused, but stale bits can be slow. */
        memset(it.keys + count * pl->pitch, 0, (size_t)(PADDING * pl->pitch) * sizeof(float));
        attend_block(&it, rows, keys, block, split);
    } while (block.end < keys.end);
}

plan plan_prefill(problem *p, int64_t keys, int workers) {
    plan pl = {.p = p,
               .run_item = run_item,
               .rows = p->queries * p->group,
               .padded = fr_round_up(p->width, PADDING)};
    pl.pitch = (fr_ceil_div(pl.padded, 16) | 1) * 16; /* an odd number of cache lines, to use every set */
    int64_t sequences = p->batch * p->kv_heads, strips = fr_ceil_div(pl.rows, STRIP);
    /* Large tiles pack each block less often; small ones share out better. */
    int64_t most = fr_max(TILE_FLOATS / (STRIP * pl.padded), 1),
            fair = fr_max(strips * sequences / (4 * (int64_t)workers), 4);
    pl.tile_rows = fr_ceil_div(strips, fr_ceil_div(strips, fr_min(most, fair))) * STRIP;
    pl.tiles = fr_ceil_div(pl.rows, pl.tile_rows);
    const int64_t items = sequences * pl.tiles;
    p->splits = p->is_prompt || items >= 4 * (int64_t)workers ? 1 : choose_splits(items, keys, workers);
    pl.items = items * p->splits;
    pl.workers = (int)fr_min(workers, pl.items);
    pl.scratch_size = lay_out(&pl, 0, &(item){0});
    return pl;
}
