/* The engine's choice of tokens, on a model whose logits are given, against sorting in double precision. */
#include "support.h"

#include <ferrule/engine.h>
#include <math.h>
#include <stdlib.h>

enum { MOST = 700, LONGEST = 12 };

static fr_context *ctx;
static float given[MOST];
static int64_t vocabulary;
static fr_token chosen[FR_MOST_ANSWERS][LONGEST * (1 + FR_MOST_ALTERNATIVES)];
static fr_output last;
static char error[200];

static fr_status step(fr_batch *b) {
    b->logits = fr_scratch(b->ctx, b->wanted_count * vocabulary, sizeof *given);
    for (int64_t i = 0; b->logits && i < b->wanted_count * vocabulary; i++)
        b->logits[i] = given[i % vocabulary];
    return FR_OK;
}

static void run(fr_request r) {
    fr_engine *engine = fr_engine_new(ctx, &(fr_decoder){step, NULL, vocabulary, 0, 16, 256, 0, 0, 0}, NULL);
    const int64_t zero = 0;
    if (!r.prompt.size) r.prompt = (fr_ints){&zero, 1};
    r.max_new_tokens = fr_max(r.max_new_tokens, 1);
    EXPECT_OK(ctx, fr_engine_add(ctx, engine, &r));
    for (int64_t left = fr_max(r.answers, 1); left > 0 && EXPECT_OK(ctx, fr_engine_run(ctx, engine));) {
        for (; fr_engine_next(engine, &last); left--) {
            if (last.count)
                memcpy(chosen[last.answer], last.tokens,
                       (size_t)(last.count * (1 + r.alternatives)) * sizeof(fr_token));
            (void)snprintf(error, sizeof error, "%.150s", last.error);
        }
    }
    fr_engine_free(engine);
}

static int descending(const void *a, const void *b) {
    return (*(const float *)a < *(const float *)b) - (*(const float *)a > *(const float *)b);
}

/* Gives false if top-p or min-p falls within rounding of a token. */
static bool probabilities_of(const fr_request *r, float *sorted, double *p) {
    qsort(memcpy(sorted, given, sizeof given), (size_t)vocabulary, sizeof *sorted, descending);
    double least = r->top_k && r->top_k < vocabulary ? sorted[r->top_k - 1] : -INFINITY, total = 0, sum = 0,
           kept = 0;
    for (int64_t i = 0; i < vocabulary; i++)
        total += p[i] = sorted[i] >= least ? exp((sorted[i] - sorted[0]) / (double)r->temperature) : 0;
    for (int64_t i = 0; i < vocabulary && r->top_p > 0 && sum < r->top_p * total; i++) {
        sum += p[i], least = sorted[i];
        if (fabs(sum / total - r->top_p) < 1e-5) return false;
    }
    for (int64_t i = 0; i < vocabulary; i++) {
        p[i] = exp((given[i] - sorted[0]) / (double)r->temperature);
        if (r->min_p > 0 && fabs(p[i] - r->min_p) < 1e-6) return false;
        kept += p[i] = given[i] >= least && p[i] >= r->min_p ? p[i] : 0;
    }
    for (int64_t i = 0; i < vocabulary; i++) p[i] /= kept;
    return true;
}

static void test_filters(void) {
    for (uint64_t seed = 0; seed < 120; seed++) {
        seed_random(seed);
        vocabulary = 1 + random_below(seed % 2 ? 12 : MOST);
        const double spread = 1 + (double)random_below(12);
        for (int64_t i = 0; i < vocabulary; i++)
            given[i] = (float)(seed % 3 ? spread * random_unit() : round(spread * random_unit()));
        const fr_request r = {.answers = FR_MOST_ANSWERS,
                              .temperature = (float)(1 + 0.7 * random_unit()),
                              .seed = seed,
                              .top_k = random_below(2) * random_below(60),
                              .top_p = (float)random_below(2) * (float)fabs(random_unit()),
                              .min_p = random_below(3) ? 0 : 0.05f,
                              .scores = FR_DRAWN_SCORES,
                              .alternatives = 5};
        float sorted[MOST];
        double p[MOST], counts[MOST] = {0};
        if (!probabilities_of(&r, sorted, p)) continue;
        run(r);
        for (int i = 0; i < FR_MOST_ANSWERS; i++) {
            counts[chosen[i]->token]++;
            EXPECT(fabs(chosen[i]->log_probability - log(p[chosen[i]->token])) < 1e-4);
        }
        for (int64_t i = 0; i < vocabulary; i++)
            EXPECT(fabs(counts[i] - p[i] * FR_MOST_ANSWERS) < 5 * sqrt(p[i] * FR_MOST_ANSWERS) + 4);
        for (int i = 0; i < 5; i++) {
            const fr_token t = chosen[0][1 + i];
            EXPECT(i < vocabulary
                       ? given[t.token] == sorted[i] && fabs(exp(t.log_probability) - p[t.token]) < 1e-5
                       : t.token == -1);
        }
    }
}

static bool gives(fr_request r, const char *wanted) {
    char got[LONGEST + 1] = "";
    r.max_new_tokens = 6;
    run(r);
    for (int64_t i = 0; i < last.count; i++) got[i] = (char)('0' + chosen[0][i].token);
    return EXPECT_THAT(strcmp(got, wanted) == 0, "got %s for %s", got, wanted);
}

static fr_status allow_in_turn(fr_choice *choice) {
    static const uint32_t masks[] = {2, 4};
    choice->allowed = &masks[choice->tokens.data[choice->tokens.size - 1] == 1];
    return FR_OK;
}

static fr_status count_down(fr_choice *choice) {
    ++*(int *)choice->data;
    if (choice->tokens.size == 1) choice->logits[2] = 9;
    if (choice->tokens.size == 2) choice->token = 3;
    choice->stops = choice->tokens.size == 5;
    return FR_OK;
}

static fr_status refuse(fr_choice *choice) { return fr_fail(choice->ctx, "no more"); }

static void test_rules(void) {
    vocabulary = 4;
    memcpy(given, (float[]){4, 3, 3, -1}, 4 * sizeof *given);
    gives((fr_request){0}, "000000");
    gives((fr_request){.repetition_penalty = 2}, "120000");
    gives((fr_request){.presence_penalty = 1.5f}, "012000");
    gives((fr_request){.frequency_penalty = 0.75f}, "001201");
    gives((fr_request){.no_repeat_ngram_size = 2}, "010203");
    gives((fr_request){.biases = &(fr_bias){3, 6}, .bias_count = 1}, "333333");
    gives((fr_request){.not_first = FR_INTS(0, 1, 99)}, "200000");
    gives((fr_request){.stop_tokens = FR_INTS(-1, 0), .min_new_tokens = 2}, "110");
    EXPECT(last.finish == FR_STOPPED);
    gives((fr_request){.allowed = &(uint32_t){8}, .temperature = 9, .scores = FR_MODEL_SCORES}, "333333");
    EXPECT(last.finish == FR_OUT_OF_TOKENS &&
           fabs(chosen[0]->log_probability + 1 + log(exp(4) + 2 * exp(3) + exp(-1))) < 1e-6);
    EXPECT(gives((fr_request){.allowed = &(uint32_t){0}}, "") && strstr(error, "leaves no token"));
    int choices = 0;
    EXPECT(gives((fr_request){.choose = count_down, .data = &choices}, "23000") && choices == 5);
    EXPECT(gives((fr_request){.choose = allow_in_turn, .temperature = 9}, "121212"));
    EXPECT(gives((fr_request){.choose = refuse}, "") && strstr(error, "no more"));
    given[3] = INFINITY;
    EXPECT(gives((fr_request){0}, "") && strstr(error, "not finite"));
}

int main(void) {
    ctx = fr_context_new(fr_standalone_host());
    test_filters();
    test_rules();
    fr_context_free(ctx);
    return finish();
}
