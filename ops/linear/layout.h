/* The packed weight, which users store: its layout cannot change.
 *
 * A panel is 16 outputs, padded with zeros. For floats it is [input][output]. For int8 it is groups of 32
 * inputs, each [8][output][4] bytes and then a bfloat16 scale for each output; byte j of quad q is input
 * 8 * j + q. One spare row of 16 bytes for each input of padding follows, so that the shape tells the number
 * of inputs. */
#ifndef FERRULE_LINEAR_LAYOUT_H
#define FERRULE_LINEAR_LAYOUT_H

#include <ferrule/tensor.h>

enum {
    PANEL = 16,
    GROUP = 32,
    LEVEL_BIAS = 128, /* a byte is a level from -128 to 127 plus this */
    QUADS = GROUP / 4,
    QUAD_BYTES = 4 * PANEL,
    SCALES_OFFSET = GROUP * PANEL,
    GROUP_BYTES = SCALES_OFFSET + 2 * PANEL
};

static inline char *panel_of(const fr_tensor *packed, int64_t index) {
    return fr_at(packed, index * packed->sizes[1] * PANEL);
}

#endif
