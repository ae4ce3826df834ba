/* Exported folders of image version 1, with no Python. tests/releases/record_images.py wrote them. */
#include "support.h"

#include <ferrule/model.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>

enum { BATCH = 2, LENGTH = 6, VOCABULARY = 24, LONG = 259 };

static int64_t TOKENS[BATCH][LENGTH] = {{5, 9, 2, 7, 1, 8}, {3, 3, 6, 4, 0, 0}};
static int64_t MASK[BATCH][LENGTH] = {{1, 1, 1, 1, 1, 1}, {1, 1, 1, 1, 0, 0}};

typedef struct sample {
    fr_context *ctx;
    fr_model *model;
    fr_session *session;
    float expected[BATCH * LENGTH * VOCABULARY];
} sample;

static fr_model *open_named(fr_context *ctx, const char *name, const fr_library *more, unsigned flags) {
    char path[512];
    (void)snprintf(path, sizeof path, "%s/%s", SAMPLES, name);
    return fr_model_open(ctx, path, (const fr_library *[]){ferrule_library(), more, NULL}, flags);
}

static void start(sample *s, const char *name, const fr_library *more) {
    *s = (sample){.ctx = fr_context_new(fr_standalone_host())};
    s->model = open_named(s->ctx, name, more, 0);
    s->session = s->model ? fr_session_new(s->ctx, s->model) : NULL;
    if (!EXPECT_THAT(s->session, "%s", fr_error(s->ctx))) exit(finish());
    char path[512];
    (void)snprintf(path, sizeof path, "%s/%s/expected", SAMPLES, name);
    FILE *file = fopen(path, "rb");
    if (file) EXPECT(fread(s->expected, sizeof(float), COUNT(s->expected), file) > 0 && fclose(file) == 0);
}

static void end(sample *s) {
    fr_session_free(s->session);
    fr_model_close(s->model);
    fr_context_free(s->ctx);
}

static double error_of(const float *got, const float *wanted, int64_t count) {
    double error = 0, size = 0;
    for (int64_t i = 0; i < count; i++) error += pow(got[i] - wanted[i], 2), size += pow(wanted[i], 2);
    return sqrt(error / size);
}

static void expect_result(sample *s, const char *function, const fr_named_tensor *arguments, int count,
                          int64_t elements, double tolerance) {
    fr_results results;
    if (!EXPECT_OK(s->ctx, fr_session_run(s->ctx, s->session, function, arguments, count, &results))) return;
    EXPECT(results.size == 1 && fr_numel(&results.data->tensor) == elements);
    const double error = error_of(results.data->tensor.data, s->expected, elements);
    EXPECT_THAT(error < tolerance, "%s has an error of %g", function, error);
}

/* Columns of the tokens, which are not contiguous. */
static fr_status step(sample *s, int64_t batch, int64_t first, int64_t count, double tolerance) {
    fr_named_tensor ids = {"input_ids", TENSOR(&TOKENS[0][first], FR_INT64, batch, count)};
    ids.tensor.strides = (int64_t[]){LENGTH, 1};
    fr_results results;
    FR_TRY(fr_session_run(s->ctx, s->session, "step", &ids, 1, &results));
    for (int64_t b = 0; b < batch; b++) {
        const double error =
            error_of(fr_at(&results.data->tensor, b * VOCABULARY),
                     s->expected + (b * LENGTH + first + count - 1) * VOCABULARY, VOCABULARY);
        EXPECT_THAT(error < tolerance, "position %lld has an error of %g", (long long)(first + count - 1),
                    error);
    }
    EXPECT(fr_session_length(s->session) == first + count);
    return FR_OK;
}

static void test_decoder(const char *name, double tolerance) {
    sample s;
    start(&s, name, NULL);
    const fr_named_tensor ids = {"input_ids", TENSOR(TOKENS, FR_INT64, BATCH, LENGTH)};
    expect_result(&s, "forward", &ids, 1, (int64_t)COUNT(s.expected), tolerance);
    for (int64_t batch = 1; batch <= BATCH; batch++) {
        EXPECT_OK(s.ctx, step(&s, batch, 0, 3, tolerance));
        for (int64_t at = 3; at < LENGTH; at++) EXPECT_OK(s.ctx, step(&s, batch, at, 1, tolerance));
        EXPECT_OK(s.ctx, fr_session_roll_back(s.ctx, s.session, 3));
        EXPECT_ERROR(s.ctx, step(&s, 3 - batch, 3, 1, tolerance), "keep the number of sequences");
        EXPECT_OK(s.ctx, step(&s, batch, 3, 2, tolerance));
        EXPECT_ERROR(s.ctx, fr_session_roll_back(s.ctx, s.session, LENGTH),
                     "of length 5 cannot roll back to 6");
        EXPECT_OK(s.ctx, fr_session_roll_back(s.ctx, s.session, 0));
    }
    end(&s);
}

static void test_each_model(const char *tier) {
    (void)tier;
    test_decoder("decoder", 1e-5);
    test_decoder("rounded", 0.06);
    sample s;
    start(&s, "encoder", NULL);
    fr_named_tensor arguments[] = {{"attention_mask", TENSOR(MASK, FR_INT64, BATCH, LENGTH)},
                                   {"input_ids", TENSOR(TOKENS, FR_INT64, BATCH, LENGTH)}};
    expect_result(&s, "embed", arguments, 2, (int64_t)BATCH * 32, 1e-5);
    const fr_library *demo = fr_library_open(s.ctx, DEMO_LIBRARY);
    end(&s);
    start(&s, "custom", demo);
    expect_result(&s, "forward", &arguments[1], 1, (int64_t)BATCH * LENGTH * 4, 1e-6);
    end(&s);
}

/* A token at a time, past the cache's first capacity, gives what all at once do. */
static void *grow_a_cache(void *model) {
    fr_context *ctx = fr_context_new(fr_standalone_host());
    fr_session *session = fr_session_new(ctx, model);
    int64_t tokens[LONG];
    for (int i = 0; i < LONG; i++) tokens[i] = i * i % VOCABULARY;
    fr_results whole, last;
    bool ran = fr_session_run(ctx, session, "step",
                              &(fr_named_tensor){"input_ids", TENSOR(tokens, FR_INT64, 1, LONG)}, 1,
                              &whole) == FR_OK;
    fr_session_free(session);
    session = fr_session_new(ctx, model);
    for (int i = 0; ran && i < LONG; i++)
        ran = fr_session_run(ctx, session, "step",
                             &(fr_named_tensor){"input_ids", TENSOR(tokens + i, FR_INT64, 1, 1)}, 1,
                             &last) == FR_OK;
    ran = ran && error_of(last.data->tensor.data, whole.data->tensor.data, VOCABULARY) < 1e-4;
    fr_session_free(session);
    fr_context_free(ctx);
    return ran ? model : NULL;
}

static void test_threads_share_a_model(void) {
    sample s;
    start(&s, "decoder", NULL);
    pthread_t threads[3];
    void *result;
    for (int i = 0; i < COUNT(threads); i++) pthread_create(&threads[i], NULL, grow_a_cache, s.model);
    for (int i = 0; i < COUNT(threads); i++) EXPECT(pthread_join(threads[i], &result) == 0 && result);
    end(&s);
}

/* Gives the new value, or NaN if the call fails. */
static float recur(sample *s, float x, int64_t id) {
    float values[] = {x, x};
    const fr_named_tensor arguments[] = {{"x", TENSOR(values, FR_FLOAT32, 2)},
                                         {"id", {.data = &id, .dtype = FR_INT64}}};
    fr_results results;
    if (fr_session_run(s->ctx, s->session, "step", arguments, 2, &results) != FR_OK) return NAN;
    return ((const float *)results.data->tensor.data)[1];
}

static void test_a_value_is_replaced_on_commit(void) {
    sample s;
    start(&s, "recurrent", NULL);
    EXPECT(recur(&s, 8, 0) == 8 && recur(&s, 2, 0) == 6 && recur(&s, 1, 0) == 4);
    EXPECT_ERROR(s.ctx, fr_session_roll_back(s.ctx, s.session, 1), "a later call replaced a value");
    EXPECT_OK(s.ctx, fr_session_roll_back(s.ctx, s.session, 2));
    EXPECT_ERROR(s.ctx, fr_session_roll_back(s.ctx, s.session, 1), "a later call replaced a value");
    EXPECT(recur(&s, 7, 0) == 10);
    /* It fails once it has written the new value, over the one before the present. */
    EXPECT(isnan(recur(&s, 100, 2)) && fr_session_length(s.session) == 3);
    EXPECT_ERROR(s.ctx, fr_session_roll_back(s.ctx, s.session, 2), "a later call replaced a value");
    EXPECT(recur(&s, 1, 0) == 6);
    EXPECT_OK(s.ctx, fr_session_roll_back(s.ctx, s.session, 0));
    EXPECT(recur(&s, 3, 0) == 3);
    end(&s);
}

static void test_refusals(void) {
    sample s;
    start(&s, "encoder", NULL);
    fr_context *ctx = s.ctx;
    EXPECT(!open_named(ctx, "custom", NULL, 0) && strstr(fr_error(ctx), "FR_TRUST_LIBRARIES"));
    EXPECT(!open_named(ctx, "custom", NULL, FR_TRUST_LIBRARIES) &&
           strstr(fr_error(ctx), "libdemo_ops.so is missing"));
    EXPECT(!open_named(ctx, "nowhere", NULL, 0) && strstr(fr_error(ctx), "programs.ferrule is missing"));
    EXPECT(!fr_model_open(ctx, SAMPLES "/decoder", NULL, 0) && strstr(fr_error(ctx), "a library is missing"));
    static int64_t zeros[64];
    fr_results results;
#define RUN(function, ...)                                                                                   \
    fr_session_run(ctx, s.session, function, &(fr_named_tensor){__VA_ARGS__}, 1, &results)
    EXPECT_ERROR(ctx, RUN("step", "input_ids", TENSOR(zeros, FR_INT64, 1, 2)),
                 "step(input_ids) was not exported");
    EXPECT_ERROR(ctx, RUN("forward", "input_ids", TENSOR(zeros, FR_INT32, 1, 2)),
                 "input_ids is int64 of rank 2");
    EXPECT_ERROR(ctx, RUN("forward", "input_ids", TENSOR(zeros, FR_INT64, 1, 17)),
                 "input_ids.shape[1] <= 16");
    EXPECT(fr_failure_of(ctx).kind == FR_FAILURE_CONDITION);
    EXPECT_ERROR(ctx, RUN("forward", "input_ids", TENSOR(zeros, FR_INT64, 1, 0)), "must not be empty");
    EXPECT_ERROR(ctx, RUN("forward", "input_ids", TENSOR(NULL, FR_INT64, 1, 2)), "must be a tensor");
    EXPECT_ERROR(ctx, RUN("forward", NULL, TENSOR(zeros, FR_INT64, 1, 2)), "has no name");
    EXPECT_OK(ctx, RUN("forward", "input_ids", TENSOR(zeros, FR_INT64, 1, 2)));
    zeros[1] = 97; /* a bound step still checks its elements */
    EXPECT_ERROR(ctx, RUN("forward", "input_ids", TENSOR(zeros, FR_INT64, 1, 2)), "take_rows");
    end(&s);
}

static void test_each_allocation_may_fail(void) {
    sample s;
    start(&s, "decoder", NULL);
    fr_context *usual = s.ctx;
    const int64_t unlimited = fenced_allocations_left;
    fr_status status = FR_ERROR;
    for (int64_t allowed = 0; status != FR_OK && EXPECT(allowed < 500); allowed++) {
        s.ctx = fr_context_new(&fenced_host);
        fenced_allocations_left = allowed;
        status = step(&s, BATCH, 0, 3, 1e-5);
        EXPECT(status == FR_OK ? allowed > 0 : fr_session_length(s.session) == 0);
        fr_context_free(s.ctx);
    }
    fenced_allocations_left = unlimited;
    s.ctx = usual;
    end(&s);
    EXPECT(fenced_live == 0);
}

int main(void) {
    EXPECT(fr_standalone_threads(3) == 3);
    for_each_tier(test_each_model);
    test_threads_share_a_model();
    test_a_value_is_replaced_on_commit();
    test_refusals();
    test_each_allocation_may_fail();
    return finish();
}
