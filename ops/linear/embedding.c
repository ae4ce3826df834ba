#include "ferrule.h"

#include "layout.h"

#include <ferrule/half.h>

static float dequantize(const char *panel, int64_t output, int64_t input) {
    const char *group = panel + input / GROUP * GROUP_BYTES;
    int byte = ((const uint8_t *)group)[input % QUADS * QUAD_BYTES + 4 * output + input % GROUP / QUADS];
    uint16_t scale;
    __builtin_memcpy(&scale, group + SCALES_OFFSET + 2 * output, sizeof scale);
    return (float)(byte - LEVEL_BIAS) * fr_from_bfloat16(scale);
}

static void look_up(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const ferrule_embedding_args *a = data;
    const int64_t width = a->embedding_dim;
    const fr_dtype from = a->W, to = a->T;
    for (int64_t i = begin; i < end; i++) {
        int64_t id = fr_index_at(&a->ids, i), output = id % PANEL;
        const char *panel = panel_of(&a->weight, id / PANEL);
        void *row = fr_at(&a->out, i * width);
        for (int64_t k = 0; k < width; k++)
            fr_store_float(row, k, to,
                           from == FR_INT8 ? dequantize(panel, output, k)
                                           : fr_load_float(panel, k * PANEL + output, from));
    }
}

fr_status embedding_cpu(fr_context *ctx, const ferrule_embedding_args *a) {
    if (a->embedding_dim > 0)
        fr_parallel_for(ctx, fr_numel(&a->ids), 4096 / a->embedding_dim, look_up, (void *)a);
    return FR_OK;
}
