/* Random numbers, the compiler primitives and pooling on every tier, against plain loops. Each buffer lies
 * against an inaccessible page. */
#include "ferrule_calls.h"
#include "support.h"

#include <ferrule/half.h>
#include <math.h>

static const fr_dtype floats[] = {FR_FLOAT32, FR_BFLOAT16, FR_FLOAT16, FR_FLOAT64};
static fr_context *ctx;
static const char *tier;
static int case_number;

#define CHECK(condition) EXPECT_THAT(condition, "%s, case %d: %s", tier, case_number, #condition)

static double load(const fr_tensor *t, int64_t offset) {
    return t->dtype == FR_FLOAT64 ? ((double *)t->data)[offset] : fr_load_float(t->data, offset, t->dtype);
}

static void store(const fr_tensor *t, int64_t offset, double value) {
    if (t->dtype == FR_FLOAT64)
        ((double *)t->data)[offset] = value;
    else
        fr_store_float(t->data, offset, t->dtype, (float)value);
}

/* Gives a dense tensor its memory, filled with multiples of 1/4 in [-4, 4], so that ties are common. */
static void fill(fr_tensor *t) {
    t->data = fenced_new(fr_numel(t) * fr_dtype_size(t->dtype), random_below(4) != 0);
    for (int64_t i = 0; i < fr_numel(t); i++) store(t, i, (double)(random_below(33) - 16) / 4);
}

static void add_specials(const fr_tensor *t, int64_t count) {
    const double specials[] = {NAN, INFINITY, -INFINITY, -INFINITY, -0.0};
    while (count-- > 0) store(t, random_below(fr_numel(t)), specials[random_below(COUNT(specials))]);
}

static bool same(double a, double b) { return isnan(b) ? isnan(a) : a == b && !signbit(a) == !signbit(b); }

static bool near(double got, double wanted, fr_dtype dtype) {
    double tolerance = dtype == FR_BFLOAT16 ? 0x1.01p-8 : dtype == FR_FLOAT16 ? 0x1.01p-11 : 2e-6;
    return isnan(wanted) ? isnan(got) : fabs(got - wanted) <= tolerance * fabs(wanted);
}

static fr_dtype any_float(void) { return floats[random_below(COUNT(floats))]; }

static uint64_t philox(uint32_t key, uint32_t index) {
    uint32_t c[4] = {index};
    for (uint32_t round = 0; round < 10; round++) {
        uint64_t p = (uint64_t)c[0] * 0xD2511F53u, q = (uint64_t)c[2] * 0xCD9E8D57u;
        c[0] = (uint32_t)(q >> 32) ^ c[1] ^ (key + round * 0x9E3779B9u);
        c[2] = (uint32_t)(p >> 32) ^ c[3] ^ (round * 0xBB67AE85u);
        c[1] = (uint32_t)q;
        c[3] = (uint32_t)p;
    }
    return c[0] | (uint64_t)c[1] << 32;
}

static float unit(uint64_t word) { return (float)(word & INT32_MAX) * 0x1.fffffep-32f; }

static void test_random(void) {
    int64_t count = case_number < 36 ? case_number : random_below(13000),
            key = random_below(INT64_MAX) - INT64_MAX / 2;
    int64_t low = -1 - (random_below(INT64_MAX) >> random_below(64)),
            high = random_below(INT64_MAX) >> random_below(64);
    fr_tensor seed = {.data = &key, .dtype = FR_INT64}, uniform, normal, integers;
    if (!EXPECT_OK(ctx, ferrule_random_call(ctx, FR_INTS(count), &seed, "rand", &uniform)) ||
        !EXPECT_OK(ctx, ferrule_random_call(ctx, FR_INTS(count), &seed, "randn", &normal)) ||
        !EXPECT_OK(ctx, ferrule_randint_call(ctx, low, high, FR_INTS(count), &seed, &integers)))
        return;
    for (int64_t i = 0; i < count; i++) {
        uint64_t bits = philox((uint32_t)key, (uint32_t)i);
        double radius = sqrt(-2.0 * logf(1 - unit(bits)));
        CHECK(load(&uniform, i) == unit(bits));
        CHECK(fabs(load(&normal, i) - radius * cos(2 * M_PI * (1 - unit(bits >> 32)))) <= 3e-6);
        CHECK((uint64_t)fr_index_at(&integers, i) == (uint64_t)low + bits % ((uint64_t)high - (uint64_t)low));
    }
}

static void test_force_stride_order(void) {
    const fr_dtype dtypes[] = {FR_INT8, FR_INT16, FR_INT32, FR_INT64};
    int64_t planes = 1 + random_below(3), rows = 1 + random_below(case_number % 3 ? 150 : 18),
            columns = 1 + random_below(case_number % 5 ? 150 : 18);
    int64_t pitch = rows + random_below(2);
    fr_tensor x = TENSOR(NULL, dtypes[case_number % 4], planes, rows, columns), out;
    int64_t size = fr_dtype_size(x.dtype), count = fr_numel(&x);
    x.data = fenced_new(count * size, random_below(2));
    for (int64_t i = 0; i < count * size; i++) ((uint8_t *)x.data)[i] = (uint8_t)random_below(256);
    if (EXPECT_OK(ctx, ferrule_force_stride_order_call(ctx, &x, FR_INTS(pitch * columns, 1, pitch), &out)))
        for (int64_t i = 0; i < count; i++)
            CHECK(memcmp(fr_at(&out, fr_offset(&out, 3, i)), fr_at(&x, i), (size_t)size) == 0);
    fenced_free(x.data);
}

static void test_fma(void) {
    int64_t columns = case_number < 70 ? case_number + 1 : 1 + random_below(2500),
            rows = 1 + random_below(20), sizes[3][2];
    fr_tensor in[3], out;
    fr_dtype dtype = any_float();
    for (int i = 0; i < 3; i++) {
        sizes[i][0] = i && random_below(3) == 0 ? 1 : rows;
        sizes[i][1] = i && random_below(3) == 0 ? 1 : columns;
        in[i] = (fr_tensor){.dtype = dtype, .rank = 2, .sizes = sizes[i]};
        fill(&in[i]);
        add_specials(&in[i], fr_numel(&in[i]) / 50);
    }
    bool ran = EXPECT_OK(ctx, ferrule_fma_call(ctx, &in[0], &in[1], &in[2], &out));
    for (int64_t at = 0; ran && at < rows * columns; at++) {
        double terms[3], room;
        for (int i = 0; i < 3; i++)
            terms[i] = load(&in[i], at / columns % sizes[i][0] * sizes[i][1] + at % sizes[i][1]);
        fr_tensor wanted = {.data = &room, .dtype = dtype};
        store(&wanted, 0, terms[0] * terms[1] + terms[2]); /* exact until it is stored */
        CHECK(same(load(&out, at), load(&wanted, 0)));
    }
    for (int i = 0; i < 3; i++) fenced_free(in[i].data);
}

/* 3 * (1 + epsilon) is a tie, which a c too small for float32 to add must still decide. */
static void test_fma_rounds_once(void) {
    fr_dtype dtype = floats[1 + case_number % 2];
    double epsilon = dtype == FR_BFLOAT16 ? 0x1p-7 : 0x1p-10, sign = case_number % 4 < 2 ? 1 : -1;
    const double terms[] = {3, 1 + epsilon, sign * 0x1p-24};
    fr_tensor shape = TENSOR(NULL, dtype, case_number + 1), in[3] = {shape, shape, shape}, out;
    for (int i = 0; i < 3; i++) {
        fill(&in[i]);
        for (int64_t j = 0; j <= case_number; j++) store(&in[i], j, terms[i]);
    }
    if (EXPECT_OK(ctx, ferrule_fma_call(ctx, &in[0], &in[1], &in[2], &out)))
        for (int64_t j = 0; j <= case_number; j++) CHECK(load(&out, j) == 3 + (3 + sign) * epsilon);
    for (int i = 0; i < 3; i++) fenced_free(in[i].data);
}

static void test_softmax(void) {
    const int64_t shapes[][3] = {{40, 70, 1}, {3, 5000, 1},  {1, 50000, 1},
                                 {4, 30, 40}, {2, 1300, 20}, {2, 12, 2200}};
    const int64_t *most = shapes[case_number % COUNT(shapes)];
    int64_t outer = 1 + random_below(most[0]), length = 1 + random_below(most[1]),
            inner = 1 + random_below(most[2]);
    fr_tensor x = TENSOR(NULL, any_float(), outer, length, inner), maxima, sums;
    fill(&x);
    add_specials(&x, random_below(4));
    for (int64_t i = 0, masked = random_below(3) * length / 2; i < masked; i++)
        store(&x, i * inner, -INFINITY);
    bool ran = EXPECT_OK(ctx, ferrule_prepare_softmax_online_call(ctx, &x, 1, &maxima, &sums));
    for (int64_t at = 0; ran && at < outer * inner; at++) {
        int64_t first = at / inner * length * inner + at % inner;
        double max = -INFINITY, sum = 0;
        for (int64_t i = 0; i < length; i++) {
            double entry = load(&x, first + i * inner);
            if (entry > max || isnan(entry)) max = entry;
        }
        for (int64_t i = 0; i < length; i++) sum += exp(load(&x, first + i * inner) - max);
        CHECK(isnan(max) ? isnan(load(&maxima, at)) : load(&maxima, at) == max);
        CHECK(near(load(&sums, at), sum, x.dtype));
    }
    fenced_free(x.data);
}

/* x[:, index] = values, or x[:, mask] = values. */
static void test_index_put(void) {
    int64_t outer = 1 + random_below(3), rows = 1 + random_below(60),
            count = 1 + random_below(case_number % 2 ? 600 : 9);
    int64_t width = 1 + random_below(case_number % 3 ? 70 : count < 10 ? 9000 : 1), picks[600];
    bool accumulate = random_below(2), masked = case_number % 5 == 0;
    if (width > 70) rows = rows % 5 + 1;
    fr_tensor x = TENSOR(NULL, any_float(), outer, rows, width), wanted = x;
    fr_tensor indices[2] = {{0}, TENSOR(NULL, masked ? FR_BOOL : FR_INT64, masked ? rows : count)};
    indices[1].data = fenced_new(fr_numel(&indices[1]) * fr_dtype_size(indices[1].dtype), true);
    if (masked) count = 0;
    for (int64_t i = 0; i < fr_numel(&indices[1]); i++) {
        if (masked) {
            ((bool *)indices[1].data)[i] = random_below(2);
            if (((bool *)indices[1].data)[i]) picks[count++] = i;
        } else {
            picks[i] = random_below(rows);
            ((int64_t *)indices[1].data)[i] = picks[i] - (case_number % 4 < 2 ? random_below(2) * rows : 0);
        }
    }
    fr_tensor values = TENSOR(NULL, x.dtype, count, width);
    fill(&x), fill(&wanted), fill(&values);
    size_t bytes = (size_t)(fr_numel(&x) * fr_dtype_size(x.dtype));
    memcpy(wanted.data, x.data, bytes);
    for (int64_t i = 0; i < outer * count * width; i++) {
        int64_t at = (i / width / count * rows + picks[i / width % count]) * width + i % width;
        store(&wanted, at, load(&values, i % (count * width)) + (accumulate ? load(&wanted, at) : 0));
    }
    EXPECT_OK(ctx, ferrule_index_put__call(ctx, &x, (fr_tensors){indices, 2}, &values, accumulate,
                                           random_below(2)));
    if (!masked) {
        ((int64_t *)indices[1].data)[count - 1] = random_below(2) ? rows : INT64_MIN;
        EXPECT_ERROR(ctx, ferrule_index_put__call(ctx, &x, (fr_tensors){indices, 2}, &values, true, false),
                     "indices[1] must be in");
    }
    CHECK(memcmp(x.data, wanted.data, bytes) == 0);
    fenced_free(x.data), fenced_free(wanted.data), fenced_free(values.data), fenced_free(indices[1].data);
}

typedef struct pooling {
    int64_t input[2], kernel[2], stride[2], padding[2], dilation[2];
} pooling;

/* The winner's index in its plane, or -1. */
static int64_t winner_of(const pooling *p, const fr_tensor *x, int64_t plane, int64_t row, int64_t column,
                         double *best) {
    int64_t winner = -1;
    *best = -INFINITY;
    for (int64_t tap = 0; tap < p->kernel[0] * p->kernel[1]; tap++) {
        int64_t h = row * p->stride[0] - p->padding[0] + tap / p->kernel[1] * p->dilation[0];
        int64_t w = column * p->stride[1] - p->padding[1] + tap % p->kernel[1] * p->dilation[1];
        if (h < 0 || h >= p->input[0] || w < 0 || w >= p->input[1]) continue;
        double seen = load(x, fr_offset(x, 2, plane) + h * x->strides[2] + w * x->strides[3]);
        if (winner < 0 || seen > *best || isnan(seen)) *best = seen, winner = h * p->input[1] + w;
    }
    return winner;
}

static void check_pooling(const pooling *p, const fr_tensor *x) {
    fr_ints input = {p->input, 2}, kernel = {p->kernel, 2}, stride = {p->stride, 2},
            padding = {p->padding, 2}, dilation = {p->dilation, 2};
    fr_tensor values, offsets, indices, gradient;
    if (!EXPECT_OK(ctx, ferrule_max_pool2d_with_offsets_call(ctx, x, kernel, stride, padding, dilation,
                                                             random_below(2), &values, &offsets)) ||
        !EXPECT_OK(ctx, ferrule_max_pool2d_offsets_to_indices_call(ctx, &offsets, kernel, input, stride,
                                                                   padding, dilation, &indices)) ||
        !EXPECT_OK(ctx, ferrule_max_pool2d_backward_call(ctx, &values, &offsets, kernel, input, stride,
                                                         padding, dilation, &gradient)))
        return;
    int64_t width = values.sizes[3], area = values.sizes[2] * width, input_area = fr_product(input);
    double *sums = fenced_new(input_area * 8, true);
    for (int64_t plane = 0; plane < x->sizes[0] * x->sizes[1]; plane++) {
        memset(sums, 0, (size_t)input_area * 8);
        for (int64_t i = 0; i < area; i++) {
            double best;
            int64_t winner = winner_of(p, x, plane, i / width, i % width, &best);
            CHECK(same(load(&values, fr_offset(&values, 4, plane * area + i)), best));
            CHECK(fr_index_at(&indices, fr_offset(&indices, 4, plane * area + i)) == winner);
            if (winner >= 0) sums[winner] += best;
        }
        for (int64_t i = 0; i < input_area; i++) {
            double got = load(&gradient, fr_offset(&gradient, 4, plane * input_area + i));
            CHECK(got == sums[i] || near(got, sums[i], x->dtype));
        }
    }
    fenced_free(sums);
}

static void test_pooling(void) {
    bool channels_last = case_number % 2;
    pooling p;
    for (int i = 0; i < 2; i++) {
        p.kernel[i] = 1 + random_below(4);
        p.stride[i] = 1 + random_below(3);
        p.padding[i] = random_below(p.kernel[i] / 2 + 1);
        p.dilation[i] = random_below(2) ? 1 : 1 + random_below(3);
        p.input[i] = fr_max((p.kernel[i] - 1) * p.dilation[i] + 1 - 2 * p.padding[i], 1) +
                     random_below(channels_last     ? 6
                                  : i               ? 150
                                  : case_number % 8 ? 10
                                                    : 120);
    }
    int64_t channels = 1 + random_below(channels_last ? 100 : 3), area = p.input[0] * p.input[1];
    const int64_t planar[] = {channels * area, area, p.input[1], 1},
                  interleaved[] = {channels * area, 1, p.input[1] * channels, channels};
    fr_tensor x = TENSOR(NULL, any_float(), 1 + case_number / 2 % 2, channels, p.input[0], p.input[1]);
    x.strides = channels_last ? interleaved : planar;
    fill(&x);
    add_specials(&x, fr_numel(&x) / (case_number % 3 ? 40 : 1));
    check_pooling(&p, &x);
    fenced_free(x.data);
}

static void run_cases(void (*test)(void), int count) {
    for (case_number = 0; case_number < count; case_number++) {
        seed_random((uint64_t)case_number);
        fenced_threads = 1 + (int)random_below(4);
        test();
        fr_context_clear(ctx);
    }
}

static void test_select_largest(void) {
    const int64_t rows = 1 + random_below(5), length = 1 + random_below(case_number % 2 ? 20 : 2000);
    const int64_t k = random_below(1 + (case_number % 3 ? length : length / 64));
    fr_tensor x = TENSOR(NULL, floats[random_below(3)], rows, length), values, indices;
    fill(&x);
    add_specials(&x, random_below(9));
    bool ran = EXPECT_OK(ctx, ferrule_select_largest_call(ctx, &x, k, &values, &indices));
    for (int64_t row = 0; ran && k && row < rows; row++) {
        double last = NAN;
        for (int64_t i = row * k; i < (row + 1) * k; i++) {
            const int64_t at = row * length + ((int64_t *)indices.data)[i];
            CHECK(same(load(&values, i), load(&x, at)) && (isnan(last) || load(&x, at) <= last));
            last = load(&x, at);
            store(&x, at, -INFINITY);
        }
        for (int64_t i = 0; i < length; i++) CHECK(isnan(last) || load(&x, row * length + i) <= last);
    }
    fenced_free(x.data);
}

/* Running maxima are sorted, so each is found where it first stands, or after its last place. */
static void test_running_maxima_and_searches(void) {
    const int64_t rows = 1 + random_below(5), length = 1 + random_below(300), right = case_number % 2;
    int64_t *given = fenced_new(rows * length * 8, true);
    for (int64_t i = 0; i < rows * length; i++) given[i] = random_below(9) + i % length / 4;
    fr_tensor x = TENSOR(given, FR_INT64, rows, length), maxima, indices, places;
    bool ran = EXPECT_OK(ctx, ferrule_cumulative_max_call(ctx, &x, &maxima, &indices)) &&
               EXPECT_OK(ctx, ferrule_search_sorted_call(ctx, &maxima, &x, right, &places));
    for (int64_t at = 0; ran && at < rows * length; at++) {
        const int64_t first = at - at % length, *sorted = maxima.data;
        int64_t best = first, before = 0;
        for (int64_t i = first; i <= at; i++) best = given[i] >= given[best] ? i : best;
        for (int64_t i = first; i < first + length; i++) before += sorted[i] < given[at] + right;
        CHECK(sorted[at] == given[best] && ((int64_t *)indices.data)[at] == best - first);
        CHECK(((int64_t *)places.data)[at] == before);
    }
    fenced_free(given);
}

static void test_tier(const char *name) {
    tier = name;
    ctx = fr_context_new(&fenced_host);
    run_cases(test_random, 48);
    run_cases(test_force_stride_order, 60);
    run_cases(test_fma, 100);
    run_cases(test_fma_rounds_once, 36);
    run_cases(test_softmax, 120);
    run_cases(test_index_put, 90);
    run_cases(test_select_largest, 90);
    run_cases(test_running_maxima_and_searches, 30);
    run_cases(test_pooling, 200);
    fr_context_free(ctx);
}

int main(void) {
    for_each_tier(test_tier);
    EXPECT(fenced_live == 0);
    return finish();
}
