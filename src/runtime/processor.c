/* Finds what the processor has. This file must be compiled for the architecture's baseline. */
#define _GNU_SOURCE
#include "context.h"

#include <pthread.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

static fr_processor found;

static uint32_t feature_if(bool present, uint32_t feature) { return present ? feature : 0; }

#if defined(__x86_64__)
typedef struct leaf {
    unsigned a, b, c, d;
} leaf;

static leaf cpuid(unsigned number, unsigned part) {
    leaf l = {0};
    (void)__get_cpuid_count(number, part, &l.a, &l.b, &l.c, &l.d);
    return l;
}

/* The built-in also asks whether the operating system saves the registers. */
static void find_features(void) {
    const leaf basic = cpuid(1, 0), extended = cpuid(7, 0), later = extended.a ? cpuid(7, 1) : (leaf){0};
    const unsigned amx = 1u << 22 | 1u << 24 | 1u << 25; /* BF16, TILE, INT8 */
    found.features =
        feature_if(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (basic.c & bit_F16C),
                   FR_HAS_AVX2) |
        feature_if(__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                       __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"),
                   FR_HAS_AVX512) |
        feature_if(__builtin_cpu_supports("avx512vnni"), FR_HAS_AVX512_VNNI) |
        feature_if(later.a & 1u << 4, FR_HAS_AVX_VNNI) | feature_if(later.a & 1u << 5, FR_HAS_AVX512_BF16) |
        feature_if((extended.d & amx) == amx, FR_HAS_AMX);
    const unsigned maker = cpuid(0, 0).b;
    found.vendor = maker == signature_INTEL_ebx ? FR_VENDOR_INTEL
                   : maker == signature_AMD_ebx ? FR_VENDOR_AMD
                                                : FR_VENDOR_OTHER;
    found.family = (int32_t)((basic.a >> 8 & 15) + (basic.a >> 20 & 255));
    found.model = (int32_t)((basic.a >> 4 & 15) | (basic.a >> 12 & 240));
}

/* It makes every signal frame of the process larger, so it is asked for only when the tier is. */
bool permit_amx(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}
#else
static void find_features(void) {
#if defined(__aarch64__) && defined(__linux__)
    const unsigned long has = getauxval(AT_HWCAP), i8mm = 1ul << 13,
                        dotprod = HWCAP_ASIMDDP | HWCAP_ASIMDRDM | HWCAP_ATOMICS | HWCAP_CRC32;
    found.features = feature_if(has & HWCAP_ASIMD, FR_HAS_NEON) |
                     feature_if((has & dotprod) == dotprod, FR_HAS_DOTPROD) |
                     feature_if(getauxval(AT_HWCAP2) & i8mm, FR_HAS_I8MM);
#else
    found.features = feature_if(false, 0);
#endif
}

bool permit_amx(void) { return false; }
#endif

static void find_processor(void) {
    find_features();
#ifdef _SC_LEVEL1_DCACHE_SIZE
    const int levels[] = {_SC_LEVEL1_DCACHE_SIZE, _SC_LEVEL2_CACHE_SIZE, _SC_LEVEL3_CACHE_SIZE};
    for (int i = 0; i < 3; i++) found.cache_bytes[i] = fr_max(sysconf(levels[i]), 0);
#endif
}

const fr_processor *whole_processor(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_processor);
    return &found;
}
