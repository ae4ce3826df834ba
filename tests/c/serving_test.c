/* Paged attention and sampling on every tier, against plain loops in double. Run `serving_test SEED` to
 * repeat one case. */
#include "ferrule_calls.h"
#include "trial.h"

#include <math.h>

enum { CASES = 48, SEQUENCES = 3, MOST_PAGES = 40, MOST_TOKENS = 3 * 20, WIDEST = 40 };

static void test_pages(trial *t) {
    const int64_t size = PICK(1, 4, 7), pages = PICK(3, MOST_PAGES), kv_heads = PICK(1, 2),
                  heads = kv_heads * PICK(1, 3), width = PICK(8, 32, WIDEST), window = PICK(5, 1000);
    int64_t tables[SEQUENCES * MOST_PAGES], sequences[MOST_TOKENS], positions[MOST_TOKENS],
        prompts[SEQUENCES], tokens = 0;
    for (int64_t i = 0; i < SEQUENCES * pages; i++) tables[i] = random_below(pages);
    for (int64_t b = 0; b < SEQUENCES; b++) {
        const int64_t end = 1 + random_below(pages * size);
        prompts[b] = random_below(end + 1);
        for (int64_t i = fr_max(end - PICK(1, 2, 20), 0); i < end; i++)
            sequences[tokens] = b, positions[tokens++] = i;
    }
    const fr_dtype dtype = float_dtype(t->seed % 3);
    const array *query = floats(t, FR_FLOAT32, FR_INTS(tokens, heads, width)),
                *new = floats(t, dtype, FR_INTS(tokens, kv_heads, width)),
                *keys = floats(t, dtype, FR_INTS(pages, size, kv_heads, width)),
                *values = floats(t, dtype, FR_INTS(pages, size, kv_heads, width));
    const fr_tensor *table = &TENSOR(tables, FR_INT64, SEQUENCES, pages),
                    *of_tokens = integers(t, sequences, tokens, false),
                    *places = integers(t, positions, tokens, false);
    fr_tensor out;
    if (!RAN(t, update_pages, &new->t, &keys->t, table, of_tokens, places) ||
        !RAN(t, paged_attention, &query->t, &keys->t, &values->t, table, of_tokens, places, NULL, &window,
             NULL, NULL, t->seed % 2 ? integers(t, prompts, SEQUENCES, false) : NULL, &out))
        return;
    for (int64_t row = 0, s = 0; row < tokens * heads; row++, s = row / heads) {
        double sums[WIDEST] = {0}, total = 0;
        int64_t at = 0;
        for (int64_t i = fr_max(positions[s] - window + 1, 0); i <= positions[s]; i++) {
            at = (tables[sequences[s] * pages + i / size] * size + i % size) * kv_heads +
                 row % heads * kv_heads / heads;
            double score = 0;
            for (int64_t d = 0; d < width; d++)
                score += was(query, row, d) * now(keys, at, d) / sqrt((double)width);
            total += exp(score);
            for (int64_t d = 0; d < width; d++) sums[d] += exp(score) * now(values, at, d);
        }
        for (int64_t d = 0; d < width; d++)
            compare(t, FR_FLOAT32, row, d, element(&out, row * width + d), sums[d] / total, 4);
        if (row == tokens * heads - 1)
            EXPECT(now(keys, at, width - 1) == was(new, tokens * kv_heads - 1, width - 1));
    }
}

/* Of the two likeliest tokens, the first number draws the earlier and the second the later. */
static void test_sampling(trial *t) {
    const int64_t size = 2 + t->seed * t->seed / 2;
    const array *logits = floats(t, FR_FLOAT32, FR_INTS(2, size));
    float ones[] = {1, 1}, uniforms[] = {0, 1};
    int64_t top_ks[] = {2, 2};
    fr_tensor tokens, logs;
    if (!RAN(t, sample_tokens, &logits->t, &TENSOR(ones, FR_FLOAT32, 2), &TENSOR(top_ks, FR_INT64, 2),
             &TENSOR(ones, FR_FLOAT32, 2), &TENSOR(uniforms, FR_FLOAT32, 2), &tokens, &logs))
        return;
    for (int64_t row = 0; row < 2; row++) {
        int64_t best = 0, next = -1;
        for (int64_t i = 1; i < size; i++) {
            if (was(logits, row, i) > was(logits, row, best))
                next = best, best = i;
            else if (next < 0 || was(logits, row, i) > was(logits, row, next))
                next = i;
        }
        const int64_t wanted = row ? fr_max(best, next) : fr_min(best, next);
        EXPECT(fr_index_at(&tokens, row) == wanted);
        compare(t, FR_FLOAT32, row, 0, element(&logs, row),
                was(logits, row, wanted) - log(exp(was(logits, row, best)) + exp(was(logits, row, next))), 1);
    }
}

int main(int count, char **words) {
    void (*const tests[])(trial *) = {test_pages, test_sampling};
    return run_trials(tests, COUNT(tests), CASES, count > 1 ? words[1] : NULL);
}
