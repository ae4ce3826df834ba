#include "support.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static atomic_long checks, failures;

bool expect_at(bool passed, const char *file, int line, const char *format, ...) {
    checks++;
    if (passed || ++failures > 30) return passed;
    va_list values;
    va_start(values, format);
    printf("%s:%d: ", file, line);
    vprintf(format, values);
    printf("\n");
    va_end(values);
    return false;
}

int finish(void) {
    printf("%ld checks, %ld failed\n", (long)checks, (long)failures);
    return failures > 0 || checks == 0;
}

bool tries_stand_ins;
__attribute__((visibility("default"))) uint32_t stand_in_features;

void for_each_tier(void (*test)(const char *tier)) {
#ifdef FR_PORTABLE_WIDE
    static const struct {
        const char *name;
        uint32_t features;
    } tiers[] = {{"portable, 16 lanes", 0},
                 {"stand-ins for avx_vnni and avx512_bf16", FR_HAS_AVX_VNNI | FR_HAS_AVX512_BF16},
                 {"stand-ins for amx", FR_HAS_AVX512_BF16 | FR_HAS_AMX}};
    for (int i = 0; i < (tries_stand_ins ? COUNT(tiers) : 1); i++) {
        stand_in_features = tiers[i].features;
        test(tiers[i].name);
    }
#else
    fr_context *ctx = fr_context_new(&fenced_host);
    for (fr_tier build = FR_TIER_PORTABLE; build < FR_TIER_END; build++)
        if (!fr_tier_available(build)) printf("%s: skipped, not on this processor\n", fr_tier_name(build));
    const char *name, *current = "";
    for (int i = 0; (name = fr_runnable_tier(i, true)); i++) {
        printf("%s: running\n", name);
        EXPECT(fr_cap_tier(ctx, name) == FR_OK && fr_current_tier_name(ctx, &current) == FR_OK &&
               strcmp(current, name) == 0);
        test(name);
    }
    fr_context_free(ctx);
#endif
}

static uint64_t state;

void seed_random(uint64_t seed) { state = seed; }

static uint64_t next_random(void) {
    uint64_t mixed = state += UINT64_C(0x9E3779B97F4A7C15);
    mixed = (mixed ^ mixed >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    mixed = (mixed ^ mixed >> 27) * UINT64_C(0x94D049BB133111EB);
    return mixed ^ mixed >> 31;
}

int64_t random_below(int64_t bound) { return (int64_t)(next_random() % (uint64_t)bound); }
double random_unit(void) { return (double)(next_random() >> 11) * 0x1p-52 - 1; }

static struct mapping {
    void *memory, *start;
    size_t size;
} mappings[256];

void *fenced_new(int64_t bytes, bool at_end) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), usable = ((size_t)bytes / page + 1) * page;
    char *start = mmap(NULL, usable + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + page, usable, PROT_READ | PROT_WRITE) != 0) abort();
    memset(start + page, 0xFF, usable);
    char *memory = start + page + (at_end ? usable - (size_t)bytes : 0);
    for (int i = 0; i < COUNT(mappings); i++) {
        if (mappings[i].memory) continue;
        mappings[i] = (struct mapping){memory, start, usable + 2 * page};
        return memory;
    }
    abort();
}

void fenced_free(void *memory) {
    for (int i = 0; memory && i < COUNT(mappings); i++) {
        if (mappings[i].memory != memory) continue;
        munmap(mappings[i].start, mappings[i].size);
        mappings[i].memory = NULL;
    }
}

int fenced_threads = 1;
int64_t fenced_live, fenced_allocations_left = INT64_MAX;

static int threads(void) { return fenced_threads; }

static void parallel(int workers, void (*run)(void *data, int worker), void *data) {
    while (workers-- > 0) run(data, workers);
}

static fr_status allocate(fr_context *ctx, fr_tensor *tensor, int64_t bytes) {
    if (fenced_allocations_left-- <= 0) return fr_fail(ctx, "out of memory, as the test asked");
    /* Scratch arrives as uint8, and is promised an alignment of 64. */
    tensor->data = tensor->handle =
        fenced_new(tensor->dtype == FR_UINT8 ? fr_round_up(bytes, 64) : bytes, true);
    fenced_live++;
    return FR_OK;
}

static void release(void *handle) {
    fenced_free(handle);
    fenced_live--;
}

fr_host fenced_host = {.size = sizeof(fr_host),
                       .threads = threads,
                       .parallel = parallel,
                       .allocate = allocate,
                       .release = release,
                       .allocates_scratch = true};
