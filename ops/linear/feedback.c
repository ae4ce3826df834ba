/* With U for the inputs of this group and the later ones, and z for the misses, the best move of those
 * weights is -U' inv(I + U U') z. The inverse is as small as the rows are few, and grows by Sherman and
 * Morrison's formula from the last input back. */
#include "feedback.h"

#include "../common/floats.h"

enum { HELD = FR_REGISTERS / 2 };

/* The inverse is symmetric, so its product is a sum of its rows. */
static void multiply_column(const double *restrict inverse, const float *column, int64_t rows,
                            double *restrict to) {
    for (int64_t j = 0; j < rows; j++) to[j] = 0;
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < rows; j++) to[j] += column[i * GROUP] * inverse[i * rows + j];
}

fr_status find_gains(fr_context *ctx, const float *inputs, int64_t rows, int64_t groups, float *gains) {
    double *inverse = fr_scratch(ctx, (rows + 1) * rows, sizeof(double));
    if (!inverse) return FR_ERROR;
    double *product = inverse + rows * rows;
    for (int64_t i = 0; i < rows * rows; i++) inverse[i] = i % (rows + 1) == 0;
    for (int64_t first = (groups - 1) * rows * GROUP; first >= 0; first -= rows * GROUP) {
        for (const float *column = inputs + first; column < inputs + first + GROUP; column++) {
            multiply_column(inverse, column, rows, product);
            double divisor = 1;
            for (int64_t i = 0; i < rows; i++) divisor += column[i * GROUP] * product[i];
            for (int64_t i = 0; i < rows; i++) {
                const double factor = product[i] / divisor;
                for (int64_t j = 0; j < rows; j++) inverse[i * rows + j] -= factor * product[j];
            }
        }
        for (int64_t k = first; k < first + GROUP; k++) {
            multiply_column(inverse, inputs + k, rows, product);
            for (int64_t i = 0; i < rows; i++) gains[k + i * GROUP] = (float)product[i];
        }
    }
    return FR_OK;
}

void steer_group(const feedback *f, const fr_vf values[GROUP], fr_vf steered[GROUP]) {
    for (int first = 0; first < GROUP; first += HELD) {
        fr_vf own[HELD];
        EACH (k, HELD) own[k] = values[first + k];
        for (int64_t row = 0; row < f->rows; row++)
            EACH (k, HELD) own[k] -= f->misses[row] * f->gains[row * GROUP + first + k];
        /* Products of huge weights may have overflowed. */
        EACH (k, HELD) steered[first + k] = fr_vselect(own[k] * 0.0f == 0, own[k], values[first + k]);
    }
}

void note_group(feedback *f, const fr_vf values[GROUP], const fr_vf rounded[GROUP]) {
    if (!f->rows) return;
    for (int first = 0; first < GROUP; first += HELD) {
        fr_vf errors[HELD];
        EACH (k, HELD) errors[k] = rounded[first + k] - values[first + k];
        for (int64_t row = 0; row < f->rows; row++) {
            fr_vf miss = f->misses[row];
            EACH (k, HELD) miss += errors[k] * f->inputs[row * GROUP + first + k];
            f->misses[row] = miss;
        }
    }
    f->inputs += f->rows * GROUP, f->gains += f->rows * GROUP;
}
