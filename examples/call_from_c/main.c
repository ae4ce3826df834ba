/* Attention from plain C, with no Python and no PyTorch:
 *
 *     cc main.c $(pkg-config --cflags --libs ferrule)
 */
#include "ferrule_calls.h"

#include <ferrule/runtime.h>
#include <stdio.h>

static fr_status attend(fr_context *ctx, int64_t start_pos, fr_tensor *out) {
    static float queries[] = {1, 0, 0, 1}, keys[] = {1, 0, 0, 1, 1, 1, 9, 9},
                 values[] = {1, 2, 3, 4, 5, 6, 7, 8};
    /* [B, S, H, D]. With no strides, a tensor is contiguous. */
    fr_tensor query = {.data = queries, .dtype = FR_FLOAT32, .rank = 4, .sizes = (int64_t[]){1, 2, 1, 2}};
    fr_tensor key = {.data = keys, .dtype = FR_FLOAT32, .rank = 4, .sizes = (int64_t[]){1, 4, 1, 2}};
    fr_tensor value = key;
    value.data = values;
    double scale = 1;
    return ferrule_attention_call(
        ctx, &query, &key, &value, start_pos, /* mask */ NULL, /* is_causal */ true, &scale,
        /* window, softcap, starts, lengths, cross */ NULL, NULL, NULL, NULL, false, out);
}

int main(void) {
    fr_context *ctx = fr_context_new(fr_standalone_host());
    if (!ctx) return 1;
    fr_tensor out;
    fr_status status = attend(ctx, 1, &out);
    if (status == FR_OK) {
        const float *rows = out.data; /* the context owns it */
        printf("%f %f\n%f %f\n", rows[0], rows[1], rows[2], rows[3]);
    }
    if (status != FR_OK || attend(ctx, 3, &out) != FR_OK) printf("refused: %s\n", fr_error(ctx));
    fr_context_free(ctx);
    return status;
}
