/* Attention on every tier against plain loops in double. Each buffer lies against an inaccessible page, and
 * each cache row that must not be read is NaN. Run `attention_test SEED` to repeat one case. */
#include "ferrule_calls.h"
#include "support.h"

#include <ferrule/half.h>
#include <math.h>
#include <stdlib.h>

enum { MOST_BATCH = 3, RANDOM_CASES = 260, WIDEST_SWEPT = 67 };

typedef struct array {
    fr_tensor t;
    int64_t sizes[4], strides[4];
} array;

typedef struct problem {
    int64_t B, S, Hq, Hkv, D, L, start, window, starts[MOST_BATCH], lengths[MOST_BATCH];
    fr_dtype query_dtype, cache_dtype, mask_dtype;
    bool causal, cross, ragged, heads_first, at_end;
    double scale, softcap;
    array values[3], zeros[3], scales[3], mask;
} problem;

static void *at(const array *a, int64_t i, int64_t j, int64_t k, int64_t l) {
    return fr_at(&a->t, i * a->strides[0] + j * a->strides[1] + k * a->strides[2] + l * a->strides[3]);
}

static double load(const array *a, int64_t i, int64_t j, int64_t k, int64_t l) {
    const void *element = at(a, i, j, k, l);
    return a->t.dtype == FR_INT8 || a->t.dtype == FR_BOOL ? (float)*(const int8_t *)element
                                                          : fr_load_float(element, 0, a->t.dtype);
}

static void allocate(array *a, const problem *p, fr_dtype dtype, fr_ints sizes) {
    memcpy(a->sizes, sizes.data, sizeof a->sizes);
    int inner = p->heads_first ? 1 : 2, outer = 3 - inner;
    a->strides[3] = 1;
    a->strides[inner] = a->sizes[3] + (random_below(4) == 0 ? 3 : 0);
    a->strides[outer] = a->strides[inner] * a->sizes[inner];
    a->strides[0] = a->strides[outer] * a->sizes[outer];
    int64_t span = a->strides[0] * a->sizes[0] - (a->strides[inner] - a->sizes[3]);
    a->t = (fr_tensor){fenced_new(span * fr_dtype_size(dtype), p->at_end),
                       dtype,
                       4,
                       a->sizes,
                       a->strides,
                       {FR_DEVICE_CPU, -1},
                       NULL};
}

static int64_t position_of(const problem *p, int64_t b, int64_t s) {
    return s + (p->ragged ? p->starts[b] + p->lengths[b] - p->S : p->start);
}

static bool attends(const problem *p, int64_t b, int64_t s, int64_t j) {
    if (p->ragged && (j < p->starts[b] || j >= p->starts[b] + p->lengths[b])) return false;
    if (p->causal) return j <= position_of(p, b, s) && (!p->window || j > position_of(p, b, s) - p->window);
    return p->ragged || p->cross || p->mask_dtype || j < p->start + p->S;
}

static void fill_operand(problem *p, int which) {
    int64_t rows = which ? p->L : p->S, heads = which ? p->Hkv : p->Hq;
    fr_dtype dtype = which ? p->cache_dtype : p->query_dtype;
    allocate(&p->values[which], p, dtype, FR_INTS(p->B, rows, heads, p->D));
    allocate(&p->zeros[which], p, FR_INT8, FR_INTS(p->B, rows, heads, 1));
    allocate(&p->scales[which], p, FR_FLOAT32, FR_INTS(p->B, rows, heads, 1));
    for (int64_t row = 0; row < p->B * rows; row++) {
        int64_t b = row / rows, j = row % rows;
        bool used = which == 0;
        for (int64_t s = 0; !used && s < p->S; s++) used = attends(p, b, s, j);
        for (int64_t h = 0; used && h < heads; h++) {
            *(int8_t *)at(&p->zeros[which], b, j, h, 0) = (int8_t)(random_below(256) - 128);
            *(float *)at(&p->scales[which], b, j, h, 0) = (float)(0.006 + 0.004 * random_unit());
            for (int64_t d = 0; d < p->D; d++) {
                void *element = at(&p->values[which], b, j, h, d);
                if (dtype == FR_INT8)
                    *(int8_t *)element = (int8_t)(random_below(256) - 128);
                else
                    fr_store_float(element, 0, dtype, (float)(2 * random_unit()));
            }
        }
    }
}

/* Some rows are hidden whole, and some for their first half, so that a row can start with nothing to see. */
static void fill_mask(problem *p) {
    allocate(&p->mask, p, p->mask_dtype,
             FR_INTS(random_below(2) ? p->B : 1, random_below(2) ? p->Hq : 1, p->S, p->L));
    for (int64_t row = 0; row < p->mask.sizes[0] * p->mask.sizes[1] * p->S; row++) {
        int64_t hidden = random_below(4) * p->L / 3;
        for (int64_t j = 0; j < p->L; j++) {
            void *element =
                at(&p->mask, row / p->S / p->mask.sizes[1], row / p->S % p->mask.sizes[1], row % p->S, j);
            bool open = j >= hidden && random_below(5);
            if (p->mask_dtype == FR_BOOL)
                *(bool *)element = open;
            else
                fr_store_float(element, 0, p->mask_dtype, open ? (float)random_unit() : -INFINITY);
        }
    }
}

/* The first seeds sweep the head's width, for both algorithms and each dtype. */
static void draw_problem(problem *p, int64_t seed) {
    static const fr_dtype dtypes[] = {FR_FLOAT32, FR_BFLOAT16, FR_FLOAT16, FR_INT8};
    static const int64_t widths[] = {1, 7, 16, 24, 32, 40, 64, 80, 128},
                         counts[] = {1, 1, 1, 2, 3, 5, 9, 17, 49}, contexts[] = {9, 40, 150, 300, 1300};
    static const int threads[] = {1, 2, 3, 64};
    bool sweeps = seed < 8 * (int64_t)WIDEST_SWEPT;
    seed_random((uint64_t)seed);
    *p = (problem){.B = 1 + random_below(sweeps ? 1 : MOST_BATCH),
                   .Hkv = 1 + random_below(sweeps ? 2 : 3),
                   .heads_first = random_below(2),
                   .at_end = random_below(4)};
    p->Hq = p->Hkv * (1 + random_below(sweeps ? 2 : 5));
    p->D = sweeps ? 1 + seed / 8 : widths[random_below(COUNT(widths))];
    p->S = sweeps ? (seed / 4 % 2 ? 33 : 1) : counts[random_below(COUNT(counts))];
    p->L =
        p->S + random_below(sweeps ? 40 : contexts[random_below(COUNT(contexts) - (p->S > 3) - (p->S > 9))]);
    p->start = random_below(2) ? p->L - p->S : random_below(p->L - p->S + 1);
    p->cache_dtype = dtypes[seed % 4];
    p->query_dtype = p->cache_dtype != FR_INT8 && random_below(2) ? FR_FLOAT32 : p->cache_dtype;
    p->causal = random_below(3);
    p->scale = (random_below(8) ? 1 : -4) / sqrt((double)p->D);
    fenced_threads = threads[random_below(COUNT(threads))];
    if (sweeps) return;
    p->cross = !p->causal && random_below(3) == 0;
    p->window = p->causal && random_below(3) == 0 ? 1 + random_below(p->L) : 0;
    p->softcap = random_below(5) ? 0 : 1.5;
    p->mask_dtype = random_below(3)             ? FR_NO_DTYPE
                    : random_below(2)           ? FR_BOOL
                    : p->query_dtype == FR_INT8 ? FR_FLOAT32
                                                : p->query_dtype;
    p->ragged = random_below(4) == 0;
    for (int64_t b = 0; b < p->B; b++) {
        p->starts[b] = random_below(p->L + 1);
        p->lengths[b] = random_below(p->L - p->starts[b] + 1);
    }
}

static double real(const problem *p, int which, int64_t b, int64_t j, int64_t h, int64_t d) {
    double value = load(&p->values[which], b, j, h, d);
    return p->cache_dtype == FR_INT8
               ? (value - load(&p->zeros[which], b, j, h, 0)) * load(&p->scales[which], b, j, h, 0)
               : value;
}

static double score(const problem *p, int64_t b, int64_t s, int64_t h, int64_t j) {
    if (!attends(p, b, s, j)) return -INFINITY;
    double dot = 0;
    for (int64_t d = 0; d < p->D; d++)
        dot += real(p, 0, b, s, h, d) * real(p, 1, b, j, h / (p->Hq / p->Hkv), d);
    dot *= p->scale;
    if (p->softcap != 0) dot = p->softcap * tanh(dot / p->softcap);
    if (!p->mask_dtype) return dot;
    double mask = load(&p->mask, b % p->mask.sizes[0], h % p->mask.sizes[1], s, j);
    return p->mask_dtype != FR_BOOL ? dot + mask : mask != 0 ? dot : -INFINITY;
}

static bool row_is_right(const problem *p, const fr_tensor *out, int64_t row, const char *tier,
                         int64_t seed) {
    int64_t b = row / p->Hq / p->S, s = row / p->Hq % p->S, h = row % p->Hq;
    double *weights = calloc((size_t)p->L, sizeof *weights), peak = -INFINITY, total = 0, largest = 1;
    for (int64_t j = 0; j < p->L; j++) {
        peak = fmax(peak, weights[j] = score(p, b, s, h, j));
        if (isfinite(weights[j])) largest = fmax(largest, fabs(weights[j]));
    }
    for (int64_t j = 0; j < p->L; j++) total += weights[j] = peak == -INFINITY ? 0 : exp(weights[j] - peak);
    /* Half a unit in the output's last place, and float32's rounding of the scores, which grows with their
     * size. */
    double rounding = out->dtype == FR_BFLOAT16  ? 0x1p-8
                      : out->dtype == FR_FLOAT16 ? 0x1p-11
                                                 : 1e-5,
           slack = 1e-6 * largest;
    bool right = true;
    for (int64_t d = 0; right && d < p->D; d++) {
        double wanted = 0, got = fr_load_float(out->data, row * p->D + d, out->dtype);
        for (int64_t j = 0; j < p->L; j++)
            if (weights[j] != 0) wanted += weights[j] / total * real(p, 2, b, j, h / (p->Hq / p->Hkv), d);
        right = EXPECT_THAT(fabs(got - wanted) <= slack + rounding * fabs(wanted),
                            "%s, seed %lld: %s B=%lld S=%lld H=%lld/%lld D=%lld L=%lld on %d threads: [%lld, "
                            "%lld, %lld, %lld] is %.9g, expected %.9g",
                            tier, (long long)seed, fr_dtype_name(p->cache_dtype), (long long)p->B,
                            (long long)p->S, (long long)p->Hq, (long long)p->Hkv, (long long)p->D,
                            (long long)p->L, fenced_threads, (long long)b, (long long)s, (long long)h,
                            (long long)d, got, wanted);
    }
    free(weights);
    return right;
}

static fr_status attend(fr_context *ctx, problem *p, fr_tensor *out) {
    const fr_tensor *mask = p->mask_dtype ? &p->mask.t : NULL;
    const fr_tensor *starts = p->ragged ? &TENSOR(p->starts, FR_INT64, p->B) : NULL,
                    *lengths = p->ragged ? &TENSOR(p->lengths, FR_INT64, p->B) : NULL;
    const int64_t *window = p->window ? &p->window : NULL;
    const double *softcap = p->softcap != 0 ? &p->softcap : NULL;
    if (p->cache_dtype != FR_INT8)
        return ferrule_attention_call(ctx, &p->values[0].t, &p->values[1].t, &p->values[2].t, p->start, mask,
                                      p->causal, &p->scale, window, softcap, starts, lengths, p->cross, out);
    return ferrule_quantized_attention_call(ctx, &p->values[0].t, &p->values[1].t, &p->values[2].t, p->start,
                                            mask, p->causal, &p->scale, &p->zeros[0].t, &p->scales[0].t,
                                            &p->zeros[1].t, &p->scales[1].t, &p->zeros[2].t, &p->scales[2].t,
                                            window, softcap, starts, lengths, p->cross, out);
}

static void check_problem(problem *p, const fr_host *host, const char *tier, int64_t seed) {
    for (int which = 0; which < 3; which++) fill_operand(p, which);
    if (p->mask_dtype) fill_mask(p);
    fr_context *ctx = fr_context_new(host);
    fr_tensor out = {0};
    bool right = EXPECT_OK(ctx, attend(ctx, p, &out));
    for (int64_t row = 0; right && row < p->B * p->S * p->Hq; row++)
        right = row_is_right(p, &out, row, tier, seed);
    fr_context_free(ctx);
    for (int which = 0; which < 3; which++) {
        fenced_free(p->values[which].t.data);
        fenced_free(p->zeros[which].t.data);
        fenced_free(p->scales[which].t.data);
    }
    fenced_free(p->mask.t.data);
}

static int widest_team;

static void count_team(int workers, void (*run)(void *data, int worker), void *data) {
    if (workers > widest_team) widest_team = workers;
    fr_standalone_host()->parallel(workers, run, data);
}

static void test_one_kv_head_over_64_threads(const char *tier) {
    fr_host host = fenced_host;
    host.parallel = count_team;
    fenced_threads = 64;
    for (int64_t queries = 1; queries <= 12; queries += 11) {
        problem p = {.B = 1,
                     .S = queries,
                     .Hq = 4,
                     .Hkv = 1,
                     .D = 64,
                     .L = 8300,
                     .start = 8300 - queries,
                     .causal = true,
                     .scale = 0.25,
                     .query_dtype = FR_FLOAT32,
                     .cache_dtype = FR_FLOAT32};
        widest_team = 0;
        check_problem(&p, &host, tier, -queries);
        /* A decoded token's parts follow from its length alone, so that its bits do not depend on the
         * threads. */
        EXPECT(widest_team == (queries == 1 ? 32 : 64));
    }
}

static void test_quantize_per_token(const char *tier) {
    fr_context *ctx = fr_context_new(&fenced_host);
    for (int64_t width = 1; width <= WIDEST_SWEPT; width++) {
        float *x = fenced_new(width * 4, true);
        double low = 0, high = 0;
        for (int64_t d = 0; d < width; d++) {
            x[d] = (float)(random_unit() + (double)(width % 3 - 1));
            low = fmin(low, x[d]);
            high = fmax(high, x[d]);
        }
        fr_tensor values, zeros, scales;
        bool ran = EXPECT_OK(ctx, ferrule_quantize_per_token_call(ctx, &TENSOR(x, FR_FLOAT32, width), &values,
                                                                  &zeros, &scales));
        for (int64_t d = 0; ran && d < width; d++) {
            double back =
                (((int8_t *)values.data)[d] - *(int8_t *)zeros.data) * (double)*(float *)scales.data;
            EXPECT_THAT(fabs(back - x[d]) <= (high - low) / 255 * 0.5001,
                        "%s, width %lld: %.9g came back as %.9g", tier, (long long)width, x[d], back);
        }
        fenced_free(x);
        fr_context_clear(ctx);
    }
    fr_context_free(ctx);
}

static int64_t only_seed = -1;

static void test_tier(const char *tier) {
    for (int64_t seed = 0; seed < 8 * WIDEST_SWEPT + RANDOM_CASES; seed++) {
        problem p;
        draw_problem(&p, only_seed >= 0 ? only_seed : seed);
        check_problem(&p, &fenced_host, tier, only_seed >= 0 ? only_seed : seed);
        if (only_seed >= 0) return;
    }
    test_one_kv_head_over_64_threads(tier);
    test_quantize_per_token(tier);
}

int main(int count, char **words) {
    if (count > 1) only_seed = strtoll(words[1], NULL, 10);
    tries_stand_ins = true;
    for_each_tier(test_tier);
    EXPECT(fenced_live == 0);
    return finish();
}
