/* The attention kernels of contiguous caches. Each states its problem. */
#include "ferrule.h"

#include "problem.h"

enum { NARROW_HEAD = 32, PRODUCTS_PER_WORKER = 1 << 15 };

/* The arguments that the operators share, and that decide which keys are attended. */
typedef struct limits {
    int64_t capacity, start_pos;
    const fr_tensor *starts, *lengths;
    bool all_keys;
} limits;

static extent extent_of(const problem *p, const limits *given, int64_t batch) {
    int64_t begin = fr_present(given->starts) ? fr_index_at(given->starts, batch) : 0;
    if (fr_present(given->lengths)) {
        int64_t end = begin + fr_index_at(given->lengths, batch);
        return (extent){begin, end, end - p->queries};
    }
    bool open = given->all_keys || (p->mask && !p->causal);
    return (extent){begin, open ? given->capacity : given->start_pos + p->queries, given->start_pos};
}

plan plan_problem(fr_context *ctx, problem *p) {
    int64_t longest = 0;
    double products = 0;
    for (int64_t b = 0; b < p->batch; b++) {
        range keys = keys_of(p, b, 0, p->queries - 1);
        longest = fr_max(longest, keys.end - keys.begin);
        products += (double)(keys.end - keys.begin + 8) * (double)(p->queries * p->heads * p->width);
    }
    int workers = workers_for(ctx, products, PRODUCTS_PER_WORKER);
    const fr_processor processor = processor_of(ctx);
    p->tuning = tuning_for(&processor);
    p->in_pairs = p->tuning->uses_pairs && (processor.features & FR_HAS_AVX512_BF16) &&
                  p->query.values->dtype == FR_BFLOAT16 && p->key.values->dtype == FR_BFLOAT16;
    /* Narrow heads leave decoding's sums across lanes too little arithmetic to hide behind. */
    const bool decodes =
        !p->is_prompt &&
        p->queries * p->group <= (p->width <= NARROW_HEAD ? fr_min(MOST_DECODE_ROWS, 15) : MOST_DECODE_ROWS);
    return decodes ? plan_decode(p, longest, workers) : plan_prefill(p, longest, workers);
}

static fr_status attend(fr_context *ctx, problem *p, const limits *given, preamble before) {
    if (fr_numel(p->out) == 0) return FR_OK;
    extent *extents = fr_scratch(ctx, p->batch, sizeof *extents);
    if (!extents) return FR_ERROR;
    p->extents = extents;
    for (int64_t b = 0; b < p->batch; b++) extents[b] = extent_of(p, given, b);
    p->is_prompt = p->causal && p->queries > 1 && given->start_pos == 0 && !fr_present(given->lengths);
    plan pl = plan_problem(ctx, p);
    return run_plans(ctx, &pl, 1, before);
}

/* The argument structs have these names in common. */
#define PROBLEM_OF(a)                                                                                        \
    SHARED_BY_ALL(a), .mask = fr_present(&(a)->mask) ? &(a)->mask : NULL, .batch = (a)->B,                   \
                      .causal = (a)->is_causal
#define LIMITS_OF(a, cross) (&(limits){(a)->L, (a)->start_pos, &(a)->starts, &(a)->lengths, cross})

fr_status attention_cpu(fr_context *ctx, const ferrule_attention_args *a) {
    problem p = {.query.values = &a->query, .key.values = &a->key, .value.values = &a->value, PROBLEM_OF(a)};
    return attend(ctx, &p, LIMITS_OF(a, a->cross), (preamble){NULL, NULL});
}

fr_status sink_attention_cpu(fr_context *ctx, const ferrule_sink_attention_args *a) {
    problem p = {.query.values = &a->query,
                 .key.values = &a->key,
                 .value.values = &a->value,
                 .sinks = &a->sinks,
                 PROBLEM_OF(a)};
    return attend(ctx, &p, LIMITS_OF(a, a->cross), (preamble){NULL, NULL});
}

fr_status quantized_attention_cpu(fr_context *ctx, const ferrule_quantized_attention_args *a) {
    problem p = {.query = {&a->query, &a->q_zero_points, &a->q_scales},
                 .key = {&a->key, &a->k_zero_points, &a->k_scales},
                 .value = {&a->value, &a->v_zero_points, &a->v_scales},
                 PROBLEM_OF(a)};
    return attend(ctx, &p, LIMITS_OF(a, a->cross), (preamble){NULL, NULL});
}

typedef struct cache_write {
    const ferrule_cached_attention_args *a;
    const problem *p;
} cache_write;

static void write_row(void *to, fr_dtype to_dtype, const void *from, fr_dtype from_dtype, int64_t width) {
    if (to_dtype == from_dtype)
        __builtin_memcpy(to, from, (size_t)(width * fr_dtype_size(to_dtype)));
    else
        narrow_row(from, width, 1, to, to_dtype);
}

static void write_tokens(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const cache_write *job = data;
    const ferrule_cached_attention_args *a = job->a;
    for (int64_t token = begin; token < end; token++) {
        int64_t b = token / a->S, s = token % a->S, position = job->p->extents[b].position + s;
        for (int64_t h = 0; h < a->Hkv; h++) {
            write_row(element_at(&a->key_cache, b, position, h), a->C, element_at(&a->key, b, s, h), a->N,
                      a->D);
            write_row(element_at(&a->value_cache, b, position, h), a->C, element_at(&a->value, b, s, h), a->N,
                      a->D);
        }
    }
}

static void write_caches(fr_context *ctx, const void *data) {
    const ferrule_cached_attention_args *a = ((const cache_write *)data)->a;
    fr_parallel_for(ctx, a->B * a->S, 16384 / (a->Hkv * a->D), write_tokens, (void *)data);
}

fr_status cached_attention_cpu(fr_context *ctx, const ferrule_cached_attention_args *a) {
    problem p = {.query.values = &a->query,
                 .key.values = &a->key_cache,
                 .value.values = &a->value_cache,
                 PROBLEM_OF(a)};
    return attend(ctx, &p, LIMITS_OF(a, false), (preamble){write_caches, &(cache_write){a, &p}});
}
