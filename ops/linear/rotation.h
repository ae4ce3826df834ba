/* The orthonormal Hadamard transform of 64 inputs, which is its own inverse. Every tier gives the same bits.
 */
#ifndef FERRULE_LINEAR_ROTATION_H
#define FERRULE_LINEAR_ROTATION_H

#include "layout.h"

#include <ferrule/vec.h>

enum { ROTATION_VECTORS = ROTATION / FR_LANES };

FR_INLINE void rotate(const float *from, fr_vf v[ROTATION_VECTORS]) {
    FR_UNROLL
    for (int i = 0; i < ROTATION_VECTORS; i++) {
        v[i] = fr_vload(from + i * FR_LANES) * 0.125f;
        FR_UNROLL
        for (int step = 0; step < FR_LANES_LOG2; step++) {
            const fr_vf signs = fr_vfrom_int(1 - 2 * (fr_viota() >> step & 1));
            v[i] = fr_vfma(v[i], signs, fr_vswap(v[i], 1 << step));
        }
    }
    FR_UNROLL
    for (int step = 0; step < 6 - FR_LANES_LOG2; step++) {
        FR_UNROLL
        for (int i = 0; i < ROTATION_VECTORS; i++) {
            if (i >> step & 1) continue;
            const fr_vf a = v[i], b = v[i + (1 << step)];
            v[i] = a + b;
            v[i + (1 << step)] = a - b;
        }
    }
}

static inline void rotate_in_place(float *values, int64_t count) {
    for (int64_t first = 0; first < count; first += ROTATION) {
        fr_vf v[ROTATION_VECTORS];
        rotate(values + first, v);
        __builtin_memcpy(values + first, v, sizeof v);
    }
}

#endif
