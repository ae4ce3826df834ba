/* Attention for a few query rows, where the cost is reading the cache. Each K and V row is read once for its
 * whole group of rows, and in the order that it lies in memory.
 *
 * The context goes by in blocks, each of `steps` tiles of FR_LANES keys. Some processors read a block fastest
 * in order, prefetched far ahead. Others need it as FR_LANES stretches, side by side, to fill the memory bus.
 * Softmax does not mind the order. */
#include "decode.h"

#include <string.h>

enum { STRETCH_BYTES = 64 << 10, MOST_SCORES = 64 << 10, MOST_SUMS = 32 << 10 };

/* Returns the bytes needed. */
static int64_t lay_out(const plan *pl, uintptr_t base, item *it) {
    int64_t used = 0, rows = pl->heads * pl->scored_rows, vector = sizeof(fr_vf);
    it->scores = carve(base, &used, rows * pl->steps * vector);
    it->queries = carve(base, &used, rows * pl->padded * 4);
    it->sums = carve(base, &used, rows * pl->padded * 4);
    it->line = carve(base, &used, fr_max(pl->padded * 4, pl->steps * vector));
    it->mask = carve(base, &used, pl->steps * vector);
    it->key_scales = carve(base, &used, pl->heads * pl->steps * vector);
    it->key_zeros = carve(base, &used, pl->heads * pl->steps * vector);
    it->spare_tile = carve(base, &used, pl->padded * vector);
    it->states = carve(base, &used, rows * (int64_t)sizeof(row_state));
    return used;
}

FR_INLINE int64_t group_size(int64_t rows) { return even_part(rows, ROWS_AT_ONCE); }

/* Where a row's first vector is among a head's queries or sums, and the floats from one to the next. */
static float *row_in(float *head, const plan *pl, int64_t rows, int64_t row, int64_t *step) {
    int64_t size = group_size(rows), first = row / size * size;
    *step = fr_min(size, rows - first) * FR_LANES;
    return head + first * pl->padded + (row - first) * FR_LANES;
}

static void load_float_query(const item *it, const void *query, float *to, int64_t step) {
    const problem *p = it->plan->p;
    fr_dtype dtype = p->query.values->dtype;
    for (int64_t d = 0; d < it->plan->padded; d += PAIR, to += 2 * step) {
        fr_vf a = fr_vload_some(query, d, dtype, p->width - d) * p->scale, b = {0};
        if (d + FR_LANES < p->width)
            b = fr_vload_some(query, d + FR_LANES, dtype, p->width - d - FR_LANES) * p->scale;
        bool interleaved = it->plan->dtype == FR_BFLOAT16;
        fr_vstore(to, interleaved ? fr_veven(a, b) : a);
        fr_vstore(to + step, interleaved ? fr_vodd(a, b) : b);
    }
}

static void start_item(const item *it) {
    const plan *pl = it->plan;
    const problem *p = pl->p;
    memset(it->sums, 0, (size_t)(it->heads * pl->scored_rows * pl->padded) * sizeof(float));
    for (int64_t h = 0; h < it->heads; h++) {
        for (int64_t row = 0, step; row < pl->scored_rows; row++) {
            row_state *state = &it->states[h * pl->scored_rows + row];
            *state = (row_state){.peak = -INFINITY};
            float *to =
                row_in(it->queries + h * pl->scored_rows * pl->padded, pl, pl->scored_rows, row, &step);
            if (row == pl->rows) {
                load_integer_query(it, NULL, 0, state, to, step);
                continue;
            }
            int64_t position = row / p->group, head = (it->first_head + h) * p->group + row % p->group;
            const void *query = element_at(p->query.values, it->batch, position, head);
            if (pl->dtype == FR_INT8) {
                state->factor = p->scale * scale_at(&p->query, it->batch, position, head);
                load_integer_query(it, query, zero_point_at(&p->query, it->batch, position, head), state, to,
                                   step);
            } else {
                load_float_query(it, query, to, step);
            }
        }
    }
}

/* A tile that lacks keys, or whose rows end within a loop step, is copied and padded with zeros. */
static tile pad_tile(const item *it, tile t, int64_t count, int64_t offsets[FR_LANES]) {
    size_t size = (size_t)fr_vwidth(it->plan->dtype), used = (size_t)it->plan->p->width * size,
           padded = (size_t)t.width * size;
    for (int64_t lane = 0; lane < FR_LANES; lane++) {
        char *to = it->spare_tile + (offsets[lane] = lane * (int64_t)padded);
        if (lane < count) memcpy(to, t.first + t.offsets[lane], used);
        memset(to + (lane < count ? used : 0), 0, padded - (lane < count ? used : 0));
    }
    t.first = it->spare_tile, t.offsets = offsets;
    return t;
}

FR_INLINE void run_tile(tile t, fr_dtype dtype, bool of_values, int rows, float *vectors, fr_vf *scores,
                        int64_t stride) {
    if (of_values)
        weigh_tile(t, dtype, rows, vectors, scores, stride);
    else if (dtype == FR_INT8)
        score_integer_tile(t, rows, vectors, scores, stride);
    else
        score_tile(t, dtype, rows, vectors, scores, stride);
}

/* Where each lane reads, from `step` tiles past the start of the cache, and the step at which it leaves its
 * page. Each group of query rows prefetches its share of a tile, so that memory is busy through them all. */
typedef struct streams {
    int64_t offsets[FR_LANES], ends[FR_LANES];
    int64_t groups, upcoming[(MOST_DECODE_ROWS / ROWS_AT_ONCE + 1) * FR_LANES];
} streams;

/* Gives the next step at which it is needed. */
static int64_t turn_pages(const item *it, const fr_tensor *cache, block b, int64_t step, streams *s) {
    const problem *p = it->plan->p;
    const int64_t tile_step = b.step_keys * cache->strides[1] * fr_vwidth(it->plan->dtype);
    int64_t next = b.steps;
    for (int64_t lane = 0; lane < FR_LANES; lane++) {
        if (step == 0 || s->ends[lane] == step) {
            const int64_t key = b.first + fr_min(lane * b.lane_keys + step * b.step_keys, b.count - 1);
            const place at = place_of(p, it->batch, key);
            s->offsets[lane] =
                (char *)row_at(cache, at, it->first_head) - (char *)cache->data - step * tile_step;
            s->ends[lane] = step + (b.step_keys == 1 ? at.run : fr_ceil_div(at.run, FR_LANES));
            if (s->ends[lane] < b.steps && !it->plan->in_order)
                prefetch_bytes(row_at(cache, place_of(p, it->batch, key + at.run), it->first_head),
                               it->plan->ahead);
        }
        next = fr_min(next, s->ends[lane]);
        for (int64_t group = 0; group < s->groups; group++)
            s->upcoming[lane * s->groups + group] = s->offsets[lane];
    }
    return next;
}

static const char *row_of(const item *it, const operand *o, int64_t key) {
    return row_at(o->values, place_of(it->plan->p, it->batch, key), it->first_head);
}

/* The row that is read `key` rows after a sweep's first: in it, in the next sweep, or past the item's end
 * NULL. */
static const char *row_ahead(const item *it, block b, bool of_values, int64_t key) {
    const problem *p = it->plan->p;
    if (key < b.count) return row_of(it, of_values ? &p->value : &p->key, b.first + key);
    if (!of_values) return row_of(it, &p->value, b.first + fr_min(key - b.count, b.count - 1));
    return b.first + key < it->keys.end ? row_of(it, &p->key, b.first + key) : NULL;
}

/* Goes through a block's keys to score them, or its values to weigh them. */
FR_INLINE void sweep(const item *it, block b, fr_dtype dtype, bool of_values) {
    const plan *pl = it->plan;
    const fr_tensor *cache = of_values ? pl->p->value.values : pl->p->key.values;
    const int64_t rows = of_values ? pl->rows : pl->scored_rows, size = group_size(rows), padded = pl->padded,
                  stride = pl->steps;
    const int64_t token_step = cache->strides[1] * fr_vwidth(dtype), tile_step = b.step_keys * token_step,
                  head_step = cache->strides[2] * fr_vwidth(dtype);
    int64_t padded_offsets[FR_LANES], turn = 0;
    const bool whole = b.count >= FR_LANES && padded == pl->p->width;
    /* Where other heads lie between this item's, the bytes just ahead are not the ones to fetch. */
    const int64_t run = b.step_keys * it->heads * pl->p->width * fr_vwidth(dtype);
    const int64_t steps_ahead = fr_ceil_div(pl->ahead, run);
    int64_t ahead = tile_step == run ? pl->ahead : steps_ahead * tile_step;
    streams s;
    s.groups = fr_ceil_div(rows, size);
    for (int64_t step = 0; step < b.steps; step++) {
        if (step == turn) turn = turn_pages(it, cache, b, step, &s);
        /* One stream is fetched so far ahead that it has often gone on to another page or sweep. */
        if (pl->in_order) {
            const char *row = row_ahead(it, b, of_values, (step + steps_ahead) * FR_LANES);
            ahead = row ? (intptr_t)row - (intptr_t)cache->data - step * tile_step - s.offsets[0] : 0;
        }
        for (int64_t h = 0; h < it->heads; h++) {
            const char *first = (const char *)cache->data + step * tile_step + h * head_step;
            tile t = {first, s.offsets, padded, first + ahead, s.upcoming};
            if (!whole) t = pad_tile(it, t, b.count, padded_offsets);
            for (int64_t row = 0; row < rows; row += size, t.upcoming_offsets += FR_LANES) {
                float *vectors = (of_values ? it->sums : it->queries) + (h * pl->scored_rows + row) * padded;
                fr_vf *scores = it->scores + (h * pl->scored_rows + row) * stride + step;
                switch (fr_min(size, rows - row)) {
                case 1: run_tile(t, dtype, of_values, 1, vectors, scores, stride); break;
                case 2: run_tile(t, dtype, of_values, 2, vectors, scores, stride); break;
                case 3: run_tile(t, dtype, of_values, 3, vectors, scores, stride); break;
                default: run_tile(t, dtype, of_values, 4, vectors, scores, stride);
                }
            }
        }
    }
}

FR_INLINE void sweep_any(const item *it, block b, bool of_values) {
    switch (it->plan->dtype) {
    case FR_FLOAT32: sweep(it, b, FR_FLOAT32, of_values); break;
    case FR_BFLOAT16: sweep(it, b, FR_BFLOAT16, of_values); break;
    case FR_FLOAT16: sweep(it, b, FR_FLOAT16, of_values); break;
    default: sweep(it, b, FR_INT8, of_values);
    }
}

__attribute__((noinline)) static void score_block(const item *it, block b) { sweep_any(it, b, false); }
__attribute__((noinline)) static void weigh_block(const item *it, block b) { sweep_any(it, b, true); }

static void mask_scores(const item *it, block b, int64_t h, int64_t row, fr_vf *scores) {
    const problem *p = it->plan->p;
    for (int64_t step = 0; p->softcap != 0 && step < b.steps; step++)
        scores[step] = cap_scores(p, scores[step]);
    if (p->mask) {
        load_mask(p, it->batch, it->first_head + h, row, b.first, b.count, it->line);
        gather(it->line, FR_FLOAT32, 1, b, it->mask);
        for (int64_t step = 0; step < b.steps; step++)
            scores[step] = apply_mask(p, scores[step], it->mask[step]);
    }
    int64_t position = p->queries == 1 ? 0 : row / p->group;
    range keys = keys_of(p, it->batch, position, position);
    int32_t begin = (int32_t)fr_min(fr_max(keys.begin - b.first, 0), b.count),
            end = (int32_t)fr_max(fr_min(keys.end - b.first, b.count), 0);
    if (begin == 0 && end == b.steps * FR_LANES) return;
    fr_vi key = fr_viota() * (int32_t)b.lane_keys;
    for (int64_t step = 0; step < b.steps; step++, key += (int32_t)b.step_keys)
        scores[step] = fr_vselect((key >= begin) & (key < end), scores[step], fr_vsplat(-INFINITY));
}

/* Turns a row's scores into weights, relative to the largest score so far. */
static void online_softmax(const item *it, block b, int64_t h, int64_t row, fr_vf *scores) {
    const plan *pl = it->plan;
    row_state *state = &it->states[h * pl->scored_rows + row];
    fr_vf largest = fr_vsplat(state->peak);
    for (int64_t step = 0; step < b.steps; step++) largest = fr_vmax(largest, scores[step]);
    float peak = fr_vlargest(largest);
    fr_vf shift = shift_for(fr_vsplat(peak));
    fr_vf total = weigh_scores(scores, b.steps, 1, shift);
    if (peak != state->peak && state->peak != -INFINITY) {
        fr_vf shrink = fr_vexp_negative(state->peak - shift);
        int64_t step;
        float *sums = row_in(it->sums + h * pl->scored_rows * pl->padded, pl, pl->rows, row, &step);
        for (int64_t i = 0; i < pl->padded / FR_LANES; i++)
            fr_vstore(sums + i * step, fr_vload(sums + i * step) * shrink);
        state->total *= shrink[0];
        state->offset *= shrink[0];
    }
    state->peak = peak;
    state->total += fr_vsum(total);
}

/* The loops prefetch along each stream, but cannot fetch its start, or the numbers that go with it. */
static void prefetch_starts(const item *it, const operand *o, block b) {
    const problem *p = it->plan->p;
    if (!it->plan->in_order)
        for (int64_t key = b.first; key < b.first + b.count; key += b.steps)
            prefetch_bytes(row_of(it, o, key), it->plan->ahead);
    else if (o == &p->key && b.first == it->keys.begin)
        prefetch_bytes(row_of(it, o, b.first), it->plan->ahead);
    if (!o->scales || it->heads > 1 || o->scales->strides[1] != 1) return;
    /* Past this, the hardware follows a contiguous cache's numbers by itself. */
    const int64_t end = p->block_tables ? b.count : fr_min(b.count, 256);
    for (int64_t done = 0, count; done < end; done += count) {
        const place at = place_of(p, it->batch, b.first + done);
        count = fr_min(end - done, at.run);
        prefetch_bytes(row_at(o->scales, at, it->first_head), count * (int64_t)sizeof(float));
        prefetch_bytes(row_at(o->zero_points, at, it->first_head), count);
    }
}

static void attend_block(const item *it, block b) {
    const plan *pl = it->plan;
    prefetch_starts(it, &pl->p->key, b);
    score_block(it, b);
    prefetch_starts(it, &pl->p->value, b);
    if (pl->dtype == FR_INT8) gather_parameters(it, &pl->p->key, b);
    for (int64_t h = 0; h < it->heads; h++) {
        if (pl->dtype == FR_INT8) dequantize_scores(it, b, h);
        for (int64_t row = 0; row < pl->rows; row++) {
            fr_vf *scores = it->scores + (h * pl->scored_rows + row) * pl->steps;
            mask_scores(it, b, h, row, scores);
            online_softmax(it, b, h, row, scores);
        }
    }
    if (pl->dtype == FR_INT8) gather_parameters(it, &pl->p->value, b);
    for (int64_t h = 0; pl->dtype == FR_INT8 && h < it->heads; h++) scale_weights(it, b, h);
    weigh_block(it, b);
}

static void finish_item(const item *it, int64_t split) {
    const plan *pl = it->plan;
    for (int64_t h = 0; h < it->heads; h++) {
        for (int64_t row = 0, step; row < pl->rows; row++) {
            const row_state *state = &it->states[h * pl->scored_rows + row];
            const float *sums = row_in(it->sums + h * pl->scored_rows * pl->padded, pl, pl->rows, row, &step);
            for (int64_t d = 0; d < pl->padded; d += PAIR, sums += 2 * step) {
                fr_vf a = fr_vload(sums) - state->offset, b = fr_vload(sums + step) - state->offset;
                fr_vstore(it->line + d, pl->dtype == FR_BFLOAT16 ? fr_vzip_low(a, b) : a);
                fr_vstore(it->line + d + FR_LANES, pl->dtype == FR_BFLOAT16 ? fr_vzip_high(a, b) : b);
            }
            finish_row(pl->p, it->batch, it->first_head + h, row, split, state->peak, state->total, it->line);
        }
    }
}

static void run_item(const plan *pl, int64_t index, int worker) {
    const problem *p = pl->p;
    int64_t groups = fr_ceil_div(p->kv_heads, pl->heads), split = index % p->splits;
    item it = {.plan = pl,
               .batch = index / p->splits / groups,
               .first_head = index / p->splits % groups * pl->heads};
    it.heads = fr_min(pl->heads, p->kv_heads - it.first_head);
    lay_out(pl, (uintptr_t)(p->scratch + worker * p->scratch_size), &it);
    start_item(&it);
    range keys = it.keys = part_of(p, keys_of(p, it.batch, 0, p->queries - 1), split);
    while (keys.begin < keys.end) {
        int64_t left = keys.end - keys.begin, vectors = fr_max(left / FR_LANES, 1);
        int64_t steps = fr_ceil_div(vectors, fr_ceil_div(vectors, pl->steps));
        block b = {keys.begin, fr_min(left, steps * FR_LANES), steps, pl->in_order ? 1 : steps,
                   pl->in_order ? FR_LANES : 1};
        attend_block(&it, b);
        keys.begin += b.count;
    }
    finish_item(&it, split);
}

enum { MOST_KEYS_IN_A_PART = 16384 }; /* a part is summed in order, so its error grows with its length */

/* Longer parts read a little faster on two cores, but leave a large machine's threads idle. */
enum { ENOUGH_ITEMS = 32, LEAST_KEYS_IN_A_PART = 256 };

/* For a cache in which each head's rows lie together, as a model's do. They depend on neither the threads nor
 * the batch, so a sequence's bits do not. A power of two shares out evenly. */
static int64_t steady_splits(const problem *p, int64_t keys) {
    int64_t splits = 1;
    while (splits * p->kv_heads < ENOUGH_ITEMS && keys >= 2 * splits * LEAST_KEYS_IN_A_PART) splits *= 2;
    return splits;
}

plan plan_decode(problem *p, int64_t keys, int workers) {
    const fr_tensor *cache = p->key.values;
    plan pl = {.p = p,
               .run_item = run_item,
               .workers = workers,
               .dtype = cache->dtype,
               .rows = p->queries * p->group,
               .heads = 1};
    pl.ahead = p->tuning->cache_ahead;
    pl.in_order = p->tuning->cache_in_order;
    pl.scored_rows = pl.rows + (pl.dtype == FR_INT8 ? KEY_SUM_ROWS : 0);
    pl.padded = fr_round_up(p->width, pl.dtype == FR_INT8 ? INT8_STEP : PAIR);
    /* Where a token's heads lie together they are read together, as far as their sums stay in cache. */
    if (cache->strides[2] < cache->strides[1]) {
        int64_t groups = fr_ceil_div(p->kv_heads, fr_max(MOST_SUMS / (pl.rows * pl.padded), 1));
        pl.heads = fr_ceil_div(p->kv_heads, groups);
    }
    int64_t items = p->batch * fr_ceil_div(p->kv_heads, pl.heads),
            splits = pl.heads == 1 ? steady_splits(p, keys) : choose_splits(items, keys, workers);
    splits *= fr_max(fr_ceil_div(keys, splits * MOST_KEYS_IN_A_PART), 1);
    if (items * splits < workers && pl.heads > 1) {
        pl.heads = fr_max(pl.heads * items * splits / workers, 1);
        items = p->batch * fr_ceil_div(p->kv_heads, pl.heads);
    }
    /* An odd count keeps the stretches out of each other's cache sets. */
    int64_t steps = fr_min(STRETCH_BYTES / (pl.heads * pl.padded * fr_vwidth(pl.dtype)),
                           MOST_SCORES / (pl.heads * pl.rows * FR_LANES));
    pl.steps = fr_min(fr_max(steps, 16), fr_ceil_div(keys, FR_LANES)) | 1;
    p->splits = splits;
    pl.items = items * splits;
    pl.scratch_size = lay_out(&pl, 0, &(item){0});
    return pl;
}
