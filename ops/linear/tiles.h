/* The inner loops of a projection, and the form in which they take their inputs.
 *
 * Inputs are broadcast against panels, a word at a step. A span is 16 steps: 16 floats, or a group of 32
 * integers with their scale and what undoes the weights' bias. Each output sums its inputs in order, whatever
 * the tile. */
#ifndef FERRULE_LINEAR_TILES_H
#define FERRULE_LINEAR_TILES_H

#include "../common/floats.h"
#include "layout.h"

#include <ferrule/tier.h>

#define write_spans FR_TIERED(write_spans)
#define multiply_tile FR_TIERED(multiply_tile)

enum {
    STEPS = 16,
    SCALE_WORD = STEPS,
    BIAS_WORD = STEPS + 1,
    INTEGER_WORDS = STEPS + 2,
    PANEL_VECTORS = PANEL / FR_LANES,
    ACCUMULATORS = FR_REGISTERS * 3 / 4,
    TILE_ROWS = ACCUMULATORS / PANEL_VECTORS < 6 ? ACCUMULATORS / PANEL_VECTORS : 6,
    TILE_PANELS = 4,
    SUMS_PITCH = TILE_PANELS * PANEL
};

FR_INLINE int64_t span_inputs(fr_dtype dtype) { return dtype == FR_INT8 ? GROUP : STEPS; }
FR_INLINE int64_t span_words(fr_dtype dtype) { return dtype == FR_INT8 ? INTEGER_WORDS : STEPS; }
FR_INLINE int64_t span_bytes(fr_dtype dtype) {
    return dtype == FR_INT8 ? GROUP_BYTES : STEPS * PANEL * fr_vwidth(dtype);
}

/* Spans of a row, `step` words apart, for weights of `dtype`. */
void write_spans(const float *inputs, int64_t count, fr_dtype dtype, int32_t *words, int64_t step);

typedef struct tile {
    fr_dtype dtype;
    int64_t rows, panels, inputs;
    const int32_t *words; /* [span][row][word] */
    const char *weights[TILE_PANELS];
    float *sums; /* [row][SUMS_PITCH] */
    bool once;   /* the weights would be out of the cache before they were read again */
    bool first;  /* the sums start from zero */

    /* While it reads a panel, it prefetches from `ahead` bytes further on, `pace` bytes for each span. */
    int64_t ahead, pace;
} tile;

void multiply_tile(const tile *t);

#endif
