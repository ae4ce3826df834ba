/* Runs any text as the arguments of a node. A graph is a file, so its text may be anything. */
#include "../../src/hosts/node/node.h"

#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static fr_status output(fr_context *ctx, void *graph, int64_t index, fr_tensor *t) {
    (void)graph, (void)index;
    if (fr_numel(t) > 4096) return fr_fail(ctx, "too large for this test");
    const fr_tensor *made = fr_allocate(ctx, t->dtype, fr_shape(t));
    if (made) t->data = made->data;
    return made ? FR_OK : FR_ERROR;
}

/* The first byte chooses the operator and the number of outputs. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char *const names[] = {"hosted::describe", "hosted::deal", "hosted::sum_into",
                                        "hosted::noise_"};
    char *text = size ? calloc(size, 1) : NULL;
    if (!text) return 0;
    memcpy(text, data + 1, size - 1);
    float reals[4] = {1, 2, 3, 4};
    int64_t whole = 2, four = 4;
    const fr_device cpu = {FR_DEVICE_CPU, -1};
    const fr_tensor inputs[] = {{reals, FR_FLOAT32, 1, &four, NULL, cpu, NULL},
                                {reals, FR_FLOAT32, 0, NULL, NULL, cpu, NULL},
                                {&whole, FR_INT64, 0, NULL, NULL, cpu, NULL}};
    fr_context_storage storage;
    fr_context *ctx = fr_context_init(&storage, fr_standalone_host());
    const fr_op *op = fr_library_find(ferrule_library(), names[data[0] % 4]);
    if (run_node(ctx, &(node){op, text, {inputs, 3}, data[0] / 4 % 4, output, NULL}) != FR_OK &&
        !*fr_error(ctx))
        abort();
    fr_context_clear(ctx);
    free(text);
    return 0;
}
