/* The operators on images, on every tier, against plain loops in double. Run `convolution_test SEED` to
 * repeat one case. */
#include "ferrule_calls.h"
#include "trial.h"

#include <math.h>

enum { CASES = 36 };

typedef struct geometry {
    int64_t size[2], kernel[2], stride[2], before[2], after[2], dilation[2];
} geometry;

#define PAIR(field) ((fr_ints){g.field, 2})

static geometry draw_geometry(void) {
    geometry g;
    for (int i = 0; i < 2; i++) {
        g.kernel[i] = PICK(1, 2, 3), g.stride[i] = PICK(1, 1, 2), g.dilation[i] = PICK(1, 1, 2);
        g.before[i] = PICK(0, 1, 4), g.after[i] = PICK(0, 1);
        g.size[i] = g.dilation[i] * (g.kernel[i] - 1) + (i ? PICK(1, 7, 34) : PICK(1, 2));
    }
    return g;
}

/* The row of x under one tap of a pixel of y, or -1. */
static int64_t tap_of(const geometry *g, const fr_tensor *y, int64_t pixel, int64_t tap) {
    const int64_t row = pixel / y->sizes[2] % y->sizes[1] * g->stride[0] +
                        tap / g->kernel[1] * g->dilation[0] - g->before[0],
                  column =
                      pixel % y->sizes[2] * g->stride[1] + tap % g->kernel[1] * g->dilation[1] - g->before[1];
    if (row < 0 || row >= g->size[0] || column < 0 || column >= g->size[1]) return -1;
    return (pixel / y->sizes[2] / y->sizes[1] * g->size[0] + row) * g->size[1] + column;
}

static const char *const EPILOGUES[] = {"x0", "minimum(relu(x0 * x1 + x2), 0.5)", "abs(x0) - x1 * x2"};

static double epilogue(int64_t which, double sum, double first, double second) {
    return which == 0   ? sum
           : which == 1 ? fmin(fmax(sum * first + second, 0), 0.5)
                        : fabs(sum) - first * second;
}

static void test_convolution(trial *t) {
    const fr_dtype dtype = float_dtype(t->seed % 3);
    const geometry g = draw_geometry();
    const int64_t groups = PICK(1, 1, 2), each = PICK(1, 3, 17), outputs = PICK(5, 16, 19),
                  panels = (outputs + 15) / 16, taps = g.kernel[0] * g.kernel[1], channels = groups * outputs,
                  which = PICK(0, 1, 2);
    int64_t size[2];
    for (int i = 0; i < 2; i++)
        size[i] =
            (g.size[i] + g.before[i] + g.after[i] - g.dilation[i] * (g.kernel[i] - 1) - 1) / g.stride[i] + 1;
    const array *x = floats(t, dtype, FR_INTS(2, g.size[0], g.size[1], groups * each)),
                *weight = floats(t, dtype, FR_INTS(groups * panels, taps * each, 16)),
                *bias = floats(t, dtype, FR_INTS(channels)),
                *vector = floats(t, FR_FLOAT32, FR_INTS(channels)),
                *residual = floats(t, dtype, FR_INTS(2, size[0], size[1], channels));
    fr_tensor y;
    if (!RAN(t, convolution, &x->t, &weight->t, channels, PAIR(kernel), PAIR(stride), PAIR(before),
             PAIR(after), PAIR(dilation), EPILOGUES[which], (fr_tensors){&vector->t, 1},
             (fr_tensors){&residual->t, 1}, &bias->t, groups, NULL, NULL, NULL, &y))
        return;
    for (int64_t i = 0; i < fr_numel(&y); i += PICK(1, 2, 5)) {
        const int64_t pixel = i / channels, c = i % channels, group = c / outputs,
                      panel = group * panels + c % outputs / 16;
        double sum = was(bias, 0, c);
        for (int64_t tap = 0; tap < taps; tap++)
            for (int64_t k = 0, row = tap_of(&g, &y, pixel, tap); row >= 0 && k < each; k++)
                sum += was(x, row, group * each + k) *
                       was(weight, (panel * taps + tap) * each + k, c % outputs % 16);
        compare(t, dtype, pixel, c, element(&y, i),
                epilogue(which, sum, was(vector, 0, c), was(residual, pixel, c)), (double)(taps * each + 2));
    }
}

static void test_depthwise(trial *t) {
    const fr_dtype dtype = float_dtype(t->seed % 3);
    const geometry g = draw_geometry();
    const int64_t channels = 1 + 3 * t->seed, which = PICK(0, 1, 2);
    const array *x = floats(t, dtype, FR_INTS(2, g.size[0], g.size[1], channels)),
                *weight = floats(t, dtype, FR_INTS(channels, g.kernel[0], g.kernel[1])),
                *bias = floats(t, dtype, FR_INTS(channels)), *scale = floats(t, dtype, FR_INTS(channels)),
                *shift = floats(t, dtype, FR_INTS(channels));
    fr_tensor y;
    if (!RAN(t, depthwise_convolution, &x->t, &weight->t, PAIR(kernel), PAIR(stride), PAIR(before),
             PAIR(after), PAIR(dilation), EPILOGUES[which],
             (fr_tensors){(fr_tensor[]){scale->t, shift->t}, 2}, &bias->t, &y))
        return;
    for (int64_t i = 0; i < fr_numel(&y); i += PICK(1, 2, 5)) {
        const int64_t pixel = i / channels, c = i % channels;
        double sum = was(bias, 0, c);
        for (int64_t tap = 0; tap < g.kernel[0] * g.kernel[1]; tap++) {
            const int64_t row = tap_of(&g, &y, pixel, tap);
            if (row >= 0)
                sum += was(x, row, c) * was(weight, c * g.kernel[0] + tap / g.kernel[1], tap % g.kernel[1]);
        }
        compare(t, dtype, pixel, c, element(&y, i), epilogue(which, sum, was(scale, 0, c), was(shift, 0, c)),
                11);
    }
}

static void test_overlap_add(trial *t) {
    const fr_dtype dtype = float_dtype(t->seed % 3);
    const geometry g = draw_geometry();
    const int64_t each = PICK(1, 7, 17), taps = g.kernel[0] * g.kernel[1], sizes[] = {1, 2, 5, 2, taps, each};
    const array *terms = floats(t, FR_FLOAT32, FR_INTS(1, 2 * 5 * 2 * taps * each)),
                *bias = floats(t, dtype, FR_INTS(2 * each));
    const int64_t strides[] = {0, 10 * taps * each, 2 * taps * each, taps * each, each, 1};
    fr_tensor x = terms->t, y;
    x.rank = 6, x.sizes = sizes, x.strides = strides;
    if (!RAN(t, overlap_add, &x, PAIR(size), PAIR(kernel), PAIR(stride), PAIR(before), PAIR(dilation),
             &bias->t, &dtype, &y))
        return;
    for (int64_t i = 0; i < fr_numel(&y); i++) {
        const int64_t pixel = i / (2 * each), c = i % (2 * each);
        double sum = was(bias, 0, c);
        for (int64_t term = 0; term < 10 * taps; term++)
            if (tap_of(&g, &x, term / taps, term % taps) == pixel)
                sum += was(terms, 0, ((term / taps * 2 + c / each) * taps + term % taps) * each + c % each);
        compare(t, dtype, pixel, c, element(&y, i), sum, 10);
    }
}

static void test_pool(trial *t) {
    const fr_dtype dtype = float_dtype(t->seed % 3);
    geometry g = draw_geometry();
    const int64_t channels = 1 + 2 * t->seed, how = PICK(0, 1, 2), taps = g.kernel[0] * g.kernel[1];
    for (int i = 0; i < 2; i++)
        g.before[i] = PICK(0, g.kernel[i] / 2), g.dilation[i] = how ? 1 : g.dilation[i];
    const array *x = floats(t, dtype, FR_INTS(2, g.size[0], g.size[1], channels));
    const char *const names[] = {"max", "mean", "padded_mean"};
    fr_tensor y;
    if (!RAN(t, pool, &x->t, names[how], PAIR(kernel), PAIR(stride), PAIR(before), PAIR(dilation), false, &y))
        return;
    for (int64_t i = 0; i < fr_numel(&y); i += PICK(1, 2, 5)) {
        double sum = 0, count = 0, largest = -INFINITY;
        for (int64_t tap = 0; tap < taps; tap++) {
            const int64_t row = tap_of(&g, &y, i / channels, tap);
            if (row >= 0)
                sum += was(x, row, i % channels), count++, largest = fmax(largest, was(x, row, i % channels));
        }
        compare(t, dtype, i / channels, i % channels, element(&y, i),
                how == 0 ? largest : sum / (how == 1 ? count : (double)taps), how ? 2 : 0);
    }
}

/* The share of an input in an output of linear interpolation. */
static double tent(int64_t input, int64_t output, int64_t inputs, int64_t outputs) {
    const double at =
        fmin(fmax(((double)output + 0.5) * (double)inputs / (double)outputs - 0.5, 0), (double)inputs - 1);
    return fmax(1 - fabs(at - (double)input), 0);
}

static void test_interpolate(trial *t) {
    const fr_dtype dtype = float_dtype(t->seed % 3);
    const int64_t channels = 1 + 2 * t->seed, height = PICK(1, 2), width = PICK(1, 5), rows = PICK(1, 3),
                  columns = PICK(2, 5, 35);
    const array *x = floats(t, dtype, FR_INTS(1, height, width, channels));
    fr_tensor y;
    if (!RAN(t, interpolate, &x->t, FR_INTS(rows, columns), "linear", false, &y)) return;
    for (int64_t i = 0; i < fr_numel(&y); i += PICK(1, 2, 5)) {
        const int64_t pixel = i / channels;
        double sum = 0;
        for (int64_t own = 0; own < height * width; own++)
            sum += was(x, own, i % channels) * tent(own / width, pixel / columns, height, rows) *
                   tent(own % width, pixel % columns, width, columns);
        compare(t, dtype, pixel, i % channels, element(&y, i), sum, 8);
    }
}

static void test_group_norm(trial *t) {
    const fr_dtype dtype = float_dtype(t->seed % 3);
    const int64_t groups = PICK(1, 3, 20), each = PICK(1, 2, 19), channels = groups * each,
                  pixels = PICK(1, 3, 70);
    const array *x = floats(t, dtype, FR_INTS(2, pixels, channels)),
                *weight = floats(t, dtype, FR_INTS(channels)), *bias = floats(t, dtype, FR_INTS(channels));
    fr_tensor y;
    if (!RAN(t, group_norm, &x->t, groups, &weight->t, &bias->t, 0.1, &y)) return;
    for (int64_t group = 0; group < 2 * groups; group++) {
        const int64_t first_row = group / groups * pixels, first = group % groups * each,
                      count = pixels * each;
        double mean = 0, squares = 0;
        for (int64_t i = 0; i < count; i++) {
            const double value = was(x, first_row + i / each, first + i % each);
            mean += value / (double)count, squares += value * value / (double)count;
        }
        for (int64_t i = 0; i < count; i++) {
            const int64_t row = first_row + i / each, c = first + i % each;
            compare(t, dtype, row, c, element(&y, row * channels + c),
                    (was(x, row, c) - mean) / sqrt(squares - mean * mean + 0.1) * was(weight, 0, c) +
                        was(bias, 0, c),
                    8);
        }
    }
}

int main(int count, char **words) {
    void (*const tests[])(trial *) = {test_convolution, test_depthwise,   test_overlap_add,
                                      test_pool,        test_interpolate, test_group_norm};
    return run_trials(tests, COUNT(tests), CASES, count > 1 ? words[1] : NULL);
}
