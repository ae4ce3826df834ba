/* Formulas, and the products that programs use, on every tier against plain loops in double. Run
 * `layers_test SEED` to repeat one case. */
#include "ferrule_calls.h"
#include "trial.h"

#include <math.h>

enum { CASES = 120, EXPERTS = 3, PANEL = 16, MOST_PAIRS = 40 };

static void test_formula(trial *t) {
    const fr_dtype dtype = float_dtype(t->seed % 3);
    const int64_t count = PICK(1, 3, 40), half = t->seed % 17 ? 1 + t->seed / 3 : 700, width = 2 * half;
    const array *x = allocate(t, dtype, FR_INTS(count, width), 0),
                *gain = floats(t, FR_FLOAT32, FR_INTS(width));
    const array *given = floats(t, dtype, FR_INTS(count, width));
    const fr_tensor inputs[] = {given->t, gain->t};
    if (!RAN(t, evaluate_, &x->t, (fr_tensors){inputs, 2},
             "t0 = centre(x0); tanh(t0) * x1 + rotate_half(x0) + amax(x0)", NULL))
        return;
    for (int64_t row = 0; row < count; row++) {
        double mean = 0, largest = -INFINITY;
        for (int64_t d = 0; d < width; d++)
            mean += was(given, row, d) / (double)width, largest = fmax(largest, was(given, row, d));
        for (int64_t d = 0; d < width; d++) {
            const double turned = d < half ? -was(given, row, d + half) : was(given, row, d - half);
            compare(t, dtype, row, d, now(x, row, d),
                    tanh(was(given, row, d) - mean) * was(gain, 0, d) + turned + largest, 8);
        }
    }
}

static double dot(const array *a, int64_t row, const array *b, int64_t other) {
    double sum = 0;
    for (int64_t k = 0; k < a->width; k++) sum += was(a, row, k) * was(b, other, k);
    return sum;
}

static void test_matmul(trial *t) {
    const fr_dtype dtype = float_dtype(t->seed % 3);
    const int64_t m = PICK(1, 2, 7, 30), k = PICK(1, 16, 45), n = 1 + t->seed / 2;
    const array *a = floats(t, dtype, FR_INTS(m, k)), *b = floats(t, dtype, FR_INTS(n, k));
    fr_tensor transposed = b->t, out;
    transposed.sizes = FR_INTS(k, n).data, transposed.strides = FR_INTS(1, b->pitch).data;
    if (!RAN(t, matmul, &a->t, &transposed, &out)) return;
    for (int64_t i = 0; i < m * n; i++)
        compare(t, dtype, i / n, i % n, element(&out, i), dot(a, i / n, b, i % n), (double)k);
}

static void test_project(trial *t) {
    const fr_dtype dtype = float_dtype(t->seed % 3);
    const int64_t m = PICK(1, 5, 14), k = PICK(3, 32, 45), n = 1 + t->seed;
    const array *x = floats(t, dtype, FR_INTS(m, k)), *residual = floats(t, dtype, FR_INTS(m, n));
    const array *weights[] = {floats(t, FR_FLOAT32, FR_INTS(n, k)), floats(t, FR_FLOAT32, FR_INTS(n, k))};
    fr_tensor packed[2], out;
    for (int i = 0; i < 2; i++)
        if (!RAN(t, pack_weight, &weights[i]->t, NULL, &packed[i])) return;
    if (!RAN(t, project, &x->t, packed, n, NULL, packed + 1, n, NULL, NULL, 0, NULL, true, "2 * x0",
             (fr_tensors){0}, "relu(x0) - x1 + x2", (fr_tensors){0}, (fr_tensors){&residual->t, 1}, dtype,
             NULL, NULL, &out))
        return;
    for (int64_t i = 0, row = 0; i < m * n; i++, row = i / n)
        compare(t, dtype, row, i % n, element(&out, i),
                2 * (fmax(dot(x, row, weights[0], i % n), 0) - dot(x, row, weights[1], i % n)) +
                    was(residual, row, i % n),
                4 * (double)k);
}

static void test_experts(trial *t) {
    const fr_dtype dtype = float_dtype(t->seed % 3);
    const int64_t tokens = PICK(1, 4, 20), slots = PICK(1, 2), k = PICK(5, 32), n = 1 + t->seed / 2,
                  panels = fr_ceil_div(n, PANEL);
    const array *x = floats(t, dtype, FR_INTS(tokens, 1, k)),
                *routing = floats(t, FR_FLOAT32, FR_INTS(tokens, slots));
    const array *weights = floats(t, FR_FLOAT32, FR_INTS(EXPERTS * panels * PANEL, k));
    int64_t chosen[MOST_PAIRS];
    for (int64_t i = 0; i < tokens * slots; i++) chosen[i] = random_below(EXPERTS);
    fr_tensor packed, out;
    if (!RAN(t, pack_weight, &weights->t, NULL, &packed)) return;
    if (!RAN(t, grouped_linear, &x->t, &TENSOR(packed.data, FR_FLOAT32, EXPERTS, panels, k, PANEL), n,
             &TENSOR(chosen, FR_INT64, tokens, slots), NULL, &routing->t, NULL, NULL, &out))
        return;
    for (int64_t i = 0, token = 0; i < tokens * n; i++, token = i / n) {
        double sum = 0;
        for (int64_t slot = 0; slot < slots; slot++)
            sum += was(routing, token, slot) *
                   dot(x, token, weights, chosen[token * slots + slot] * panels * PANEL + i % n);
        compare(t, dtype, token, i % n, element(&out, i), sum, (double)(slots * k));
    }
}

int main(int count, char **words) {
    void (*const tests[])(trial *) = {test_formula, test_matmul, test_project, test_experts};
    return run_trials(tests, COUNT(tests), CASES, count > 1 ? words[1] : NULL);
}
