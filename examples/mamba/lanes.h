/* Vectors of the accumulator, so that one kernel serves float64 too. A `count` may exceed the lanes. */
#ifndef MAMBA_LANES_H
#define MAMBA_LANES_H

#include <ferrule/vec.h>

typedef fr_accumulator real; /* the contract's Acc */

#define IS_DOUBLE_FLOAT64 1
#if FR_JOIN(IS_DOUBLE, FR_ELEMENT)
#include <math.h>

typedef fr_vd vec;
enum { LANES = FR_DOUBLE_LANES };

#define splat fr_vsplat_double
#define multiply_add fr_vfma_double
#define keep(v, count) fr_vkeep_double(v, count, 0)
#define sum fr_vsum_double
#define load_reals fr_vload_some_double
#define store_reals fr_vstore_some_double

FR_INLINE vec load(const fr_tensor *t, int64_t at, int64_t count) { return load_reals(fr_at(t, at), count); }
FR_INLINE void store(const fr_tensor *t, int64_t at, int64_t count, vec v) {
    store_reals(fr_at(t, at), count, v);
}

FR_INLINE vec exponential(vec x) {
    for (int i = 0; i < LANES; i++) x[i] = exp(x[i]);
    return x;
}

FR_INLINE vec sigmoid(vec x) { return 1 / (1 + exponential(-x)); }

FR_INLINE void add_to(double *sums, int64_t count, vec v) {
    store_reals(sums, count, load_reals(sums, count) + v);
}
#else
typedef fr_vf vec;
enum { LANES = FR_LANES };

#define splat fr_vsplat
#define multiply_add fr_vfma
#define keep(v, count) fr_vkeep(v, count, 0)
#define sum fr_vsum
#define load_reals(p, count) fr_vload_some(p, 0, FR_FLOAT32, count)
#define store_reals(p, count, v) fr_vstore_some(p, 0, FR_FLOAT32, count, v)
#define load(t, at, count) fr_vload_some((t)->data, at, FR_DTYPE, count)
#define store(t, at, count, v) fr_vstore_some((t)->data, at, FR_DTYPE, count, v)
#define exponential fr_vexp
#define sigmoid fr_vsigmoid

FR_INLINE void add_to(double *sums, int64_t count, vec v) {
    fr_vd low, high;
    fr_vwiden(v, &low, &high);
    fr_vstore_some_double(sums, count, fr_vload_some_double(sums, count) + low);
    if (count <= FR_DOUBLE_LANES) return;
    sums += FR_DOUBLE_LANES, count -= FR_DOUBLE_LANES;
    fr_vstore_some_double(sums, count, fr_vload_some_double(sums, count) + high);
}
#endif

/* Zeros past `count`. Such a lane may hold a NaN, as zero times an infinity. */
FR_INLINE vec trim(vec v, int64_t count) { return count >= LANES ? v : keep(v, count); }

#endif
