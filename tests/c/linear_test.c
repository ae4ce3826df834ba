/* Packed linear layers on every tier, against plain loops in double. Run `linear_test SEED` to repeat one
 * case. */
#include "ferrule_calls.h"
#include "trial.h"

#include <math.h>
#include <stdlib.h>

/* The seeds give each number of rows and of panels to each dtype of weights. */
enum {
    SWEPT_ROWS = 7,
    SWEPT_PANELS = 5,
    SWEPT = 4 * SWEPT_ROWS * SWEPT_PANELS,
    CASES = SWEPT + 16,
    WIDEST = 1200
};

static const double EPS = 1e-3;

/* A value, and the size of the terms whose rounding errors it carries. */
typedef struct number {
    double value, magnitude;
} number;

typedef struct layer {
    fr_tensor packed, unpacked;
    const array *bias;
    int64_t outputs, inputs;
} layer;

static fr_dtype weight_dtype(const trial *t) { return t->seed % 4 == 3 ? FR_INT8 : float_dtype(t->seed % 4); }
static const fr_tensor *given(const array *a) { return a ? &a->t : NULL; }

static const array *maybe(trial *t, fr_dtype dtype, fr_ints sizes) {
    return random_below(2) ? floats(t, dtype, sizes) : NULL;
}

/* Packs random weights, and checks that they unpack to themselves: for int8, within a step of 1 / 128. */
static layer new_layer(trial *t, fr_dtype bias_dtype, int64_t outputs, int64_t inputs) {
    const fr_dtype dtype = weight_dtype(t), wide = FR_FLOAT32;
    const array *w = floats(t, dtype == FR_INT8 ? bias_dtype : dtype, FR_INTS(outputs, inputs));
    layer l = {.bias = maybe(t, bias_dtype, FR_INTS(outputs)), .outputs = outputs, .inputs = inputs};
    int64_t ids[WIDEST];
    for (int64_t n = 0; n < outputs; n++) ids[n] = n;
    if (!RAN(t, pack_weight, &w->t, &dtype, &l.packed) ||
        !RAN(t, embedding, integers(t, ids, outputs, random_below(2)), &l.packed, outputs, inputs, &wide,
             &l.unpacked))
        exit(finish());
    for (int64_t n = 0; n < outputs; n++)
        for (int64_t k = 0; k < inputs; k++)
            compare(t, wide, n, k, element(&l.unpacked, n * inputs + k), was(w, n, k),
                    dtype == FR_INT8 ? 0x1p14 : 0);
    return l;
}

static void normalize(number *row, const array *weight) {
    double squares = 0, errors = 0;
    for (int64_t k = 0; k < weight->width; k++) {
        squares += row[k].value * row[k].value;
        errors += fabs(row[k].value) * row[k].magnitude;
    }
    squares += EPS * (double)weight->width;
    for (int64_t k = 0; k < weight->width; k++) {
        double factor = was(weight, 0, k) * sqrt((double)weight->width / squares);
        row[k] = (number){row[k].value * factor,
                          fabs(factor) * (row[k].magnitude + fabs(row[k].value) * (1 + errors / squares))};
    }
}

static void load_row(const array *x, int64_t row, const array *norm, number *to) {
    for (int64_t k = 0; k < x->width; k++) to[k] = (number){was(x, row, k), 0};
    if (norm) normalize(to, norm);
}

static void apply(const layer *l, const number *x, number *y) {
    double rounded = 0; /* half a 16-bit step, in the units of `compare` */
    for (int64_t k = 0; l->packed.dtype == FR_INT8 && k < l->inputs; k++)
        rounded = fmax(rounded, 33 * fabs(x[k].value));
    for (int64_t n = 0; n < l->outputs; n++) {
        const float *w = (const float *)l->unpacked.data + n * l->inputs;
        double sum = l->bias ? was(l->bias, 0, n) : 0, magnitude = fabs(sum);
        for (int64_t k = 0; k < l->inputs; k++) {
            sum += x[k].value * w[k];
            magnitude += (fabs(x[k].value) + x[k].magnitude + rounded) * fabsf(w[k]);
        }
        y[n] = (number){sum, magnitude};
    }
}

static void apply_gated(const layer *gate, const layer *up, const number *x, number *y) {
    number ups[WIDEST];
    apply(gate, x, y);
    apply(up, x, ups);
    for (int64_t n = 0; n < gate->outputs && n < up->outputs; n++) {
        double silu = y[n].value / (1 + exp(-y[n].value)); /* whose slope is below 1.1 */
        y[n] = (number){silu * ups[n].value,
                        1.1 * y[n].magnitude * fabs(ups[n].value) + fabs(silu) * ups[n].magnitude};
    }
}

static void check_row(trial *t, const fr_tensor *got, int64_t row, const number *y, const array *residual) {
    const int64_t width = got->sizes[got->rank - 1];
    for (int64_t n = 0; n < width; n++) {
        double added = residual ? was(residual, row, n) : 0;
        compare(t, got->dtype, row, n, element(got, row * width + n), y[n].value + added,
                y[n].magnitude + fabs(added));
    }
}

typedef struct shape {
    int64_t rows, outputs, inputs;
} shape;

/* After the sweep: many chunks, many tiles, many passes, and many blocks for one row. */
static shape shape_of(const trial *t) {
    static const shape large[] = {{8, 70, 1100}, {54, 40, 330}, {531, 17, 33}, {1, 300, 290}};
    if (t->seed >= SWEPT) return large[(t->seed - SWEPT) / 4];
    return (shape){1 + t->seed / 4 % SWEPT_ROWS,
                   16 * (1 + t->seed / 4 / SWEPT_ROWS) - (random_below(2) ? 0 : random_below(16)),
                   PICK(1, 3, 15, 16, 17, 31, 32, 33, 64, 75)};
}

static void test_linear(trial *t) {
    const shape s = shape_of(t);
    const fr_dtype dtype = float_dtype(PICK(0, 0, 1, 2));
    const array *x = floats(t, dtype, FR_INTS(s.rows, s.inputs)), *norm = maybe(t, dtype, FR_INTS(s.inputs)),
                *residual = maybe(t, dtype, FR_INTS(s.rows, s.outputs));
    const layer l = new_layer(t, dtype, s.outputs, s.inputs);
    number in[WIDEST] = {0}, out[WIDEST] = {0};
    fr_tensor got;
    if (!RAN(t, linear, &x->t, &l.packed, s.outputs, given(l.bias), given(norm), EPS, given(residual), &got))
        return;
    for (int64_t row = 0; row < s.rows; row++) {
        load_row(x, row, norm, in);
        apply(&l, in, out);
        check_row(t, &got, row, out, residual);
    }
    if (!norm || !RAN(t, rms_norm, &x->t, &norm->t, EPS, &got)) return;
    for (int64_t row = 0; row < s.rows; row++) {
        load_row(x, row, norm, in);
        check_row(t, &got, row, in, NULL);
    }
}

static void test_gated_linear(trial *t) {
    const shape s = shape_of(t);
    const fr_dtype dtype = float_dtype(PICK(0, 0, 1, 2));
    const array *x = floats(t, dtype, FR_INTS(s.rows, s.inputs)), *norm = floats(t, dtype, FR_INTS(s.inputs));
    const layer gate = new_layer(t, dtype, s.outputs, s.inputs),
                up = new_layer(t, dtype, s.outputs, s.inputs);
    number in[WIDEST] = {0}, inner[WIDEST] = {0};
    fr_tensor got;
    if (!RAN(t, gated_linear, &x->t, &gate.packed, &up.packed, s.outputs, given(gate.bias), given(up.bias),
             &norm->t, EPS, &got))
        return;
    for (int64_t row = 0; row < s.rows; row++) {
        load_row(x, row, norm, in);
        apply_gated(&gate, &up, in, inner);
        check_row(t, &got, row, inner, NULL);
    }
}

int main(int count, char **words) {
    void (*const tests[])(trial *) = {test_linear, test_gated_linear};
    tries_stand_ins = true;
    return run_trials(tests, COUNT(tests), CASES, count > 1 ? words[1] : NULL);
}
