/* Random numbers from a `Generator` argument, by Philox-4x32-10 (Salmon and others, 2011). Each depends only
 * on the generator and its index, so any thread can draw any of them. */
#ifndef FERRULE_RANDOM_H
#define FERRULE_RANDOM_H

#include <ferrule/tensor.h>

/* Numbers 4 * block to 4 * block + 3. */
FR_HOST_DEVICE static inline void fr_philox(fr_generator generator, uint64_t block, uint32_t words[4]) {
    uint32_t a = (uint32_t)generator.offset, b = (uint32_t)(generator.offset >> 32), c = (uint32_t)block,
             d = (uint32_t)(block >> 32), low = (uint32_t)generator.seed,
             high = (uint32_t)(generator.seed >> 32);
    for (int round = 0; round < 10; round++, low += 0x9E3779B9, high += 0xBB67AE85) {
        const uint64_t first = a * UINT64_C(0xD2511F53), second = c * UINT64_C(0xCD9E8D57);
        a = (uint32_t)(second >> 32) ^ b ^ low, b = (uint32_t)second;
        c = (uint32_t)(first >> 32) ^ d ^ high, d = (uint32_t)first;
    }
    words[0] = a, words[1] = b, words[2] = c, words[3] = d;
}

/* In [0, 1), from the top 24 bits. */
FR_HOST_DEVICE static inline float fr_uniform_from(uint32_t word) { return (float)(word >> 8) * 0x1p-24f; }

/* What ferrule.uniform has at `index`. A loop is quicker if it takes all four words of fr_philox. */
FR_HOST_DEVICE static inline float fr_uniform(fr_generator generator, int64_t index) {
    uint32_t words[4];
    fr_philox(generator, (uint64_t)index / 4, words);
    return fr_uniform_from(words[index & 3]);
}

#endif
