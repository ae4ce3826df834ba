/* Specialises a loop for each shape of tile. The file that includes this defines the two functions below, in
 * which `kind`, `rows`, `panels` and `how` are constants once inlined. */
#ifndef FERRULE_LINEAR_TILE_SHAPES_H
#define FERRULE_LINEAR_TILE_SHAPES_H

#include "tiles.h"

typedef enum fetch { FETCH_NOTHING, FETCH_TO_KEEP, FETCH_ONCE } fetch;

FR_INLINE void multiply_shape(int kind, int rows, int panels, fetch how, const tile *t,
                              const char *const weights[], float *stored);

/* The registers that a step needs besides its sums and its rows. */
FR_INLINE int spare_registers(int kind);

FR_INLINE void prefetch_panels(fetch how, int panels, const char *const weights[], int64_t offset) {
    EACH (i, panels) {
        if (how == FETCH_TO_KEEP) __builtin_prefetch(weights[i] + offset);
        if (how == FETCH_ONCE) __builtin_prefetch(weights[i] + offset, 0, 0);
    }
}

FR_INLINE void multiply_rows(int kind, int rows, fetch how, const tile *t) {
    if (rows > TILE_ROWS) return; /* no such tile is made */
    int64_t done = 0;
    EACH (fewer, TILE_PANELS) {
        const int panels = TILE_PANELS - fewer, vectors = panels * PANEL_VECTORS, sums = rows * vectors;
        const int held = rows < vectors ? rows : vectors;
        if (sums > ACCUMULATORS || (panels > 1 && sums + held + spare_registers(kind) > FR_REGISTERS))
            continue;
        for (; done + panels <= t->panels; done += panels) {
            const char *weights[TILE_PANELS];
            EACH (i, panels) weights[i] = t->weights[done + i];
            multiply_shape(kind, rows, panels, how, t, weights, t->sums + done * PANEL);
        }
    }
}

FR_INLINE void multiply_any_rows(int kind, fetch how, const tile *t) {
    switch (t->rows) {
    case 1: multiply_rows(kind, 1, how, t); break;
    case 2: multiply_rows(kind, 2, how, t); break;
    case 3: multiply_rows(kind, 3, how, t); break;
    case 4: multiply_rows(kind, 4, how, t); break;
    case 5: multiply_rows(kind, 5, how, t); break;
    default: multiply_rows(kind, 6, how, t);
    }
}

FR_INLINE void multiply_kind(int kind, const tile *t) {
    /* Among many tiles, each has so little to fetch that it does so first and keeps its loop free. */
    if (t->rows == TILE_ROWS && t->pace <= t->span_bytes / 8) {
        prefetch_share(t, t->weights);
        multiply_rows(kind, TILE_ROWS, FETCH_NOTHING, t);
#ifdef __x86_64__
    } else if (t->once) {
        multiply_rows(kind, 1, FETCH_ONCE, t);
#endif
    } else {
        multiply_any_rows(kind, FETCH_TO_KEEP, t);
    }
}

#endif
