#ifndef FERRULE_ENGINE_MIX_H
#define FERRULE_ENGINE_MIX_H

#include <stdint.h>

/* Number `index` of the SplitMix64 sequence (Steele and others, 2014) that starts from `key`. */
static inline uint64_t mix(uint64_t key, int64_t index) {
    uint64_t z = key + ((uint64_t)index + 1) * UINT64_C(0x9E3779B97F4A7C15);
    z = (z ^ z >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    z = (z ^ z >> 27) * UINT64_C(0x94D049BB133111EB);
    return z ^ z >> 31;
}

#endif
