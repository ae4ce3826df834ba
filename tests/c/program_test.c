/* The program runner, with no Python: sizes, the arena, threads, interrupts and failed allocations. */
#include "probe_calls.h"
#include "support.h"

#include <ferrule/hooks.h>
#include <ferrule/program.h>
#include <stdlib.h>
#include <time.h>

enum { ADDS = 9, WIDEST = 1000 };
enum { ZERO, ONE, WIDTH, ITEMS, NONE_FAILS };

static const fr_term TERMS[] = {{FR_TERM_NUMBER, 0, 0},
                                {FR_TERM_NUMBER, 1, 0},
                                {FR_TERM_GIVEN, 0, 0},
                                {FR_TERM_MUL, WIDTH, WIDTH},
                                {FR_TERM_NUMBER, -1, 0}};
static const int64_t LISTS[] = {ZERO, WIDTH, ONE, /* and a view that starts too late */ ONE, WIDTH, ONE};

/* Doubles a vector ADDS times, through a chain of intermediates, and then runs a parallel loop. */
typedef struct chain {
    fr_program program;
    fr_program_view views[ADDS + 2];
    fr_program_step steps[ADDS + 1];
    fr_value arguments[ADDS + 1][4];
    int64_t results[ADDS + 1];
    fr_lifetime lifetimes[ADDS - 1];
} chain;

static void make_chain(chain *c) {
    *c = (chain){.program = {COUNT(TERMS), COUNT(LISTS), ADDS + 1, 1, 1, 1, ADDS - 1, TERMS, LISTS, c->views,
                             c->steps, c->lifetimes}};
    for (int i = 0; i <= ADDS; i++) c->views[i] = (fr_program_view){i, FR_FLOAT32, 1, 0};
    c->views[ADDS + 1] = (fr_program_view){0, FR_FLOAT32, 1, 3};
    for (int i = 0; i < ADDS; i++) {
        c->arguments[i][0].integer = c->arguments[i][1].integer = i == 0 ? 0 : i + 1;
        c->results[i] = i == ADDS - 1 ? 1 : i + 2;
        c->steps[i] = (fr_program_step){probe_add_op(), c->arguments[i], &c->results[i]};
        if (i < ADDS - 1) c->lifetimes[i] = (fr_lifetime){i, i + 1};
    }
    fr_value *count = c->arguments[ADDS];
    count[0].integer = ITEMS, count[1].integer = ONE, count[2].boolean = true, count[3].integer = NONE_FAILS;
    c->results[ADDS] = -1;
    c->steps[ADDS] = (fr_program_step){probe_count_op(), count, &c->results[ADDS]};
}

static fr_status run_chain(fr_context *ctx, const chain *c, int64_t width, int64_t given_width) {
    static float x[WIDEST];
    static const int64_t stride = 1;
    for (int i = 0; i < WIDEST; i++) x[i] = (float)i;
    fr_tensor input = {.data = x, .dtype = FR_FLOAT32, .rank = 1, .sizes = &given_width, .strides = &stride},
              result;
    FR_TRY(fr_run_program(ctx, &c->program, &width, &input, &result));
    bool right = result.sizes[0] == width;
    for (int64_t i = 0; right && i < width; i++) right = ((float *)result.data)[i] == (float)(i << ADDS);
    EXPECT_THAT(right, "a chain of width %lld", (long long)width);
    return FR_OK;
}

static void test_sizes(fr_context *ctx) {
    chain c;
    make_chain(&c);
    for (int64_t width = 0; width < 200; width += 1 + width) EXPECT_OK(ctx, run_chain(ctx, &c, width, width));
    EXPECT_ERROR(ctx, run_chain(ctx, &c, 5, 6), "input 0 must be float32[5]");
    EXPECT(fr_failure_of(ctx).kind == FR_FAILURE_PATTERN);
    EXPECT_ERROR(ctx, run_chain(ctx, &c, INT64_MAX, 6), "overflows 64 bits");
    c.arguments[ADDS][3].integer = WIDTH;
    EXPECT_ERROR(ctx, run_chain(ctx, &c, 5, 5), "count: item 5 failed");
    c.arguments[3][1].integer = ADDS + 1;
    EXPECT_ERROR(ctx, run_chain(ctx, &c, 5, 5), "does not lie within its buffer");
}

static const void *places[ADDS];
static int steps_seen;

static fr_status note_step(fr_context *ctx, const fr_event *event, void *slow) {
    (void)ctx;
    if (event->op == probe_add_op()) places[steps_seen++] = event->results[0].tensor.data;
    if (*(bool *)slow) nanosleep(&(struct timespec){0, 30000000}, NULL);
    return FR_OK;
}

static fr_status interrupt(fr_context *ctx) { return fr_fail(ctx, "interrupted"); }

static void test_hooks_see_an_arena_of_two_and_an_interrupt_stops_it(void) {
    chain c;
    make_chain(&c);
    bool slow = false;
    fr_host host = fenced_host;
    fr_context *ctx = fr_context_new(&host);
    const int64_t hook = fr_add_hook(&(fr_hook){.after = note_step, .data = &slow});
    EXPECT_OK(ctx, run_chain(ctx, &c, 40, 40));
    EXPECT(steps_seen == ADDS && places[0] != places[1]);
    for (int i = 2; i < ADDS - 1; i++) EXPECT(places[i] == places[i % 2]);
    steps_seen = 0, slow = true, host.check_interrupt = interrupt;
    EXPECT_ERROR(ctx, run_chain(ctx, &c, 40, 40), "interrupted");
    EXPECT(steps_seen == 1);
    fr_remove_hook(hook);
    fr_context_free(ctx);
}

static void test_each_allocation_may_fail(void) {
    chain c;
    make_chain(&c);
    const int64_t unlimited = fenced_allocations_left;
    fr_status status = FR_ERROR;
    for (int64_t allowed = 0; status != FR_OK && EXPECT(allowed < 50); allowed++) {
        fr_context *ctx = fr_context_new(&fenced_host);
        fenced_allocations_left = allowed;
        status = run_chain(ctx, &c, 40, 40);
        EXPECT(allowed > 0 || status != FR_OK);
        fr_context_free(ctx);
    }
    fenced_allocations_left = unlimited;
}

int main(void) {
    fenced_threads = 7;
    const fr_host *hosts[] = {fr_standalone_host(), &fenced_host};
    for (int i = 0; i < 2; i++) {
        fr_context *ctx = fr_context_new(hosts[i]);
        test_sizes(ctx);
        fr_context_free(ctx);
    }
    test_hooks_see_an_arena_of_two_and_an_interrupt_stops_it();
    test_each_allocation_may_fail();
    EXPECT(fenced_live == 0);
    return finish();
}
