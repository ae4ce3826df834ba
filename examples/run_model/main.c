/* Continues some tokens with an exported decoder, with no Python and no PyTorch:
 *
 *     cc main.c $(pkg-config --cflags --libs ferrule) -o run_model
 *     ./run_model FOLDER COUNT TOKEN...
 */
#include <ferrule/engine.h>
#include <stdio.h>
#include <stdlib.h>

enum { CACHE_TOKENS = 16384 };

/* More requests could be added between any two runs, and would share the steps. */
static fr_status generate(fr_context *ctx, fr_engine *engine, fr_ints prompt, int64_t count) {
    FR_TRY(fr_engine_add(ctx, engine,
                         &(fr_request){.prompt = prompt, .max_new_tokens = count, .streams = true}));
    fr_output output = {.finish = FR_UNFINISHED};
    for (const char *gap = ""; output.finish == FR_UNFINISHED;) {
        FR_TRY(fr_engine_run(ctx, engine));
        while (fr_engine_next(engine, &output)) {
            if (output.finish == FR_FAILED) return fr_fail(ctx, "%s", output.error);
            for (int64_t i = 0; i < output.count; i++, gap = " ")
                printf("%s%lld", gap, (long long)output.tokens[i].token);
        }
    }
    printf("\n");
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
    fr_decoder *decoder = model ? fr_decoder_new(ctx, model, CACHE_TOKENS) : NULL;
    fr_engine *engine = decoder ? fr_engine_new(ctx, decoder, NULL) : NULL;
    const fr_status status =
        engine ? generate(ctx, engine, (fr_ints){tokens, argc - 3}, strtol(argv[2], NULL, 10)) : FR_ERROR;
    if (status != FR_OK) (void)fprintf(stderr, "%s\n", fr_error(ctx));

    fr_engine_free(engine);
    fr_decoder_free(decoder);
    fr_model_close(model);
    fr_context_free(ctx);
    free(tokens);
    return status;
}
