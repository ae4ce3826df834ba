/* Runs of a row's elements as int64, whatever their dtype and strides. */
#ifndef FERRULE_INTEGERS_RUNS_H
#define FERRULE_INTEGERS_RUNS_H

#include <ferrule/kernel.h>

enum { RUN = 256, ELEMENTS_PER_THREAD = 1 << 15 };

/* A tensor of rank 0 is one row of one element. */
static inline int64_t width_of(const fr_tensor *t) { return t->rank ? t->sizes[t->rank - 1] : 1; }

static inline int64_t rows_in(const fr_tensor *t) {
    return fr_product((fr_ints){t->sizes, fr_max(t->rank - 1, 0)});
}

#define EACH_IN_RUN(statement)                                                                               \
    for (int64_t i = 0; i < count; i++) (statement);                                                         \
    break

static inline void load_run(const fr_tensor *t, int64_t row, int64_t first, int64_t count, int64_t *to) {
    const int64_t step = t->rank ? t->strides[t->rank - 1] : 0;
    const void *from = fr_at(t, fr_offset(t, t->rank - 1, row) + first * step);
    switch (t->dtype) {
    case FR_BOOL: EACH_IN_RUN(to[i] = ((const uint8_t *)from)[i * step] != 0);
    case FR_UINT8: EACH_IN_RUN(to[i] = ((const uint8_t *)from)[i * step]);
    case FR_INT8: EACH_IN_RUN(to[i] = (int64_t)((const int8_t *)from)[i * step]);
    case FR_INT16: EACH_IN_RUN(to[i] = ((const int16_t *)from)[i * step]);
    case FR_INT32: EACH_IN_RUN(to[i] = ((const int32_t *)from)[i * step]);
    default: EACH_IN_RUN(to[i] = ((const int64_t *)from)[i * step]);
    }
}

/* Into a contiguous tensor, from its element `first`. */
static inline void store_run(const fr_tensor *t, int64_t first, int64_t count, const int64_t *from) {
    void *to = fr_at(t, first);
    switch (t->dtype) {
    case FR_BOOL: EACH_IN_RUN(((uint8_t *)to)[i] = from[i] != 0);
    case FR_UINT8:
    case FR_INT8: EACH_IN_RUN(((uint8_t *)to)[i] = (uint8_t)from[i]);
    case FR_INT16: EACH_IN_RUN(((uint16_t *)to)[i] = (uint16_t)from[i]);
    case FR_INT32: EACH_IN_RUN(((uint32_t *)to)[i] = (uint32_t)from[i]);
    default: EACH_IN_RUN(((int64_t *)to)[i] = from[i]);
    }
}

static inline fr_status for_each_row(fr_context *ctx, const void *args, const fr_tensor *t, fr_job job) {
    return fr_parallel(ctx, args, rows_in(t), ELEMENTS_PER_THREAD / (width_of(t) + 1), 0, job);
}

#endif
