/* The vector layer on every tier, against libm and arithmetic in double. */
#include "probe_calls.h"
#include "support.h"

#include <ferrule/half.h>
#include <math.h>

enum { ALL = 1 << 16 };

static fr_context *ctx;

static const void *apply(void *data, fr_dtype from, int64_t count, const char *function, fr_dtype to) {
    fr_tensor out = {.data = data};
    EXPECT_OK(ctx, probe_apply_call(ctx, &TENSOR(data, from, count), function, to, &out));
    return out.data;
}

static double value_of(uint16_t bits, int fraction_bits) {
    int top = (1 << (15 - fraction_bits)) - 1, exponent = bits >> fraction_bits & top,
        fraction = bits & ((1 << fraction_bits) - 1);
    double size = exponent == top ? (fraction ? NAN : INFINITY)
                                  : ldexp(fraction + (exponent ? 1 << fraction_bits : 0),
                                          (exponent ? exponent : 1) - top / 2 - fraction_bits);
    return bits >> 15 ? -size : size;
}

/* Every 16-bit value widens exactly. Each midpoint narrows to its even side, and its neighbours to theirs. */
static void test_conversions(const char *tier, fr_dtype dtype, int fraction_bits) {
    static uint16_t bits[ALL];
    static float near[3 * ALL];
    for (int i = 0; i < ALL; i++) bits[i] = (uint16_t)i;
    const float *wide = apply(bits, dtype, ALL, "copy", FR_FLOAT32);
    for (int64_t i = 0; i < ALL; i++) {
        double wanted = value_of(bits[i], fraction_bits), next = value_of((uint16_t)(i + 1), fraction_bits);
        bool right =
            isnan(wanted) ? isnan(wide[i]) : wide[i] == wanted && !signbit(wide[i]) == !signbit(wanted);
        EXPECT_THAT(right && (isnan(wanted) || fr_load_float(bits, i, dtype) == wanted),
                    "%s: %s %04x widens to %g", tier, fr_dtype_name(dtype), bits[i], wide[i]);
        if (isinf(next)) next = 2 * wanted - value_of((uint16_t)(i - 1), fraction_bits);
        float middle = (float)(isinf(wanted) ? wanted : (wanted + next) / 2);
        near[3 * i] = isinf(wanted) ? middle : nextafterf(middle, 0);
        near[3 * i + 1] = middle;
        near[3 * i + 2] = nextafterf(middle, copysignf(INFINITY, middle));
    }
    const uint16_t *narrow = apply(near, FR_FLOAT32, 3 * (int64_t)ALL, "copy", dtype);
    for (int i = 0; i < 3 * ALL; i++) {
        int below = i / 3, wanted = isinf(value_of(bits[below], fraction_bits))
                                        ? below
                                        : below + (i % 3 == 1 ? below & 1 : i % 3 / 2);
        uint16_t scalar;
        fr_store_float(&scalar, 0, dtype, near[i]);
        bool right = isnan(near[i])
                         ? isnan(value_of(narrow[i], fraction_bits)) && isnan(value_of(scalar, fraction_bits))
                         : narrow[i] == wanted && scalar == wanted;
        EXPECT_THAT(right, "%s: %.9g narrows to %s %04x (scalar %04x), expected %04x", tier, near[i],
                    fr_dtype_name(dtype), narrow[i], scalar, wanted);
    }
}

static void test_tails(const char *tier) {
    static const fr_dtype dtypes[] = {FR_FLOAT32, FR_BFLOAT16, FR_FLOAT16, FR_INT8};
    for (int64_t count = 0; count <= 35; count++) {
        for (int i = 0; i < 2 * COUNT(dtypes); i++) {
            int8_t integers[35];
            fr_dtype dtype = dtypes[i / 2];
            for (int j = 0; j < count; j++) integers[j] = (int8_t)(j ? random_below(256) - 128 : -128);
            void *fenced = fenced_new(count * fr_dtype_size(dtype), i % 2);
            memcpy(fenced, apply(integers, FR_INT8, count, "copy", dtype),
                   (size_t)(count * fr_dtype_size(dtype)));
            EXPECT_THAT(memcmp(apply(fenced, dtype, count, "copy", FR_INT8), integers, (size_t)count) == 0,
                        "%s: %lld of %s", tier, (long long)count, fr_dtype_name(dtype));
            fenced_free(fenced);
            fr_context_clear(ctx);
        }
    }
}

static void test_function(const char *tier, const char *name, double (*exact)(double), double low,
                          double high, double floor) {
    static float x[ALL];
    const float special[] = {0, -0.0f, NAN, -INFINITY, high > 0 ? INFINITY : 0, -1e-30f, -1e30f, -88, -200};
    for (int i = 0; i < ALL; i++)
        x[i] = i < COUNT(special)
                   ? special[i]
                   : (float)((low + (high - low) * (random_unit() + 1) / 2) * (i % 2 ? 1 : 0.02));
    const float *got = apply(x, FR_FLOAT32, ALL, name, FR_FLOAT32);
    for (int i = 0; i < ALL; i++) {
        double wanted = exact(x[i]);
        float rounded = wanted > 0x1.fffffep127 ? INFINITY : (float)wanted,
              unit = nextafterf(fabsf(rounded), INFINITY) - fabsf(rounded);
        bool right = isnan(wanted) ? isnan(got[i])
                                   : got[i] == rounded || fabs(got[i] - wanted) <= fmax(2 * unit, floor);
        EXPECT_THAT(right && (x[i] != -INFINITY || isnan(wanted) || got[i] == wanted),
                    "%s: %s(%.9g) is %.9g, expected %.9g", tier, name, x[i], got[i], wanted);
    }
}

static void test_log_and_cos(const char *tier) {
    static float x[ALL];
    for (int i = 0; i < ALL; i++)
        x[i] = i % 2 ? fr_float_from_bits((uint32_t)(0x800000 + random_below(0x7F000000)))
                     : (float)(1 + 0.6 * random_unit());
    x[0] = 1;
    const float *got = apply(x, FR_FLOAT32, ALL, "log_normal", FR_FLOAT32);
    for (int i = 0; i < ALL; i++) {
        double wanted = log((double)x[i]);
        float size = (float)fabs(wanted);
        EXPECT_THAT(fabs(got[i] - wanted) <= 2 * (nextafterf(size, INFINITY) - size),
                    "%s: log(%.9g) is %.9g, expected %.9g", tier, x[i], got[i], wanted);
    }
    for (int i = 0; i < ALL; i++) x[i] = (float)(random_unit() * (i % 4 ? 1 : 1000));
    got = apply(x, FR_FLOAT32, ALL, "cos_turns", FR_FLOAT32);
    for (int i = 0; i < ALL; i++)
        EXPECT_THAT(fabs(got[i] - cos(2 * M_PI * x[i])) <= 2.5e-7, "%s: cos of %.9g turns is %.9g", tier,
                    x[i], got[i]);
}

static void test_combinations(void) {
    float a[64], b[64], c[64];
    for (int i = 0; i < 64; i++) {
        a[i] = (float)random_unit();
        b[i] = (float)random_unit();
        c[i] = -(a[i] * b[i]); /* so that only the product's rounding error is left */
    }
    fr_tensor fused, blended, products, unzipped;
    if (!EXPECT_OK(ctx,
                   probe_combine_call(ctx, &TENSOR(a, FR_FLOAT32, 64), &TENSOR(b, FR_FLOAT32, 64),
                                      &TENSOR(c, FR_FLOAT32, 64), &fused, &blended, &products, &unzipped)))
        return;
    for (int i = 0; i < 64; i++) {
        EXPECT(((float *)fused.data)[i] == (double)a[i] * b[i] + c[i]);
        EXPECT(((float *)unzipped.data)[i % 2 * 32 + i / 2] == a[i]);
        EXPECT(((float *)blended.data)[i] == (a[i] < b[i] ? a[i] : c[i]));
        EXPECT(i % 2 ||
               ((uint64_t *)products.data)[i / 2] == (uint64_t)fr_float_bits(a[i]) * fr_float_bits(b[i]));
    }
}

/* Every upper half but the signalling NaNs, with the lower halves at which rounding turns. */
static void test_zipped_rounding(void) {
    static const uint32_t lower[] = {0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF, 0x8000, 0xFFFF};
    for (uint32_t first = 0; first < 0x10000; first += 8) {
        float x[64];
        for (uint32_t i = 0; i < 64; i++) {
            uint32_t bits = (first + i / 8) << 16 | lower[(i + first / 8 % 2) % 8];
            x[i] = fr_float_from_bits(bits | (isnan(fr_float_from_bits(bits)) ? 0x400000 : 0));
        }
        fr_tensor zipped;
        if (!EXPECT_OK(ctx, probe_zip_bfloat16_call(ctx, &TENSOR(x, FR_FLOAT32, 64), &zipped))) return;
        for (int i = 0; i < 64; i++) {
            uint16_t got = ((uint16_t *)zipped.data)[i];
            EXPECT(isnan(x[i]) ? (got & 0x7FFF) > 0x7F80 : got == fr_to_bfloat16(x[i]));
        }
        fr_context_clear(ctx);
    }
}

static void test_across_lanes(void) {
    float x[256];
    int8_t bytes[128];
    int dot = 0;
    for (int i = 0; i < 256; i++) x[i] = (float)(random_below(2001) - 1000);
    for (int i = 0; i < 128; i++) bytes[i] = (int8_t)(i % 64 < 8 ? -128 : random_below(256) - 128);
    for (int i = 0; i < 64; i++) dot += bytes[i] * bytes[64 + i];
    int64_t lanes;
    fr_tensor out;
    if (!EXPECT_OK(ctx, probe_across_lanes_call(ctx, &TENSOR(x, FR_FLOAT32, 256),
                                                &TENSOR(bytes, FR_INT8, 2, 64), &lanes, &out)))
        return;
    const float *results = out.data;
    float largest = -INFINITY;
    for (int i = 0; i < lanes; i++) {
        float sum = 0;
        for (int j = 0; j < lanes; j++) {
            sum += x[i * lanes + j];
            EXPECT(results[j * lanes + i] == x[i * lanes + j]);
        }
        EXPECT(results[256 + i] == sum && results[272 + i] == sum && (i > 0 || results[288] == sum));
        largest = fmaxf(largest, x[i]);
    }
    EXPECT(results[289] == largest);
    EXPECT(results[290] == x[0] + x[1] + x[2] + (float)(lanes - 3));
    EXPECT(results[291] == 1);
    EXPECT(results[292] == (float)dot && results[293] == (float)dot);
}

static void test_tier(const char *tier) {
    seed_random(1);
    ctx = fr_context_new(&fenced_host);
    test_conversions(tier, FR_FLOAT16, 10);
    test_conversions(tier, FR_BFLOAT16, 7);
    test_tails(tier);
    test_function(tier, "exp", exp, -110, 95, 0);
    test_function(tier, "exp_negative", exp, -110, 0, 0x1p-126);
    test_function(tier, "tanh", tanh, -12, 12, 0);
    test_function(tier, "sqrt", sqrt, 0, 1e6, 0);
    test_log_and_cos(tier);
    test_combinations();
    test_zipped_rounding();
    test_across_lanes();
    fr_context_free(ctx);
}

int main(void) {
    for_each_tier(test_tier);
    return finish();
}
