/* The elementary functions of formulas, over their whole domains.
 *
 * They compute in float64, and so are nearly always correctly rounded. A model may truncate a logarithm to
 * choose a bucket, where one unit in the last place gives another. */
#ifndef FERRULE_FORMULA_ELEMENTARY_H
#define FERRULE_FORMULA_ELEMENTARY_H

#include <ferrule/vec.h>
#include <math.h>

/* Two registers wide, so they are passed by address and never compared. */
typedef double wide __attribute__((vector_size(8 * FR_LANES)));
typedef uint64_t wide_bits __attribute__((vector_size(8 * FR_LANES)));

#define WIDEN(x) __builtin_convertvector(x, wide)
#define NARROW(x) __builtin_convertvector(x, fr_vf)

static const double LN_2 = 0.6931471805599453, ROUNDER = 0x1.8p52;

FR_INLINE fr_vi is_nan(fr_vf x) { return (fr_vi)fr_vabs(x) > (fr_vi)fr_vsplat(INFINITY); }
FR_INLINE fr_vf flip_sign(fr_vf x, fr_vi where) { return (fr_vf)((fr_vi)x ^ (where & INT32_MIN)); }
FR_INLINE fr_vf or_where(fr_vf usual, fr_vi mask, float value) {
    return fr_vblend(mask, fr_vsplat(value), usual);
}

FR_INLINE fr_vf round_down(fr_vf x) {
    const fr_vf size = fr_vabs(x), nearest = flip_sign((size + 0x1p23f) - 0x1p23f, (fr_vi)x);
    return fr_vblend(size < 0x1p23f, fr_vblend(nearest > x, nearest - 1, nearest), x);
}

/* ln(x + rest) for a positive, finite x. `rest` may be NULL, and is what rounding a normal x has lost. */
FR_INLINE void wide_log(fr_vf x, const wide *rest, wide *result) {
    const fr_vi is_tiny = x < 0x1p-126f;
    const fr_vu bits = (fr_vu)fr_vblend(is_tiny, x * 0x1p24f, x);
    const fr_vi exponent = (fr_vi)(bits - 0x3F3504F3) >> 23;
    wide f = WIDEN((fr_vf)(bits - ((fr_vu)exponent << 23)) - 1.0f);
    if (rest) f += *rest * WIDEN((fr_vf)((fr_vu)((127 - exponent) & (exponent < 127)) << 23));
    const wide s = f / (f + 2.0), z = s * s, z2 = z * z;
    const wide series = (2.0 + z * (2.0 / 3)) + z2 * ((2.0 / 5 + z * (2.0 / 7)) +
                                                      z2 * ((2.0 / 9 + z * (2.0 / 11)) + z2 * (2.0 / 13)));
    *result = WIDEN(fr_vfrom_int(exponent - (is_tiny & 24))) * LN_2 + s * series;
}

FR_INLINE fr_vf log_at_limits(fr_vf x, fr_vf usual) {
    return fr_vblend(x < INFINITY, or_where(or_where(usual, x == 0, -INFINITY), x < 0, NAN), x);
}

FR_INLINE fr_vf logarithm(fr_vf x) {
    wide result;
    wide_log(x, NULL, &result);
    return log_at_limits(x, NARROW(result));
}

FR_INLINE fr_vf log_of_one_plus(fr_vf x) {
    const fr_vf sum = 1 + x;
    const wide rest = (1.0 - WIDEN(sum)) + WIDEN(x);
    wide result;
    wide_log(sum, &rest, &result);
    return fr_vblend(x == 0, x, log_at_limits(sum, NARROW(result)));
}

/* e^x = scale * (1 + excess), for |x| < 700. */
FR_INLINE void wide_exp(const wide *x, wide *scale, wide *excess) {
    const wide shifted = *x * (1 / LN_2) + (ROUNDER + 1023), r = *x - (shifted - (ROUNDER + 1023)) * LN_2;
    const wide z = r * r, z2 = z * z;
    *scale = (wide)((wide_bits)shifted << 52);
    *excess = r + z * (((1.0 / 2 + r * (1.0 / 6)) + z * (1.0 / 24 + r * (1.0 / 120))) +
                       z2 * ((1.0 / 720 + r * (1.0 / 5040)) + z * (1.0 / 40320 + r * (1.0 / 362880))));
}

FR_INLINE fr_vf exp_minus_one(fr_vf x) {
    const wide bounded = WIDEN(fr_vmin(fr_vsplat(89), fr_vmax(fr_vsplat(-104), x)));
    wide scale, excess;
    wide_exp(&bounded, &scale, &excess);
    return fr_vblend((x == 0) | is_nan(x), x, NARROW(scale * excess + (scale - 1.0)));
}

FR_INLINE fr_vf power(fr_vf x, fr_vf y) {
    const fr_vf size = fr_vabs(x);
    wide exponent, scale, excess;
    wide_log(size, NULL, &exponent);
    const fr_vf rough = y * log_at_limits(size, NARROW(exponent));
    exponent *= WIDEN(y);
    wide_exp(&exponent, &scale, &excess);
    fr_vf result = or_where(or_where(NARROW(scale * excess + scale), rough > 89, INFINITY), rough < -104, 0);
    result = or_where(or_where(result, is_nan(rough), NAN), (size == 1) & ~is_nan(y), 1);
    const fr_vi is_whole = round_down(y) == y, is_odd = is_whole & (round_down(y * 0.5f) * 2 != y);
    result = or_where(flip_sign(result, is_odd & (fr_vi)x), (x < 0) & (x > -INFINITY) & ~is_whole, NAN);
    return or_where(result, (y == 0) | (x == 1), 1);
}

/* sin(x + quarters * pi / 2). Two parts of pi / 2 reduce an angle up to 2^28, and libm takes the rest. */
FR_INLINE fr_vf sine(fr_vf x, int quarters) {
    const fr_vi is_near = fr_vabs(x) < 0x1p28f;
    const wide angle = WIDEN((fr_vf)((fr_vi)x & is_near)),
               turns = (angle * 0.6366197723675814 + ROUNDER) - ROUNDER;
    const wide r = (angle - turns * 0x1.921fb5p0) - turns * 1.5893254773528196e-08, z = r * r, z2 = z * z;
    const wide odd = r * ((1.0 - z * (1.0 / 6)) +
                          z2 * ((1.0 / 120 - z * (1.0 / 5040)) + z2 * (1.0 / 362880 - z * (1.0 / 39916800))));
    const wide even =
        (1.0 - z * 0.5) + z2 * ((1.0 / 24 - z * (1.0 / 720)) +
                                z2 * ((1.0 / 40320 - z * (1.0 / 3628800)) + z2 * (1.0 / 479001600)));
    const fr_vi quadrant = __builtin_convertvector(turns, fr_vi) + quarters;
    fr_vf result = flip_sign(fr_vblend((quadrant & 1) == 1, NARROW(even), NARROW(odd)), (quadrant & 2) == 2);
    if (!fr_vany(~is_near)) return result;
    for (int i = 0; i < FR_LANES; i++)
        if (!is_near[i]) result[i] = quarters ? cosf(x[i]) : sinf(x[i]);
    return result;
}

#endif
