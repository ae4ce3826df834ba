/* The vector layer's functions, gathers, prefix sums and doubles on every tier, against libm in double. */
#include "probe_calls.h"
#include "support.h"

#include <ferrule/half.h>
#include <float.h>
#include <math.h>

enum { ALL = 1 << 15 };

static fr_context *ctx;

static const float SPECIAL[] = {0,
                                NAN,
                                INFINITY,
                                FLT_MAX,
                                FLT_MIN,
                                0x1p-149f,
                                0x1.fffffcp-127f,
                                0x1p-24f,
                                0x1.fffffep-2f,
                                0.5f,
                                0x1.fffffep-1f,
                                1,
                                0x1.000002p0f,
                                1.5f,
                                2,
                                2.5f,
                                3,
                                80,
                                88.7f,
                                88.8f,
                                100,
                                104,
                                0x1.fffffep22f,
                                0x1p23f,
                                0x1.000002p23f,
                                0x1p31f,
                                0x1.fffffep27f,
                                0x1p28f};

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }
static double rsqrt(double x) { return 1 / sqrt(x); }

/* In units of float32's last place. A wrong sign of zero is as bad as a wrong NaN. */
static double error_of(float got, double wanted) {
    if (isnan(got) || isnan(wanted)) return isnan(got) && isnan(wanted) ? 0 : INFINITY;
    if (!signbit(got) != !signbit(wanted)) return INFINITY;
    if (fabs(wanted) >= 0x1.ffffffp127) return isinf(got) ? 0 : INFINITY;
    return fabs(got - wanted) / ldexp(1, fabs(wanted) < FLT_MIN ? -149 : ilogb(wanted) - 23);
}

static float special(int i) { return i % 2 ? -SPECIAL[i / 2] : SPECIAL[i / 2]; }

/* Any bits, ordinary numbers, halves, and the nearest floats to the zeros of the sine and cosine. */
static float any_float(int i) {
    switch (i % 5) {
    case 0:
        return fr_float_from_bits((uint32_t)random_below(1 << 16) << 16 | (uint32_t)random_below(1 << 16));
    case 1: return (float)(2 * random_unit());
    case 2: return (float)(110 * random_unit());
    case 3: return (float)(random_below(2001) - 1000) / 2;
    default: return (float)(round(ldexp(random_unit(), (int)random_below(30))) * M_PI_2);
    }
}

static const float *evaluate(const char *name, float *x, float *y) {
    fr_tensor out = {.data = x};
    EXPECT_OK(ctx,
              probe_evaluate_call(ctx, &TENSOR(x, FR_FLOAT32, ALL), &TENSOR(y, FR_FLOAT32, ALL), name, &out));
    return out.data;
}

static void test_functions(const char *tier) {
    static const struct {
        const char *name;
        double (*exact)(double), bound;
    } functions[] = {{"erf", erf, 2.5},      {"log", log, 0.51},      {"log1p", log1p, 0.51},
                     {"expm1", expm1, 0.51}, {"sigmoid", sigmoid, 3}, {"sin", sin, 0.51},
                     {"cos", cos, 0.51},     {"rsqrt", rsqrt, 1.5},   {"floor", floor, 0},
                     {"ceil", ceil, 0},      {"trunc", trunc, 0},     {"nearest", rint, 0}};
    static float x[ALL];
    for (int i = 0; i < ALL; i++) x[i] = i < 2 * COUNT(SPECIAL) ? special(i) : any_float(i);
    for (int f = 0; f < COUNT(functions); f++) {
        const float *got = evaluate(functions[f].name, x, x);
        for (int i = 0; i < ALL; i++)
            EXPECT_THAT(error_of(got[i], functions[f].exact(x[i])) <= functions[f].bound,
                        "%s: %s(%.9g) is %.9g, expected %.9g", tier, functions[f].name, x[i], got[i],
                        functions[f].exact(x[i]));
        fr_context_clear(ctx);
    }
}

static void test_power(const char *tier) {
    static float x[ALL], y[ALL];
    const int specials = 2 * COUNT(SPECIAL);
    for (int i = 0; i < ALL; i++) {
        x[i] = i < specials * specials ? special(i % specials) : any_float(i);
        y[i] = i < specials * specials ? special(i / specials) : any_float(i / 5);
        if (isnan(x[i])) x[i] = NAN; /* libm tells signalling ones apart */
        if (isnan(y[i])) y[i] = NAN;
    }
    const float *got = evaluate("pow", x, y);
    for (int i = 0; i < ALL; i++)
        EXPECT_THAT(error_of(got[i], pow((double)x[i], (double)y[i])) <= 0.51, "%s: pow(%.9g, %.9g) is %.9g",
                    tier, x[i], y[i], got[i]);
}

static void test_moves(void) {
    float *table = fenced_new(32 * (int64_t)sizeof(float), 0), sum = 0;
    int32_t index[32], whole = 0;
    for (int i = 0; i < 32; i++)
        table[i] = (float)random_below(1000), index[i] = (int32_t)random_below(48) - 16;
    fr_tensor out;
    if (EXPECT_OK(ctx, probe_move_lanes_call(ctx, &TENSOR(table, FR_FLOAT32, 32),
                                             &TENSOR(index, FR_INT32, 32), &out)))
        for (int i = 0; i < 32; i++) {
            const float *got = (const float *)out.data + i;
            sum += table[i], whole += index[i];
            EXPECT(got[0] == (index[i] < 0 ? 0 : table[index[i]]) && got[32] == table[index[i] & 31]);
            EXPECT(got[64] == sum && got[96] == (float)whole);
        }
    fenced_free(table);
}

static void test_doubles(int64_t count) {
    double *x = fenced_new(count * 8, count % 2), total, wanted = 0;
    float floats[16];
    for (int i = 0; i < count; i++) wanted += x[i] = (double)random_below(1000) + 0x1p-30;
    for (int i = 0; i < 16; i++) floats[i] = special((int)random_below(2 * COUNT(SPECIAL)));
    fr_tensor y, widened, thirds;
    if (EXPECT_OK(ctx,
                  probe_use_doubles_call(ctx, &TENSOR(x, FR_FLOAT64, count), &TENSOR(floats, FR_FLOAT32, 16),
                                         &total, &y, &widened, &thirds))) {
        EXPECT(total == wanted);
        for (int i = 0; i < count; i++) {
            const double got = ((double *)y.data)[i], product = sqrt(x[i]) * x[i];
            EXPECT(got == fma(sqrt(x[i]), x[i], 2) || got == product + 2);
        }
        for (int i = 0; i < 16; i++) {
            EXPECT(error_of(floats[i], ((double *)widened.data)[i]) == 0);
            EXPECT(error_of(((float *)thirds.data)[i], floats[i] / 3.0) <= 0.5);
        }
    }
    fenced_free(x);
}

static void test_tier(const char *tier) {
    seed_random(1);
    ctx = fr_context_new(&fenced_host);
    test_functions(tier);
    test_power(tier);
    test_moves();
    for (int64_t count = 0; count < 19; count++) test_doubles(count);
    fr_context_free(ctx);
}

int main(void) {
    for_each_tier(test_tier);
    return finish();
}
