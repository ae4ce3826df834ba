/* The recurrent operators on every tier, against plain loops in double. Run `recurrent_test SEED` to repeat
 * one case. */
#include "ferrule_calls.h"
#include "trial.h"

#include <math.h>

enum { CASES = 48, MOST_ROWS = 33 };

static void test_convolution(trial *t) {
    const fr_dtype dtype = float_dtype(t->seed % 3);
    const int64_t length = PICK(1, 2, 35), channels = 1 + 2 * t->seed, taps = PICK(1, 3, 4, 16);
    const array *x = floats(t, dtype, FR_INTS(2, length, channels)),
                *weight = floats(t, dtype, FR_INTS(channels, taps)),
                *state = floats(t, dtype, FR_INTS(2, channels, taps));
    fr_tensor y, last;
    if (!RAN(t, causal_conv1d, &x->t, &weight->t, NULL, &state->t, true, &y, &last)) return;
    for (int64_t i = 0; i < 2 * length * channels; i++) {
        const int64_t c = i % channels, token = i / channels % length, batch = i / channels / length;
        double sum = 0;
        for (int64_t tap = 0; tap < taps; tap++) {
            const int64_t at = token + 1 + tap - taps;
            const double value =
                at < 0 ? was(state, batch * channels + c, taps + at) : was(x, batch * length + at, c);
            sum += value * was(weight, c, tap);
            if (token == length - 1)
                compare(t, dtype, c, tap, element(&last, (batch * channels + c) * taps + tap), value, 0);
        }
        compare(t, dtype, token, c, element(&y, i), sum / (1 + exp(-sum)), 4.0 * (double)taps);
    }
}

static double normalized(const array *a, int64_t row, int64_t k) {
    double squares = 1e-6;
    for (int64_t d = 0; d < a->width; d++) squares += was(a, row, d) * was(a, row, d);
    return was(a, row, k) / sqrt(squares);
}

static void test_delta_rule(trial *t) {
    const fr_dtype dtype = float_dtype(t->seed % 3);
    const int64_t length = PICK(1, 2, 3), rows = PICK(1, 16, MOST_ROWS), width = 1 + 2 * t->seed,
                  gates = PICK(1, rows);
    const array *query = floats(t, dtype, FR_INTS(1, length, 1, rows)),
                *key = floats(t, dtype, FR_INTS(1, length, 1, rows)),
                *value = floats(t, dtype, FR_INTS(1, length, 2, width)),
                *gate = floats(t, FR_FLOAT32, FR_INTS(1, length, 2, gates)),
                *beta = floats(t, FR_FLOAT32, FR_INTS(1, length, 2)),
                *state = floats(t, FR_FLOAT32, FR_INTS(1, 2, rows, width));
    fr_tensor y, last;
    if (!RAN(t, gated_delta_rule, &query->t, &key->t, &value->t, &gate->t, &beta->t, &state->t, true, &y,
             &last))
        return;
    for (int64_t i = 0; i < 2 * width; i++) {
        const int64_t head = i / width, v = i % width;
        double s[MOST_ROWS], size = 1;
        for (int64_t k = 0; k < rows; k++) s[k] = was(state, head * rows + k, v);
        for (int64_t token = 0; token < length; token++) {
            double delta = was(value, 2 * token + head, v), sum = 0;
            for (int64_t k = 0; k < rows; k++) {
                s[k] *= exp(was(gate, 2 * token + head, k % gates));
                delta -= normalized(key, token, k) * s[k], size += fabs(s[k]);
            }
            for (int64_t k = 0; k < rows; k++) {
                s[k] += normalized(key, token, k) * delta * was(beta, token, head);
                sum += normalized(query, token, k) * s[k] / sqrt((double)rows), size += fabs(s[k]);
            }
            compare(t, dtype, token, i, element(&y, token * 2 * width + i), sum, 4 * size);
        }
        for (int64_t k = 0; k < rows; k++)
            compare(t, FR_FLOAT32, k, i, element(&last, (head * rows + k) * width + v), s[k], 4 * size);
    }
}

static void test_scan(trial *t) {
    const fr_dtype dtype = float_dtype(t->seed % 3);
    const int64_t length = PICK(1, 2, 3), size = PICK(1, 16, MOST_ROWS), each = PICK(1, 3),
                  heads = 2 + 2 * t->seed, channels = heads * each, rates = PICK(1, size);
    const array *x = floats(t, dtype, FR_INTS(1, length, channels)),
                *step = floats(t, FR_FLOAT32, FR_INTS(1, length, heads)),
                *rate = floats(t, FR_FLOAT32, FR_INTS(heads, rates)),
                *to = floats(t, dtype, FR_INTS(1, length, 2, size)),
                *from = floats(t, dtype, FR_INTS(1, length, 2, size)),
                *state = floats(t, FR_FLOAT32, FR_INTS(1, channels, size));
    fr_tensor y, last;
    if (!RAN(t, selective_scan, &x->t, &step->t, &rate->t, &to->t, &from->t, &state->t, &y, &last)) return;
    for (int64_t c = 0; c < channels; c++) {
        double s[MOST_ROWS], magnitude = 1;
        for (int64_t n = 0; n < size; n++) s[n] = was(state, c, n);
        for (int64_t token = 0; token < length; token++) {
            const int64_t group = 2 * token + 2 * c / channels;
            const double own = was(step, token, c / each);
            double sum = 0;
            for (int64_t n = 0; n < size; n++) {
                s[n] *= exp(own * was(rate, c / each, n % rates)), magnitude += fabs(s[n]) + 1;
                s[n] += own * was(x, token, c) * was(to, group, n);
                sum += s[n] * was(from, group, n);
            }
            compare(t, FR_FLOAT32, token, c, element(&y, token * channels + c), sum, 8 * magnitude);
        }
        for (int64_t n = 0; n < size; n++)
            compare(t, FR_FLOAT32, c, n, element(&last, c * size + n), s[n], 8 * magnitude);
    }
}

static double logistic(double x) { return 1 / (1 + exp(-x)); }

static void test_cells(trial *t) {
    const fr_dtype dtype = float_dtype(t->seed % 3);
    const int64_t gates = PICK(3, 4), width = 1 + t->seed % MOST_ROWS, length = PICK(1, 2),
                  reverse = PICK(0, 1);
    const array *products = floats(t, FR_FLOAT32, FR_INTS(length, 1, gates * width)),
                *weight = floats(t, dtype, FR_INTS(gates * width, width)),
                *bias = floats(t, dtype, FR_INTS(gates * width)),
                *hidden = floats(t, dtype, FR_INTS(1, width)), *cell = floats(t, dtype, FR_INTS(1, width));
    fr_tensor packed, y, last;
    if (!RAN(t, pack_weight, &weight->t, NULL, &packed)) return;
    if (gates == 4 ? !RAN(t, lstm, &products->t, &packed, &hidden->t, &cell->t, &bias->t, reverse, &y, &last)
                   : !RAN(t, gru, &products->t, &packed, &hidden->t, &bias->t, reverse, &y))
        return;
    double h[3][MOST_ROWS], c[MOST_ROWS];
    for (int64_t d = 0; d < width; d++) h[0][d] = was(hidden, 0, d), c[d] = was(cell, 0, d);
    for (int64_t step = 0; step < length; step++)
        for (int64_t d = 0, token = reverse ? length - 1 - step : step; d < width; d++) {
            double x[4] = {0}, own[4] = {0};
            for (int64_t g = 0; g < gates; g++) {
                x[g] = was(products, token, g * width + d), own[g] = was(bias, 0, g * width + d);
                for (int64_t k = 0; k < width; k++) own[g] += h[step][k] * was(weight, g * width + d, k);
            }
            const double first = logistic(x[0] + own[0]), second = logistic(x[1] + own[1]);
            c[d] = second * c[d] + first * tanh(x[2] + own[2]);
            h[step + 1][d] = gates == 4 ? logistic(x[3] + own[3]) * tanh(c[d])
                                        : (1 - second) * tanh(x[2] + first * own[2]) + second * h[step][d];
            compare(t, dtype, token, d, element(&y, token * width + d), h[step + 1][d], 8.0 * (double)width);
            if (gates == 4 && step == length - 1)
                compare(t, dtype, 0, d, element(&last, d), c[d], 8.0 * (double)width);
        }
}

int main(int count, char **words) {
    void (*const tests[])(trial *) = {test_convolution, test_delta_rule, test_scan, test_cells};
    return run_trials(tests, COUNT(tests), CASES, count > 1 ? words[1] : NULL);
}
