/* Each token through the weights of the experts that it chose. Rows are sorted by expert, so that an expert's
 * weights are read once, and those of the others not at all. */
#include "ferrule.h"

#include "../common/floats.h"
#include "../common/work.h"
#include "projection.h"

#include <string.h>

enum { PRODUCTS_PER_WORKER = 1 << 15, ITEMS_TO_SHARE = 2 /* for each worker */ };

/* Some of an expert's rows. */
typedef struct item {
    int64_t expert, first, count;
} item;

typedef struct worker_state {
    projection p;
    fr_tensor weight, bias;
    char *gathered;
} worker_state;

typedef struct job {
    fr_context *ctx;
    const ferrule_grouped_linear_args *a;
    int64_t *choices, *places; /* sorted by expert; and where each choice stands in that order */
    item *items;
    worker_state *workers;
    float *products; /* in the sorted order */
} job;

static void run_expert(void *data, int64_t index, int64_t unused, int worker) {
    (void)unused;
    const job *j = data;
    const ferrule_grouped_linear_args *a = j->a;
    const item it = j->items[index];
    worker_state *w = &j->workers[worker];
    const int64_t bytes = a->K * fr_dtype_size(a->T);
    for (int64_t row = 0; row < it.count; row++)
        memcpy(w->gathered + row * bytes, fr_at(&a->x, fr_offset(&a->x, 2, j->choices[it.first + row])),
               (size_t)bytes);
    w->weight.data = fr_at(&a->weights, it.expert * a->weights.strides[0]);
    if (fr_present(&a->biases)) w->bias.data = fr_at(&a->biases, it.expert * a->out_features);
    if (fr_present(&a->input_scales)) w->p.input_scales = fr_at(&a->input_scales, it.expert * a->K);
    run_projection(j->ctx, &w->p, it.count, (rows){w->gathered, a->T}, (rows){0},
                   (rows){j->products + it.first * a->out_features, FR_FLOAT32});
}

static void write_tokens(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const job *j = data;
    const ferrule_grouped_linear_args *a = j->a;
    const int64_t width = a->out_features;
    const bool sums = fr_present(&a->routing);
    for (int64_t token = begin; token < end; token++) {
        const int64_t first = token * a->Slots, last = first + a->Slots;
        for (int64_t choice = first; !sums && choice < last; choice++)
            narrow_row(j->products + j->places[choice] * width, width, 1, fr_at(&a->out, choice * width),
                       a->T);
        for (int64_t d = 0; sums && d < width; d += FR_LANES) {
            fr_vf sum = {0};
            for (int64_t choice = first; choice < last; choice++)
                sum =
                    fr_vfma(fr_vload_some(j->products, j->places[choice] * width + d, FR_FLOAT32, width - d),
                            fr_vsplat(fr_load_float(a->routing.data, choice, a->routing.dtype)), sum);
            fr_vstore_some(a->out.data, token * width + d, a->T, width - d, sum);
        }
    }
}

/* A counting sort. Gives the number of items. */
static int64_t sort_choices(const job *j, int64_t count, int64_t *starts) {
    const ferrule_grouped_linear_args *a = j->a;
    memset(starts, 0, (size_t)a->E * sizeof *starts);
    for (int64_t i = 0; i < count; i++) starts[fr_index_at(&a->experts, i)]++;
    int64_t items = 0;
    for (int64_t expert = 0, first = 0; expert < a->E; expert++) {
        const int64_t own = starts[expert], most = even_part(own, MOST_ROWS);
        for (int64_t done = 0; done < own; done += most)
            j->items[items++] = (item){expert, first + done, fr_min(most, own - done)};
        starts[expert] = first;
        first += own;
    }
    for (int64_t i = 0; i < count; i++) j->choices[j->places[i] = starts[fr_index_at(&a->experts, i)]++] = i;
    return items;
}

fr_status grouped_linear_cpu(fr_context *ctx, const ferrule_grouped_linear_args *a) {
    const weight_format *f = find_format(ctx, a->format, a->W);
    if (!f) return FR_ERROR;
    FR_TRY(check_packed(ctx, "weights", &a->weights, f, a->K));
    if (fr_numel(&a->out) == 0) return FR_OK;
    const int64_t count = a->Tokens * a->Slots;
    job j = {.ctx = ctx, .a = a, .choices = fr_scratch(ctx, 2 * count + a->E, sizeof(int64_t))};
    j.items = j.choices ? fr_scratch(ctx, a->E + count / MOST_ROWS, sizeof(item)) : NULL;
    j.products = j.items ? fr_scratch(ctx, count, a->out_features * (int64_t)sizeof(float)) : NULL;
    if (!j.products) return FR_ERROR;
    j.places = j.choices + count;
    const int64_t items = sort_choices(&j, count, j.places + count);
    int64_t most = 0;
    for (int64_t i = 0; i < items; i++) most = fr_max(most, j.items[i].count);

    /* With too few items to share, each is shared itself. */
    int workers =
        workers_for(ctx, (double)count * (double)a->K * (double)a->out_features, PRODUCTS_PER_WORKER);
    if (items < ITEMS_TO_SHARE * (int64_t)workers) workers = 1;
    j.workers = fr_scratch(ctx, workers, sizeof *j.workers);
    if (!j.workers) return FR_ERROR;
    for (worker_state *w = j.workers; w < j.workers + workers; w++) {
        *w = (worker_state){{.inputs = a->K,
                             .format = f,
                             .rounds_to_bfloat16 = a->T == FR_BFLOAT16,
                             .matrices = {{&w->weight, &w->bias, a->out_features}},
                             .of_many = true,
                             .serial = workers > 1},
                            {.dtype = a->W, .rank = 3, .sizes = a->weights.sizes + 1},
                            {.dtype = a->biases.dtype},
                            fr_scratch(ctx, most, a->K * fr_dtype_size(a->T))};
        if (!w->gathered) return FR_ERROR;
        plan_projection(ctx, &w->p, most);
        FR_TRY(start_projection(ctx, &w->p));
    }
    if (workers > 1) fr_parallel_queue(ctx, items, workers, run_expert, &j);
    for (int64_t i = 0; workers == 1 && i < items; i++) run_expert(&j, i, i + 1, 0);
    fr_parallel_for(ctx, a->Tokens, 16384 / (a->Slots * a->out_features + 1), write_tokens, &j);
    return FR_OK;
}
