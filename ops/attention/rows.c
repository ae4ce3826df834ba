/* What happens to a query row outside the inner loops: its mask, its parts and its output. */
#include "problem.h"

/* Short streams read slowly, so once each worker has an item only a long context is worth a split. */
enum { LEAST_KEYS_IN_A_PART = 64, LEAST_TO_EVEN_OUT = 512 };

int64_t choose_splits(int64_t items, int64_t keys, int workers) {
    int64_t most = fr_max(keys / (items < workers ? LEAST_KEYS_IN_A_PART : LEAST_TO_EVEN_OUT), 1), best = 1;
    double least_time = INFINITY;
    /* Try no split, and then the most parts that give each worker one, two, three or four. */
    for (int64_t rounds = 0; rounds <= 4; rounds++) {
        int64_t splits = fr_min(fr_max(rounds * workers / items, 1), most);
        /* A part costs its keys, and about as much as a few more to start and to merge. */
        double time = (double)fr_ceil_div(items * splits, workers) * ((double)keys / (double)splits + 16);
        if (time >= 0.97 * least_time) continue;
        least_time = time;
        best = splits;
    }
    return best;
}

static int64_t partial_size(const problem *p) { return fr_round_up(p->width, FR_LANES) + 2; }

static void store_output(const problem *p, int64_t index, float peak, float total, const float *sums) {
    if (p->sinks && total != 0)
        total += expf(fr_load_float(p->sinks->data, fr_offset(p->sinks, 3, index), p->sinks->dtype) - peak);
    float inverse = total == 0 ? 0 : 1 / total;
    void *out = fr_at(p->out, index * p->width);
    fr_dtype dtype = p->out->dtype;
    for (int64_t d = 0; d < p->width; d += FR_LANES)
        fr_vstore_some(out, d, dtype, p->width - d, fr_vload(sums + d) * inverse);
}

void finish_row(const problem *p, int64_t batch, int64_t kv_head, int64_t row, int64_t split, float peak,
                float total, const float *sums) {
    int64_t index = (batch * p->queries + row / p->group) * p->heads + kv_head * p->group + row % p->group;
    if (p->splits == 1) {
        store_output(p, index, peak, total, sums);
        return;
    }
    float *partial = p->partials + (index * p->splits + split) * partial_size(p);
    partial[0] = peak;
    partial[1] = total;
    for (int64_t d = 0; d < p->width; d += FR_LANES) fr_vstore(partial + 2 + d, fr_vload(sums + d));
}

static void merge_rows(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const problem *p = data;
    int64_t size = partial_size(p);
    for (int64_t index = begin; index < end; index++) {
        float *first = p->partials + index * p->splits * size, peak = -INFINITY, total = 0;
        for (int64_t split = 0; split < p->splits; split++)
            if (first[split * size] > peak) peak = first[split * size];
        for (int64_t split = 0; split < p->splits; split++) {
            const float *part = first + split * size;
            fr_vf weight = fr_vexp_negative(part[0] - shift_for(fr_vsplat(peak)));
            total += weight[0] * part[1];
            for (int64_t d = 2; d < size; d += FR_LANES)
                fr_vstore(first + d,
                          fr_vfma(weight, fr_vload(part + d), split ? fr_vload(first + d) : fr_vsplat(0)));
        }
        store_output(p, index, peak, total, first + 2);
    }
}

typedef struct job {
    const plan *plans;
    int64_t count;
} job;

static void run_item(void *data, int64_t index, int64_t end, int worker) {
    (void)end;
    const job *j = data;
    const plan *pl = j->plans;
    for (int64_t left = j->count; left > 1; left -= left / 2)
        if (pl[left / 2].first_item <= index) pl += left / 2;
    pl->run_item(pl, index - pl->first_item, worker);
}

static int64_t split_rows(const problem *p) { return p->splits > 1 ? p->batch * p->queries * p->heads : 0; }

static void merge_problems(void *data, int64_t begin, int64_t end, int worker) {
    for (const plan *pl = (const plan *)data + begin; pl < (const plan *)data + end; pl++)
        merge_rows(pl->p, 0, split_rows(pl->p), worker);
}

fr_status run_plans(fr_context *ctx, plan *plans, int64_t count, preamble before) {
    int64_t items = 0, workers = 0, scratch_size = 0, parts = 0;
    for (plan *pl = plans; pl < plans + count; items += pl++->items) {
        pl->first_item = items;
        workers += pl->workers;
        scratch_size = fr_max(scratch_size, pl->scratch_size);
        parts += split_rows(pl->p) * pl->p->splits;
    }
    if (count > 1) workers = fr_min(workers, fr_threads(ctx));
    const int64_t size = partial_size(plans->p);
    char *scratch = fr_scratch(ctx, workers, scratch_size);
    float *partials = scratch && parts ? fr_scratch(ctx, parts, size * (int64_t)sizeof(float)) : NULL;
    if (!scratch || (parts && !partials)) return FR_ERROR;
    for (const plan *pl = plans; pl < plans + count; pl++) {
        pl->p->scratch = scratch, pl->p->scratch_size = scratch_size, pl->p->partials = partials;
        if (parts) partials += split_rows(pl->p) * pl->p->splits * size;
    }
    if (before.run) before.run(ctx, before.data);
    fr_parallel_queue(ctx, items, (int)workers, run_item, &(job){plans, count});
    if (parts && count == 1)
        fr_parallel_for(ctx, split_rows(plans->p), 32768 / (plans->p->splits * size), merge_rows, plans->p);
    else if (parts)
        fr_parallel_for(ctx, count, 32768 * count / (parts * size), merge_problems, plans);
    return FR_OK;
}

void load_mask(const problem *p, int64_t batch, int64_t kv_head, int64_t row, int64_t first, int64_t count,
               float *to) {
    const void *mask = element_at(p->mask, batch, kv_head * p->group + row % p->group, row / p->group);
    fr_dtype dtype = p->mask->dtype == FR_BOOL ? FR_INT8 : p->mask->dtype;
    for (int64_t j = 0; j < count; j += FR_LANES)
        fr_vstore(to + j, fr_vload_some(mask, first + j, dtype, count - j));
}
