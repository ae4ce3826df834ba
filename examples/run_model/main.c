/* Continues some tokens with an exported decoder, with no Python and no PyTorch:
 *
 *     cc main.c $(pkg-config --cflags --libs ferrule) -o run_model
 *     ./run_model FOLDER COUNT TOKEN...
 */
#include <ferrule/model.h>
#include <stdio.h>
#include <stdlib.h>

static int64_t likeliest(const fr_tensor *logits) {
    const float *values = logits->data;
    int64_t best = 0;
    for (int64_t i = 1; i < logits->sizes[1]; i++)
        if (values[i] > values[best]) best = i;
    return best;
}

/* The session keeps the KV cache, so each step after the first is given only the newest token. */
static fr_status generate(fr_context *ctx, fr_session *session, int64_t *tokens, int64_t length, long count) {
    for (; count > 0; count--, length = 1) {
        const fr_named_tensor ids = {
            "input_ids", {.data = tokens, .dtype = FR_INT64, .rank = 2, .sizes = (int64_t[]){1, length}}};
        fr_results results;
        FR_TRY(fr_session_run(ctx, session, "step", &ids, 1, &results));
        tokens[0] = likeliest(&results.data[0].tensor);
        printf("%lld%c", (long long)tokens[0], count > 1 ? ' ' : '\n');
        fr_context_clear(ctx); /* frees the results */
    }
    return FR_OK;
}

int main(int argc, char **argv) {
    if (argc < 4) {
        (void)fprintf(stderr, "usage: %s FOLDER COUNT TOKEN...\n", argv[0]);
        return 2;
    }
    fr_context *ctx = fr_context_new(fr_standalone_host());
    int64_t *tokens = calloc((size_t)argc, sizeof *tokens);
    if (!ctx || !tokens) abort();
    for (int i = 3; i < argc; i++) tokens[i - 3] = strtoll(argv[i], NULL, 10);

    fr_model *model = fr_model_open(ctx, argv[1], (const fr_library *[]){ferrule_library(), NULL}, 0);
    fr_session *session = model ? fr_session_new(ctx, model) : NULL;
    const fr_status status =
        session ? generate(ctx, session, tokens, argc - 3, strtol(argv[2], NULL, 10)) : FR_ERROR;
    if (status != FR_OK) (void)fprintf(stderr, "%s\n", fr_error(ctx));

    fr_session_free(session);
    fr_model_close(model);
    fr_context_free(ctx);
    free(tokens);
    return status;
}
