/* Functions that compute in float64, and so are within 0.51 units in the last place for every input. A model
 * may truncate a logarithm to choose a bucket, where one unit gives another. Include <ferrule/vec.h> instead.
 */
#ifndef FERRULE_VEC_PRECISE_H
#define FERRULE_VEC_PRECISE_H

#define FR_LN_2 0.6931471805599453
#define FR_ROUNDER 0x1.8p52

FR_INLINE fr_vf fr_vor_where(fr_vf usual, fr_vi mask, float value) {
    return fr_vblend(mask, fr_vsplat(value), usual);
}

/* ln(x + rest) for a positive, finite x. `rest` may be NULL, and is what rounding a normal x has lost. */
FR_INLINE void fr_vlog_wide(fr_vf x, const fr_vd_pair *rest, fr_vd_pair *result) {
    const fr_vi is_tiny = x < 0x1p-126f;
    const fr_vu bits = (fr_vu)fr_vblend(is_tiny, x * 0x1p24f, x);
    const fr_vi exponent = (fr_vi)(bits - 0x3F3504F3) >> 23;
    fr_vd_pair f = FR_WIDEN((fr_vf)(bits - ((fr_vu)exponent << 23)) - 1.0f);
    if (rest) f += *rest * FR_WIDEN((fr_vf)((fr_vu)((127 - exponent) & (exponent < 127)) << 23));
    const fr_vd_pair s = f / (f + 2.0), z = s * s, z2 = z * z;
    const fr_vd_pair series =
        (2.0 + z * (2.0 / 3)) +
        z2 * ((2.0 / 5 + z * (2.0 / 7)) + z2 * ((2.0 / 9 + z * (2.0 / 11)) + z2 * (2.0 / 13)));
    *result = FR_WIDEN(fr_vfrom_int(exponent - (is_tiny & 24))) * FR_LN_2 + s * series;
}

FR_INLINE fr_vf fr_vlog_at_limits(fr_vf x, fr_vf usual) {
    return fr_vblend(x < __builtin_inff(),
                     fr_vor_where(fr_vor_where(usual, x == 0, -__builtin_inff()), x < 0, __builtin_nanf("")),
                     x);
}

FR_INLINE fr_vf fr_vlog(fr_vf x) {
    fr_vd_pair result;
    fr_vlog_wide(x, NULL, &result);
    return fr_vlog_at_limits(x, FR_NARROW(result));
}

FR_INLINE fr_vf fr_vlog1p(fr_vf x) {
    const fr_vf sum = 1 + x;
    const fr_vd_pair rest = (1.0 - FR_WIDEN(sum)) + FR_WIDEN(x);
    fr_vd_pair result;
    fr_vlog_wide(sum, &rest, &result);
    return fr_vblend(x == 0, x, fr_vlog_at_limits(sum, FR_NARROW(result)));
}

/* e^x = scale * (1 + excess), for |x| < 700. */
FR_INLINE void fr_vexp_wide(const fr_vd_pair *x, fr_vd_pair *scale, fr_vd_pair *excess) {
    typedef uint64_t bits_of_pair __attribute__((vector_size(8 * FR_LANES)));
    const fr_vd_pair shifted = *x * (1 / FR_LN_2) + (FR_ROUNDER + 1023),
                     r = *x - (shifted - (FR_ROUNDER + 1023)) * FR_LN_2;
    const fr_vd_pair z = r * r, z2 = z * z;
    *scale = (fr_vd_pair)((bits_of_pair)shifted << 52);
    *excess = r + z * (((1.0 / 2 + r * (1.0 / 6)) + z * (1.0 / 24 + r * (1.0 / 120))) +
                       z2 * ((1.0 / 720 + r * (1.0 / 5040)) + z * (1.0 / 40320 + r * (1.0 / 362880))));
}

FR_INLINE fr_vf fr_vexpm1(fr_vf x) {
    const fr_vd_pair bounded = FR_WIDEN(fr_vmin(fr_vsplat(89), fr_vmax(fr_vsplat(-104), x)));
    fr_vd_pair scale, excess;
    fr_vexp_wide(&bounded, &scale, &excess);
    return fr_vblend((x == 0) | fr_visnan(x), x, FR_NARROW(scale * excess + (scale - 1.0)));
}

FR_INLINE fr_vf fr_vpow(fr_vf x, fr_vf y) {
    const fr_vf size = fr_vabs(x);
    fr_vd_pair exponent, scale, excess;
    fr_vlog_wide(size, NULL, &exponent);
    const fr_vf rough = y * fr_vlog_at_limits(size, FR_NARROW(exponent));
    exponent *= FR_WIDEN(y);
    fr_vexp_wide(&exponent, &scale, &excess);
    fr_vf result = fr_vor_where(fr_vor_where(FR_NARROW(scale * excess + scale), rough > 89, __builtin_inff()),
                                rough < -104, 0);
    result = fr_vor_where(fr_vor_where(result, fr_visnan(rough), __builtin_nanf("")),
                          (size == 1) & ~fr_visnan(y), 1);
    const fr_vi is_whole = fr_vfloor(y) == y, is_odd = is_whole & (fr_vfloor(y * 0.5f) * 2 != y);
    result = fr_vor_where(fr_vflip_sign(result, is_odd & (fr_vi)x),
                          (x < 0) & (x > -__builtin_inff()) & ~is_whole, __builtin_nanf(""));
    return fr_vor_where(result, (y == 0) | (x == 1), 1);
}

/* sin(x + quarters * pi / 2). Three parts of pi / 2 reduce an angle up to 2^28, and libm takes the rest. */
FR_INLINE fr_vf fr_vsin_turned(fr_vf x, int quarters) {
    const fr_vi is_near = fr_vabs(x) < 0x1p28f;
    const fr_vd_pair angle = FR_WIDEN((fr_vf)((fr_vi)x & is_near)),
                     turns = (angle * 0.6366197723675814 + FR_ROUNDER) - FR_ROUNDER;
    const fr_vd_pair r =
        ((angle - turns * 0x1.921fb5p0) - turns * 0x1.110b46p-26) - turns * 0x1.1a62633145c07p-54;
    const fr_vd_pair z = r * r, z2 = z * z;
    const fr_vd_pair odd = r * ((1.0 - z * (1.0 / 6)) + z2 * ((1.0 / 120 - z * (1.0 / 5040)) +
                                                              z2 * (1.0 / 362880 - z * (1.0 / 39916800))));
    const fr_vd_pair even =
        (1.0 - z * 0.5) + z2 * ((1.0 / 24 - z * (1.0 / 720)) +
                                z2 * ((1.0 / 40320 - z * (1.0 / 3628800)) + z2 * (1.0 / 479001600)));
    const fr_vi quadrant = __builtin_convertvector(turns, fr_vi) + quarters;
    fr_vf result =
        fr_vflip_sign(fr_vblend((quadrant & 1) == 1, FR_NARROW(even), FR_NARROW(odd)), (quadrant & 2) == 2);
    if (!fr_vany(~is_near)) return result;
    for (int i = 0; i < FR_LANES; i++)
        if (!is_near[i])
            result[i] = (float)(quarters ? __builtin_cos((double)x[i]) : __builtin_sin((double)x[i]));
    return result;
}

FR_INLINE fr_vf fr_vsin(fr_vf x) { return fr_vsin_turned(x, 0); }
FR_INLINE fr_vf fr_vcos(fr_vf x) { return fr_vsin_turned(x, 1); }

#undef FR_LN_2
#undef FR_ROUNDER

#endif
