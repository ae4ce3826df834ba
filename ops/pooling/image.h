/* A tensor of [C, H, W] or [N, C, H, W], always seen as the second. */
#ifndef FERRULE_OPS_IMAGE_H
#define FERRULE_OPS_IMAGE_H

#include <ferrule/kernel.h>

enum { MOST_TAPS = 128 };

typedef struct image {
    void *data;
    int64_t batch, channels, height, width;
    int64_t batch_step, channel_step, row_step, column_step;
} image;

static inline image image_of(const fr_tensor *t) {
    const int64_t *sizes = t->sizes + t->rank - 3, *strides = t->strides + t->rank - 3;
    bool batched = t->rank == 4;
    return (image){t->data,   batched ? t->sizes[0] : 1,   sizes[0],   sizes[1],
                   sizes[2],  batched ? t->strides[0] : 0, strides[0], strides[1],
                   strides[2]};
}

static inline int64_t pixel_at(const image *t, int64_t n, int64_t channel, int64_t row, int64_t column) {
    return n * t->batch_step + channel * t->channel_step + row * t->row_step + column * t->column_step;
}

static inline bool has_dense_channels(const image *t) { return t->channels > 1 && t->channel_step == 1; }

#endif
