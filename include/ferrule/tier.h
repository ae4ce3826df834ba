/* CPU tiers: the instruction sets for which a library's `tiered_sources` are compiled. */
#ifndef FERRULE_TIER_H
#define FERRULE_TIER_H

#include <stdint.h>

/* The numbers are part of the ABI. Within an architecture, a tier includes those before it. */
typedef enum fr_tier {
    FR_TIER_PORTABLE = 0,
    FR_TIER_AVX2 = 1,
    FR_TIER_AVX512 = 2,
    FR_TIER_AVX512_VNNI = 3,
    FR_TIER_NEON = 4,
    FR_TIER_NEON_DOTPROD = 5,
    FR_TIER_END
} fr_tier;

/* A tier is a set of these. Those that no fr_tier implies have no build of their own: a kernel asks
 * fr_this_processor, and reaches their instructions through a target attribute or assembly. */
enum {
    FR_HAS_AVX2 = 1 << 0,   /* with FMA and F16C */
    FR_HAS_AVX512 = 1 << 1, /* F, BW, DQ and VL */
    FR_HAS_AVX512_VNNI = 1 << 2,
    FR_HAS_AVX_VNNI = 1 << 3,
    FR_HAS_AVX512_BF16 = 1 << 4,
    FR_HAS_AMX = 1 << 5, /* for int8 and bfloat16, with the operating system's permission */
    FR_HAS_NEON = 1 << 6,
    FR_HAS_DOTPROD = 1 << 7,
    FR_HAS_I8MM = 1 << 8
};

typedef enum fr_vendor { FR_VENDOR_OTHER = 0, FR_VENDOR_INTEL = 1, FR_VENDOR_AMD = 2 } fr_vendor;

typedef struct fr_processor {
    uint32_t features; /* of the tier in use */
    fr_vendor vendor;
    int32_t family, model;  /* as /proc/cpuinfo has them on x86 */
    int64_t cache_bytes[3]; /* for data, from level 1; 0 if unknown */
} fr_processor;

/* Constant, name and compiler flags. The runtime requires every feature that a tier's flags enable. */
#define FR_COMMON_TIERS(X, extra) X(FR_TIER_PORTABLE, portable, "", extra)
#define FR_AVX2_FLAGS "-mavx2 -mfma -mf16c"
#define FR_AVX512_FLAGS FR_AVX2_FLAGS " -mavx512f -mavx512bw -mavx512dq -mavx512vl"
#define FR_X86_TIERS(X, extra)                                                                               \
    X(FR_TIER_AVX2, avx2, FR_AVX2_FLAGS, extra)                                                              \
    X(FR_TIER_AVX512, avx512, FR_AVX512_FLAGS, extra)                                                        \
    X(FR_TIER_AVX512_VNNI, avx512_vnni, FR_AVX512_FLAGS " -mavx512vnni", extra)
#define FR_ARM_TIERS(X, extra)                                                                               \
    X(FR_TIER_NEON, neon, "", extra)                                                                         \
    X(FR_TIER_NEON_DOTPROD, neon_dotprod, "-march=armv8.2-a+dotprod", extra)

/* The tiers of the architecture being compiled for. See vec/portable.h for FR_PORTABLE_WIDE.
 * FR_NO_AVX512 is for test builds on a processor that lacks it. */
#if defined(FR_PORTABLE_WIDE)
#define FR_TIERS(X, extra) FR_COMMON_TIERS(X, extra)
#elif defined(__x86_64__) && defined(FR_NO_AVX512)
#define FR_TIERS(X, extra) FR_COMMON_TIERS(X, extra) X(FR_TIER_AVX2, avx2, FR_AVX2_FLAGS, extra)
#elif defined(__x86_64__)
#define FR_TIERS(X, extra) FR_COMMON_TIERS(X, extra) FR_X86_TIERS(X, extra)
#elif defined(__aarch64__)
#define FR_TIERS(X, extra) FR_COMMON_TIERS(X, extra) FR_ARM_TIERS(X, extra)
#else
#define FR_TIERS(X, extra) FR_COMMON_TIERS(X, extra)
#endif

/* A tiered source is compiled with -DFR_TIER=<name>, so each of its external names needs the tier as a
 * suffix. Kernels get it from the generated header; for a helper, `#define helper FR_TIERED(helper)`. */
#define FR_JOIN_TOKENS(name, tier) name##_##tier
#define FR_JOIN(name, tier) FR_JOIN_TOKENS(name, tier)
#ifdef FR_TIER
#define FR_TIERED(name) FR_JOIN(name, FR_TIER)
#else
#define FR_TIERED(name) name
#endif

#endif
