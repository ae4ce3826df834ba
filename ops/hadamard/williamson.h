/* The Williamson matrices, which mix Sylvester blocks where a length is no power of two. */
#ifndef FERRULE_HADAMARD_WILLIAMSON_H
#define FERRULE_HADAMARD_WILLIAMSON_H

#include <ferrule/tensor.h>

/* 1 where no matrix is needed. */
static inline int williamson_order(int64_t length) {
    return length % 7 == 0 ? 28 : length % 5 == 0 ? 20 : length % 3 == 0 ? 12 : 1;
}

/* Entry (row, column) of the Williamson matrix is negative. Its four circulants are given by their first
 * rows, with a bit set for each minus. */
FR_HOST_DEVICE static inline bool is_negative(int order, int row, int column) {
    const uint8_t first_rows[3][4] = {
        {0x00, 0x06, 0x06, 0x06}, {0x1E, 0x1E, 0x0C, 0x12}, {0x7E, 0x3C, 0x5A, 0x66}};
    const bool negated[4][4] = {{0, 0, 0, 0}, {1, 0, 1, 0}, {1, 0, 0, 1}, {1, 1, 0, 0}};
    int n = order / 4, circulant = first_rows[(n - 3) / 2][(row / n) ^ (column / n)];
    return (circulant >> (column % n - row % n + n) % n & 1) != negated[row / n][column / n];
}

#endif
