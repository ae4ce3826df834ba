/* Attention over pages. Each run of a sequence's queries is the problem that it would be alone, in a
 * contiguous cache, so it gives the same bits. All of them share one queue of work. */
#include "ferrule.h"

#include "problem.h"

typedef struct packing {
    const fr_tensor *block_tables, *sequences, *positions, *prompt_lengths;
} packing;

typedef struct run {
    problem p;
    extent extent;
    fr_tensor views[4]; /* of the queries, their zero points and scales, and the output */
    int64_t strides[4][3];
} run;

static bool is_in_prompt(const packing *given, int64_t token) {
    return fr_present(given->prompt_lengths) &&
           fr_index_at(given->positions, token) <
               fr_index_at(given->prompt_lengths, fr_index_at(given->sequences, token));
}

static int64_t run_length(const packing *given, int64_t first, int64_t tokens) {
    const int64_t sequence = fr_index_at(given->sequences, first),
                  position = fr_index_at(given->positions, first);
    int64_t count = 1;
    while (first + count < tokens && fr_index_at(given->sequences, first + count) == sequence &&
           fr_index_at(given->positions, first + count) == position + count &&
           (!fr_present(given->prompt_lengths) || is_in_prompt(given, first + count)))
        count++;
    return count;
}

/* Of [T, H, _], the tokens from `first` on as a batch of one. */
static const fr_tensor *tokens_from(const fr_tensor *t, int64_t first, run *r, int index) {
    if (!t) return NULL;
    int64_t *strides = r->strides[index];
    strides[0] = 0, strides[1] = t->strides[0], strides[2] = t->strides[1];
    r->views[index] =
        (fr_tensor){.data = fr_at(t, first * t->strides[0]), .dtype = t->dtype, .strides = strides};
    return &r->views[index];
}

static void start_run(run *r, const problem *all, const packing *given, int64_t first, int64_t count) {
    const int64_t position = fr_index_at(given->positions, first);
    r->p = *all;
    r->extent = (extent){0, position + count, position};
    r->p.extents = &r->extent;
    r->p.queries = count;
    r->p.first_page = fr_index_at(given->sequences, first) * given->block_tables->sizes[1];
    r->p.is_prompt = is_in_prompt(given, first);
    r->p.query = (operand){tokens_from(all->query.values, first, r, 0),
                           tokens_from(all->query.zero_points, first, r, 1),
                           tokens_from(all->query.scales, first, r, 2)};
    r->p.out = tokens_from(all->out, first, r, 3);
}

static fr_status attend_pages(fr_context *ctx, problem all, packing given) {
    if (fr_numel(all.out) == 0) return FR_OK;
    const int64_t sizes[] = {1, all.queries, all.heads};
    fr_tensor sinks = {.rank = 3, .sizes = sizes, .strides = (const int64_t[]){0, 0, 1}};
    if (all.sinks) sinks.data = all.sinks->data, sinks.dtype = all.sinks->dtype, all.sinks = &sinks;
    int64_t count = 0;
    for (int64_t first = 0; first < all.queries; first += run_length(&given, first, all.queries)) count++;
    run *runs = fr_scratch(ctx, count, sizeof *runs);
    plan *plans = runs ? fr_scratch(ctx, count, sizeof *plans) : NULL;
    if (!plans) return FR_ERROR;
    for (int64_t i = 0, first = 0; i < count; first += runs[i++].p.queries) {
        start_run(&runs[i], &all, &given, first, run_length(&given, first, all.queries));
        plans[i] = plan_problem(ctx, &runs[i].p);
    }
    return run_plans(ctx, plans, count, (preamble){NULL, NULL});
}

/* The argument structs have these names in common. */
#define PAGES_OF(a)                                                                                          \
    SHARED_BY_ALL(a), .sinks = fr_present(&(a)->sinks) ? &(a)->sinks : NULL,                                 \
                      .block_tables = &(a)->block_tables, .batch = 1, .causal = true
#define PACKING_OF(a) ((packing){&(a)->block_tables, &(a)->sequences, &(a)->positions, &(a)->prompt_lengths})

fr_status paged_attention_cpu(fr_context *ctx, const ferrule_paged_attention_args *a) {
    const problem all = {
        .query.values = &a->query, .key.values = &a->key_pages, .value.values = &a->value_pages, PAGES_OF(a)};
    return attend_pages(ctx, all, PACKING_OF(a));
}

fr_status quantized_paged_attention_cpu(fr_context *ctx, const ferrule_quantized_paged_attention_args *a) {
    const problem all = {.query = {&a->query, &a->q_zero_points, &a->q_scales},
                         .key = {&a->key_pages, &a->k_zero_points, &a->k_scales},
                         .value = {&a->value_pages, &a->v_zero_points, &a->v_scales},
                         PAGES_OF(a)};
    return attend_pages(ctx, all, PACKING_OF(a));
}
