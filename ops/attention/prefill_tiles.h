/* The inner loop of prefill: a register tile of a strip of query rows, against keys or values. */
#ifndef FERRULE_ATTENTION_PREFILL_TILES_H
#define FERRULE_ATTENTION_PREFILL_TILES_H

#include "../common/floats.h"
#include "../common/pairs.h"

#include <string.h>

enum {
    VECTORS = 3, /* in a strip */
    STRIP = VECTORS * FR_LANES,
    COLUMNS = FR_REGISTERS > 16 ? 8 : 4, /* keys, or elements of a value, in a register tile */
};

#if FR_LANES < 16
#define UNROLLED_IF_NARROW _Pragma("GCC unroll 2")
#else
#define UNROLLED_IF_NARROW _Pragma("GCC unroll 1") /* or GCC spills the sums */
#endif

/* The next block's rows, which are prefetched a few at a time while this block is multiplied. */
typedef struct upcoming {
    const char *key, *value;
    int64_t key_step, value_step, bytes, rows, rows_a_turn;

    /* And the rows of queries and of the output that come just after this strip. */
    const char *ends[2 * STRIP];
    int64_t end_count, end_bytes;
} upcoming;

FR_INLINE void prefetch_some(upcoming *next) {
    for (int64_t turn = fr_min(next->rows_a_turn, next->rows); turn > 0; turn--, next->rows--) {
        for (int64_t line = 0; line < next->bytes; line += 64) {
            __builtin_prefetch(next->key + line, 0, 2);
            __builtin_prefetch(next->value + line, 0, 2);
        }
        next->key += next->key_step;
        next->value += next->value_step;
    }
    if (next->end_count > 0) prefetch_for_later(next->ends[--next->end_count], next->end_bytes);
}

/* A matrix whose entry (column, k) is broadcast. */
typedef struct broadcast {
    const float *data;
    int64_t column_step, k_step;
    upcoming *next;
    bool in_pairs; /* then so is the other matrix, and their product is scaled */
    float scale;
} broadcast;

FR_INLINE fr_vf add_product(bool pairs, const float *word, fr_vf right, fr_vf sum) {
    int32_t bits;
    memcpy(&bits, word, sizeof bits);
    return pairs ? add_pairs(sum, fr_vsplat_int(bits), (fr_vi)right) : fr_vfma(fr_vsplat(*word), right, sum);
}

/* to[column] = keep * to[column] + the sum over k of left(column, k) * right[k]. NULL keeps nothing. */
FR_INLINE void multiply(int vectors, broadcast left, const fr_vf *right, int64_t depth, fr_vf *to,
                        int64_t columns, const fr_vf *keep) {
    const int at_once = vectors == 1 ? 8 : COLUMNS;
    for (int64_t column = 0; column < columns; column += at_once, to += at_once * VECTORS) {
        prefetch_some(left.next);
        fr_vf sums[8][VECTORS] = {{{0}}};
        const float *a = left.data + column * left.column_step;
        const fr_vf *b = right, *end = right + depth * VECTORS;
        UNROLLED_IF_NARROW do {
            fr_vf loaded[VECTORS];
            FR_UNROLL
            for (int v = 0; v < vectors; v++) loaded[v] = fr_vin_register(b[v]);
            FR_UNROLL
            for (int c = 0; c < at_once; c++) {
                FR_UNROLL
                for (int v = 0; v < vectors; v++)
                    sums[c][v] = add_product(left.in_pairs, a + c * left.column_step, loaded[v], sums[c][v]);
            }
            a += left.k_step;
        }
        while ((b += VECTORS) < end)
            ;
        FR_UNROLL
        for (int c = 0; c < at_once; c++) {
            FR_UNROLL
            for (int v = 0; v < vectors; v++)
                to[c * VECTORS + v] = keep            ? fr_vfma(keep[v], to[c * VECTORS + v], sums[c][v])
                                      : left.in_pairs ? sums[c][v] * left.scale
                                                      : sums[c][v];
        }
    }
}

FR_INLINE void multiply_any(int vectors, broadcast left, const fr_vf *right, int64_t depth, fr_vf *to,
                            int64_t columns, const fr_vf *keep) {
    if (vectors == 3)
        multiply(3, left, right, depth, to, columns, keep);
    else if (vectors == 2)
        multiply(2, left, right, depth, to, columns, keep);
    else
        multiply(1, left, right, depth, to, columns, keep);
}

#endif
