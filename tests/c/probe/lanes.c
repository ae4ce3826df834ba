#include "probe.h"

#include <ferrule/vec.h>

fr_status apply_cpu(fr_context *ctx, const probe_apply_args *a) {
    (void)ctx;
    for (int64_t i = 0; i < a->N; i += FR_LANES) {
        fr_vf v = fr_vload_some(a->x.data, i, a->T, a->N - i);
        if (a->function == PROBE_APPLY_FUNCTION_EXP) v = fr_vexp(v);
        if (a->function == PROBE_APPLY_FUNCTION_EXP_NEGATIVE) v = fr_vexp_negative(v);
        if (a->function == PROBE_APPLY_FUNCTION_TANH) v = fr_vtanh(v);
        if (a->function == PROBE_APPLY_FUNCTION_SQRT) v = fr_vsqrt(v);
        if (a->function == PROBE_APPLY_FUNCTION_LOG_NORMAL) v = fr_vlog_normal(v);
        if (a->function == PROBE_APPLY_FUNCTION_COS_TURNS) v = fr_vcos_turns(v);
        fr_vstore_some(a->out.data, i, a->dtype, a->N - i, v);
    }
    return FR_OK;
}

fr_status combine_cpu(fr_context *ctx, const probe_combine_args *a) {
    (void)ctx;
    for (int64_t i = 0; i < 64; i += FR_LANES) {
        fr_vf x = fr_vload(fr_at(&a->a, i)), y = fr_vload(fr_at(&a->b, i)), z = fr_vload(fr_at(&a->c, i));
        fr_vstore(fr_at(&a->fused, i), fr_vfma_exact(x, y, z));
        fr_vstore(fr_at(&a->blended, i), fr_vblend(x < y, x, z));
        fr_vstore(fr_at(&a->products, i), (fr_vf)fr_vmul_wide((fr_vwide)x, (fr_vwide)y));
    }
    for (int64_t i = 0; i < 32; i += FR_LANES) {
        fr_vf even, odd;
        fr_vunzip(fr_vload(fr_at(&a->a, 2 * i)), fr_vload(fr_at(&a->a, 2 * i + FR_LANES)), &even, &odd);
        fr_vstore(fr_at(&a->unzipped, i), even);
        fr_vstore(fr_at(&a->unzipped, 32 + i), odd);
    }
    return FR_OK;
}

fr_status zip_bfloat16_cpu(fr_context *ctx, const probe_zip_bfloat16_args *a) {
    (void)ctx;
    for (int64_t i = 0; i < 64; i += 2 * FR_LANES) {
        fr_vf low = fr_vload(fr_at(&a->x, i)), high = fr_vload(fr_at(&a->x, i + FR_LANES));
        fr_vstore_int(fr_at(&a->out, i), fr_vzip_bf16(fr_veven(low, high), fr_vodd(low, high)));
    }
    return FR_OK;
}

/* x is a square of vectors. The results are its transpose, then at 256 and 272 its row sums as floats and as
 * integers, then from 288 some facts about its first row and about the bytes. */
fr_status across_lanes_cpu(fr_context *ctx, const probe_across_lanes_args *a) {
    const float *x = a->x.data;
    const int8_t *bytes = a->bytes.data;
    float *results = a->results.data;
    fr_vf square[FR_LANES], rows[FR_LANES], first = fr_vload(x);
    fr_vi integers[FR_LANES], dot = {0};
    for (int64_t i = 0; i < FR_LANES; i++)
        integers[i] = fr_vround(square[i] = rows[i] = fr_vload(x + i * FR_LANES));
    fr_vtranspose(square);
    for (int64_t i = 0; i < FR_LANES; i++) fr_vstore(results + i * FR_LANES, square[i]);
    fr_vstore(results + 256, fr_vsum_each(rows));
    fr_vstore(results + 272, fr_vfrom_int(fr_vsum_each_int(integers)));
    results[288] = fr_vsum(first);
    results[289] = fr_vlargest(first);
    results[290] = fr_vsum(fr_vkeep(first, 3, 1));
    results[291] = (float)(fr_vany(first == x[FR_LANES - 1]) + 2 * fr_vany(first > 1e9f));
    for (int i = 0; i < 64; i += 2 * FR_LANES)
        dot = fr_vdot_pairs(dot, fr_vload_i8_pairs(bytes + i), fr_vload_i8_pairs(bytes + 64 + i));
    results[292] = results[293] = fr_vsum(fr_vfrom_int(dot));
#ifdef FR_BYTE_DOT
    dot = fr_vsplat_int(0);
    for (int i = 0; i < 64; i += 4 * FR_LANES) {
        fr_vi bias = fr_vsplat_int((int32_t)(FR_BYTE_DOT_BIAS * 0x01010101u)),
              second = fr_vload_int(bytes + 64 + i);
        dot = fr_vdot_bytes(dot, fr_vload_int(bytes + i) ^ bias, second) -
              fr_vdot_bytes(fr_vsplat_int(0), bias, second);
    }
    results[293] = fr_vsum(fr_vfrom_int(dot));
#endif
    fr_result(ctx, 0)->integer = FR_LANES;
    return FR_OK;
}
