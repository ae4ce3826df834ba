/* Rotary embeddings whose angles are looked up by position. */
#include "ferrule.h"

#include "turn.h"

typedef struct job {
    turn shape;
    const fr_tensor *positions, *cache, *from[2], *to[2];
    bool inverse;
} job;

static void lay_out_tables(const job *j, const turn *t, int64_t position) {
    const int64_t half = t->width / 2;
    const fr_dtype dtype = j->cache->dtype;
    const void *cosines = fr_at(j->cache, position * j->cache->strides[0]),
               *sines = fr_at(j->cache, position * j->cache->strides[0] + half);
    const float sign = j->inverse ? 1 : -1;
    fr_vf *table = t->tables;
    for (int64_t next = 0; next < half; next += t->halves ? PAIR : FR_LANES, table += 4) {
        const int64_t d = t->halves ? pair_start(next, half) : pair_start(2 * next, t->width) / 2;
        fr_vf c = load_within(cosines, d, dtype, half), s = load_within(sines, d, dtype, half) * sign;
        if (t->halves) {
            arrange_as_pair(table, t->dtype, c, load_within(cosines, d + FR_LANES, dtype, half));
            arrange_as_pair(table + 2, t->dtype, s, load_within(sines, d + FR_LANES, dtype, half) * sign);
        } else {
            arrange_as_pair(table, t->dtype, fr_vzip_low(c, c), fr_vzip_high(c, c));
            arrange_as_pair(table + 2, t->dtype, fr_vzip_low(s, -s), fr_vzip_high(s, -s));
        }
    }
}

static void *heads_of(const fr_tensor *t, int64_t token) {
    return fr_at(t, fr_offset(t, t->rank - 2, token));
}

static void turn_tokens(void *data, int64_t begin, int64_t end, int worker) {
    const job *j = data;
    turn t = j->shape;
    t.tables += worker * table_vectors(t.width);
    for (int64_t token = begin; token < end; token++) {
        lay_out_tables(j, &t, fr_index_at(j->positions, token));
        if (token + 1 < end)
            prefetch_bytes(fr_at(j->cache, fr_index_at(j->positions, token + 1) * j->cache->strides[0]),
                           t.width * fr_vwidth(j->cache->dtype));
        for (int i = 0; i < 2; i++) {
            const fr_tensor *from = j->from[i], *to = j->to[i];
            if (fr_numel(from) > 0)
                turn_heads(&t, heads_of(from, token), from->strides[from->rank - 2], heads_of(to, token),
                           to->strides[to->rank - 2], from->sizes[from->rank - 2]);
        }
    }
}

static fr_status run(fr_context *ctx, job *j) {
    int64_t tokens = fr_numel(j->positions), elements = fr_numel(j->from[0]) + fr_numel(j->from[1]);
    if (elements == 0) return FR_OK;
    j->shape.tables = fr_scratch(ctx, fr_threads(ctx) * table_vectors(j->shape.width), sizeof(fr_vf));
    if (!j->shape.tables) return FR_ERROR;
    fr_parallel_for(ctx, tokens, ELEMENTS_PER_THREAD / (elements / tokens), turn_tokens, j);
    return FR_OK;
}

#define JOB_OF(a, query_out, key_out)                                                                        \
    (&(job){.shape = {(a)->T, (a)->is_neox, (a)->rope_dim_offset, (a)->R, (a)->head_size, NULL},             \
            .positions = &(a)->positions,                                                                    \
            .cache = &(a)->cos_sin_cache,                                                                    \
            .from = {&(a)->query, &(a)->key},                                                                \
            .to = {query_out, key_out},                                                                      \
            .inverse = (a)->inverse})

fr_status rotary_embedding_cpu(fr_context *ctx, const ferrule_rotary_embedding_args *a) {
    return run(ctx, JOB_OF(a, &a->query_out, &a->key_out));
}

fr_status rotary_embedding_in_place_cpu(fr_context *ctx, const ferrule_rotary_embedding__args *a) {
    return run(ctx, JOB_OF(a, &a->query, &a->key));
}
