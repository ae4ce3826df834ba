/* What the C tests share. */
#ifndef FERRULE_TESTS_SUPPORT_H
#define FERRULE_TESTS_SUPPORT_H

#include <ferrule/host.h>
#include <stdio.h>
#include <string.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

/* Prints the failure and goes on. Returns `passed`. */
FR_PRINTF(4, 5) bool expect_at(bool passed, const char *file, int line, const char *format, ...);
#define EXPECT_THAT(condition, ...) expect_at(condition, __FILE__, __LINE__, __VA_ARGS__)
#define EXPECT(condition) EXPECT_THAT(condition, "%s", #condition)

/* Expects an error that contains `words`, or success for NULL. Returns whether the call succeeded. */
static inline bool expect_status(fr_status status, const fr_context *ctx, const char *words, const char *file,
                                 int line) {
    bool as_expected = words ? status != FR_OK && strstr(fr_error(ctx), words) : status == FR_OK;
    expect_at(as_expected, file, line, "expected %s, got %s", words ? words : "success",
              status == FR_OK ? "success" : fr_error(ctx));
    return status == FR_OK;
}

#define EXPECT_OK(ctx, call) expect_status(call, ctx, NULL, __FILE__, __LINE__)
#define EXPECT_ERROR(ctx, call, words) expect_status(call, ctx, words, __FILE__, __LINE__)

/* The exit status. */
int finish(void);

/* Runs `test` under each tier that the processor has, experimental ones too, and names the builds that it
 * cannot run. On sixteen lanes, `tries_stand_ins` adds the tiers for whose instructions plain C stands in. */
void for_each_tier(void (*test)(const char *tier));
extern bool tries_stand_ins;

void seed_random(uint64_t seed);
int64_t random_below(int64_t bound);
double random_unit(void); /* in [-1, 1) */

/* Memory that ends at an inaccessible page, or starts at one. It is filled with 0xFF, a NaN in any format. */
void *fenced_new(int64_t bytes, bool at_end);
void fenced_free(void *memory);

/* A host whose allocations are fenced, with any number of threads, which run one after another, backwards. */
extern fr_host fenced_host;
extern int fenced_threads;
extern int64_t fenced_live, fenced_allocations_left;

#define TENSOR(pointer, type, ...)                                                                           \
    ((fr_tensor){.data = (pointer),                                                                          \
                 .dtype = (type),                                                                            \
                 .rank = (int32_t)FR_INTS(__VA_ARGS__).size,                                                 \
                 .sizes = FR_INTS(__VA_ARGS__).data})

#endif
