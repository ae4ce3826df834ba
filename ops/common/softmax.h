#ifndef FERRULE_COMMON_SOFTMAX_H
#define FERRULE_COMMON_SOFTMAX_H

#include <ferrule/vec.h>
#include <float.h>

/* What to subtract from scores whose largest is `peak`: never -inf, which would turn scores of -inf into NaN.
 */
FR_INLINE fr_vf shift_for(fr_vf peak) { return fr_vmax(fr_vsplat(-FLT_MAX), peak); }

/* e^x for up to four vectors of x <= 0, in fewer steps than fr_vexp_negative. The relative error is about
 * 2e-7 + 5e-8 * |x|, which grows only for weights too small to count. It is 1 at 0, 0 below -87.7, and keeps
 * a NaN. The vectors go step by step, since each is one long chain and a core looks only so far ahead. */
FR_INLINE void softmax_weights(fr_vf x[], int count) {
    static const float terms[] = {0.00967151281f, 0.0555073374f, 0.240222421f, 0.693146978f, 1};
    const fr_vf magic = fr_vsplat(0x1.8p23f + 127), log2e = fr_vsplat(1.44269504f);
    fr_vf shifted[4], p[4];
    FR_UNROLL
    for (int i = 0; i < count; i++) {
        x[i] = fr_vmax(fr_vsplat(-88.0f), x[i]);
        shifted[i] = fr_vfma(x[i], log2e, magic);
    }
    FR_UNROLL
    for (int i = 0; i < count; i++)
        x[i] = fr_vfma(x[i], log2e, magic - shifted[i]), p[i] = fr_vsplat(0.00132647272f);
    FR_UNROLL
    for (int term = 0; term < 5; term++) {
        FR_UNROLL
        for (int i = 0; i < count; i++) p[i] = fr_vin_register(fr_vfma(p[i], x[i], fr_vsplat(terms[term])));
    }
    FR_UNROLL
    for (int i = 0; i < count; i++) x[i] = p[i] * (fr_vf)((fr_vu)shifted[i] << 23);
}

FR_INLINE fr_vf softmax_weight(fr_vf x) {
    softmax_weights(&x, 1);
    return x;
}

/* Turns `count` scores, `step` vectors apart, into weights. Returns their sum, which hidden scores at either
 * end do not change by a bit. */
FR_INLINE fr_vf weigh_scores(fr_vf *scores, int64_t count, int64_t step, fr_vf shift) {
    fr_vf even = {0}, odd = {0};
    for (; count >= 4; count -= 4, scores += 4 * step) {
        fr_vf four[4];
        FR_UNROLL
        for (int i = 0; i < 4; i++) four[i] = scores[i * step] - shift;
        softmax_weights(four, 4);
        FR_UNROLL
        for (int i = 0; i < 4; i++) scores[i * step] = four[i];
        even = even + four[0] + four[2];
        odd = odd + four[1] + four[3];
    }
    for (; count > 0; count--, scores += step) {
        const fr_vf next = odd;
        odd = even + (*scores = softmax_weight(*scores - shift));
        even = next;
    }
    return even + odd;
}

#endif
