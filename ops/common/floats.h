/* Rows of float32, bfloat16 or float16, whichever a call brings. */
#ifndef FERRULE_COMMON_FLOATS_H
#define FERRULE_COMMON_FLOATS_H

#include <ferrule/vec.h>

/* Calls function(dtype, ...) with the dtype as a constant, so that an inlined function is specialised. */
#define WITH_FLOAT(dtype, function, ...)                                                                     \
    ((dtype) == FR_FLOAT32    ? function(FR_FLOAT32, __VA_ARGS__)                                            \
     : (dtype) == FR_BFLOAT16 ? function(FR_BFLOAT16, __VA_ARGS__)                                           \
                              : function(FR_FLOAT16, __VA_ARGS__))

#define EACH(i, count)                                                                                       \
    FR_UNROLL                                                                                                \
    for (int i = 0; i < (count); i++) /* NOLINT(bugprone-macro-parentheses) */

enum { PAIR = 2 * FR_LANES };

/* A pair of vectors holds PAIR elements. For bfloat16 they are the even ones and then the odd ones, which
 * takes no shuffle to widen or to narrow. Whatever meets them must be in the same order. */
FR_INLINE void load_pair(const void *row, int64_t d, fr_dtype dtype, fr_vf pair[2]) {
    if (dtype == FR_BFLOAT16) {
        fr_vu bits = (fr_vu)fr_vload_int((const uint16_t *)row + d);
        pair[0] = (fr_vf)(bits << 16);
        pair[1] = (fr_vf)(bits & 0xFFFF0000);
    } else {
        pair[0] = fr_vload_as(row, d, dtype);
        pair[1] = fr_vload_as(row, d + FR_LANES, dtype);
    }
}

FR_INLINE void store_pair(void *row, int64_t d, fr_dtype dtype, const fr_vf pair[2]) {
    if (dtype == FR_BFLOAT16) {
        fr_vstore_int((uint16_t *)row + d, fr_vzip_bf16(pair[0], pair[1]));
    } else {
        fr_vstore_as(row, d, dtype, pair[0]);
        fr_vstore_as(row, d + FR_LANES, dtype, pair[1]);
    }
}

/* The same for fewer than PAIR elements. The rest load as zero. */
FR_INLINE void load_part_of_pair(const void *row, int64_t d, fr_dtype dtype, int64_t count, fr_vf pair[2]) {
    fr_vf whole[2] = {{0}};
    __builtin_memcpy(whole, (const char *)row + d * fr_vwidth(dtype), (size_t)(count * fr_vwidth(dtype)));
    load_pair(whole, 0, dtype, pair);
}

FR_INLINE void store_part_of_pair(void *row, int64_t d, fr_dtype dtype, int64_t count, const fr_vf pair[2]) {
    fr_vf whole[2];
    store_pair(whole, 0, dtype, pair);
    __builtin_memcpy((char *)row + d * fr_vwidth(dtype), whole, (size_t)(count * fr_vwidth(dtype)));
}

/* Stores two vectors of consecutive elements in the order of a pair of `dtype`. */
FR_INLINE void arrange_as_pair(fr_vf *to, fr_dtype dtype, fr_vf low, fr_vf high) {
    to[0] = dtype == FR_BFLOAT16 ? fr_veven(low, high) : low;
    to[1] = dtype == FR_BFLOAT16 ? fr_vodd(low, high) : high;
}

/* Elements d.. of a row of `width`, and zeros past its end. */
FR_INLINE fr_vf load_within(const void *row, int64_t d, fr_dtype dtype, int64_t width) {
    return d < width ? fr_vload_some(row, d, dtype, width - d) : fr_vsplat(0);
}

FR_INLINE void widen_row_of(fr_dtype dtype, const void *row, int64_t width, float *to) {
    int64_t d = 0;
    for (; d + FR_LANES <= width; d += FR_LANES) fr_vstore(to + d, fr_vload_as(row, d, dtype));
    if (d < width) fr_vstore(to + d, fr_vload_some(row, d, dtype, width - d));
}

/* To float32, with zeros up to a whole vector. */
static inline void widen_row(const void *row, fr_dtype dtype, int64_t width, float *to) {
    WITH_FLOAT(dtype, widen_row_of, row, width, to);
}

FR_INLINE void narrow_row_of(fr_dtype dtype, const float *from, int64_t width, float factor, void *row) {
    int64_t d = 0;
    for (; d + FR_LANES <= width; d += FR_LANES) fr_vstore_as(row, d, dtype, fr_vload(from + d) * factor);
    if (d < width)
        fr_vstore_some(row, d, dtype, width - d, fr_vload_some(from, d, FR_FLOAT32, width - d) * factor);
}

static inline void narrow_row(const float *from, int64_t width, float factor, void *row, fr_dtype dtype) {
    WITH_FLOAT(dtype, narrow_row_of, from, width, factor, row);
}

FR_INLINE void prefetch_bytes(const void *first, int64_t count) {
    for (int64_t line = 0; line < count; line += 64) __builtin_prefetch((const char *)first + line);
}

/* Into the second cache. Where memory is busy, a burst into the first leaves many lines behind. */
FR_INLINE void prefetch_for_later(const void *first, int64_t count) {
    for (int64_t line = 0; line < count; line += 64) __builtin_prefetch((const char *)first + line, 0, 2);
}

#endif
