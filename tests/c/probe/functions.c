#include "probe.h"

#include <ferrule/vec.h>

static fr_vf evaluate(enum probe_evaluate_function function, fr_vf x, fr_vf y) {
    switch (function) {
    case PROBE_EVALUATE_FUNCTION_ERF: return fr_verf(x);
    case PROBE_EVALUATE_FUNCTION_LOG: return fr_vlog(x);
    case PROBE_EVALUATE_FUNCTION_LOG1P: return fr_vlog1p(x);
    case PROBE_EVALUATE_FUNCTION_EXPM1: return fr_vexpm1(x);
    case PROBE_EVALUATE_FUNCTION_SIGMOID: return fr_vsigmoid(x);
    case PROBE_EVALUATE_FUNCTION_SIN: return fr_vsin(x);
    case PROBE_EVALUATE_FUNCTION_COS: return fr_vcos(x);
    case PROBE_EVALUATE_FUNCTION_RSQRT: return fr_vrsqrt(x);
    case PROBE_EVALUATE_FUNCTION_FLOOR: return fr_vfloor(x);
    case PROBE_EVALUATE_FUNCTION_CEIL: return fr_vceil(x);
    case PROBE_EVALUATE_FUNCTION_TRUNC: return fr_vtrunc(x);
    case PROBE_EVALUATE_FUNCTION_NEAREST: return fr_vnearest(x);
    default: return fr_vpow(x, y);
    }
}

fr_status evaluate_cpu(fr_context *ctx, const probe_evaluate_args *a) {
    (void)ctx;
    for (int64_t i = 0; i < a->N; i += FR_LANES) {
        const fr_vf x = fr_vload_some(a->x.data, i, FR_FLOAT32, a->N - i),
                    y = fr_vload_some(a->y.data, i, FR_FLOAT32, a->N - i);
        fr_vstore_some(a->out.data, i, FR_FLOAT32, a->N - i, evaluate(a->function, x, y));
    }
    return FR_OK;
}

/* The rows are table[index] where that is not negative; the same from the table's middle, with no mask; and
 * the running sums of the table, and of the indices. */
fr_status move_lanes_cpu(fr_context *ctx, const probe_move_lanes_args *a) {
    (void)ctx;
    const float *table = a->table.data;
    float *out = a->out.data, carry = 0;
    int32_t whole_carry = 0;
    for (int64_t i = 0; i < 32; i += FR_LANES) {
        const fr_vi index = fr_vload_int(fr_at(&a->index, i)),
                    whole = fr_vprefix_sum_int(index) + whole_carry;
        const fr_vf sums = fr_vprefix_sum(fr_vload(table + i)) + carry;
        fr_vstore(out + i, fr_vgather_where(table, index, index >= 0));
        fr_vstore(out + 32 + i, fr_vgather(table + 16, (index & 31) - 16));
        fr_vstore(out + 64 + i, sums);
        fr_vstore(out + 96 + i, fr_vfrom_int(whole));
        carry = sums[FR_LANES - 1], whole_carry = whole[FR_LANES - 1];
    }
    return FR_OK;
}

/* x's sum, sqrt(x) * x + 2, the floats as doubles, and their thirds by way of those. */
fr_status use_doubles_cpu(fr_context *ctx, const probe_use_doubles_args *a) {
    double total = 0;
    for (int64_t i = 0; i < a->N; i += FR_DOUBLE_LANES) {
        const fr_vd x = fr_vload_some_double(fr_at(&a->x, i), a->N - i);
        fr_vstore_some_double(fr_at(&a->y, i), a->N - i,
                              fr_vfma_double(fr_vsqrt_double(x), x, fr_vsplat_double(2)));
        total += fr_vsum_double(fr_vkeep_double(x, a->N - i, 1));
    }
    for (int64_t i = 0; i < 16; i += FR_LANES) {
        fr_vd low, high;
        fr_vwiden(fr_vload(fr_at(&a->floats, i)), &low, &high);
        fr_vstore_double(fr_at(&a->widened, i), low);
        fr_vstore_double(fr_at(&a->widened, i + FR_DOUBLE_LANES), high);
        fr_vstore(fr_at(&a->thirds, i), fr_vnarrow(low / 3, high / 3));
    }
    fr_result(ctx, 0)->real = total - (double)(fr_round_up(a->N, FR_DOUBLE_LANES) - a->N);
    return FR_OK;
}
