/* The hook that finds the first NaN or infinity. */
#include "frame.h"
#include "text.h"

#include <ferrule/hooks.h>
#include <math.h>

static fr_dtype real_part(fr_dtype dtype) {
    switch (dtype) {
    case FR_COMPLEX32: return FR_FLOAT16;
    case FR_COMPLEX64: return FR_FLOAT32;
    case FR_COMPLEX128: return FR_FLOAT64;
    default: return dtype >= FR_FLOAT16 && dtype <= FR_FLOAT64 ? dtype : FR_NO_DTYPE;
    }
}

static fr_status report(fr_context *ctx, const char *role, const char *name, const fr_tensor *t,
                        int64_t index, double value) {
    int64_t position[FR_MAX_RANK];
    for (int d = t->rank - 1; d >= 0; d--) {
        position[d] = index % t->sizes[d];
        index /= t->sizes[d];
    }
    char where[256];
    return fr_fail(ctx, "%s %s holds %s at %s", role, name,
                   isnan(value) ? "NaN"
                   : value > 0  ? "inf"
                                : "-inf",
                   show_ints(where, sizeof where, (fr_ints){position, t->rank}));
}

static fr_status scan(fr_context *ctx, const char *role, const char *name, const fr_tensor *given) {
    fr_dtype part = real_part(given->dtype);
    if (part == FR_NO_DTYPE || fr_numel(given) == 0) return FR_OK;
    fr_tensor t = *given;
    FR_TRY(copy_to_host(context_of(ctx), name, "detect_nonfinite", FR_CONTIGUOUS, &t));
    int64_t width = t.rank ? t.sizes[t.rank - 1] : 1, step = t.rank ? t.strides[t.rank - 1] : 0;
    for (int64_t row = 0, rows = fr_numel(&t) / width; row < rows; row++) {
        int64_t start = fr_offset(&t, t.rank - 1, row);
        for (int64_t i = 0; i < width; i++) {
            const char *element = fr_at(&t, start + i * step);
            double value = load_real(element, part);
            if (isfinite(value) && part != t.dtype) value = load_real(element + fr_dtype_size(part), part);
            if (!isfinite(value)) return report(ctx, role, name, &t, row * width + i, value);
        }
    }
    return FR_OK;
}

static fr_status scan_value(fr_context *ctx, const char *role, const fr_param *param, const fr_value *value) {
    fr_tensors tensors = tensors_in(value, param->type);
    char name[128];
    for (int64_t i = 0; i < tensors.size; i++) {
        show_name(name, sizeof name, param->name, is_tensor_list(without_optional(param->type)) ? i : -1);
        FR_TRY(scan(ctx, role, name, &tensors.data[i]));
    }
    return FR_OK;
}

static fr_status scan_arguments(fr_context *ctx, const fr_event *event, bool written) {
    for (int i = 0; i < event->op->argument_count; i++) {
        const fr_param *param = &event->op->arguments[i];
        if (((param->flags & FR_PARAM_WRITTEN) != 0) == written)
            FR_TRY(scan_value(ctx, written ? "written argument" : "argument", param, &event->arguments[i]));
    }
    return FR_OK;
}

static fr_status before(fr_context *ctx, const fr_event *event, void *data) {
    (void)data;
    return scan_arguments(ctx, event, false);
}

static fr_status after(fr_context *ctx, const fr_event *event, void *data) {
    (void)data;
    if (event->error) return FR_OK;
    for (int i = 0; i < event->op->result_count; i++)
        FR_TRY(scan_value(ctx, "result", &event->op->results[i], &event->results[i]));
    return scan_arguments(ctx, event, true);
}

int64_t fr_detect_nonfinite(bool inputs) {
    return fr_add_hook(&(fr_hook){.before = inputs ? before : NULL, .after = after});
}
