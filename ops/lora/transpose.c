/* Lays weights out with their outputs across the lanes, so that a product sums nothing across them. */
#include "groups.h"

#include <string.h>

/* Inputs k.. of FR_LANES rows. `doubled` takes twice as many, of bfloat16, for the same shuffles. */
FR_INLINE void transpose_square(fr_dtype dtype, bool doubled, const char *first, int64_t step, int64_t k,
                                fr_vf *to) {
    fr_vf square[FR_LANES];
    FR_UNROLL
    for (int lane = 0; lane < FR_LANES; lane++)
        square[lane] = doubled ? (fr_vf)fr_vload_int(first + lane * step + 2 * k)
                               : fr_vload_as(first + lane * step, k, dtype);
    fr_vtranspose(square);
    FR_UNROLL
    for (int i = 0; i < FR_LANES; i++) {
        if (doubled) to[4 * i] = (fr_vf)((fr_vu)square[i] << 16);
        if (doubled) to[4 * i + 2] = (fr_vf)((fr_vu)square[i] & 0xFFFF0000);
        if (!doubled) to[2 * i] = square[i];
    }
}

/* A last square overlaps the one before it. Rows shorter than a vector run on into their successors, and what
 * that puts past the last input is overwritten by the next pair of vectors, or unused. */
FR_INLINE void pack_pair(fr_dtype dtype, const char *rows, int64_t step, int64_t inputs, bool interleaved,
                         fr_vf *to) {
    const int64_t lane_step = interleaved ? 2 * step : step, last = fr_max(inputs - FR_LANES, 0);
    for (int half = 0; half < 2; half++, rows += interleaved ? step : FR_LANES * step) {
        int64_t k = 0;
        for (; dtype == FR_BFLOAT16 && k + PAIR <= inputs; k += PAIR)
            transpose_square(dtype, true, rows, lane_step, k, to + 2 * k + half);
        for (; k < inputs; k += FR_LANES)
            transpose_square(dtype, false, rows, lane_step, fr_min(k, last), to + 2 * fr_min(k, last) + half);
    }
}

void transpose_weights(const fr_tensor *weight, const char *rows, int64_t count, int64_t inputs,
                       bool interleaved, char *spare, fr_vf *to) {
    const int64_t size = fr_dtype_size(weight->dtype), step = weight->strides[1] * size;
    for (; count > 0; count -= PAIR, rows += PAIR * step, to += 2 * inputs) {
        const bool readable =
            count >= PAIR && (inputs >= FR_LANES || (step == inputs * size && count >= 2 * PAIR));
        if (!readable) memset(spare, 0, (size_t)((PAIR * inputs + FR_LANES) * size));
        for (int64_t row = 0; !readable && row < fr_min(count, PAIR); row++)
            memcpy(spare + row * inputs * size, rows + row * step, (size_t)(inputs * size));
        WITH_FLOAT(weight->dtype, pack_pair, readable ? rows : spare, readable ? step : inputs * size, inputs,
                   interleaved, to);
    }
}
