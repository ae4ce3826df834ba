/* Vectors of doubles. Include <ferrule/vec.h> instead. */
#ifndef FERRULE_VEC_DOUBLES_H
#define FERRULE_VEC_DOUBLES_H

FR_INLINE fr_vd fr_vsplat_double(double value) { return value - (fr_vd){0}; }

FR_INLINE fr_vd fr_vload_double(const double *p) {
    fr_vd v;
    __builtin_memcpy(&v, p, sizeof v);
    return v;
}

FR_INLINE void fr_vstore_double(double *p, fr_vd v) { __builtin_memcpy(p, &v, sizeof v); }

/* The same for up to `count` elements, which may be more than FR_DOUBLE_LANES. Other lanes load as zero. */
FR_INLINE fr_vd fr_vload_some_double(const double *p, int64_t count) {
    if (__builtin_expect(count >= FR_DOUBLE_LANES, 1)) return fr_vload_double(p);
    return (fr_vd)fr_vload_bytes(p, count * 8);
}

FR_INLINE void fr_vstore_some_double(double *p, int64_t count, fr_vd v) {
    if (__builtin_expect(count >= FR_DOUBLE_LANES, 1))
        fr_vstore_double(p, v);
    else
        fr_vstore_bytes(p, (fr_vi)v, count * 8);
}

/* `a` in the first `count` lanes, and `rest` in the others. */
FR_INLINE fr_vd fr_vkeep_double(fr_vd a, int64_t count, double rest) {
    return (fr_vd)fr_vselect(fr_viota() < (int32_t)(2 * fr_min(count, FR_DOUBLE_LANES)), (fr_vf)a,
                             (fr_vf)fr_vsplat_double(rest));
}

/* A double for each float. It is two registers wide, so functions take its address, and never compare it. */
typedef double fr_vd_pair __attribute__((vector_size(8 * FR_LANES)));
#define FR_WIDEN(x) __builtin_convertvector(x, fr_vd_pair)
#define FR_NARROW(x) __builtin_convertvector(x, fr_vf)

/* The first and the second half of a's lanes, as doubles. */
#ifndef FR_OWN_WIDEN
FR_INLINE void fr_vwiden(fr_vf a, fr_vd *low, fr_vd *high) {
    const fr_vd_pair both = FR_WIDEN(a);
    __builtin_memcpy(low, &both, sizeof *low);
    __builtin_memcpy(high, (const char *)&both + sizeof *low, sizeof *high);
}
#endif

FR_INLINE fr_vf fr_vnarrow(fr_vd low, fr_vd high) {
    const fr_vd halves[2] = {low, high};
    fr_vd_pair both;
    __builtin_memcpy(&both, halves, sizeof both);
    return FR_NARROW(both);
}

FR_INLINE double fr_vsum_double(fr_vd a) {
    FR_UNROLL
    for (int step = 1; step < FR_LANES_LOG2; step++) a += (fr_vd)fr_vswap((fr_vf)a, FR_LANES >> step);
    return a[0];
}

#endif
