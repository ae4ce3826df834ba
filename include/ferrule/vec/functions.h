/* Functions that compute in float32. Each keeps a NaN, and is within 2 units in the last place unless it says
 * otherwise. Include <ferrule/vec.h> instead. */
#ifndef FERRULE_VEC_FUNCTIONS_H
#define FERRULE_VEC_FUNCTIONS_H

/* e^x = 2^n * e^r. Gives e^r, and n in the low bits of `shifted`. */
FR_INLINE fr_vf fr_vexp_reduced(fr_vf x, fr_vf *shifted) {
    const fr_vf magic = fr_vsplat(0x1.8p23f + 127);
    *shifted = fr_vfma(x, fr_vsplat(1.44269504f), magic);
    fr_vf n = *shifted - magic;
    fr_vf r = fr_vfma(n, fr_vsplat(2.12194440e-4f),
                      fr_vfma(n, fr_vsplat(-0.693359375f), x)); /* ln 2, in two parts */
    fr_vf p = fr_vfma(fr_vsplat(0.00138145592f), r, fr_vsplat(0.00836873613f));
    p = fr_vfma(p, r, fr_vsplat(0.041668389f));
    p = fr_vfma(p, r, fr_vsplat(0.166665211f));
    p = fr_vfma(p, r, fr_vsplat(0.49999994f));
    p = fr_vfma(p, r, fr_vsplat(1.0f));
    return fr_vfma(p, r, fr_vsplat(1.0f));
}

/* e^x for x <= 0, as a softmax needs it. Below -87.7 it is 0. */
FR_INLINE fr_vf fr_vexp_negative(fr_vf x) {
    fr_vf shifted, mantissa = fr_vexp_reduced(fr_vmax(fr_vsplat(-88.0f), x), &shifted);
    return mantissa * (fr_vf)((fr_vu)shifted << 23);
}

FR_INLINE fr_vf fr_vexp(fr_vf x) {
    fr_vf shifted,
        mantissa = fr_vexp_reduced(fr_vmin(fr_vsplat(89.0f), fr_vmax(fr_vsplat(-104.0f), x)), &shifted);
    /* In two halves, so that the largest results and the subnormal ones have a power of two to use. */
    fr_vu twice_biased = (fr_vu)shifted - (fr_vu)fr_vsplat(0x1.8p23f) + 127, half = twice_biased >> 1;
    return mantissa * (fr_vf)(half << 23) * (fr_vf)((twice_biased - half) << 23);
}

FR_INLINE fr_vf fr_vtanh(fr_vf x) {
    fr_vf size = fr_vabs(x), square = x * x, e = fr_vexp_negative(-2.0f * size);
    fr_vf p = fr_vfma(fr_vsplat(-0.00571704237f), square, fr_vsplat(0.0206505843f));
    p = fr_vfma(p, square, fr_vsplat(-0.0537434965f));
    p = fr_vfma(p, square, fr_vsplat(0.133314908f));
    p = fr_vfma(p, square, fr_vsplat(-0.333332837f));
    fr_vf magnitude = fr_vselect(size < 0.625f, fr_vfma(p * square, size, size), (1.0f - e) / (1.0f + e));
    return (fr_vf)((fr_vi)magnitude | ((fr_vi)x & INT32_MIN));
}

/* Within 1.5 units. */
FR_INLINE fr_vf fr_vrsqrt(fr_vf x) { return 1.0f / fr_vsqrt(x); }

/* Within 3 units. Far below zero e^-x would overflow, and e^x is the answer. */
FR_INLINE fr_vf fr_vsigmoid(fr_vf x) {
    const fr_vi is_far = x < -80.0f;
    const fr_vf e = fr_vexp(fr_vflip_sign(x, ~is_far));
    return fr_vblend(is_far, e, 1.0f / (1.0f + e));
}

/* The chance that a standard normal exceeds x >= 0. The polynomial is a minimax fit of the relative error,
 * which stays below 2e-7 * (1 + x * x / 4). Above 13.2 it is 0. */
FR_INLINE fr_vf fr_vnormal_tail(fr_vf x) {
    const fr_vf t = 1 / fr_vfma(x, fr_vsplat(0.26f), fr_vsplat(1));
    fr_vf p = fr_vfma(t, fr_vsplat(-0.074034755f), fr_vsplat(0.232750523f));
    p = fr_vfma(p, t, fr_vsplat(-0.111682921f));
    p = fr_vfma(p, t, fr_vsplat(0.170031828f));
    p = fr_vfma(p, t, fr_vsplat(0.0720401422f));
    p = fr_vfma(p, t, fr_vsplat(0.107390295f));
    p = fr_vfma(p, t, fr_vsplat(0.103504797f));
    return p * t * fr_vexp_negative(-0.5f * x * x);
}

/* Within 2.5 units. Near zero, one minus the tail would cancel, so a fit of erf(x) / x - 1 serves there. */
FR_INLINE fr_vf fr_verf(fr_vf x) {
    const fr_vf size = fr_vabs(x), square = x * x;
    fr_vf p = fr_vfma(fr_vsplat(7.91990169e-05f), square, fr_vsplat(-0.000803065428f));
    p = fr_vfma(p, square, fr_vsplat(0.0051907259f));
    p = fr_vfma(p, square, fr_vsplat(-0.0268551242f));
    p = fr_vfma(p, square, fr_vsplat(0.112836182f));
    p = fr_vfma(p, square, fr_vsplat(-0.376126289f));
    p = fr_vfma(p, square, fr_vsplat(0.128379166f));
    const fr_vf far = fr_vfma(fr_vnormal_tail(size * 1.41421356f), fr_vsplat(-2), fr_vsplat(1));
    return fr_vflip_sign(fr_vblend(size < 1.0f, fr_vfma(p, size, size), far), (fr_vi)x);
}

/* These two have a narrower domain, outside which the result is unspecified. */

/* ln x for a positive, finite, normal x, within 2 units in the last place. */
FR_INLINE fr_vf fr_vlog_normal(fr_vf x) {
    /* x = 2^n * (1 + f), with 1 + f between the roots of 1/2 and 2. Then ln(1 + f) = 2 atanh(s). */
    fr_vi exponent = (fr_vi)((fr_vu)x - 0x3F3504F3) >> 23;
    fr_vf n = fr_vfrom_int(exponent), f = (fr_vf)((fr_vu)x - ((fr_vu)exponent << 23)) - 1.0f;
    fr_vf s = f / (f + 2.0f), square = s * s;
    fr_vf p = fr_vfma(fr_vsplat(2.0f / 9), square, fr_vsplat(2.0f / 7));
    p = fr_vfma(p, square, fr_vsplat(2.0f / 5));
    p = fr_vfma(p, square, fr_vsplat(2.0f / 3));
    fr_vf small = fr_vfma(s, fr_vfma(p, square, -f), n * -2.12194440e-4f);
    return fr_vfma(n, fr_vsplat(0.693359375f), f + small);
}

/* cos(2 pi x) for |x| < 2^22, within 2.5e-7. */
FR_INLINE fr_vf fr_vcos_turns(fr_vf x) {
    /* The series of sin(2 pi t), for t within a quarter turn of zero. */
    fr_vf t = 0.25f - fr_vabs(x - ((x + 0x1.8p23f) - 0x1.8p23f)), square = t * t;
    fr_vf p = fr_vfma(fr_vsplat(3.81995258f), square, fr_vsplat(-15.0946426f));
    p = fr_vfma(p, square, fr_vsplat(42.0586939f));
    p = fr_vfma(p, square, fr_vsplat(-76.7058598f));
    p = fr_vfma(p, square, fr_vsplat(81.6052493f));
    p = fr_vfma(p, square, fr_vsplat(-41.3417022f));
    return fr_vfma(t, fr_vfma(p, square, fr_vsplat(2.28318531f)), 4.0f * t);
}

#endif
