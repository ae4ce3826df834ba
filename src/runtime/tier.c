/* Finds the CPU's tiers. This file must be compiled for the architecture's baseline. */
#include "context.h"
#include "text.h"

#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

#define TIER_NAME(constant, name, flags, extra) [constant] = #name,
static const char *const names[FR_TIER_END] = {FR_COMMON_TIERS(TIER_NAME, ) FR_X86_TIERS(TIER_NAME, )
                                                   FR_ARM_TIERS(TIER_NAME, )};

static atomic_int current = -1;

const char *fr_tier_name(fr_tier tier) { return (unsigned)tier < FR_TIER_END ? names[tier] : NULL; }

#if defined(__x86_64__)
static bool has_f16c(void) {
    unsigned a, b, c, d;
    return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}
#endif

bool fr_tier_available(fr_tier tier) {
    switch (tier) {
    case FR_TIER_PORTABLE: return true;
#if defined(__x86_64__)
    /* The built-in also asks whether the operating system saves the registers. */
    case FR_TIER_AVX2: return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
    case FR_TIER_AVX512:
        return fr_tier_available(FR_TIER_AVX2) && __builtin_cpu_supports("avx512f") &&
               __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
               __builtin_cpu_supports("avx512vl");
    case FR_TIER_AVX512_VNNI:
        return fr_tier_available(FR_TIER_AVX512) && __builtin_cpu_supports("avx512vnni");
#elif defined(__aarch64__) && defined(__linux__)
    case FR_TIER_NEON: return (getauxval(AT_HWCAP) & HWCAP_ASIMD) != 0;
    case FR_TIER_NEON_DOTPROD: {
        unsigned long needed = HWCAP_ASIMDDP | HWCAP_ASIMDRDM | HWCAP_ATOMICS | HWCAP_CRC32;
        return (getauxval(AT_HWCAP) & needed) == needed;
    }
#endif
    default: return false;
    }
}

#define IS_TIER(constant, name, flags, tier) || (tier) == (constant)
static bool is_arm(int tier) { return false FR_ARM_TIERS(IS_TIER, tier); }

/* A cap from another architecture leaves only the portable tier. */
static fr_status apply_cap(fr_context *ctx, const char *what, const char *name) {
    bool capped = name && *name;
    int tier = FR_TIER_END - 1;
    while (capped && tier >= 0 && strcmp(names[tier], name) != 0) tier--;
    if (tier < 0) {
        char buffer[128];
        text choices = text_in(buffer, sizeof buffer);
        for (int i = 0; i < FR_TIER_END; i++) text_add(&choices, "%s%s", i ? ", " : "", names[i]);
        return fr_fail(ctx, "%s must be one of %s, got \"%s\"", what, buffer, name);
    }
    bool arm = is_arm(tier);
    while (tier > 0 && (!fr_tier_available((fr_tier)tier) || (capped && is_arm(tier) != arm))) tier--;
    atomic_store(&current, tier);
    return FR_OK;
}

fr_status fr_cap_tier(fr_context *ctx, const char *name) { return apply_cap(ctx, "the CPU tier", name); }

fr_status fr_current_tier(fr_context *ctx, fr_tier *tier) {
    if (atomic_load_explicit(&current, memory_order_relaxed) < 0)
        FR_TRY(apply_cap(ctx, "FERRULE_CPU_TIER", getenv("FERRULE_CPU_TIER")));
    *tier = (fr_tier)atomic_load_explicit(&current, memory_order_relaxed);
    return FR_OK;
}
