/* Chooses among the tiers. Each is a set of features, and runs one of the builds that fr_tier numbers. */
#include "context.h"
#include "text.h"

#include <stdlib.h>
#include <string.h>

#define BUILD_NAME(constant, name, flags, extra) [constant] = #name,
static const char *const build_names[FR_TIER_END] = {FR_COMMON_TIERS(BUILD_NAME, ) FR_X86_TIERS(BUILD_NAME, )
                                                         FR_ARM_TIERS(BUILD_NAME, )};

enum {
    AVX512 = FR_HAS_AVX2 | FR_HAS_AVX512,
    AVX512_VNNI = AVX512 | FR_HAS_AVX512_VNNI,
    DOTPROD = FR_HAS_NEON | FR_HAS_DOTPROD
};

/* Slowest first. A tier that only adds features to a build has a name of its own. */
static const struct tier {
    fr_tier build;
    uint32_t features;
    const char *name;
    bool experimental;
} tiers[] = {
    {FR_TIER_PORTABLE, 0, NULL, false},
    {FR_TIER_AVX2, FR_HAS_AVX2, NULL, false},
    {FR_TIER_AVX2, FR_HAS_AVX2 | FR_HAS_AVX_VNNI, "avx_vnni", false},
    {FR_TIER_AVX512, AVX512, NULL, false},
    {FR_TIER_AVX512_VNNI, AVX512_VNNI, NULL, false},
    {FR_TIER_AVX512_VNNI, AVX512_VNNI | FR_HAS_AVX512_BF16, "avx512_bf16", false},
    {FR_TIER_AVX512_VNNI, AVX512_VNNI | FR_HAS_AVX512_BF16 | FR_HAS_AMX, "amx", true},
    {FR_TIER_NEON, FR_HAS_NEON, NULL, false},
    {FR_TIER_NEON_DOTPROD, DOTPROD, NULL, false},
    {FR_TIER_NEON_DOTPROD, DOTPROD | FR_HAS_I8MM, "neon_i8mm", false},
};
enum { TIERS = sizeof tiers / sizeof *tiers };

static atomic_int current = -1;

const char *fr_tier_name(fr_tier tier) { return (unsigned)tier < FR_TIER_END ? build_names[tier] : NULL; }

static const char *name_of(int i) { return tiers[i].name ? tiers[i].name : build_names[tiers[i].build]; }
static bool is_within(int i, uint32_t features) { return (tiers[i].features & ~features) == 0; }

bool fr_tier_available(fr_tier tier) {
    for (int i = 0; i < TIERS; i++)
        if (tiers[i].build == tier) return is_within(i, whole_processor()->features);
    return false;
}

const char *fr_runnable_tier(int index, bool experimental) {
    for (int i = 0; i < TIERS; i++)
        if (is_within(i, whole_processor()->features) && (experimental || !tiers[i].experimental) &&
            index-- == 0)
            return name_of(i);
    return NULL;
}

static fr_status apply_cap(fr_context *ctx, const char *what, const char *name) {
    uint32_t allowed = whole_processor()->features;
    int cap = -1, best = TIERS - 1;
    for (int i = 0; name && i < TIERS; i++)
        if (strcmp(name_of(i), name) == 0) cap = i;
    if (name && *name && cap < 0) {
        char buffer[160];
        text choices = text_in(buffer, sizeof buffer);
        for (int i = 0; i < TIERS; i++) text_add(&choices, "%s%s", i ? ", " : "", name_of(i));
        return fr_fail(ctx, "%s must be one of %s, got \"%s\"", what, buffer, name);
    }
    if (cap >= 0) allowed &= tiers[cap].features;
    while (!is_within(best, allowed) || (tiers[best].experimental && best != cap)) best--;
    if ((tiers[best].features & FR_HAS_AMX) && !permit_amx())
        return fr_fail(ctx, "%s is amx, which the operating system does not permit this process", what);
    atomic_store(&current, best);
    return FR_OK;
}

fr_status fr_cap_tier(fr_context *ctx, const char *name) { return apply_cap(ctx, "the CPU tier", name); }

static fr_status settle(fr_context *ctx) {
    const bool settled = atomic_load_explicit(&current, memory_order_relaxed) >= 0;
    return settled ? FR_OK : apply_cap(ctx, "FERRULE_CPU_TIER", getenv("FERRULE_CPU_TIER"));
}

fr_status fr_current_tier(fr_context *ctx, fr_tier *tier) {
    FR_TRY(settle(ctx));
    *tier = tiers[atomic_load_explicit(&current, memory_order_relaxed)].build;
    return FR_OK;
}

fr_status fr_current_tier_name(fr_context *ctx, const char **name) {
    FR_TRY(settle(ctx));
    *name = name_of(atomic_load(&current));
    return FR_OK;
}

/* Another thread may have changed the cap since the call chose its build. */
fr_processor processor_in_use(fr_context *ctx) {
    int i = atomic_load(&current);
    if (i < 0 || tiers[i].build != ctx->tier)
        for (i = 0; i < TIERS - 1 && tiers[i].build != ctx->tier; i++) continue;
    fr_processor processor = *whole_processor();
    processor.features = tiers[i].features;
    return processor;
}
