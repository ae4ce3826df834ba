/* The rotary, LoRA, Hadamard and vocabulary kernels on every tier, against plain loops in double. Run
 * `operators_test SEED` to repeat one case. */
#include "ferrule_calls.h"
#include "trial.h"

#include <ferrule/half.h>
#include <math.h>
#include <stdlib.h>

enum { CASES = 224, WIDEST_SWEPT = 70, ADAPTERS = 3, MOST_TOKENS = 300 };

/* The seeds give each width to each of three dtypes. */
static int64_t swept(const trial *t) { return 1 + t->seed / 3 % WIDEST_SWEPT; }

typedef struct embedding {
    const array *cache;
    const int64_t *positions;
    int64_t offset;
    bool neox, inverse;
} embedding;

static void check_embedded(trial *t, const embedding *e, const array *x, const fr_tensor *got,
                           int64_t pitch) {
    const int64_t half = e->cache->width / 2;
    for (int64_t row = 0; row < x->rows; row++) {
        for (int64_t d = 0; d < x->width; d++) {
            int64_t i = d - e->offset, position = e->positions[row / x->sizes[1]];
            double own = was(x, row, d), other = 0;
            bool turns = 0 <= i && i < 2 * half;
            if (turns) {
                bool second = e->neox ? i >= half : i % 2;
                int64_t pair = e->neox ? i % half : i / 2, distance = e->neox ? half : 1;
                own *= was(e->cache, position, pair);
                other = was(x, row, second ? d - distance : d + distance) *
                        was(e->cache, position, half + pair) * (second != e->inverse ? 1 : -1);
            }
            compare(t, got->dtype, row, d, element(got, row * pitch + d), own + other,
                    turns ? fabs(own) + fabs(other) : 0);
        }
    }
}

static void test_embedding(trial *t) {
    const fr_dtype dtype = float_dtype(t->seed % 3);
    const int64_t tokens = t->seed % 41 ? PICK(1, 3) : 99, width = 2 * swept(t), size = width + PICK(0, 0, 5);
    int64_t positions[MOST_TOKENS];
    for (int64_t i = 0; i < tokens; i++) positions[i] = random_below(3);
    const fr_tensor *given = integers(t, positions, tokens, random_below(2));
    const array *cache = floats(t, random_below(2) ? dtype : FR_FLOAT32, FR_INTS(3, width));
    for (int neox = 0; neox < 2; neox++) {
        embedding e = {cache, positions, random_below(size - width + 1), neox, random_below(2)};
        const array *query = floats(t, dtype, FR_INTS(tokens, 4, size)),
                    *key = random_below(4) ? floats(t, dtype, FR_INTS(tokens, 2, size)) : NULL;
        const fr_tensor *keys = key ? &key->t : NULL;
        fr_tensor out[2];
        if (!RAN(t, rotary_embedding, given, &query->t, keys, size, &cache->t, neox, e.offset, e.inverse, out,
                 out + 1))
            return;
        check_embedded(t, &e, query, out, size);
        if (key) check_embedded(t, &e, key, out + 1, size);
        RAN(t, rotary_embedding_, given, &query->t, keys, size, &cache->t, neox, e.offset, e.inverse);
        check_embedded(t, &e, query, &query->t, query->pitch);
        if (key) check_embedded(t, &e, key, keys, key->pitch);
    }
}

typedef struct partial {
    const array *x, *cos, *sin;
    int64_t start;
} partial;

static void check_multiplied(trial *t, const partial *p, bool transposed, const fr_tensor *got,
                             int64_t pitch) {
    const int64_t *sizes = p->x->sizes, *table = p->cos->sizes;
    for (int64_t row = 0; row < p->x->rows; row++) {
        int64_t b = row / sizes[2] / sizes[1], s = row / sizes[2] % sizes[1], n = row % sizes[2],
                entry = (b % table[0] * table[1] + s % table[1]) * table[2] + n % table[2];
        for (int64_t d = 0; d < p->x->width; d++) {
            int64_t i = d - p->start;
            double own = was(p->x, row, d), other = 0;
            bool turns = 0 <= i && i < p->cos->width;
            if (turns) {
                int64_t sine = transposed ? i ^ 1 : i;
                own *= was(p->cos, entry, i);
                other = was(p->x, row, p->start + (i ^ 1)) * was(p->sin, entry, sine) * (sine % 2 ? 1 : -1);
            }
            compare(t, got->dtype, row, d, element(got, row * pitch + d), own + other,
                    turns ? fabs(own) + fabs(other) : 0);
        }
    }
}

static void test_partial(trial *t) {
    const fr_dtype dtype = float_dtype(t->seed % 3), table_dtype = random_below(2) ? dtype : FR_FLOAT32;
    const int64_t tokens = t->seed % 41 ? 2 : 99, width = 2 * swept(t), size = width + PICK(0, 0, 5);
    const int64_t batches = PICK(1, 2), rows = PICK(1, tokens), heads = PICK(1, 3);
    partial p = {.start = random_below(size - width + 1)};
    p.x = floats(t, dtype, FR_INTS(2, tokens, 3, size));
    p.cos = floats(t, table_dtype, FR_INTS(batches, rows, heads, width));
    p.sin = floats(t, table_dtype, FR_INTS(batches, rows, heads, width));
    const fr_ints span = FR_INTS(p.start, p.start + width);
    fr_tensor out;
    if (RAN(t, partial_rotary_mul, &p.x->t, &p.cos->t, &p.sin->t, "interleave", span, &out))
        check_multiplied(t, &p, false, &out, size);
    if (RAN(t, partial_rotary_mul_backward, &p.x->t, &p.cos->t, &p.sin->t, "interleave", span, &out))
        check_multiplied(t, &p, true, &out, size);
    RAN(t, partial_rotary_mul_, &p.x->t, &p.cos->t, &p.sin->t, "interleave", span);
    check_multiplied(t, &p, false, &p.x->t, p.x->pitch);
}

/* A value, and the total size of the terms that it was summed from. */
typedef struct sum {
    double value, magnitude;
} sum;

static sum *sums_of(const array *x, int64_t row) {
    sum *sums = calloc((size_t)x->width, sizeof *sums);
    for (int64_t k = 0; k < x->width; k++) sums[k] = (sum){was(x, row, k), fabs(was(x, row, k))};
    return sums;
}

/* Frees `x`. */
static sum *times_adapter(sum *x, const array *weight, int64_t adapter, double scale) {
    sum *sums = calloc((size_t)weight->sizes[1], sizeof *sums);
    for (int64_t j = 0; j < weight->sizes[1]; j++) {
        for (int64_t k = 0; k < weight->width; k++) {
            double factor = scale * was(weight, adapter * weight->sizes[1] + j, k);
            sums[j].value += factor * x[k].value;
            sums[j].magnitude += fabs(factor) * x[k].magnitude;
        }
    }
    free(x);
    return sums;
}

/* Without `up` y is set, and with it y is added to. */
static void check_adapted(trial *t, const int64_t *adapters, const array *x, const array *down,
                          const array *up, const array *y, int64_t offset) {
    for (int64_t row = 0; row < y->rows; row++) {
        sum *sums = sums_of(x, row);
        if (adapters[row] >= 0 && down) sums = times_adapter(sums, down, adapters[row], 0.75);
        if (adapters[row] >= 0 && up) sums = times_adapter(sums, up, adapters[row], 1);
        const int64_t written = adapters[row] < 0 ? 0 : up ? up->sizes[1] : y->width;
        for (int64_t d = 0; d < y->width; d++) {
            sum wanted = {was(y, row, d), 0};
            if (offset <= d && d < offset + written) {
                double kept = up ? wanted.value : 0;
                wanted = (sum){kept + sums[d - offset].value, fabs(kept) + sums[d - offset].magnitude};
            }
            compare(t, y->t.dtype, row, d, now(y, row, d), wanted.value, wanted.magnitude);
        }
        free(sums);
    }
}

static void test_lora(trial *t) {
    const bool many = t->seed % 50 == 7, lengthy = t->seed % 50 == 8, segments = random_below(2);
    const int64_t tokens = many ? MOST_TOKENS : 1 + random_below(20),
                  rank = many ? PICK(15, 16, 30, 41) : 1 + (swept(t) * 11) % 41,
                  inputs = swept(t) + (lengthy                 ? 1030
                                       : many && t->seed > 100 ? 520
                                                               : 0),
                  outputs = 1 + WIDEST_SWEPT - swept(t) + (lengthy ? 1030 : 0), offset = PICK(0, 3),
                  width = offset + outputs + PICK(0, 0, 2);
    int64_t adapters[MOST_TOKENS], runs[MOST_TOKENS], lengths[MOST_TOKENS], count = 0;
    for (int64_t row = 0; row < tokens; count++) {
        runs[count] = many && count == 0 ? ADAPTERS - 1 : random_below(ADAPTERS + 1) - 1;
        lengths[count] = many && count == 0 ? 140 : 1 + random_below(7);
        for (int64_t i = 0; i < lengths[count] && row < tokens; i++) adapters[row++] = runs[count];
    }
    const fr_tensor *indices = integers(t, adapters, tokens, random_below(2)),
                    *run_indices = integers(t, runs, count, random_below(2)),
                    *run_lengths = integers(t, lengths, count, random_below(2));
    const fr_dtype weights = float_dtype(t->seed % 3), x_dtype = float_dtype(random_below(3)),
                   y_dtype = random_below(2) ? weights : float_dtype(random_below(3));
    const array *x = floats(t, x_dtype, FR_INTS(tokens, inputs)),
                *inner = floats(t, x_dtype, FR_INTS(tokens, rank)),
                *down = floats(t, weights, FR_INTS(ADAPTERS, rank, inputs)),
                *up = floats(t, weights, FR_INTS(ADAPTERS, outputs, rank)),
                *y = floats(t, y_dtype, FR_INTS(tokens, rank));
    if (segments)
        RAN(t, sgmv_shrink, &x->t, &down->t, run_indices, run_lengths, &y->t, 0.75);
    else
        RAN(t, bgmv_shrink, &x->t, &down->t, indices, &y->t, 0.75);
    check_adapted(t, adapters, x, down, NULL, y, 0);
    y = floats(t, y_dtype, FR_INTS(tokens, width));
    if (segments)
        RAN(t, sgmv_expand, &inner->t, &up->t, run_indices, run_lengths, &y->t, offset, outputs);
    else
        RAN(t, bgmv_expand, &inner->t, &up->t, indices, &y->t, offset, outputs);
    check_adapted(t, adapters, inner, NULL, up, y, offset);
    y = floats(t, y_dtype, FR_INTS(tokens, width));
    RAN(t, lora_add_, &x->t, &down->t, &up->t, indices, &y->t, 0.75, offset);
    check_adapted(t, adapters, x, down, up, y, offset);
}

static double williamson(int64_t order, int64_t row, int64_t column) {
    static const char *const first_rows[3][4] = {{"+++", "+--", "+--", "+--"},
                                                 {"+----", "+----", "++--+", "+-++-"},
                                                 {"+------", "++----+", "+-+--+-", "+--++--"}};
    static const char *const blocks[4] = {"+A+B+C+D", "-B+A-D+C", "-C+D+A-B", "-D-C+B+A"};
    const int64_t n = order / 4;
    if (n == 0) return 1;
    const char *block = blocks[row / n] + 2 * (column / n);
    return first_rows[order / 8 - 1][block[1] - 'A'][(column % n + n - row % n) % n] == block[0] ? 1 : -1;
}

/* H(2m) is [[H(m), H(m)], [H(m), -H(m)]]. */
static void sylvester(double *v, int64_t length) {
    for (int64_t half = length / 2; half > 0; half /= 2) {
        for (int64_t i = 0; i < length; i++) {
            if (i & half) continue;
            double first = v[i];
            v[i] = first + v[i + half];
            v[i + half] = first - v[i + half];
        }
    }
}

static void test_hadamard(trial *t) {
    const int64_t order = (const int64_t[]){1, 12, 20, 28}[t->seed / 4 % 4], stages = t->seed / 16 % 14,
                  span = INT64_C(1) << (order == 1 ? stages + (stages > 11) : stages % 10),
                  length = order * span, blocks = length > 1000 ? 1 : PICK(1, 1, 3),
                  rows = t->seed % 13 ? 2 : 2 + 40000 / (length * blocks);
    const array *x = floats(t, float_dtype(t->seed % 4), FR_INTS(rows, blocks * length));
    const bool inverse = random_below(2);
    fr_tensor out;
    if (!RAN(t, hadamard_transform, &x->t, blocks > 1 ? &length : NULL, inverse, NULL, &out)) return;
    for (int64_t block = 0; block < rows * blocks; block++) {
        double *v = x->old + block * length, squares = 0;
        for (int64_t i = 0; i < length; i++) squares += v[i] * v[i];
        for (int64_t q = 0; q < order; q++) sylvester(v + q * span, span);
        for (int64_t i = 0; i < length; i++) {
            double wanted = 0;
            for (int64_t p = i / span, q = 0; q < order; q++)
                wanted +=
                    (inverse ? williamson(order, q, p) : williamson(order, p, q)) * v[q * span + i % span];
            /* Roundings add up like a random walk, in the kernel and, for float64, here too. */
            compare(t, out.dtype, block, i, element(&out, block * length + i), wanted / sqrt((double)length),
                    3 * sqrt(squares / (double)length));
        }
    }
}

static void test_vocabulary(trial *t) {
    const bool narrow = t->seed % 2;
    const int64_t count = t->seed % 100 < 2 ? 40001 : swept(t), largest = narrow ? INT32_MAX : INT64_MAX,
                  start = PICK(0, 5, largest - 30), end = start + PICK(0, 9), added = end + PICK(0, 4),
                  added_end = added + PICK(0, 6);
    int64_t *ids = calloc((size_t)count, sizeof *ids);
    for (int64_t i = 0; i < count; i++)
        ids[i] = random_below(8) ? start - 3 + random_below(26) : PICK(-largest - 1, -1, largest);
    fr_tensor rows, mask;
    t->right = RAN(t, get_masked_input_and_mask, integers(t, ids, count, narrow), start, end, 7, added,
                   added_end, &rows, &mask);
    for (int64_t i = 0; t->right && i < count; i++) {
        int64_t v = ids[i], row = start <= v && v < end         ? v - start
                                  : added <= v && v < added_end ? v - added + (end - start) + 7
                                                                : -1;
        t->right = EXPECT_THAT(
            fr_index_at(&rows, i) == fr_max(row, 0) && ((uint8_t *)mask.data)[i] == (row < 0),
            "%s, seed %lld: the id %lld is mapped wrongly", t->tier, (long long)t->seed, (long long)v);
    }
    free(ids);
}

int main(int count, char **words) {
    void (*const tests[])(trial *) = {test_embedding, test_partial, test_lora, test_hadamard,
                                      test_vocabulary};
    return run_trials(tests, COUNT(tests), CASES, count > 1 ? words[1] : NULL);
}
