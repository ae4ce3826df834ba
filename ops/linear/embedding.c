#include "ferrule.h"

#include "format.h"
#include "rotation.h"

typedef struct table {
    const weight_format *f;
    const fr_tensor *ids, *weight, *out;
    const float *input_scales; /* may be NULL */
    int64_t width;
} table;

static void look_up(void *data, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const table *t = data;
    const weight_format *f = t->f;
    const int64_t span = f->kernels.span_inputs;
    for (int64_t i = begin; i < end; i++) {
        const int64_t id = fr_index_at(t->ids, i);
        for (int64_t first = 0; first < t->width; first += span) {
            const char *from = panel_of(t->weight, id / PANEL) + first / span * f->kernels.span_bytes;
            const int64_t count = fr_min(span, t->width - first), padded = fr_round_up(count, f->padding);
            float values[ROTATED_SPAN];
            f->read(f, from, id % PANEL, padded, values);
            if (f->rotated) rotate_in_place(values, padded);
            for (int64_t k = 0; k < count; k++)
                fr_store_float(t->out->data, i * t->width + first + k, t->out->dtype,
                               t->input_scales ? values[k] * t->input_scales[first + k] : values[k]);
        }
    }
}

static fr_status look_up_all(fr_context *ctx, table t) {
    if (t.width > 0) fr_parallel_for(ctx, fr_numel(t.ids), 4096 / t.width, look_up, &t);
    return FR_OK;
}

fr_status embedding_cpu(fr_context *ctx, const ferrule_embedding_args *a) {
    return look_up_all(ctx,
                       (table){format_of_dtype(a->W), &a->ids, &a->weight, &a->out, NULL, a->embedding_dim});
}

fr_status quantized_embedding_cpu(fr_context *ctx, const ferrule_quantized_embedding_args *a) {
    const weight_format *f = find_format(ctx, a->format, FR_UINT8);
    if (!f) return FR_ERROR;
    FR_TRY(check_packed(ctx, "weight", &a->weight, f, a->embedding_dim));
    return look_up_all(ctx, (table){f, &a->ids, &a->weight, &a->out, a->input_scales.data, a->embedding_dim});
}
