/* Turns inputs into the words that the tiles broadcast. */
#include "tiles.h"

#include <string.h>

enum { LARGEST_LEVEL = 127 * 256 }; /* so that a level is two signed bytes */

FR_INLINE void write_group(const float *inputs, int32_t *words) {
    fr_vf sizes = {0}, poison = {0};
    FR_UNROLL
    for (int k = 0; k < GROUP; k += FR_LANES) {
        sizes = fr_vmax(sizes, fr_vabs(fr_vload(inputs + k)));
        poison += fr_vload(inputs + k) * 0.0f; /* NaN for a NaN or an infinity */
    }
    const bool finite = !fr_vany(~(poison == 0));
    const float largest = fr_vlargest(sizes), range = largest > 0x1p-100f ? largest : 0x1p-100f;
    const float scale = !finite ? __builtin_nanf("") : largest == 0 ? 0 : range / LARGEST_LEVEL;
    int32_t levels[GROUP] = {0};
    for (int k = 0; finite && k < GROUP; k += FR_LANES)
        fr_vstore_int(levels + k, fr_vround(fr_vload(inputs + k) * (LARGEST_LEVEL / range)));
    memcpy(words + SCALE_WORD, &scale, sizeof scale);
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

void write_spans(const float *inputs, int64_t count, fr_dtype dtype, int32_t *words, int64_t step) {
    for (int64_t span = 0; span < count; span++, words += step) {
        if (dtype == FR_INT8)
            write_group(inputs + span * GROUP, words);
        else
            for (int k = 0; k < STEPS; k += FR_LANES)
                fr_vstore_int(words + k, fr_vload_int(inputs + span * STEPS + k));
    }
}
