/* The scheduler, under random arrivals, cancellations, interruptions and failed allocations. */
#include "made_up_model.h"
#include "support.h"

#include <math.h>
#include <stdlib.h>

enum { REQUESTS = 24, ANSWERS = 3, LONGEST = 160, ROUNDS = 320 };

static int64_t allocation_failures; /* one in this many, or 0 */
static bool allocation_fails(void) { return allocation_failures && random_below(allocation_failures) == 0; }

/* NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp): the linker's names */
void *__real_calloc(size_t count, size_t size), *__wrap_calloc(size_t count, size_t size);
void *__real_realloc(void *memory, size_t size), *__wrap_realloc(void *memory, size_t size);
void *__wrap_calloc(size_t count, size_t size) {
    return allocation_fails() ? NULL : __real_calloc(count, size);
}
void *__wrap_realloc(void *memory, size_t size) {
    return allocation_fails() ? NULL : __real_realloc(memory, size);
}
/* NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp) */

typedef struct answer {
    fr_token tokens[LONGEST];
    int64_t count, shared;
    fr_finish finish;
    char error[128];
} answer;

typedef struct trial {
    fr_request request;
    int64_t prompt[LONGEST];
    bool is_cancelled;
    answer answers[ANSWERS];
} trial;

static fr_context *ctx;
static made_up_model model, draft, roomy;

static void take_outputs(fr_engine *engine, trial *trials) {
    for (fr_output out; fr_engine_next(engine, &out);) {
        answer *a = &trials[out.id].answers[out.answer];
        EXPECT(!a->finish && a->count + out.count <= LONGEST);
        for (int64_t i = 0; i < out.count; i++) a->tokens[a->count++] = out.tokens[i];
        a->finish = out.finish, a->shared = out.shared;
        (void)snprintf(a->error, sizeof a->error, "%.100s", out.error);
    }
}

static bool is_idle(const fr_engine *engine) {
    return fr_engine_count(engine).running + fr_engine_count(engine).waiting == 0;
}

static void run_to_the_end(fr_engine *engine, trial *trials) {
    for (int runs = 0; !is_idle(engine) && EXPECT(runs < 100000); runs++) {
        if (fr_engine_run(ctx, engine) != FR_OK) EXPECT(fr_failure_of(ctx).kind == FR_FAILURE_HOST);
        fr_context_clear(ctx);
        take_outputs(engine, trials);
    }
    take_outputs(engine, trials);
}

static void draw_request(trial *t, int64_t id) {
    static const int64_t stop = 4;
    const int64_t length = 1 + random_below(70), common = random_below(length + 1), family = random_below(2);
    *t = (trial){.request = {.id = id,
                             .prompt = {t->prompt, length},
                             .max_new_tokens = random_below(60),
                             .answers = random_below(4) ? 0 : ANSWERS,
                             .adapter = random_below(2),
                             .streams = random_below(2),
                             .scores = FR_MODEL_SCORES,
                             .scores_prompt = !random_below(6)}};
    for (int64_t i = 0; i < length; i++)
        t->prompt[i] = i < common ? (i * i + family) % 7 : random_below(NAN_TOKEN);
    if (!random_below(10)) t->prompt[length - 1] = random_below(2) ? NAN_TOKEN : FAILING_TOKEN;
    if (!random_below(4)) t->request.stop_tokens = (fr_ints){&stop, 1};
    if (random_below(2))
        t->request.temperature = 0.3f, t->request.seed = (uint64_t)random_below(99),
        t->request.presence_penalty = 0.1f;
}

/* With no engine at all. */
static void check_by_hand(const trial *t, const answer *a) {
    const fr_request *r = &t->request;
    int64_t tokens[LONGEST];
    memcpy(tokens, t->prompt, sizeof tokens);
    for (int64_t i = 0, at = r->scores_prompt ? 1 : r->prompt.size; i < a->count; i++, at++) {
        float logits[VOCABULARY];
        plain_logits(&model, (fr_ints){tokens, at}, r->prompt.size, r->adapter, logits);
        double total = 0, largest = -INFINITY;
        for (int v = 0; v < VOCABULARY; v++)
            total += exp((double)logits[v]), largest = fmax(largest, logits[v]);
        EXPECT(at >= r->prompt.size || a->tokens[i].token == tokens[at]);
        const double logit = logits[tokens[at] = a->tokens[i].token];
        EXPECT(logit == -INFINITY || fabs(a->tokens[i].log_probability - (logit - log(total))) < 1e-5);
        EXPECT(at < r->prompt.size || r->temperature > 0 || logit == largest);
    }
}

static void check_against_alone(const trial *t, bool may_lack_memory) {
    trial alone = {.request = t->request};
    alone.request.id = 0;
    fr_engine *engine = fr_engine_new(
        ctx, &roomy.decoder, &(fr_engine_options){.step_requests = 1, .no_drafts = true, .no_sharing = true});
    EXPECT_OK(ctx, fr_engine_add(ctx, engine, &alone.request));
    run_to_the_end(engine, &alone);
    fr_engine_free(engine);
    const int64_t room = model.decoder.page_count * model.decoder.page_size;
    for (int64_t i = 0; i < fr_max(t->request.answers, 1); i++) {
        const answer *got = &t->answers[i], *wanted = &alone.answers[i];
        const bool is_cut = (got->finish == FR_CANCELLED && t->is_cancelled) ||
                            (may_lack_memory && strstr(got->error, "out of memory")) ||
                            (strstr(got->error, "filled the KV cache") && !model.decoder.window &&
                             t->request.prompt.size + got->count > room);
        EXPECT_THAT(is_cut || (got->finish == wanted->finish &&
                               (got->finish == FR_FAILED || got->count == wanted->count)),
                    "%lld tokens and %d, for %lld and %d: %s", (long long)got->count, got->finish,
                    (long long)wanted->count, wanted->finish, got->error);
        for (int64_t j = 0; j < fr_min(got->count, wanted->count); j++)
            EXPECT(got->tokens[j].token == wanted->tokens[j].token &&
                   got->tokens[j].log_probability == wanted->tokens[j].log_probability);
        check_by_hand(t, got);
    }
}

static fr_engine_options draw_setting(int round) {
    fr_decoder shape = {.context = random_below(2) ? 0 : 100, .page_size = 1 + random_below(9)};
    shape.page_count = (72 + random_below(round % 2 ? 60 : 900)) / shape.page_size + 1;
    if (round % 5 == 1 || round % 10 == 3) shape.window = 1 + random_below(20);
    if (round % 10 == 2) shape.slots = 1 + random_below(MOST_SLOTS), shape.page_size = shape.page_count = 0;
    fr_decoder small = shape;
    if (!shape.slots && random_below(2)) shape.states = 2 + random_below(MOST_STATES - 1);
    if (!shape.slots && random_below(2)) small.states = 2 + random_below(MOST_STATES - 1);
    start_model(&model, shape, 1);
    small.context /= 2;
    start_model(&draft, small, 1 + (uint64_t)random_below(2));
    shape.page_count = shape.page_size ? MOST_ROWS / shape.page_size : 0;
    start_model(&roomy, shape, 1);
    model.interruptions = draft.interruptions = round % 3 ? 0 : 9;
    fenced_threads = 1 + (int)random_below(3);
    return (fr_engine_options){.step_tokens = 1 + random_below(48),
                               .step_requests = random_below(6),
                               .draft = round % 5 > 2 ? &draft.decoder : NULL,
                               .lockstep = true};
}

static void add_counts(fr_engine_counts *total, fr_engine_counts more) {
    total->drafted += more.drafted, total->accepted += more.accepted, total->restarts += more.restarts;
}

static void test_crowds(void) {
    static trial trials[REQUESTS];
    fr_engine_counts total = {0};
    int64_t shared = 0, out_of_memory = 0;
    for (int round = 0; round < ROUNDS; round++) {
        seed_random((uint64_t)round);
        const fr_engine_options options = draw_setting(round);
        allocation_failures = round % 4 ? 0 : 15;
        fr_engine *engine;
        while (!(engine = fr_engine_new(ctx, &model.decoder, &options))) fr_context_clear(ctx);
        for (int64_t id = 0; id < REQUESTS; id++) {
            draw_request(&trials[id], id);
            for (; fr_engine_add(ctx, engine, &trials[id].request) != FR_OK; fr_context_clear(ctx))
                if (!EXPECT(strstr(fr_error(ctx), "out of memory"))) break;
            for (int64_t runs = random_below(12); runs > 0; runs--, fr_context_clear(ctx))
                fr_engine_run(ctx, engine);
            if (random_below(2)) take_outputs(engine, trials);
            if (!random_below(20)) fr_engine_forget_prefixes(engine);
            const int64_t other = random_below(6 * (id + 1));
            if (other <= id)
                trials[other].is_cancelled = true, fr_engine_cancel(engine, other, random_below(3) - 1);
        }
        run_to_the_end(engine, trials);
        EXPECT(fr_engine_count(engine).free_pages == model.decoder.page_count);
        EXPECT(model.most_rows <= options.step_tokens && draft.most_rows <= options.step_tokens);
        add_counts(&total, fr_engine_count(engine));
        fr_engine_free(engine);
        allocation_failures = 0;
        for (const trial *t = trials; t < trials + REQUESTS; t++) {
            check_against_alone(t, round % 4 == 0);
            shared += t->answers->shared, out_of_memory += strstr(t->answers->error, "out of memory") != NULL;
        }
    }
    EXPECT(total.accepted > 1000 && total.drafted > total.accepted && total.restarts > 100 && shared > 1000 &&
           out_of_memory > 10);
}

static trial *plain_trial(trial *t, int64_t id, int64_t length, int64_t count) {
    *t = (trial){
        .request = {
            .id = id, .prompt = {t->prompt, length}, .max_new_tokens = count, .scores = FR_MODEL_SCORES}};
    for (int64_t i = 0; i < length; i++) t->prompt[i] = i % 11;
    return t;
}

static fr_engine_counts run_one(fr_engine *engine, trial *t) {
    EXPECT_OK(ctx, fr_engine_add(ctx, engine, &t->request));
    run_to_the_end(engine, t);
    check_by_hand(t, t->answers);
    return fr_engine_count(engine);
}

static void test_prefixes(void) {
    trial t;
    start_model(&model, (fr_decoder){.page_size = 8, .page_count = 40}, 1);
    fr_engine *engine = fr_engine_new(ctx, &model.decoder, NULL);
    plain_trial(&t, 0, 41, 1)->request.answers = ANSWERS;
    EXPECT(run_one(engine, &t).rows == 41 + 2 && t.answers[2].shared == 40);
    EXPECT(run_one(engine, plain_trial(&t, 0, 40, 1)).rows == 43 + 8);
    plain_trial(&t, 0, 41, 1)->request.adapter = 1;
    EXPECT(run_one(engine, &t).rows == 51 + 41);
    model.weights = 2;
    fr_engine_forget_prefixes(engine);
    EXPECT(run_one(engine, plain_trial(&t, 0, 41, 1)).rows == 92 + 41);
    fr_engine_free(engine);
}

/* A prompt goes on from the last page of an earlier one, or from where two earlier ones parted. */
static void test_prefixes_with_states(void) {
    trial t;
    start_model(&model, (fr_decoder){.page_size = 8, .page_count = 40, .states = 8}, 1);
    fr_engine *engine = fr_engine_new(ctx, &model.decoder, NULL);
    plain_trial(&t, 0, 40, 1)->request.answers = ANSWERS;
    EXPECT(run_one(engine, &t).rows == 40 + 2 * 8 && t.answers[2].shared == 32);
    run_one(engine, plain_trial(&t, 0, 60, 1));
    EXPECT(t.answers->shared == 32);
    for (int64_t other = 0; other < 2; other++) {
        plain_trial(&t, 0, 30, 1)->prompt[20] = other;
        run_one(engine, &t);
        EXPECT(t.answers->shared == 16 * other);
    }
    fr_engine_free(engine);
}

static void test_a_window_needs_few_pages(void) {
    trial t;
    start_model(&model, (fr_decoder){.page_size = 4, .page_count = 4, .window = 9}, 1);
    fr_engine *engine = fr_engine_new(ctx, &model.decoder, NULL);
    run_one(engine, plain_trial(&t, 0, 70, 80));
    EXPECT(t.answers->finish == FR_OUT_OF_TOKENS && t.answers->count == 80);
    fr_engine_free(engine);
}

static void test_a_long_prompt_lets_a_short_one_pass(void) {
    trial t[2];
    start_model(&model, (fr_decoder){.page_size = 8, .page_count = 40}, 1);
    fr_engine *engine =
        fr_engine_new(ctx, &model.decoder, &(fr_engine_options){.step_tokens = 8, .lockstep = true});
    EXPECT_OK(ctx, fr_engine_add(ctx, engine, &plain_trial(&t[0], 0, 150, 1)->request));
    EXPECT_OK(ctx, fr_engine_add(ctx, engine, &plain_trial(&t[1], 1, 3, 1)->request));
    EXPECT_OK(ctx, fr_engine_run(ctx, engine));
    take_outputs(engine, t);
    EXPECT(t[1].answers->finish == FR_OUT_OF_TOKENS && fr_engine_count(engine).running == 1);
    fr_engine_free(engine);
}

static void test_pages_of_the_callers_own(void) {
    trial first, second;
    start_model(&model, (fr_decoder){.page_size = 30}, 1);
    fr_engine *engine = fr_engine_new(ctx, &model.decoder, NULL);
    const int64_t pages[] = {5, 2};
    plain_trial(&first, 0, 20, 11)->request.pages = (fr_ints){pages, 1};
    run_one(engine, &first);
    plain_trial(&second, 0, 31, 30)->request.pages = (fr_ints){pages, 1};
    for (int i = 0; i < 11; i++) second.prompt[20 + i] = first.answers->tokens[i].token;
    second.request.held = 30, second.request.answered = 11;
    EXPECT_ERROR(ctx, fr_engine_add(ctx, engine, &second.request), "number of pages must be from 2");
    fr_context_clear(ctx);
    second.request.pages.size = 2;
    EXPECT_OK(ctx, fr_engine_add(ctx, engine, &second.request));
    run_to_the_end(engine, &second);
    EXPECT(second.answers->count == 30);
    memcpy(first.answers->tokens + 11, second.answers->tokens, 30 * sizeof(fr_token));
    first.answers->count = 41;
    check_by_hand(&first, first.answers);
    fr_engine_free(engine);
}

/* The model itself is always right, and one with other weights less often. Nothing repeats for a copy. */
static void test_drafts_follow_their_chances(int64_t states) {
    trial t;
    const fr_decoder shape = {.page_size = 8, .page_count = 40, .states = states};
    start_model(&model, shape, 1), start_model(&draft, shape, 1);
    fr_engine *engine =
        fr_engine_new(ctx, &model.decoder, &(fr_engine_options){.draft = &draft.decoder, .lockstep = true});
    plain_trial(&t, 0, 5, 150)->request.temperature = 1;
    const fr_engine_counts with_model = run_one(engine, &t);
    EXPECT(with_model.steps < 75 && with_model.accepted + with_model.steps == 150);
    fr_engine_free(engine);
    engine = fr_engine_new(ctx, &model.decoder, &(fr_engine_options){.lockstep = true});
    plain_trial(&t, 0, 5, 150)->request.temperature = 100;
    EXPECT(run_one(engine, &t).drafted < 30);
    fr_engine_free(engine);
}

static void test_refusals(void) {
    trial t;
    start_model(&model, (fr_decoder){.context = 60, .page_size = 8, .page_count = 5}, 1);
    fr_engine *engine = fr_engine_new(ctx, &model.decoder, NULL);
#define EXPECT_REFUSAL(change, words)                                                                        \
    (plain_trial(&t, 0, 5, 5)->change, EXPECT_ERROR(ctx, fr_engine_add(ctx, engine, &t.request), words),     \
     fr_context_clear(ctx))
    EXPECT_REFUSAL(request.prompt.size = 0, "one or more tokens");
    EXPECT_REFUSAL(request.prompt.size = 60, "context of 60 tokens, got 60");
    EXPECT_REFUSAL(request.prompt.size = 41, "holds at most 40");
    EXPECT_REFUSAL(request.prompt.data = NULL, "the prompt must be a list");
    EXPECT_REFUSAL(prompt[2] = VOCABULARY, "a token must be from 0 to 22, got 23");
    EXPECT_REFUSAL(request.temperature = NAN, "temperature must be");
    EXPECT_REFUSAL(request.answers = FR_MOST_ANSWERS + 1, "answers must be");
    EXPECT_REFUSAL(request.alternatives = FR_MOST_ALTERNATIVES + 1, "alternatives must be");
    EXPECT_REFUSAL(request.held = 1, "held must be from 0 to 0");
    fr_engine_free(engine);
    draft = model, draft.decoder.vocabulary++;
    EXPECT(!fr_engine_new(ctx, &model.decoder, &(fr_engine_options){.draft = &draft.decoder}) &&
           strstr(fr_error(ctx), "vocabulary of 23"));
}

int main(void) {
    ctx = fr_context_new(&fenced_host);
    test_crowds();
    test_prefixes();
    test_prefixes_with_states();
    test_a_window_needs_few_pages();
    test_a_long_prompt_lets_a_short_one_pass();
    test_pages_of_the_callers_own();
    test_drafts_follow_their_chances(0);
    test_drafts_follow_their_chances(MOST_STATES);
    test_refusals();
    fr_context_free(ctx);
    return finish();
}
