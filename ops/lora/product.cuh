/* One half of LoRA on a GPU: each token's row of x times its adapter's matrix. A shrink sets y to the scaled
 * product, and an expand adds it. */
#ifndef FERRULE_LORA_PRODUCT_CUH
#define FERRULE_LORA_PRODUCT_CUH

#include "../common/device.cuh"

struct matrix {
    void *data;
    int64_t stride;
    fr_dtype dtype;
};

struct product {
    matrix x, weight, y; /* y starts at the slice */
    int64_t adapter_stride, adapters, tokens, inputs, outputs;
    float scale;
    integers indices;     /* one for each token */
    fr_reporter reporter; /* zeroed if the indices have been checked */
};

/* An index past the last adapter is reported once, and its row of y becomes NaN. */
DEVICE int64_t adapter_of(const product &p, int64_t token, bool reports) {
    const int64_t adapter = token < p.tokens ? integer_at(p.indices, token) : -1;
    if (reports && adapter >= p.adapters && p.reporter.report) fr_report_element(p.reporter, token, adapter);
    return adapter;
}

/* tokens.cu: a token at a time, for any dtypes and sizes. If `wide`, rows of x and the weight are whole
 * aligned groups of as many elements as fill 16 bytes of the weight. */
fr_status shrink_tokens(fr_context *ctx, const product &p, bool wide);
fr_status expand_tokens(fr_context *ctx, const product &p, bool wide);

/* tiles.cu: on tensor cores, for runs of tokens. x is float32 or has the weight's dtype. A shrink reads x and
 * the weight in aligned groups of eight elements. An expand reads them in groups of four, and y, which has
 * the weight's dtype, in groups of eight. */
fr_status shrink_tiles(fr_context *ctx, const product &p);
fr_status expand_tiles(fr_context *ctx, const product &p);

#endif
