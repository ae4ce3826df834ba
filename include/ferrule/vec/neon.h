/* AArch64 NEON, with or without the dot-product extension. Include <ferrule/vec.h> instead. */
#ifndef FERRULE_VEC_NEON_H
#define FERRULE_VEC_NEON_H

#include <arm_neon.h>

#define FR_LANES_LOG2 2
#define FR_REGISTERS 32
#define FR_FUSED 1
#define FR_REGISTER_CLASS "+w"

#include <ferrule/vec/types.h>

#include <ferrule/vec/bytes.h>

FR_INLINE fr_vf fr_vfma(fr_vf a, fr_vf b, fr_vf c) {
    return (fr_vf)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
FR_INLINE fr_vf fr_vmax(fr_vf a, fr_vf b) { return (fr_vf)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
FR_INLINE fr_vf fr_vmin(fr_vf a, fr_vf b) { return (fr_vf)vminq_f32((float32x4_t)a, (float32x4_t)b); }
FR_INLINE fr_vf fr_vsqrt(fr_vf a) { return (fr_vf)vsqrtq_f32((float32x4_t)a); }
FR_INLINE bool fr_vany(fr_vi mask) { return vmaxvq_u32((uint32x4_t)mask) != 0; }
FR_INLINE fr_vwide fr_vmul_wide(fr_vwide a, fr_vwide b) {
    return (fr_vwide)vmull_u32(vmovn_u64((uint64x2_t)a), vmovn_u64((uint64x2_t)b));
}

FR_INLINE fr_vd fr_vfma_double(fr_vd a, fr_vd b, fr_vd c) {
    return (fr_vd)vfmaq_f64((float64x2_t)c, (float64x2_t)a, (float64x2_t)b);
}
FR_INLINE fr_vd fr_vsqrt_double(fr_vd a) { return (fr_vd)vsqrtq_f64((float64x2_t)a); }

#define FR_OWN_ROUNDING
FR_INLINE fr_vf fr_vnearest(fr_vf a) { return (fr_vf)vrndnq_f32((float32x4_t)a); }
FR_INLINE fr_vf fr_vfloor(fr_vf a) { return (fr_vf)vrndmq_f32((float32x4_t)a); }
FR_INLINE fr_vf fr_vceil(fr_vf a) { return (fr_vf)vrndpq_f32((float32x4_t)a); }
FR_INLINE fr_vf fr_vtrunc(fr_vf a) { return (fr_vf)vrndq_f32((float32x4_t)a); }

/* Through memcpy, since these may be handed the bytes of a vector. */
FR_INLINE uint16x4_t fr_load_four_u16(const uint16_t *p) {
    uint16x4_t narrow;
    __builtin_memcpy(&narrow, p, sizeof narrow);
    return narrow;
}

FR_INLINE void fr_store_four_u16(uint16_t *p, uint16x4_t narrow) {
    __builtin_memcpy(p, &narrow, sizeof narrow);
}

FR_INLINE fr_vi fr_vload_u16(const uint16_t *p) { return (fr_vi)vmovl_u16(fr_load_four_u16(p)); }
FR_INLINE fr_vf fr_vload_f16(const uint16_t *p) {
    return (fr_vf)vcvt_f32_f16(vreinterpret_f16_u16(fr_load_four_u16(p)));
}
FR_INLINE void fr_vstore_u16(uint16_t *p, fr_vi v) { fr_store_four_u16(p, vmovn_u32((uint32x4_t)v)); }
FR_INLINE void fr_vstore_f16(uint16_t *p, fr_vf v) {
    fr_store_four_u16(p, vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)v)));
}
FR_INLINE fr_vi fr_vload_i8_pairs(const int8_t *p) { return (fr_vi)vmovl_s8(vld1_s8(p)); }

FR_INLINE fr_vi fr_vload_i8(const int8_t *p) {
    uint32_t four;
    __builtin_memcpy(&four, p, sizeof four);
    return (fr_vi)vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(four)))));
}

FR_INLINE void fr_vstore_i8(int8_t *p, fr_vi v) {
    int16x4_t words = vmovn_s32((int32x4_t)v);
    uint32_t four = vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(words, words))), 0);
    __builtin_memcpy(p, &four, sizeof four);
}

FR_INLINE fr_vi fr_vdot_pairs(fr_vi sum, fr_vi a, fr_vi b) {
    int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    return sum + (fr_vi)vpaddq_s32(low, vmull_high_s16((int16x8_t)a, (int16x8_t)b));
}

#ifdef __ARM_FEATURE_DOTPROD
#define FR_BYTE_DOT 1
#define FR_BYTE_DOT_BIAS 0
FR_INLINE fr_vi fr_vdot_bytes(fr_vi sum, fr_vi a, fr_vi b) {
    return (fr_vi)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b);
}
#endif

#endif
