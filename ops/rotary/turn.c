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
                         int64_t span) {
    if (span < PAIR) {
        if (span > 0)
            store_turned(dtype, halves, turn_pair(dtype, halves, tables, from, 0, span, span), to, 0, span,
                         span);
        return;
    }
    /* The last pair is read first, since in place the one before may write over some of it. */
    const int64_t last = span - PAIR;
    const turned end = turn_pair(dtype, halves, tables + table_vectors(span) - 4, from, last, span, PAIR);
    for (int64_t d = 0; d < last; d += PAIR, tables += 4)
        store_turned(dtype, halves, turn_pair(dtype, halves, tables, from, d, span, PAIR), to, d, span, PAIR);
    store_turned(dtype, halves, end, to, last, span, PAIR);
}

FR_INLINE void turn_heads_of(fr_dtype dtype, bool halves, const turn *t, const char *from, int64_t from_step,
                             char *to, int64_t to_step, int64_t heads) {
    const int64_t size = fr_vwidth(dtype), span = halves ? t->width / 2 : t->width, start = t->start * size,
                  end = start + t->width * size, rest = t->head_size * size - end;
    const fr_vf *tables = t->tables;
    /* Far enough ahead to cover the wait for memory, since the hardware loses its way in short runs. */
    const int64_t ahead = (2048 / (t->width * size + 1) + 1) * size;
    for (int64_t head = 0; head < heads; head++, from += from_step * size, to += to_step * size) {
        if (from != to && start) memcpy(to, from, (size_t)start);
        prefetch_bytes(from + ahead * from_step + start, end - start);
        turn_head(dtype, halves, tables, from + start, to + start, span);
        if (from != to && rest) memcpy(to + end, from + end, (size_t)rest);
    }
}

void turn_heads(const turn *t, const void *from, int64_t from_step, void *to, int64_t to_step,
                int64_t heads) {
    if (t->halves)
        WITH_FLOAT(t->dtype, turn_heads_of, true, t, from, from_step, to, to_step, heads);
    else
        WITH_FLOAT(t->dtype, turn_heads_of, false, t, from, from_step, to, to_step, heads);
}
