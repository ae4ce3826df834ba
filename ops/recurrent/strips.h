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

/* A state is read again only after all the weights, so it is written past the caches. Meanwhile the source of
 * a later strip is fetched, from `ahead` bytes further on. */
FR_INLINE void store_state(float *to, int64_t count, fr_vf v, intptr_t ahead) {
    __builtin_prefetch((const void *)((intptr_t)to + ahead), 0, 2); /* NOLINT(performance-no-int-to-ptr) */
    if (count >= FR_LANES && (uintptr_t)to % sizeof v == 0)
        fr_vstream(to, v);
    else if (count > 0)
        fr_vstore_some(to, 0, FR_FLOAT32, count, v);
}

/* For `store_state`. With no source, it leads to the first state, which is harmless. */
static inline intptr_t distance_to(const fr_tensor *sources, int64_t source, const fr_tensor *targets,
                                   int64_t target) {
    return (intptr_t)sources->data - (intptr_t)targets->data +
           (source < 0 ? 0 : source * sources->strides[0] * 4) - target * targets->strides[0] * 4;
}

/* How many strips are worth a thread, when each has this much work for each token. */
static inline int64_t grain_of(int64_t tokens, int64_t work) {
    return WORK_PER_THREAD / fr_max(fr_min(tokens, WORK_PER_THREAD) * work, 1);
}

#endif
