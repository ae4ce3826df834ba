/* The named formats on every tier, against plain loops in double. The inputs lose nothing when they are
 * rounded, so a sum that saturates shows. Run `quantized_test SEED` to repeat one case. */
#include "ferrule_calls.h"
#include "trial.h"

#include <math.h>

enum {
    SWEPT_ROWS = 7,
    SWEPT_PANELS = 4,
    SWEPT = 4 * SWEPT_ROWS * SWEPT_PANELS,
    CASES = SWEPT + 20,
    BLOCK = 64
};

static const char *const formats[] = {"rotated_int8_v1", "rotated_int4_v1", "affine_int4_g32_v1",
                                      "affine_int4_g128_v1"};

typedef struct shape {
    int64_t rows, outputs, inputs;
} shape;

/* After the sweep: expanded weights, AMX's two halves, many chunks, many passes, and many blocks for one row.
 */
static shape shape_of(const trial *t) {
    static const shape large[] = {{19, 70, 330}, {50, 33, 256}, {20, 20, 2100}, {531, 17, 70}, {1, 300, 290}};
    if (t->seed >= SWEPT) return large[(t->seed - SWEPT) / 4];
    return (shape){1 + t->seed / 4 % SWEPT_ROWS,
                   16 * (1 + t->seed / 4 / SWEPT_ROWS) - (random_below(2) ? 0 : random_below(16)),
                   PICK(2, 31, 64, 75, 128, 256, 300)};
}

static float *row_of(const array *a, int64_t row) { return (float *)a->t.data + row * a->pitch; }

static void store_levels(const int64_t levels[BLOCK], bool rotated, float *to, int64_t count) {
    for (int64_t k = 0; k < count; k++) {
        int64_t sum = 0;
        for (int64_t j = 0; j < BLOCK; j++) sum += __builtin_parityll(j & k) ? -levels[j] : levels[j];
        to[k] = rotated ? (float)sum / 8 : (float)levels[k];
    }
}

/* Each group's largest level is 127, and so is the largest sum of a pair where the format rotates. */
static void fill_inputs(float *row, int64_t count, bool rotated) {
    const int64_t sign = PICK(-1, 0, 1);
    for (int64_t first = 0; first < count; first += BLOCK) {
        int64_t levels[BLOCK];
        for (int64_t k = 0; k < BLOCK; k++)
            levels[k] = sign ? sign * (rotated ? 63 + k % 2 : 127) : random_below(127) - 63;
        for (int64_t k = 0; !sign && k < BLOCK; k += 32) levels[k] = 127, levels[k + 1] = -127;
        /* In a short block, only what the padding leaves whole. */
        for (int64_t k = 0; rotated && count - first < BLOCK && k < BLOCK; k++)
            levels[k] = k % 2 ? -127 : 127;
        store_levels(levels, rotated, row + first, fr_min(BLOCK, count - first));
    }
}

/* One level everywhere is the format's largest, or for an affine one, next to a smaller. */
static void fill_extreme_weights(float *row, int64_t count, bool rotated) {
    const int64_t level = PICK(-1, 1);
    int64_t levels[BLOCK];
    for (int64_t k = 0; k < BLOCK; k++) levels[k] = !rotated && k % 32 == 0 ? -3 : level;
    for (int64_t first = 0; first < count; first += BLOCK)
        store_levels(levels, rotated, row + first, fr_min(BLOCK, count - first));
}

static void test_format(trial *t) {
    const char *format = formats[t->seed % 4];
    const bool rotated = t->seed % 4 < 2;
    const shape s = shape_of(t);
    const array *x = allocate(t, FR_FLOAT32, FR_INTS(s.rows, s.inputs), 0),
                *w = floats(t, FR_FLOAT32, FR_INTS(s.outputs, s.inputs));
    int64_t ids[300];
    for (int64_t row = 0; row < s.rows; row++) fill_inputs(row_of(x, row), s.inputs, rotated);
    for (int64_t n = 0; n < s.outputs; n++) ids[n] = n;
    for (int64_t n = 0; n < s.outputs; n += 3) fill_extreme_weights(row_of(w, n), s.inputs, rotated);
    fr_tensor packed, held, got, alone;
    const array *typical = floats(t, FR_FLOAT32, FR_INTS(2, s.inputs));
    for (int64_t k = 0; k < 2 * s.inputs; k++)
        row_of(typical, k % 2)[k / 2] /= 64; /* so that the bounds below hold */
    if (!(rotated && t->seed & 4 ? RAN(t, quantize_with_feedback, &w->t, format, &typical->t, NULL, &packed)
                                 : RAN(t, quantize_weight, &w->t, format, NULL, &packed)) ||
        !RAN(t, quantized_embedding, integers(t, ids, s.outputs, false), &packed, s.outputs, s.inputs, format,
             NULL, NULL, &held) ||
        !RAN(t, quantized_linear, &TENSOR(row_of(x, s.rows - 1), FR_FLOAT32, s.inputs), &packed, s.outputs,
             format, NULL, NULL, &alone) ||
        !RAN(t, quantized_linear, &x->t, &packed, s.outputs, format, NULL, NULL, &got))
        return;
    for (int64_t n = 0; n < s.outputs; n++) {
        const float *weights = (const float *)held.data + n * s.inputs;
        double error = 0, size = 0;
        for (int64_t k = 0; k < s.inputs; k++) {
            error = hypot(error, weights[k] - now(w, n, k));
            size = hypot(size, now(w, n, k));
        }
        /* Rounding to 8 bits errs by 1.4% where a span peaks at six deviations. */
        EXPECT_THAT(error <= (t->seed % 4 ? 0.15 : 0.014) * size,
                    "%s, seed %lld: row %lld of %s is off by %g", t->tier, (long long)t->seed, (long long)n,
                    format, error / size);
        for (int64_t row = 0; row < s.rows; row++) {
            double sum = 0, squares = 0;
            for (int64_t k = 0; k < s.inputs; k++) {
                sum += (double)row_of(x, row)[k] * weights[k];
                squares += (double)row_of(x, row)[k] * row_of(x, row)[k];
            }
            compare(t, FR_FLOAT32, row, n, element(&got, row * s.outputs + n), sum, 2 * sqrt(squares) * size);
        }
        compare(t, FR_FLOAT32, 0, n, element(&alone, n), element(&got, (s.rows - 1) * s.outputs + n), 0);
    }
}

/* The first weight of a block whose factors are 2^-7, in those units. */
static int first_weight(int64_t size, const uint8_t *b) {
    static const int fp4[] = {0, 1, 2, 3, 4, 6, 8, 12};
    switch (size) {
    case 17: return b[1] & 8 ? -fp4[b[1] & 7] : fp4[b[1] & 7];
    case 18: return (b[2] & 15) - 8;
    case 22: return (b[6] & 15) + (b[2] & 1) * 16 - 16;
    case 24: return (b[8] & 15) + (b[4] & 1) * 16 + 1;
    case 34: return (int8_t)b[2];
    case 144: return (b[4] & 63) * (b[16] & 15) - (b[8] & 63);
    case 176: return (b[4] & 63) * ((b[48] & 15) + (b[16] & 1) * 16) - (b[8] & 63);
    default: return (int8_t)b[192] * ((b[0] & 15) + (b[128] & 3) * 16 - 32);
    }
}

/* Each block's factors are 2^-7, and its other bytes random. */
static void test_blocks(trial *t) {
    static const struct {
        const char *format;
        int64_t size, factors, factor_bytes;
    } types[] = {{"gguf_mxfp4_v1", 17, 0, 1},   {"gguf_int4_0_v1", 18, 0, 2},   {"gguf_int5_0_v1", 22, 0, 2},
                 {"gguf_int5_1_v1", 24, 0, 4},  {"gguf_int8_0_v1", 34, 0, 2},   {"gguf_int4_k_v1", 144, 0, 4},
                 {"gguf_int5_k_v1", 176, 0, 4}, {"gguf_int6_k_v1", 210, 208, 2}};
    if (t->seed >= 40) return;
    const char *format = types[t->seed % 8].format;
    const int64_t size = types[t->seed % 8].size, groups = size < 128 ? PICK(1, 8, 11) : PICK(1, 2),
                  inputs = groups * (size < 128 ? 32 : 256), rows = PICK(1, 3, 13, 25), outputs = PICK(5, 33);
    const array *x = allocate(t, FR_FLOAT32, FR_INTS(rows, inputs), 0),
                *blocks = allocate(t, FR_UINT8, FR_INTS(outputs, groups, size), 0);
    int64_t ids[33];
    for (int64_t row = 0; row < rows; row++) fill_inputs(row_of(x, row), inputs, false);
    for (int64_t n = 0; n < outputs; n++) ids[n] = n;
    for (int64_t i = 0; i < outputs * groups * size; i++) {
        const int64_t place = i % size - types[t->seed % 8].factors, factor = size == 17 ? 121 : i % 2 * 0x20;
        ((uint8_t *)blocks->t.data)[i] =
            (uint8_t)(place >= 0 && place < types[t->seed % 8].factor_bytes ? factor : random_below(256));
    }
    fr_tensor packed, held, got;
    if (!RAN(t, pack_blocks, &blocks->t, format, &packed) ||
        !RAN(t, quantized_embedding, integers(t, ids, outputs, false), &packed, outputs, inputs, format, NULL,
             NULL, &held) ||
        !RAN(t, quantized_linear, &x->t, &packed, outputs, format, NULL, NULL, &got))
        return;
    for (int64_t i = 0, n = 0; i < rows * outputs; i++, n = i % outputs) {
        const int first = first_weight(size, fr_at(&blocks->t, n * groups * size));
        double sum = 0;
        for (int64_t k = 0; k < inputs; k++)
            sum += row_of(x, i / outputs)[k] * element(&held, n * inputs + k);
        compare(t, FR_FLOAT32, 0, n, element(&held, n * inputs), first / 128.0, 0);
        compare(t, FR_FLOAT32, i / outputs, n, element(&got, i), sum, 127.0 * (double)inputs);
    }
}

int main(int count, char **words) {
    void (*const tests[])(trial *) = {test_format, test_blocks};
    tries_stand_ins = true;
    return run_trials(tests, COUNT(tests), CASES, count > 1 ? words[1] : NULL);
}
