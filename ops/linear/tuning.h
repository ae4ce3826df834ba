/* How a projection is blocked and prefetched on each kind of processor. */
#ifndef FERRULE_LINEAR_TUNING_H
#define FERRULE_LINEAR_TUNING_H

#include <ferrule/tier.h>
#include <stdbool.h>

/*DEV*/ __attribute__((weak, visibility("default"))) int64_t dev[16];
typedef struct tuning {
    fr_vendor vendor;
    int first_family;
    uint32_t has; /* features that tell it from others of its family */

    /* Of each panel, in bytes. Short chunks keep all the streams flowing, and long ones load the sums less often. */
    int64_t chunk_for_each_tile, longest_chunk;
    int64_t streamed_rows, ahead; /* up to so many rows read floats in one chunk, fetched so many bytes ahead */
    bool fetches_once;            /* weights that one row reads go past the caches, which keep the caller's data */
    bool uses_pairs;              /* AVX-512 BF16 is known to be faster than FMA */
} tuning;

static inline const tuning *tuning_for(const fr_processor *processor) {
    /* The first that fits. */
    static const tuning kinds[] = {
        /* Zen 5, as Zen 4 but that it loses a third of its bandwidth to software prefetch in a plain loop. */
        {FR_VENDOR_AMD, 0x1A, 0, 2 << 10, 24 << 10, 6, 0, false, true},
        {FR_VENDOR_AMD, 0x19, FR_HAS_AVX512, 2 << 10, 24 << 10, 6, 320, true, true}, /* Zen 4 */
        {FR_VENDOR_AMD, 0, 0, 1 << 10, 24 << 10, 1, 384, true, false},                 /* Zen 3 */
        {FR_VENDOR_OTHER, 0, 0, 1 << 10, 24 << 10, 1, 384, false, false},              /* Skylake */
    };
    /*DEV*/ if (dev[0]) { static tuning d; d = (tuning){0, 0, 0, dev[1], dev[2], dev[6], dev[3], dev[4], dev[7]}; return &d; }
    const tuning *t = kinds;
    while (t->vendor != FR_VENDOR_OTHER &&
           (t->vendor != processor->vendor || t->first_family > processor->family || t->has & ~processor->features))
        t++;
    return t;
}

#endif
