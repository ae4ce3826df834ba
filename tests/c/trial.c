#include "trial.h"

#include <ferrule/half.h>
#include <math.h>
#include <stdlib.h>

fr_dtype float_dtype(int64_t number) {
    return (const fr_dtype[]){FR_FLOAT32, FR_BFLOAT16, FR_FLOAT16, FR_FLOAT64}[number];
}

double element(const fr_tensor *t, int64_t index) {
    return t->dtype == FR_FLOAT64 ? ((const double *)t->data)[index]
                                  : fr_load_float(t->data, index, t->dtype);
}

double now(const array *a, int64_t row, int64_t d) { return element(&a->t, row * a->pitch + d); }
double was(const array *a, int64_t row, int64_t d) { return a->old[row * a->width + d]; }

array *allocate(trial *t, fr_dtype dtype, fr_ints sizes, int64_t gap) {
    if (t->count == MOST_ARRAYS) abort();
    array *a = &t->arrays[t->count++];
    *a = (array){.rows = 1, .width = sizes.data[sizes.size - 1]};
    a->pitch = a->width + gap;
    for (int64_t i = sizes.size - 1; i >= 0; i--) {
        a->sizes[i] = sizes.data[i];
        a->strides[i] = i == sizes.size - 1 ? 1 : a->rows * a->pitch;
        if (i < sizes.size - 1) a->rows *= sizes.data[i];
    }
    a->t = (fr_tensor){.data = fenced_new((a->rows * a->pitch - gap) * fr_dtype_size(dtype), random_below(4)),
                       .dtype = dtype,
                       .rank = (int32_t)sizes.size,
                       .sizes = a->sizes,
                       .strides = a->strides};
    return a;
}

array *floats(trial *t, fr_dtype dtype, fr_ints sizes) {
    array *a = allocate(t, dtype, sizes, PICK(0, 0, 3));
    a->old = calloc((size_t)(a->rows * a->width + 1), sizeof *a->old);
    for (int64_t row = 0; row < a->rows; row++) {
        for (int64_t d = 0; d < a->width; d++) {
            if (dtype == FR_FLOAT64)
                ((double *)a->t.data)[row * a->pitch + d] = random_unit();
            else
                fr_store_float(a->t.data, row * a->pitch + d, dtype, (float)random_unit());
            a->old[row * a->width + d] = now(a, row, d);
        }
    }
    return a;
}

const fr_tensor *integers(trial *t, const int64_t *values, int64_t count, bool narrow) {
    array *a = allocate(t, narrow ? FR_INT32 : FR_INT64, FR_INTS(count), 0);
    for (int64_t i = 0; i < count; i++) {
        if (narrow)
            ((int32_t *)a->t.data)[i] = (int32_t)values[i];
        else
            ((int64_t *)a->t.data)[i] = values[i];
    }
    return &a->t;
}

void compare(trial *t, fr_dtype dtype, int64_t row, int64_t d, double got, double wanted, double magnitude) {
    double arithmetic = dtype == FR_FLOAT64 ? 0x1p-53 : 0x1p-24,
           rounding = dtype == FR_BFLOAT16  ? 0x1p-8
                      : dtype == FR_FLOAT16 ? 0x1p-11
                                            : arithmetic,
           allowed =
               rounding * fmax(fabs(wanted), dtype == FR_FLOAT16 ? 0x1p-14 : 0) + 8 * arithmetic * magnitude;
    if (t->right)
        t->right = EXPECT_THAT(fabs(got - wanted) <= (magnitude == 0 ? 0 : allowed),
                               "%s, seed %lld: %s in %s on %d threads: [%lld, %lld] is %.9g, expected %.9g",
                               t->tier, (long long)t->seed, t->name, fr_dtype_name(dtype), fenced_threads,
                               (long long)row, (long long)d, got, wanted);
}

static void run_trial(void (*test)(trial *), const char *tier, int64_t seed) {
    trial t = {.ctx = fr_context_new(&fenced_host), .tier = tier, .seed = seed, .right = true};
    seed_random((uint64_t)seed);
    fenced_threads = (int)PICK(1, 2, 3, 64);
    test(&t);
    fr_context_free(t.ctx);
    for (int i = 0; i < t.count; i++) {
        fenced_free(t.arrays[i].t.data);
        free(t.arrays[i].old);
    }
}

static struct {
    void (*const *tests)(trial *);
    int count;
    int64_t cases, only_seed;
} chosen;

static void run_on_tier(const char *tier) {
    for (int64_t seed = 0; seed < chosen.cases; seed++)
        for (int i = 0; i < chosen.count && (chosen.only_seed < 0 || seed == chosen.only_seed); i++)
            run_trial(chosen.tests[i], tier, seed);
}

int run_trials(void (*const tests[])(trial *), int count, int64_t cases, const char *only_seed) {
    chosen.tests = tests;
    chosen.count = count;
    chosen.cases = cases;
    chosen.only_seed = only_seed ? strtoll(only_seed, NULL, 10) : -1;
    for_each_tier(run_on_tier);
    chosen.tests = NULL;
    EXPECT(fenced_live == 0);
    return finish();
}
