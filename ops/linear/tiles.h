/* The inner loops of a projection, and the form in which they take their inputs.
 *
 * Inputs are broadcast against panels, a word at a step. A span is 16 steps: 16 floats, or a group of 32
 * integers with their scale and sum. Each output sums its inputs in order, whatever the tile. */
#ifndef FERRULE_LINEAR_TILES_H
#define FERRULE_LINEAR_TILES_H

#include "../common/floats.h"
#include "layout.h"

#include <ferrule/tier.h>

#define write_span FR_TIERED(write_span)
#define multiply_tile FR_TIERED(multiply_tile)

enum {
    STEPS = 16,
    SCALE_WORD = STEPS,
    SUM_WORD = STEPS + 1,
    PANEL_VECTORS = PANEL / FR_LANES,
    ACCUMULATORS = FR_REGISTERS * 3 / 4,
    TILE_ROWS = ACCUMULATORS / PANEL_VECTORS < 6 ? ACCUMULATORS / PANEL_VECTORS : 6,
    TILE_PANELS = 4,
    BLOCK_PANELS = 8,
    SUMS_PITCH = BLOCK_PANELS * PANEL
};

FR_INLINE int64_t span_inputs(fr_dtype dtype) { return dtype == FR_INT8 ? GROUP : STEPS; }
FR_INLINE int64_t span_words(fr_dtype dtype) { return dtype == FR_INT8 ? STEPS + 2 : STEPS; }
FR_INLINE int64_t span_bytes(fr_dtype dtype) {
    return dtype == FR_INT8 ? GROUP_BYTES : STEPS * PANEL * fr_vwidth(dtype);
}

/* One span of a row, for weights of `dtype`. */
void write_span(const float *inputs, fr_dtype dtype, int32_t *words);

typedef struct tile {
    fr_dtype dtype;
    int64_t rows, panels, inputs;
    const int32_t *words; /* [span][row][word] */
    const char *weights[BLOCK_PANELS];
    float *sums; /* [row][SUMS_PITCH] */
    bool first;  /* the sums start from zero */

    /* While it reads a panel, it prefetches from here on, `pace` bytes for each span. */
    const char *upcoming[BLOCK_PANELS];
    int64_t pace;
} tile;

void multiply_tile(const tile *t);

#endif
