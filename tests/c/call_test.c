/* The typed C entry points, devices and threads, with no Python and no PyTorch. */
#include "probe_calls.h"
#include "support.h"

#include <ferrule/hooks.h>

static char record[256];

static void note(const char *event, int number) {
    size_t used = strlen(record);
    (void)snprintf(record + used, sizeof record - used, "%s%d ", event, number);
}

static fr_status enter_device(fr_context *ctx, void **guard) {
    static int entered;
    if (ctx->device.index == 9) return fr_fail(ctx, "no such device");
    note("enter", entered = ctx->device.index);
    ctx->stream_id = 100 + ctx->device.index;
    *guard = &entered;
    return FR_OK;
}

static void leave_device(void *guard) { note("leave", *(int *)guard); }

static fr_status note_hook(fr_context *ctx, const fr_event *event, void *data) {
    (void)data;
    note(event->results || event->error ? "after" : "before", ctx->device.index);
    return FR_OK;
}

static float numbers[4][6] = {{1, 2, 3, 4, 5, 6}, {10, 20, 30, 40, 50, 60}};

static fr_tensor on_cuda(int index) {
    static const int64_t six = 6;
    return (fr_tensor){.data = numbers[index % 4],
                       .dtype = FR_FLOAT32,
                       .rank = 1,
                       .sizes = &six,
                       .device = {FR_DEVICE_CUDA, index}};
}

static int instances;

static fr_status number_instance(fr_context *ctx, void *memory) {
    (void)ctx;
    *(int *)memory = ++instances;
    return FR_OK;
}

static void test_exclusive_state_is_lent_to_one_context_at_a_time(void) {
    static const fr_state lent = {sizeof(int), number_instance, true, NULL},
                          common = {sizeof(int), number_instance, false, NULL};
    fr_context *first = fr_context_new(&fenced_host), *second = fr_context_new(&fenced_host);
    int *own = fr_device_state(first, &lent);
    EXPECT(*own == 1 && fr_device_state(first, &lent) == own && *(int *)fr_device_state(second, &lent) == 2);
    EXPECT(fr_device_state(first, &common) == fr_device_state(second, &common) && instances == 3);
    fr_context_clear(first);
    EXPECT(fr_device_state(first, &lent) == own && instances == 3);
    first->device = (fr_device){FR_DEVICE_CUDA, 1};
    EXPECT(*(int *)fr_device_state(first, &lent) == 4);
    fr_context_free(first);
    fr_context_free(second);
}

static void test_a_report_fails_one_later_call_on_a_device(void) {
    static fr_report report;
    fr_context *ctx = fr_context_new(&fenced_host);
    const fr_tensor x = on_cuda(0);
    for (int i = 0; i < 2; i++) ctx->services->watch(ctx, &report);
    EXPECT_OK(ctx, fr_check_reports(ctx));
    report.label = "gather", report.clause = "i < N", report.element = 2, report.value = 9;
    report.progress = FR_REPORT_FILED;
    EXPECT_OK(ctx, probe_where_call(ctx, NULL, NULL, NULL, NULL, NULL, NULL, NULL));
    EXPECT_ERROR(ctx, probe_where_call(ctx, &x, NULL, NULL, NULL, NULL, NULL, NULL),
                 "where: in an earlier call of gather, the device found that i < N fails (element 2 is 9)");
    EXPECT_OK(ctx, probe_where_call(ctx, &x, NULL, NULL, NULL, NULL, NULL, NULL));
    fr_context_free(ctx);
}

static bool always(fr_context *ctx) { return ctx != NULL; }

static void test_a_hosts_fields_count_only_within_its_size(void) {
    fr_host host = fenced_host;
    host.capturing = always;
    const int64_t hook = fr_detect_nonfinite(true);
    const fr_tensor x = on_cuda(0);
    fr_context *ctx = fr_context_new(&host);
    EXPECT_ERROR(ctx, probe_where_call(ctx, &x, NULL, NULL, NULL, NULL, NULL, NULL), "cannot be captured");
    host.size = offsetof(fr_host, capturing);
    EXPECT_ERROR(ctx, probe_where_call(ctx, &x, NULL, NULL, NULL, NULL, NULL, NULL), "this host cannot copy");
    fr_remove_hook(hook);
    fr_context_free(ctx);
}

static void test_guard_order(void) {
    fr_host host = fenced_host;
    host.enter_device = enter_device;
    host.leave_device = leave_device;
    fr_context *ctx = fr_context_new(&host);
    int64_t hook = fr_add_hook(&(fr_hook){.before = note_hook, .after = note_hook}), index = -1, stream = -1;
    const fr_tensor first = on_cuda(0), out = on_cuda(1), self = on_cuda(2), missing = on_cuda(9);
    const fr_device device = {FR_DEVICE_CUDA, 3};
    const char *backend = "";
    for (int given = 3; given >= 0; given--) {
        char wanted[64];
        record[0] = '\0';
        EXPECT_OK(ctx, probe_where_call(ctx, &first, given >= 2 ? &self : NULL, given >= 1 ? &out : NULL,
                                        given >= 3 ? &device : NULL, &backend, &index, &stream));
        (void)snprintf(wanted, sizeof wanted, "enter%d before%d after%d leave%d ", given, given, given,
                       given);
        EXPECT_THAT(strcmp(record, wanted) == 0, "recorded %s, expected %s", record, wanted);
        EXPECT(strcmp(backend, "cuda") == 0 && index == given && stream == 100 + given);
    }

    record[0] = '\0';
    EXPECT_OK(ctx,
              probe_where_redispatch(ctx, FR_BACKEND_CUDA, NULL, NULL, NULL, NULL, &backend, NULL, NULL));
    EXPECT(strcmp(backend, "cuda") == 0);
    EXPECT_OK(ctx, probe_where_redispatch(ctx, FR_BACKEND_PRIVATE_USE1, &first, NULL, NULL, NULL, &backend,
                                          NULL, NULL));
    EXPECT(strcmp(backend, "composite") == 0);
    EXPECT_ERROR(ctx, probe_where_call(ctx, &missing, NULL, NULL, NULL, NULL, NULL, NULL),
                 "where: no such device");
    EXPECT_ERROR(ctx, probe_add_call(ctx, &first, &out, NULL),
                 "add: y must be on cuda:0, the device of x, but is on cuda:1");
    EXPECT(record[0] == '\0');

    EXPECT_ERROR(ctx, probe_add_call(ctx, &self, &self, NULL), "add `CUDA` under `dispatch`");
    EXPECT(strcmp(record, "enter2 before2 after2 leave2 ") == 0);
    fr_remove_hook(hook);
    fr_context_free(ctx);
}

static void test_calls(fr_context *ctx) {
    fr_tensor x = TENSOR(numbers[0], FR_FLOAT32, 2, 3), y = TENSOR(numbers[1], FR_FLOAT32, 2, 3), sum;
    if (EXPECT_OK(ctx, probe_add_call(ctx, &x, &y, &sum)))
        EXPECT(sum.rank == 2 && sum.sizes[1] == 3 && ((float *)sum.data)[5] == 66);
    if (EXPECT_OK(ctx, probe_double_twice_call(ctx, &x, &sum))) EXPECT(((float *)sum.data)[5] == 24);
    EXPECT_OK(ctx, probe_add_out_call(ctx, &x, &y, &TENSOR(numbers[2], FR_FLOAT32, 2, 3)));
    EXPECT(numbers[2][4] == 55);

    EXPECT_ERROR(ctx, probe_add_out_call(ctx, &x, &y, &TENSOR(numbers[2], FR_FLOAT32, 6)),
                 "out must have sizes [2, 3], since it cannot be resized");
    EXPECT_ERROR(ctx, probe_add_call(ctx, &x, NULL, &sum), "add: y must be a tensor, got None");
    EXPECT_ERROR(ctx, probe_add_call(ctx, &x, &TENSOR(NULL, FR_FLOAT32, 2, 3), &sum), "add: y has no data");
    EXPECT_ERROR(ctx, probe_add_call(ctx, &x, &TENSOR(numbers, FR_FLOAT32, 2, -3), &sum),
                 "y has a negative size");
    EXPECT_ERROR(ctx, probe_add_call(ctx, &x, &TENSOR(numbers, FR_FLOAT32, INT64_MAX / 2, 3), &sum),
                 "y is too large to address");
    EXPECT_ERROR(ctx, probe_double_twice_call(ctx, &TENSOR(numbers, FR_INT32, 2), &sum),
                 "double_twice: add: x must have dtype float32");
    EXPECT_ERROR(ctx, fr_call(ctx, probe_add_op(), NULL, 0, NULL), "takes 2 arguments, got 0");
    EXPECT(fr_library_find(ferrule_library(), "probe::add.out") == probe_add_out_op() &&
           !fr_library_find(ferrule_library(), "add"));
    EXPECT(!fr_library_open(ctx, "libm.so.6") && strstr(fr_error(ctx), "not a Ferrule operator library"));
    EXPECT_ERROR(ctx, fr_cap_tier(ctx, "avx3"), "must be one of portable, avx2");
}

static void test_infer(fr_context *ctx) {
    fr_tensor shape = TENSOR(NULL, FR_FLOAT32, INT64_C(1) << 33, 5), result;
    if (EXPECT_OK(ctx, probe_add_infer(ctx, &shape, &shape, &result)))
        EXPECT(!result.data && result.dtype == FR_FLOAT32 && result.sizes[0] == INT64_C(1) << 33 &&
               result.strides[0] == 5);
    EXPECT_ERROR(ctx, probe_add_infer(ctx, &shape, &TENSOR(NULL, FR_FLOAT32, 4, 5), &result),
                 "y must have sizes [8589934592, 5]");
    EXPECT_ERROR(ctx, probe_double_twice_infer(ctx, &shape, &result), "cannot infer out");
}

static void test_each_item_runs_once(fr_context *ctx) {
    for (int64_t items = 0; items < 200; items += 1 + items / 3) {
        for (int64_t grain = 0; grain < 70; grain += 1 + grain) {
            for (int queued = 0; queued < 2; queued++) {
                fr_ints visits = {NULL, 0};
                EXPECT_OK(ctx, probe_count_call(ctx, items, grain, queued, -1, &visits));
                EXPECT(visits.size == items && fr_product(visits) == 1);
            }
        }
    }
    EXPECT_ERROR(ctx, probe_count_call(ctx, 100, 2, false, 77, NULL), "count: item 77 failed");
}

static void test_jobs_call_operators(fr_context *ctx) {
    enum { ROWS = 50, WIDTH = 3 };
    float x[ROWS * WIDTH];
    for (int i = 0; i < COUNT(x); i++) x[i] = (float)i;
    fr_tensor out;
    if (EXPECT_OK(ctx, probe_add_rows_call(ctx, &TENSOR(x, FR_FLOAT32, ROWS, WIDTH), -1, &out)))
        for (int i = 0; i < COUNT(x); i++) EXPECT(((float *)out.data)[i] == 2 * x[i]);
    EXPECT_ERROR(ctx, probe_add_rows_call(ctx, &TENSOR(x, FR_FLOAT32, ROWS, WIDTH), 41, &out),
                 "add_rows: add: ");
}

int main(void) {
    test_guard_order();
    test_exclusive_state_is_lent_to_one_context_at_a_time();
    test_a_report_fails_one_later_call_on_a_device();
    test_a_hosts_fields_count_only_within_its_size();
    fenced_threads = 7;
    const fr_host *hosts[] = {fr_standalone_host(), &fenced_host};
    for (int i = 0; i < 2; i++) {
        fr_context *ctx = fr_context_new(hosts[i]);
        test_calls(ctx);
        test_infer(ctx);
        test_each_item_runs_once(ctx);
        test_jobs_call_operators(ctx);
        fr_context_free(ctx);
    }
    EXPECT(fenced_live == 0);
    return finish();
}
