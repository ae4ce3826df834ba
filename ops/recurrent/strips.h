/* A strip is some vectors of neighbouring channels, which one worker takes through every token. */
#ifndef FERRULE_RECURRENT_STRIPS_H
#define FERRULE_RECURRENT_STRIPS_H

#include "../common/floats.h"

#include <ferrule/kernel.h>

enum { VECTORS = FR_REGISTERS > 16 ? 4 : 2, STRIP = VECTORS * FR_LANES, WORK_PER_THREAD = 1 << 14 };

typedef fr_vf strip[VECTORS];

#define EACH_VECTOR                                                                                          \
    FR_UNROLL                                                                                                \
    for (int v = 0; v < VECTORS; v++)

static inline void *row_at(const fr_tensor *t, int64_t a, int64_t b, int64_t c) {
    return fr_at(t, a * t->strides[0] + b * t->strides[1] + c * t->strides[2]);
}

/* Of `count` elements, and zeros after them. */
FR_INLINE void load_strip(const void *row, fr_dtype dtype, int64_t count, strip to) {
    EACH_VECTOR to[v] = load_within(row, v * FR_LANES, dtype, count);
}

FR_INLINE void store_strip(const strip from, int64_t count, void *row, fr_dtype dtype) {
    EACH_VECTOR
    if (v * FR_LANES < count) fr_vstore_some(row, v * FR_LANES, dtype, count - v * FR_LANES, from[v]);
}

/* How many strips are worth a thread, when each has this much work for each token. */
static inline int64_t grain_of(int64_t tokens, int64_t work) {
    return WORK_PER_THREAD / fr_max(fr_min(tokens, WORK_PER_THREAD) * work, 1);
}

#endif
