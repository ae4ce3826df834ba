/* How work is blocked and prefetched on each kind of processor. */
#ifndef FERRULE_COMMON_TUNING_H
#define FERRULE_COMMON_TUNING_H

#include <ferrule/kernel.h>
#include <ferrule/tier.h>
#include <stdbool.h>

typedef struct tuning {
    fr_vendor vendor;
    int first_family;
    uint32_t has; /* features that tell it from others of its family */

    /* Of each panel, in bytes. Short chunks keep all the streams flowing, and long ones load the sums less
     * often. */
    int64_t chunk_for_each_tile, longest_chunk;
    int64_t streamed_rows,
        ahead;         /* up to so many rows read floats in one chunk, fetched so many bytes ahead */
    bool fetches_once; /* weights that one row reads go past the caches, which keep the caller's data */
    bool uses_pairs;   /* AVX-512 BF16 is known to be faster than FMA */

    bool cache_in_order; /* attention reads a KV cache as one stream, and not as one for each lane */
    int64_t cache_ahead; /* the bytes by which it prefetches each */
} tuning;

static inline fr_processor processor_of(fr_context *ctx) {
#ifdef FR_STAND_INS
    extern uint32_t stand_in_features;
    (void)ctx;
    /* Two families, so that tests take both ways through a KV cache. */
    return (fr_processor){stand_in_features | FR_HAS_AVX512, FR_VENDOR_AMD,
                          .family = stand_in_features ? 0x1A : 0x19};
#else
    return fr_this_processor(ctx);
#endif
}

static inline const tuning *tuning_for(const fr_processor *processor) {
    /* The first that fits. */
    static const tuning kinds[] = {
        {FR_VENDOR_AMD, 0x1A, 0, 2 << 10, 24 << 10, 6, 1024, false, true, true, 8 << 10},        /* Zen 5 */
        {FR_VENDOR_AMD, 0x19, FR_HAS_AVX512, 2 << 10, 24 << 10, 6, 320, true, true, false, 128}, /* Zen 4 */
        {FR_VENDOR_AMD, 0, 0, 1 << 10, 24 << 10, 1, 384, true, false, false, 256},               /* Zen 3 */
        {FR_VENDOR_OTHER, 0, 0, 1 << 10, 24 << 10, 1, 384, false, false, false, 256},            /* Skylake */
    };
    const tuning *t = kinds;
    while (t->vendor != FR_VENDOR_OTHER &&
           (t->vendor != processor->vendor || t->first_family > processor->family ||
            t->has & ~processor->features))
        t++;
    return t;
}

#endif
