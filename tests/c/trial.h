/* One seeded case of a kernel's test. Each buffer lies against an inaccessible page, with NaN between its
 * rows. */
#ifndef FERRULE_TESTS_TRIAL_H
#define FERRULE_TESTS_TRIAL_H

#include "support.h"

enum { MOST_ARRAYS = 24 };

/* A tensor seen as rows of its last dimension. `old` holds its values from before the call. */
typedef struct array {
    fr_tensor t;
    int64_t sizes[4], strides[4], rows, width, pitch;
    double *old;
} array;

typedef struct trial {
    fr_context *ctx;
    const char *tier, *name;
    int64_t seed;
    bool right;
    array arrays[MOST_ARRAYS];
    int count;
} trial;

#define PICK(...) (FR_INTS(__VA_ARGS__).data[random_below(FR_INTS(__VA_ARGS__).size)])

fr_dtype float_dtype(int64_t number);
double element(const fr_tensor *t, int64_t index);
double now(const array *a, int64_t row, int64_t d);
double was(const array *a, int64_t row, int64_t d);
array *allocate(trial *t, fr_dtype dtype, fr_ints sizes, int64_t gap);
array *floats(trial *t, fr_dtype dtype, fr_ints sizes);
const fr_tensor *integers(trial *t, const int64_t *values, int64_t count, bool narrow);

/* Allows half a unit in the last place, and the arithmetic's rounding of terms as large as `magnitude`. */
void compare(trial *t, fr_dtype dtype, int64_t row, int64_t d, double got, double wanted, double magnitude);

/* Runs each test on every tier, with seeds below `cases` or only the one given. Returns the exit status. */
int run_trials(void (*const tests[])(trial *), int count, int64_t cases, const char *only_seed);

#define RAN(t, op, ...) ((t)->name = #op, EXPECT_OK((t)->ctx, ferrule_##op##_call((t)->ctx, __VA_ARGS__)))

#endif
