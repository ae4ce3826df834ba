/* How a projection is blocked and prefetched on each kind of processor. No result depends on it. */
#ifndef FERRULE_LINEAR_TUNING_H
#define FERRULE_LINEAR_TUNING_H

#include <ferrule/tier.h>
#include <stdbool.h>

typedef struct tuning {
    fr_vendor vendor;
    int first_family;
    /* Of each panel, in bytes. Short chunks keep all the streams flowing, and long ones load the sums less often. */
    int64_t chunk_for_each_tile, longest_chunk;
    int64_t ahead_of_one_row;
    bool fetches_once; /* weights that one row reads once go past the caches, which keep the caller's data */
} tuning;

static inline const tuning *tuning_for(const fr_processor *processor) {
    /* The first that fits. Zen 5 loses a third of its bandwidth to software prefetch in a plain loop. */
    static const tuning kinds[] = {
        {FR_VENDOR_AMD, 0x1A, 1 << 10, 24 << 10, 0, false},
        {FR_VENDOR_AMD, 0, 1 << 10, 24 << 10, 384, true}, /* measured on Zen 3 */
        {FR_VENDOR_OTHER, 0, 1 << 10, 24 << 10, 384, false}, /* measured on Skylake */
    };
    const tuning *t = kinds;
    while (t->vendor != FR_VENDOR_OTHER && (t->vendor != processor->vendor || t->first_family > processor->family)) t++;
    return t;
}

#endif
