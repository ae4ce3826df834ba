/* A worker's item is a strip: some neighbouring pixels in one row of the result. */
#ifndef FERRULE_CONVOLUTION_STRIPS_H
#define FERRULE_CONVOLUTION_STRIPS_H

#include "../common/floats.h"
#include "../common/work.h"

enum { STRIP_PIXELS = 32, BLOCK_VECTORS = 4, BLOCK = BLOCK_VECTORS * FR_LANES, TAPS_PER_WORKER = 1 << 15 };

typedef struct strip {
    int64_t image, row, first, end; /* the last two are columns */
    int64_t pixel;                  /* the number of its row's first, in all of the result */
} strip;

static inline int64_t count_strips(const fr_tensor *out) {
    return out->sizes[0] * out->sizes[1] * fr_ceil_div(out->sizes[2], STRIP_PIXELS);
}

static inline strip strip_of(const fr_tensor *out, int64_t index) {
    const int64_t width = out->sizes[2], each = fr_ceil_div(width, STRIP_PIXELS), row = index / each,
                  first = index % each * STRIP_PIXELS;
    return (strip){row / out->sizes[1], row % out->sizes[1], first, fr_min(first + STRIP_PIXELS, width),
                   row * width};
}

#endif
