/* Overlap, copies and failed allocations, against brute force. */
#include "probe_calls.h"
#include "support.h"

enum { ARENA = 2048, CASES = 20000 };

typedef struct view {
    fr_tensor t;
    int64_t sizes[4], strides[4];
} view;

static _Alignas(8) unsigned char arena[ARENA];

static void draw_view(view *v, fr_dtype dtype, const view *like) {
    v->t = (fr_tensor){arena + random_below(24) * fr_dtype_size(dtype),
                       dtype,
                       like ? like->t.rank : (int32_t)random_below(5),
                       v->sizes,
                       v->strides,
                       {FR_DEVICE_CPU, -1},
                       NULL};
    for (int d = 0; d < v->t.rank; d++) {
        v->sizes[d] = like ? like->sizes[d] : random_below(30) ? 1 + random_below(4) : 0;
        v->strides[d] = random_below(random_below(2) ? 6 : 18);
    }
}

static unsigned char *element(const fr_tensor *t, int64_t index) {
    return fr_at(t, fr_offset(t, t->rank, index));
}

/* Marks the view's bytes, and says whether one was marked already. */
static bool mark(const view *v, bool *marks) {
    bool repeats = false;
    for (int64_t i = 0; i < fr_numel(&v->t); i++) {
        for (int64_t byte = 0; byte < fr_dtype_size(v->t.dtype); byte++) {
            bool *at = &marks[element(&v->t, i) - arena + byte];
            repeats |= *at;
            *at = true;
        }
    }
    return repeats;
}

static void test_overlap_is_exact(fr_context *ctx) {
    static const fr_dtype dtypes[] = {FR_INT8, FR_FLOAT16, FR_FLOAT32, FR_INT64};
    int refused = 0;
    for (int seed = 0; seed < CASES; seed++) {
        view a, b;
        bool marks[ARENA] = {false};
        seed_random((uint64_t)seed);
        draw_view(&a, dtypes[random_below(4)], NULL);
        draw_view(&b, dtypes[random_below(4)], NULL);
        bool shares = mark(&a, marks);
        shares |= mark(&b, marks);
        refused += shares;
        EXPECT_THAT((probe_touch_call(ctx, &a.t, &b.t) != FR_OK) == shares, "seed %d: sharing is %d, but: %s",
                    seed, shares, fr_error(ctx));
        fr_context_clear(ctx);
    }
    EXPECT(refused > CASES / 10 && refused < CASES * 9 / 10);
}

/* The source is read whole before anything is written, however the two overlap, and nothing else changes. */
static void test_copies(fr_context *ctx) {
    for (int seed = 0; seed < CASES; seed++) {
        view to, from;
        bool marks[ARENA] = {false};
        unsigned char wanted[ARENA];
        seed_random((uint64_t)seed);
        for (int i = 0; i < ARENA; i++) wanted[i] = arena[i] = (unsigned char)(i * 37 + seed);
        draw_view(&to, FR_INT32, NULL);
        draw_view(&from, random_below(2) ? FR_INT32 : FR_INT8, &to);
        bool invalid = mark(&to, marks);
        for (int64_t i = 0; !invalid && i < fr_numel(&to.t); i++) {
            int32_t value =
                from.t.dtype == FR_INT8 ? *(int8_t *)element(&from.t, i) : *(int32_t *)element(&from.t, i);
            memcpy(wanted + (element(&to.t, i) - arena), &value, sizeof value);
        }
        EXPECT_THAT((probe_assign_call(ctx, &to.t, &from.t) != FR_OK) == invalid &&
                        memcmp(arena, wanted, ARENA) == 0,
                    "seed %d: %s", seed, fr_error(ctx));
        fr_context_clear(ctx);
    }
}

static void test_failed_allocations(void) {
    fr_context *ctx = fr_context_new(&fenced_host);
    float x[6] = {1, 2, 3, 4, 5, 6};
    fr_tensor transposed = TENSOR(x, FR_FLOAT32, 3, 2), result = {0};
    transposed.strides = (const int64_t[]){1, 3};
    for (int allowed = 0; allowed <= 3; allowed++) {
        fenced_allocations_left = allowed;
        fr_status status = probe_double_twice_call(ctx, &transposed, &result);
        if (allowed < 3)
            EXPECT_ERROR(ctx, status, "out of memory");
        else if (EXPECT_OK(ctx, status))
            EXPECT(((float *)result.data)[1] == 16);
        EXPECT(fenced_live == (allowed == 3));
    }
    fr_context_free(ctx);
    EXPECT(fenced_live == 0);
}

int main(void) {
    fr_context *ctx = fr_context_new(fr_standalone_host());
    test_overlap_is_exact(ctx);
    test_copies(ctx);
    EXPECT_ERROR(ctx, probe_count_call(ctx, INT64_MAX / 4, 1, false, -1, NULL), "out of memory");
    fr_context_free(ctx);
    test_failed_allocations();
    return finish();
}
