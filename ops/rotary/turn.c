#include "turn.h"

#include <string.h>

FR_INLINE void load(const void *row, int64_t d, fr_dtype dtype, int64_t count, fr_vf pair[2]) {
    if (count == PAIR)
        load_pair(row, d, dtype, pair);
    else
        load_part_of_pair(row, d, dtype, count, pair);
}

FR_INLINE void store(void *row, int64_t d, fr_dtype dtype, int64_t count, const fr_vf pair[2]) {
    if (count == PAIR)
        store_pair(row, d, dtype, pair);
    else
        store_part_of_pair(row, d, dtype, count, pair);
}

typedef struct turned {
    fr_vf x[2], y[2]; /* y is for the second half */
} turned;

/* The products are not fused, so that every tier gives the bits of the formula written in PyTorch. */
FR_INLINE turned turn_pair(fr_dtype dtype, bool halves, const fr_vf *table, const void *from, int64_t d,
                           int64_t half, int64_t count) {
    fr_vf x[2], y[2];
    turned result;
    load(from, d, dtype, count, x);
    if (halves) load(from, d + half, dtype, count, y);
    FR_UNROLL
    for (int i = 0; i < 2; i++) {
        if (!halves) y[i] = dtype == FR_BFLOAT16 ? x[1 - i] : fr_vswap(x[i], 1);
        result.x[i] = x[i] * table[i] + y[i] * table[2 + i];
        result.y[i] = y[i] * table[i] - x[i] * table[2 + i];
    }
    return result;
}

FR_INLINE void store_turned(fr_dtype dtype, bool halves, turned pair, void *to, int64_t d, int64_t half,
                            int64_t count) {
    store(to, d, dtype, count, pair.x);
    if (halves) store(to, d + half, dtype, count, pair.y);
}

FR_INLINE void turn_head(fr_dtype dtype, bool halves, const fr_vf *tables, const void *from, void *to,
                         int64_t span, int64_t ahead) {
    /* The last pair is read first, since in place the one before may write over some of it. */
    const int64_t last = span - PAIR, bytes = (halves ? 2 : 1) * fr_vwidth(dtype);
    const turned end = turn_pair(dtype, halves, tables + table_vectors(span) - 4, from, last, span, PAIR);
    for (int64_t d = 0; d < last; d += PAIR, tables += 4) {
        prefetch_bytes((const char *)from + ahead + d * bytes, PAIR * bytes);
        store_turned(dtype, halves, turn_pair(dtype, halves, tables, from, d, span, PAIR), to, d, span, PAIR);
    }
    prefetch_bytes((const char *)from + ahead + last * bytes, PAIR * bytes);
    store_turned(dtype, halves, end, to, last, span, PAIR);
}

FR_INLINE void turn_heads_of(fr_dtype dtype, bool halves, const turn *t, const char *from, int64_t from_step,
                             char *to, int64_t to_step, int64_t heads) {
    const int64_t size = fr_vwidth(dtype), span = halves ? t->width / 2 : t->width;
    const fr_vf *tables = t->tables;
    from += t->start * size, to += t->start * size, from_step *= size, to_step *= size;
    /* Far enough ahead to cover the wait for memory, since the hardware loses its way in short runs. */
    const int64_t ahead = 2048 / (t->width * size + 1) + 1;
    if (span >= PAIR)
        for (; heads > 0; heads--, from += from_step, to += to_step)
            turn_head(dtype, halves, tables, from, to, span, ahead * from_step);
    else if (span > 0)
        for (; heads > 0; heads--, from += from_step, to += to_step)
            store_turned(dtype, halves, turn_pair(dtype, halves, tables, from, 0, span, span), to, 0, span,
                         span);
}

static void copy_unturned(const turn *t, const char *from, int64_t from_step, char *to, int64_t to_step,
                          int64_t heads) {
    const int64_t size = fr_vwidth(t->dtype), start = t->start * size, end = start + t->width * size;
    for (; heads > 0; heads--, from += from_step * size, to += to_step * size) {
        memcpy(to, from, (size_t)start);
        memcpy(to + end, from + end, (size_t)(t->head_size * size - end));
    }
}

void turn_heads(const turn *t, const void *from, int64_t from_step, void *to, int64_t to_step,
                int64_t heads) {
    if (from != to && t->width < t->head_size) copy_unturned(t, from, from_step, to, to_step, heads);
    if (t->halves)
        WITH_FLOAT(t->dtype, turn_heads_of, true, t, from, from_step, to, to_step, heads);
    else
        WITH_FLOAT(t->dtype, turn_heads_of, false, t, from, from_step, to, to_step, heads);
}
