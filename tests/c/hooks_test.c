#include "probe_calls.h"
#include "support.h"

#include <ferrule/hooks.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

static char record[128];
static float x[2] = {1, 2};

static fr_status add(fr_context *ctx, fr_tensor *sum) {
    return probe_add_call(ctx, &TENSOR(x, FR_FLOAT32, 2), &TENSOR(x, FR_FLOAT32, 2), sum);
}

static void note(char who, char what) {
    size_t used = strlen(record);
    (void)snprintf(record + used, sizeof record - used, "%c%c", who, what);
}

static fr_status before(fr_context *ctx, const fr_event *event, void *data) {
    note(*(char *)data, '<');
    *event->note = (unsigned char)*(char *)data;
    EXPECT(strcmp(event->op->arguments[1].name, "y") == 0 && event->arguments[1].tensor.data == x);
    return *(char *)data == 'x' ? fr_fail(ctx, "vetoed") : add(ctx, NULL);
}

static fr_status after(fr_context *ctx, const fr_event *event, void *data) {
    (void)ctx;
    note(*(char *)data, event->error ? '!' : '>');
    EXPECT(*event->note == *(char *)data);
    EXPECT(event->error ? !event->results && strstr(event->error, "add: vetoed")
                        : ((float *)event->results[0].tensor.data)[1] == 4);
    return FR_OK;
}

static void released(void *data) { note(*(char *)data, '-'); }

static void test_order_and_failure(fr_context *ctx) {
    int64_t ids[4];
    for (int i = 0; i < 4; i++) {
        ids[i] = fr_add_hook(&(fr_hook){before, after, released, (void *)&"abxc"[i]});
        if (i == 1) EXPECT_OK(ctx, add(ctx, NULL));
    }
    EXPECT_ERROR(ctx, add(ctx, NULL), "add: vetoed");
    for (int i = 0; i < 4; i++) fr_remove_hook(ids[i]);
    fr_remove_hook(ids[0]);
    EXPECT_OK(ctx, add(ctx, NULL));
    EXPECT_THAT(strcmp(record, "a<b<b>a>a<b<x<x!b!a!a-b-x-c-") == 0 && !fr_has_hooks(), "recorded %s",
                record);
}

static void test_shipped_hooks(fr_context *ctx) {
    fr_profile *profile = fr_profile_start();
    int64_t detector = fr_detect_nonfinite(true);
    EXPECT_OK(ctx, add(ctx, NULL));
    x[1] = 3e38f;
    EXPECT_ERROR(ctx, add(ctx, NULL), "add: result out holds inf at [1]");
    x[1] = NAN;
    EXPECT_ERROR(ctx, add(ctx, NULL), "add: argument x holds NaN at [1]");
    x[1] = 2;
    fr_remove_hook(detector);
    fr_profile_row row;
    EXPECT(fr_profile_row_at(profile, 0, &row) && row.calls == 3 && row.failures == 2 &&
           strcmp(row.shapes, "float32[2], float32[2]") == 0);
    EXPECT(!fr_profile_row_at(profile, 1, &row));
    fr_profile_free(profile);
}

static atomic_long open_calls;

static fr_status open_call(fr_context *ctx, const fr_event *event, void *data) {
    (void)ctx, (void)event;
    open_calls += *(int *)data;
    return FR_OK;
}

static fr_status close_call(fr_context *ctx, const fr_event *event, void *data) {
    (void)ctx, (void)event;
    open_calls -= *(int *)data;
    return FR_OK;
}

/* Each hook's data is freed on release, so the sanitizer sees any use after it. */
static void *churn(void *unused) {
    fr_context *ctx = fr_context_new(fr_standalone_host());
    for (int i = 0; i < 3000; i++) {
        int *one = malloc(sizeof *one);
        *one = 1;
        int64_t id = fr_add_hook(&(fr_hook){open_call, close_call, free, one});
        fr_tensor sum;
        if (EXPECT_OK(ctx, add(ctx, &sum))) EXPECT(((float *)sum.data)[1] == 4);
        fr_remove_hook(id);
        fr_context_clear(ctx);
    }
    fr_context_free(ctx);
    return unused;
}

int main(void) {
    fr_context *ctx = fr_context_new(fr_standalone_host());
    test_order_and_failure(ctx);
    test_shipped_hooks(ctx);
    fr_context_free(ctx);
    pthread_t threads[8];
    for (int i = 0; i < COUNT(threads); i++) pthread_create(&threads[i], NULL, churn, NULL);
    for (int i = 0; i < COUNT(threads); i++) pthread_join(threads[i], NULL);
    EXPECT(open_calls == 0 && !fr_has_hooks());
    return finish();
}
