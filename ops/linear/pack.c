/* Packs weights. Outputs lie across the lanes, and nothing is fused, so every tier gives the same bytes. */
#include "ferrule.h"

#include "../common/floats.h"
#include "layout.h"

#include <float.h>
#include <string.h>

enum { CANDIDATES = 8 };

/* Inputs first.. of FR_LANES outputs, and zeros past the edges of the weight. */
static void load_group(const ferrule_pack_weight_args *a, int64_t output, int64_t first,
                       fr_vf values[GROUP]) {
    for (int k = 0; k < GROUP; k += FR_LANES) {
        fr_vf square[FR_LANES] = {{0}};
        for (int64_t lane = 0; lane < fr_min(FR_LANES, a->N - output); lane++)
            square[lane] =
                load_within(fr_at(&a->weight, (output + lane) * a->weight.strides[0]), first + k, a->T, a->K);
        fr_vtranspose(square);
        memcpy(values + k, square, sizeof square);
    }
}

FR_INLINE fr_vi nearest_level(fr_vf v) {
    return fr_vround(fr_vmin(fr_vmax(v, fr_vsplat(INT8_MIN)), fr_vsplat(INT8_MAX)));
}

/* The sign sends the largest value to -128. Of the bfloat16 sizes from there up, one happens to fit best.
 * One that would round the largest value up past `limit` is left out. */
static fr_vf best_scale(const fr_vf values[GROUP], fr_vf largest, fr_vi sign, float limit) {
    const fr_vf first = (fr_vf)(((fr_vi)(fr_vmax(largest, fr_vsplat(0x1p-100f)) / 128) & -0x10000) | sign);
    fr_vf best = first, least = fr_vsplat(__builtin_inff());
    for (int candidate = 0; candidate < CANDIDATES; candidate++) {
        fr_vf scale = (fr_vf)((fr_vu)first + ((uint32_t)candidate << 16)), inverse = 1 / scale, error = {0};
        for (int k = 0; k < GROUP; k++) {
            fr_vf level = values[k] * inverse, miss = level - fr_vfrom_int(nearest_level(level));
            error += miss * miss;
        }
        fr_vf ratio = scale / first;
        error *= ratio * ratio;
        const fr_vf restored = fr_vfrom_int(nearest_level(-largest * fr_vabs(inverse))) * scale;
        const fr_vi better = (error < least) & (fr_vabs(restored) <= limit);
        best = fr_vselect(better, scale, best);
        least = fr_vselect(better, error, least);
    }
    return best;
}

static void quantize_group(fr_vf values[GROUP], float limit, char *levels, char *scales) {
    fr_vf low = {0}, high = {0}, poison = {0};
    for (int k = 0; k < GROUP; k++) poison += values[k] * 0.0f; /* NaN for a NaN or an infinity */
    const fr_vi finite = poison == 0;
    for (int k = 0; k < GROUP; k++) {
        values[k] = (fr_vf)((fr_vi)values[k] & finite);
        low = fr_vmin(low, values[k]);
        high = fr_vmax(high, values[k]);
    }
    fr_vf largest = fr_vmax(high, -low),
          scale = best_scale(values, largest, (high > -low) & INT32_MIN, limit);
    fr_vf inverse = 1 / scale;
    for (int quad = 0; quad < QUADS; quad++) {
        fr_vu bytes = {0};
        for (int j = 0; j < 4; j++)
            bytes |= (fr_vu)(nearest_level(values[QUADS * j + quad] * inverse) + LEVEL_BIAS) << 8 * j;
        fr_vstore_int(levels + quad * QUAD_BYTES, (fr_vi)bytes);
    }
    fr_vu bits = (fr_vu)(((fr_vi)scale & (largest > 0)) | (~finite & 0x7FC00000));
    fr_vstore_u16((uint16_t *)scales, (fr_vi)(bits >> 16));
}

static void pack_panels(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const ferrule_pack_weight_args *a = data;
    const int64_t groups = fr_ceil_div(a->K, GROUP);
    const float limit = a->T == FR_FLOAT16 ? 65504 : a->T == FR_BFLOAT16 ? 0x1.FEp127f : FLT_MAX;
    for (int64_t index = begin; index < end; index++) {
        char *panel = panel_of(&a->out, index);
        for (int64_t g = 0; g < groups; g++) {
            for (int64_t lane = 0; lane < PANEL; lane += FR_LANES) {
                fr_vf values[GROUP];
                load_group(a, index * PANEL + lane, g * GROUP, values);
                if (a->W == FR_INT8)
                    quantize_group(values, limit, panel + g * GROUP_BYTES + 4 * lane,
                                   panel + g * GROUP_BYTES + SCALES_OFFSET + 2 * lane);
                else
                    for (int64_t k = 0; k < fr_min(GROUP, a->K - g * GROUP); k++)
                        fr_vstore_as(panel, (g * GROUP + k) * PANEL + lane, a->W, values[k]);
            }
        }
        if (a->W == FR_INT8) memset(panel + groups * GROUP_BYTES, 0, (size_t)(groups * GROUP - a->K) * PANEL);
    }
}

fr_status pack_weight_cpu(fr_context *ctx, const ferrule_pack_weight_args *a) {
    if (a->K > 0) fr_parallel_for(ctx, a->out.sizes[0], 1024 / a->K, pack_panels, (void *)a);
    return FR_OK;
}
