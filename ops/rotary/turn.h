/* What every rotary operator comes to: x[i] becomes x[i] * own[i] + x[partner of i] * other[i]. The tables
 * are laid out once for a token, and serve all its heads. */
#ifndef FERRULE_ROTARY_TURN_H
#define FERRULE_ROTARY_TURN_H

#include "../common/floats.h"

#include <ferrule/kernel.h>

#define turn_heads FR_TIERED(turn_heads)

enum { ELEMENTS_PER_THREAD = 1 << 14 };

typedef struct turn {
    fr_dtype dtype;
    bool halves; /* partners are half the width apart, and the tables cover the first half; else neighbours */
    int64_t start, width, head_size;
    fr_vf *tables; /* for each pair of vectors, two of `own` and two of `other` */
} turn;

FR_INLINE int64_t table_vectors(int64_t width) { return 4 * fr_ceil_div(width, PAIR); }

/* Where the pair of vectors for elements d.. starts. A last one overlaps the one before, if there is one. */
FR_INLINE int64_t pair_start(int64_t d, int64_t span) { return span < PAIR ? d : fr_min(d, span - PAIR); }

/* Heads go from `from` to `to`, which is the same memory or none of it. Steps are in elements. */
void turn_heads(const turn *t, const void *from, int64_t from_step, void *to, int64_t to_step, int64_t heads);

#endif
