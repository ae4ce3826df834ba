/* Packs weights in the named formats. */
#include "ferrule.h"

#include "format.h"
#include "rotation.h"

#include <string.h>

enum { LARGEST_TYPICAL = 1024 /* past which the gains would lose their digits */ };

FR_INLINE fr_vi nearest_within(fr_vf v, float least, float most) {
    return fr_vround(fr_vmin(fr_vmax(v, fr_vsplat(least)), fr_vsplat(most)));
}

static fr_vf largest_size(const fr_vf *values, int64_t inputs) {
    fr_vf largest = fr_vsplat(0x1p-100f);
    for (int64_t k = 0; k < inputs; k++) largest = fr_vmax(largest, fr_vabs(values[k]));
    return largest;
}

FR_INLINE fr_vi poisoned(fr_vf scale, fr_vf poison) {
    return (fr_vi)fr_vselect(poison == 0, scale, (fr_vf)fr_vsplat_int(0x7FC00000));
}

static void store_nibbles(const fr_vi levels[GROUP], char *to) {
    for (int word = 0; word < GROUP / 8; word++) {
        fr_vu bytes = {0};
        for (int i = 0; i < 8; i++) bytes |= (fr_vu)levels[8 * word + i] << (i % 4 * 8 + (i & 4));
        fr_vstore_int(to + word * QUAD_BYTES, (fr_vi)bytes);
    }
}

void quantize_int8(const fr_vf *values, int64_t inputs, fr_vf poison, feedback *f, char *span) {
    const fr_vf scale = largest_size(values, inputs) / INT8_MAX, inverse = 1 / scale;
    fr_vstore_int(span, poisoned(scale, poison));
    for (int64_t first = 0; first < inputs; first += GROUP) {
        fr_vf own[GROUP];
        steer_group(f, values + first, own);
        for (int quad = 0; quad < QUADS; quad++) {
            fr_vu bytes = {0};
            EACH (j, 4) {
                const fr_vi level = nearest_within(own[4 * quad + j] * inverse, -INT8_MAX, INT8_MAX);
                bytes |= (fr_vu)(level + LEVEL_BIAS) << 8 * j;
                own[4 * quad + j] = fr_vfrom_int(level) * scale;
            }
            fr_vstore_int(span + (1 + first / 4 + quad) * QUAD_BYTES, (fr_vi)bytes);
        }
        note_group(f, values + first, own);
    }
}

/* A negative multiplier turns the levels' longer side to the positive values. */
static fr_vi best_multiplier(const fr_vf units[GROUP]) {
    fr_vi best = fr_vsplat_int(1);
    fr_vf least = fr_vsplat(__builtin_inff());
    for (int multiplier = -MULTIPLIER_BIAS; multiplier <= MULTIPLIER_BIAS + 1; multiplier++) {
        if (multiplier == 0) continue;
        fr_vf error = {0};
        EACH (k, GROUP) {
            const fr_vf level = units[k] * (1 / (float)multiplier),
                        miss = level - fr_vfrom_int(nearest_within(level, -NIBBLE_BIAS, NIBBLE_BIAS - 1));
            error += miss * miss;
        }
        error *= (float)(multiplier * multiplier);
        best = (fr_vi)fr_vselect(error < least, (fr_vf)fr_vsplat_int(multiplier), (fr_vf)best);
        least = fr_vmin(error, least);
    }
    return best;
}

void quantize_int4(const fr_vf *values, int64_t inputs, fr_vf poison, feedback *f, char *span) {
    const fr_vf scale = (fr_vf)((fr_vi)(largest_size(values, inputs) / LEVEL_BIAS) & INT4_SCALE_MASK),
                inverse = 1 / scale;
    fr_vi header[2] = {{0}, poisoned(scale, poison)};
    for (int64_t g = 0; g < inputs / GROUP; g++) {
        fr_vf units[GROUP];
        steer_group(f, values + g * GROUP, units);
        for (int k = 0; k < GROUP; k++) units[k] *= inverse;
        const fr_vi multiplier = best_multiplier(units);
        const fr_vf step = 1 / fr_vfrom_int(multiplier);
        fr_vi levels[GROUP];
        for (int k = 0; k < GROUP; k++) {
            levels[k] = nearest_within(units[k] * step, -NIBBLE_BIAS, NIBBLE_BIAS - 1) + NIBBLE_BIAS;
            units[k] = fr_vfrom_int((levels[k] - NIBBLE_BIAS) * multiplier) * scale;
        }
        note_group(f, values + g * GROUP, units);
        store_nibbles(levels, span + 2 * QUAD_BYTES + g * NIBBLE_GROUP_BYTES);
        header[multiplier_offset(g) / QUAD_BYTES] |= (multiplier + MULTIPLIER_BIAS) << multiplier_shift(g);
    }
    fr_vstore_int(span, header[0]);
    fr_vstore_int(span + QUAD_BYTES, header[1]);
}

void quantize_affine(const fr_vf *values, int64_t inputs, fr_vf poison, feedback *f, char *span) {
    (void)f;
    fr_vf low = values[0], high = values[0];
    for (int64_t k = 1; k < inputs; k++) low = fr_vmin(low, values[k]), high = fr_vmax(high, values[k]);
    const fr_vf scale = fr_vmax(high / 15 - low / 15, fr_vsplat(0x1p-100f));
    fr_vstore_int(span, poisoned(scale, poison));
    fr_vstore_int(span + QUAD_BYTES, (fr_vi)(low + 0.0f));
    for (int64_t g = 0; g < inputs / GROUP; g++) {
        fr_vi levels[GROUP];
        for (int k = 0; k < GROUP; k++)
            levels[k] = nearest_within((values[g * GROUP + k] - low) / scale, 0, 15);
        store_nibbles(levels, span + 2 * QUAD_BYTES + g * NIBBLE_GROUP_BYTES);
    }
}

typedef struct job {
    const void *arguments;
    const weight_format *f;
    feedback feedback;
} job;

/* Inputs first.. of an output, as the format holds them, and zeros past the edges of the weight. */
static void load_span(const job *j, int64_t output, int64_t first, int64_t count, float *to) {
    const ferrule_quantize_weight_args *a = j->arguments;
    for (int64_t k = 0; k < count; k += FR_LANES) {
        fr_vf v = {0};
        if (output < a->N)
            v = load_within(fr_at(&a->weight, output * a->weight.strides[0]), first + k, a->T, a->K);
        if (fr_present(&a->input_scales))
            v /= fr_vkeep(load_within(a->input_scales.data, first + k, FR_FLOAT32, a->K),
                          fr_max(a->K - first - k, 0), 1);
        fr_vstore(to + k, v);
    }
    if (j->f->rotated) rotate_in_place(to, count);
}

static void quantize_panels(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const job *j = data;
    const ferrule_quantize_weight_args *a = j->arguments;
    const kernels *k = &j->f->kernels;
    for (int64_t output = begin * PANEL; output < end * PANEL; output += FR_LANES) {
        fr_vf misses[MOST_TYPICAL_ROWS];
        feedback own = j->feedback;
        own.misses = memset(misses, 0, (size_t)own.rows * sizeof *misses);
        for (int64_t first = 0; first < a->K; first += k->span_inputs) {
            const int64_t count = fr_min(fr_round_up(a->K - first, j->f->padding), k->span_inputs);
            float rows[FR_LANES][ROTATED_SPAN];
            fr_vf values[ROTATED_SPAN], poison = {0};
            for (int lane = 0; lane < FR_LANES; lane++) load_span(j, output + lane, first, count, rows[lane]);
            for (int64_t i = 0; i < count; i += FR_LANES) {
                EACH (lane, FR_LANES) values[i + lane] = fr_vload(rows[lane] + i);
                fr_vtranspose(values + i);
            }
            for (int64_t i = 0; i < count; i++) poison += values[i] * 0.0f;
            for (int64_t i = 0; i < count; i++) values[i] = (fr_vf)((fr_vi)values[i] & (poison == 0));
            j->f->quantize(values, count, poison, &own,
                           panel_of(&a->out, output / PANEL) + first / k->span_inputs * k->span_bytes +
                               4 * (output % PANEL));
        }
    }
}

/* The typical rows as the format's inputs are: scaled and rotated. */
static fr_status start_feedback(fr_context *ctx, const ferrule_quantize_with_feedback_args *a, feedback *f) {
    const int64_t padded = fr_round_up(a->K, ROTATION);
    const float *typical = a->typical.data, *scales = a->input_scales.data;
    float *inputs = fr_scratch(ctx, padded, 2 * a->R * (int64_t)sizeof(float));
    if (!inputs) return FR_ERROR;
    for (int64_t row = 0; row < a->R; row++)
        for (int64_t first = 0; first < padded; first += ROTATION) {
            float own[ROTATION] = {0};
            for (int64_t k = first; k < fr_min(first + ROTATION, a->K); k++) {
                own[k - first] = typical[row * a->K + k] * (scales ? scales[k] : 1);
                if (!(__builtin_fabsf(own[k - first]) <= LARGEST_TYPICAL))
                    return fr_fail(ctx,
                                   "typical, once scaled, must be at most %d in size, got %g at [%lld, %lld]",
                                   LARGEST_TYPICAL, own[k - first], (long long)row, (long long)k);
            }
            rotate_in_place(own, ROTATION);
            for (int64_t k = 0; k < ROTATION; k += GROUP)
                memcpy(inputs + (first + k) * a->R + row * GROUP, own + k, GROUP * sizeof *own);
        }
    *f = (feedback){a->R, inputs, inputs + padded * a->R, NULL};
    return find_gains(ctx, inputs, a->R, padded / GROUP, inputs + padded * a->R);
}

static fr_status quantize(fr_context *ctx, const ferrule_quantize_weight_args *a,
                          const ferrule_quantize_with_feedback_args *more) {
    job j = {a, find_format(ctx, a->format_text, FR_UINT8), {0}};
    if (!j.f) return FR_ERROR;
    FR_TRY(check_packed(ctx, "the result", &a->out, j.f, a->K));
    const float *scales = a->input_scales.data;
    for (int64_t k = 0; fr_present(&a->input_scales) && k < a->K; k++)
        if (!(scales[k] > 0 && scales[k] < __builtin_inff()))
            return fr_fail(ctx, "input_scales must be positive and finite, got %g at %lld", scales[k],
                           (long long)k);
    if (a->K > 0 && more && more->R > 0) FR_TRY(start_feedback(ctx, more, &j.feedback));
    if (a->K > 0) fr_parallel_for(ctx, a->out.sizes[0], 1024 / a->K, quantize_panels, &j);
    return FR_OK;
}

fr_status quantize_weight_cpu(fr_context *ctx, const ferrule_quantize_weight_args *a) {
    return quantize(ctx, a, NULL);
}

fr_status quantize_with_feedback_cpu(fr_context *ctx, const ferrule_quantize_with_feedback_args *a) {
    return quantize(ctx,
                    &(ferrule_quantize_weight_args){.weight = a->weight,
                                                    .format_text = a->format_text,
                                                    .input_scales = a->input_scales,
                                                    .out = a->out,
                                                    .T = a->T,
                                                    .N = a->N,
                                                    .K = a->K},
                    a);
}
