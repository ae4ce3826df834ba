/* Where each output of a convolution or a pooling looks, in images whose channels lie last. */
#ifndef FERRULE_COMMON_WINDOWS_H
#define FERRULE_COMMON_WINDOWS_H

#include <ferrule/kernel.h>

typedef struct window_axis {
    int64_t inputs, outputs, kernel, stride, padding, dilation;
} window_axis;

typedef struct windows {
    window_axis down, across;
    int64_t channels;
} windows;

/* Taps [first, end) of one output are inside the image, and tap 0 would lie at `start`. */
typedef struct taps {
    int64_t start, first, end;
} taps;

/* Of an operator's arguments, which every contract with windows names alike. */
#define WINDOW_AXIS(a, i, inputs, outputs)                                                                   \
    {                                                                                                        \
        inputs, outputs, (a)->kernel_size.data[i], (a)->stride.data[i], (a)->padding.data[i],                \
            (a)->dilation.data[i]                                                                            \
    }
#define WINDOWS_OF(a)                                                                                        \
    ((windows){WINDOW_AXIS(a, 0, (a)->H, (a)->out.sizes[1]), WINDOW_AXIS(a, 1, (a)->W, (a)->out.sizes[2]),   \
               (a)->x.sizes[3]})

static inline int64_t taps_before(const window_axis *along, int64_t distance) {
    if (distance <= 0) return 0;
    return fr_min(along->dilation == 1 ? distance : (distance - 1) / along->dilation + 1, along->kernel);
}

static inline taps taps_of(const window_axis *along, int64_t output) {
    const int64_t start = output * along->stride - along->padding;
    return (taps){start, taps_before(along, -start), taps_before(along, along->inputs - start)};
}

#endif
