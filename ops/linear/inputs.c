/* Turns inputs into the words that the tiles broadcast. */
#include "rotation.h"
#include "tiles.h"

#include <string.h>

enum { LARGEST_LEVEL = 127 * 256 }; /* so that a level is two signed bytes */

typedef struct rounding {
    float scale, inverse;
    int32_t keep; /* a mask, which is 0 if the scale is NaN */
} rounding;

/* `poison` is NaN where there was a NaN or an infinity. */
FR_INLINE rounding rounding_of(fr_vf sizes, fr_vf poison, float largest_level) {
    if (fr_vany(~(poison == 0))) return (rounding){__builtin_nanf(""), 0, 0};
    const float largest = fr_vlargest(sizes), range = largest > 0x1p-100f ? largest : 0x1p-100f;
    return (rounding){largest == 0 ? 0 : range / largest_level, largest_level / range, -1};
}

FR_INLINE rounding rounding_of_group(const float *inputs, float largest_level) {
    fr_vf sizes = {0}, poison = {0};
    FR_UNROLL
    for (int k = 0; k < GROUP; k += FR_LANES) {
        sizes = fr_vmax(sizes, fr_vabs(fr_vload(inputs + k)));
        poison += fr_vload(inputs + k) * 0.0f;
    }
    return rounding_of(sizes, poison, largest_level);
}

FR_INLINE fr_vi levels_of(rounding r, fr_vf v) { return fr_vround((fr_vf)((fr_vi)v & r.keep) * r.inverse); }

FR_INLINE void write_group(const float *inputs, int32_t *words) {
    const rounding r = rounding_of_group(inputs, LARGEST_LEVEL);
    int32_t levels[GROUP];
    for (int k = 0; k < GROUP; k += FR_LANES) fr_vstore_int(levels + k, levels_of(r, fr_vload(inputs + k)));
    memcpy(words + SCALE_WORD, &r.scale, sizeof r.scale);
    int32_t sum = 0;
    for (int k = 0; k < GROUP; k++) sum += levels[k];
#ifdef FR_BYTE_DOT
    words[BIAS_WORD] = -FR_BYTE_DOT_BIAS * sum;
    /* The high bytes of four inputs, and eight steps later their low bytes. */
    for (int quad = 0; quad < QUADS; quad++) {
        uint32_t high = 0, low = 0;
        FR_UNROLL
        for (int j = 0; j < 4; j++) {
            uint32_t level = (uint32_t)levels[QUADS * j + quad];
            high |= ((level + 128) >> 8 & 0xFF) << 8 * j;
            low |= (level & 0xFF) << 8 * j;
        }
        words[quad] = (int32_t)high;
        words[QUADS + quad] = (int32_t)low;
    }
#else
    words[BIAS_WORD] = -LEVEL_BIAS * sum;
    /* The inputs of a quad's even bytes, and eight steps later those of its odd bytes. */
    FR_UNROLL
    for (int step = 0; step < STEPS; step += FR_LANES)
        fr_vstore_int(words + step, (fr_vi)(((fr_vu)fr_vload_int(levels + step) & 0xFFFF) |
                                            (fr_vu)fr_vload_int(levels + STEPS + step) << 16));
#endif
}

void write_int16_groups(const float *inputs, int64_t count, int64_t span_inputs, int32_t *words,
                        int64_t step) {
    for (int64_t first = 0; first < count; first += span_inputs, words += step)
        write_group(inputs + first, words);
}

void write_floats(const float *inputs, int64_t count, int64_t span_inputs, int32_t *words, int64_t step) {
    for (int64_t first = 0; first < count; first += span_inputs, words += step)
        EACH (v, STEPS / FR_LANES)
            fr_vstore_int(words + v * FR_LANES, fr_vload_int(inputs + first + v * FR_LANES));
}

/* Gives the levels' sums, lane by lane. */
FR_INLINE fr_vi write_bytes(rounding r, const float *inputs, int count, int32_t *words) {
    fr_vi sums = {0};
    EACH (v, count / FR_LANES) {
        const fr_vi levels = levels_of(r, fr_vload(inputs + v * FR_LANES));
        fr_vstore_i8((int8_t *)words + v * FR_LANES, levels);
        sums += levels;
    }
    return sums;
}

static void write_rotated_span(const float *inputs, int64_t count, int32_t *words) {
    _Alignas(64) float rotated[ROTATED_SPAN];
    fr_vf sizes = {0}, poison = {0};
    for (int64_t first = 0; first < count; first += ROTATION) {
        fr_vf v[ROTATION_VECTORS];
        rotate(inputs + first, v);
        EACH (i, ROTATION_VECTORS) {
            const fr_vf pairs = v[i] + fr_vswap(v[i], 1);
            sizes = fr_vmax(sizes, fr_vmax(fr_vabs(v[i]), fr_vabs(pairs)));
            poison = fr_vfma(pairs, fr_vsplat(0), poison);
            fr_vstore(rotated + first + i * FR_LANES, v[i]);
        }
    }
    const rounding r = rounding_of(sizes, poison, INT8_MAX);
    fr_vi sums[ROTATED_GROUPS > FR_LANES ? ROTATED_GROUPS : FR_LANES] = {{0}};
    EACH (g, ROTATED_GROUPS)
        if (g * GROUP < count) sums[g] = write_bytes(r, rotated + g * GROUP, GROUP, words + g * QUADS);
    float total = 0;
    FR_UNROLL
    for (int g = 0; g < ROTATED_GROUPS; g += FR_LANES) {
        const fr_vi of_groups = fr_vsum_each_int(sums + g);
        total += fr_vsum(fr_vfrom_int(of_groups));
        fr_vstore_int(words + GROUP_BIAS_WORD + g, of_groups * -NIBBLE_BIAS & 0xFFFF);
    }
    memcpy(words + ROTATED_SCALE_WORD, &r.scale, sizeof r.scale);
    words[ROTATED_BIAS_WORD] = -LEVEL_BIAS * (int32_t)total;
}

void write_rotated(const float *inputs, int64_t count, int64_t span_inputs, int32_t *words, int64_t step) {
    for (int64_t first = 0; first < count; first += span_inputs, words += step)
        write_rotated_span(inputs + first, fr_min(fr_round_up(count - first, ROTATION), ROTATED_SPAN), words);
}

void write_byte_groups(const float *inputs, int64_t count, int64_t span_inputs, int32_t *words,
                       int64_t step) {
    for (int64_t span = 0; span < count; span += span_inputs, words += step) {
        int32_t *group = words;
        for (int64_t first = span; first < fr_min(span + span_inputs, count);
             first += GROUP, group += AFFINE_WORDS) {
            const rounding r = rounding_of_group(inputs + first, INT8_MAX);
            const float sum = fr_vsum(fr_vfrom_int(write_bytes(r, inputs + first, GROUP, group))) * r.scale;
            memcpy(group + AFFINE_SCALE_WORD, &r.scale, sizeof r.scale);
            memcpy(group + AFFINE_SUM_WORD, &sum, sizeof sum);
        }
    }
}

void write_byte_halves(const float *inputs, int64_t count, int64_t span_inputs, int32_t *words,
                       int64_t step) {
    for (int64_t span = 0; span < count; span += span_inputs, words += step) {
        int32_t *group = words;
        for (int64_t first = span; first < fr_min(span + span_inputs, count);
             first += GROUP, group += HALVES_WORDS) {
            const rounding r = rounding_of_group(inputs + first, INT8_MAX);
            memcpy(group + AFFINE_SCALE_WORD, &r.scale, sizeof r.scale);
            EACH (half, 2) {
                const fr_vi sums =
                    write_bytes(r, inputs + first + half * GROUP / 2, GROUP / 2, group + half * QUADS / 2);
                group[HALF_BIAS_WORD + half] = -SIX_BIAS * (int32_t)fr_vsum(fr_vfrom_int(sums));
            }
        }
    }
}
