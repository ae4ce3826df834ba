/* Packed linear layers and the decoder's blocks on every tier, against plain loops in double. Run
 * `linear_test SEED` to repeat one case. */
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

static void test_mlp(trial *t) {
    const shape s = shape_of(t);
    const fr_dtype dtype = float_dtype(PICK(0, 0, 1, 2));
    const bool residual = random_below(2);
    const array *x = floats(t, dtype, FR_INTS(s.rows, s.inputs)), *norm = floats(t, dtype, FR_INTS(s.inputs));
    const layer gate = new_layer(t, dtype, s.outputs, s.inputs),
                up = new_layer(t, dtype, s.outputs, s.inputs),
                down = new_layer(t, dtype, s.inputs, s.outputs);
    number in[WIDEST] = {0}, inner[WIDEST] = {0}, out[WIDEST] = {0};
    fr_tensor half, whole;
    if (!RAN(t, gated_linear, &x->t, &gate.packed, &up.packed, s.outputs, given(gate.bias), given(up.bias),
             &norm->t, EPS, &half) ||
        !RAN(t, mlp_block, &x->t, s.outputs, &norm->t, &gate.packed, &up.packed, &down.packed,
             given(gate.bias), given(up.bias), given(down.bias), EPS, residual, &whole))
        return;
    for (int64_t row = 0; row < s.rows; row++) {
        load_row(x, row, norm, in);
        apply_gated(&gate, &up, in, inner);
        apply(&down, inner, out);
        t->name = "gated_linear";
        check_row(t, &half, row, inner, NULL);
        t->name = "mlp_block";
        check_row(t, &whole, row, out, residual ? x : NULL);
    }
}

static void rotate(number *head, const array *norm, const array *cosines, const array *sines, int64_t token) {
    const int64_t half = cosines->width / 2;
    if (norm) normalize(head, norm);
    for (int64_t d = 0; d < half; d++) {
        const number x = head[d], y = head[half + d];
        head[d] = (number){x.value * was(cosines, token, d) - y.value * was(sines, token, d),
                           x.magnitude + y.magnitude};
        head[half + d] =
            (number){y.value * was(cosines, token, half + d) + x.value * was(sines, token, half + d),
                     x.magnitude + y.magnitude};
    }
}

/* One head, in place, over `count` rows of the caches as the kernel left them. */
static void attend(number *head, const array *keys, const array *values, int64_t first, int64_t count) {
    const int64_t width = keys->width, step = keys->sizes[2];
    double sums[WIDEST] = {0}, largest = 0, total = 0, error = 0;
    for (int64_t row = first; row < first + count * step; row += step) {
        double score = 0, magnitude = 0;
        for (int64_t d = 0; d < width; d++) {
            score += head[d].value * now(keys, row, d) / sqrt((double)width);
            magnitude += head[d].magnitude * fabs(now(keys, row, d)) / sqrt((double)width);
        }
        error = fmax(error, magnitude);
        total += exp(score);
        for (int64_t d = 0; d < width; d++) {
            sums[d] += exp(score) * now(values, row, d);
            largest = fmax(largest, fabs(now(values, row, d)));
        }
    }
    for (int64_t d = 0; d < width; d++) head[d] = (number){sums[d] / total, largest * (2 + error)};
}

static void test_attention_block(trial *t) {
    if (t->seed >= 48) return;
    const int64_t B = PICK(1, 2), S = PICK(1, 1, 2, 7), K = PICK(5, 32, 41), D = PICK(2, 6, 16, 34),
                  kv_heads = PICK(1, 2), group = PICK(1, 3), heads = kv_heads * group, start = PICK(0, 3, 17),
                  L = start + S + PICK(0, 2);
    const fr_dtype dtype = float_dtype(PICK(0, 0, 1, 2)), cached = float_dtype(t->seed / 4 % 3);
    const array *x = floats(t, dtype, FR_INTS(B, S, K)), *norm = floats(t, dtype, FR_INTS(K)),
                *cosines = floats(t, dtype, FR_INTS(B, S, D)), *sines = floats(t, dtype, FR_INTS(B, S, D)),
                *keys = floats(t, cached, FR_INTS(B, L, kv_heads, D)),
                *values = floats(t, cached, FR_INTS(B, L, kv_heads, D)),
                *q_norm = maybe(t, dtype, FR_INTS(D)), *k_norm = maybe(t, dtype, FR_INTS(D));
    const layer q = new_layer(t, dtype, heads * D, K), k = new_layer(t, dtype, kv_heads * D, K),
                v = new_layer(t, dtype, kv_heads * D, K), o = new_layer(t, dtype, K, heads * D);
    number in[WIDEST] = {0}, query[WIDEST] = {0}, key[WIDEST] = {0}, value[WIDEST] = {0}, out[WIDEST] = {0};
    fr_tensor got;
    if (!RAN(t, attention_block, &x->t, &cosines->t, &sines->t, &keys->t, &values->t, start, heads, &norm->t,
             &q.packed, &k.packed, &v.packed, &o.packed, NULL, NULL, NULL, NULL, NULL, given(q.bias),
             given(k.bias), given(v.bias), given(o.bias), given(q_norm), given(k_norm), EPS, NULL, NULL, true,
             &got))
        return;
    for (int64_t token = 0; token < B * S; token++) {
        const int64_t first = token / S * L * kv_heads, position = start + token % S;
        load_row(x, token, norm, in);
        apply(&q, in, query);
        apply(&k, in, key);
        apply(&v, in, value);
        for (int64_t h = 0; h < kv_heads; h++) {
            const int64_t row = first + position * kv_heads + h;
            rotate(key + h * D, k_norm, cosines, sines, token);
            for (int64_t d = 0, i = h * D; d < D; d++, i++) {
                compare(t, cached, row, d, now(keys, row, d), key[i].value, key[i].magnitude);
                compare(t, cached, row, d, now(values, row, d), value[i].value, value[i].magnitude);
            }
        }
        for (int64_t h = 0; h < heads; h++) {
            rotate(query + h * D, q_norm, cosines, sines, token);
            attend(query + h * D, keys, values, first + h / group, position + 1);
        }
        apply(&o, query, out);
        check_row(t, &got, token, out, x);
    }
}

#define LIST(first, second) ((fr_tensors){(const fr_tensor[]){first, second}, 2})

/* Two layers that share most weights, against the blocks that the tests above check. */
static void test_decoder_layers(trial *t) {
    if (t->seed >= 12) return;
    const int64_t S = PICK(1, 7), K = 41, D = PICK(6, 16), start = 3, L = start + S;
    const fr_dtype dtype = float_dtype(t->seed % 3);
    const array *x = floats(t, dtype, FR_INTS(2, S, K)), *norm = floats(t, dtype, FR_INTS(K)),
                *angles = floats(t, dtype, FR_INTS(2, S, D));
    fr_tensor caches[4], got, wanted = x->t, between;
    for (int i = 0; i < 4; i++) caches[i] = floats(t, dtype, FR_INTS(2, L, 1, D))->t;
    const fr_tensor in = new_layer(t, dtype, D, K).packed, other = new_layer(t, dtype, D, K).packed,
                    out = new_layer(t, dtype, K, D).packed;
    const fr_tensors norms = LIST(norm->t, norm->t), ins = LIST(in, other), others = LIST(other, in),
                     outs = LIST(out, out);
    if (!RAN(t, decoder_layers, &x->t, &angles->t, &angles->t, LIST(caches[0], caches[1]),
             LIST(caches[2], caches[3]), start, 1, D, norms, ins, others, ins, outs, norms, others, ins, outs,
             NULL, NULL, NULL, NULL, NULL, NULL, NULL, EPS, NULL, NULL, &got))
        return;
    for (int i = 0; i < 2; i++) {
        if (!RAN(t, attention_block, &wanted, &angles->t, &angles->t, caches + i, caches + 2 + i, start, 1,
                 &norm->t, ins.data + i, others.data + i, ins.data + i, &out, NULL, NULL, NULL, NULL, NULL,
                 NULL, NULL, NULL, NULL, NULL, NULL, EPS, NULL, NULL, true, &between) ||
            !RAN(t, mlp_block, &between, D, &norm->t, others.data + i, ins.data + i, &out, NULL, NULL, NULL,
                 EPS, true, &wanted))
            return;
    }
    for (int64_t i = 0; i < 2 * S * K; i++) EXPECT(element(&got, i) == element(&wanted, i));
}

int main(int count, char **words) {
    void (*const tests[])(trial *) = {test_linear, test_mlp, test_attention_block, test_decoder_layers};
    tries_stand_ins = true;
    return run_trials(tests, COUNT(tests), CASES, count > 1 ? words[1] : NULL);
}
