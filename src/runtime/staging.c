#include "frame.h"
#include "geometry.h"
#include "text.h"

fr_status request_view(fr_context *ctx, const fr_tensor *argument, const fr_view *view) {
    frame *f = context_of(ctx)->frame;
    fr_view *kept = take(&f->context, 1, sizeof *kept);
    if (!kept || ctx->fault == FR_FAULT_MEMORY) return FR_ERROR;
    *kept = *view;
    if (view->reshaped.size > FR_MAX_RANK || view->expanded.size > FR_MAX_RANK)
        return fr_fail(ctx, "an argument would be seen with a rank above the limit of %d", FR_MAX_RANK);
    /* A list asks for its items in order. */
    for (int64_t tried = 0; tried < f->operand_count; tried++) {
        operand *o = &f->operands[f->last_viewed];
        if (o->seen == argument) {
            o->view = kept;
            break;
        }
        if (++f->last_viewed == f->operand_count) f->last_viewed = 0;
    }
    return FR_OK;
}

static void set_geometry(fr_tensor *t, fr_ints sizes, const int64_t *strides) {
    t->rank = (int32_t)sizes.size;
    t->sizes = sizes.data;
    t->strides = strides;
}

/* Shows `source` to the kernel as the contract asked, or leaves *shown false if that takes a copy. */
static fr_status show(frame *f, operand *o, const fr_tensor *source, bool *shown) {
    const fr_view *view = o->view;
    fr_tensor *t = o->seen;
    *t = *source;
    *shown = false;
    if (!view) {
        *shown = has_layout(t, o->param->layout);
        return FR_OK;
    }
    int64_t *strides = take(&f->context, view->reshaped.size + view->expanded.size, sizeof *strides);
    if (!strides) return FR_ERROR;
    if (view->dtype && view->dtype != t->dtype) return FR_OK;
    if (view->reshaped.data) {
        if (!reshape_strides(t, view->reshaped, strides)) return FR_OK;
        set_geometry(t, view->reshaped, strides);
        strides += view->reshaped.size;
    }
    if (!view->materialise && !has_layout(t, o->param->layout)) return FR_OK;
    if (view->expanded.data) {
        expand_strides(t, view->expanded, strides);
        set_geometry(t, view->expanded, strides);
        if (span_bytes(t) < 0) return fr_fail(ctx_of(f), "%s is too large once broadcast", o->param->name);
    }
    *shown = !view->materialise || has_layout(t, o->param->layout);
    return FR_OK;
}

static fr_status refuse_layout(frame *f, const operand *o) {
    static const char *const needs[] = {
        [FR_CONTIGUOUS] = "be contiguous",
        [FR_DENSE_LAST] = "have stride 1 in its last dimension",
        [FR_CHANNELS_LAST] = "be channels-last",
        [FR_STRIDED] = "be viewable in the first form of its pattern",
    };
    char name[128], got[256], strides[256];
    return fr_fail(ctx_of(f), "%s must %s, since it is never copied; got %s with strides %s",
                   show_name(name, sizeof name, o->param->name, o->element), needs[o->param->layout],
                   show_tensor(got, sizeof got, o->given),
                   show_ints(strides, sizeof strides, (fr_ints){o->given->strides, o->given->rank}));
}

static fr_status stage(frame *f, operand *o) {
    const operand *clash = o->clash;
    fr_context *ctx = ctx_of(f);
    char name[128], other_name[128];
    bool nocopy = o->param->flags & FR_PARAM_NOCOPY;
    if (clash && (is_written(o) || nocopy))
        return fr_fail(ctx, "%s must not share memory with %s, which is written",
                       show_name(name, sizeof name, o->param->name, o->element),
                       show_name(other_name, sizeof other_name, clash->param->name, clash->element));
    if (is_written(o) && overlaps_itself(o->given)) {
        char got[256], strides[256];
        return fr_fail(ctx, "%s is written, so its elements must not share memory; got %s with strides %s",
                       show_name(name, sizeof name, o->param->name, o->element),
                       show_tensor(got, sizeof got, o->given),
                       show_ints(strides, sizeof strides, (fr_ints){o->given->strides, o->given->rank}));
    }
    if (is_generated_out(o)) return FR_OK;

    bool shown = false;
    if (!clash) FR_TRY(show(f, o, o->given, &shown));
    if (shown) return FR_OK;
    if (nocopy) return refuse_layout(f, o);

    const fr_view *view = o->view;
    bool expands = view && view->materialise && o->param->layout != FR_STRIDED;
    o->stand_in = take(&f->context, 1, sizeof *o->stand_in);
    if (!o->stand_in) return FR_ERROR;
    FR_TRY(allocate_dense(&f->context, o->stand_in, view && view->dtype ? view->dtype : o->given->dtype,
                          expands ? view->expanded : fr_shape(o->given),
                          o->param->layout == FR_CHANNELS_LAST ? FR_CHANNELS_LAST : FR_CONTIGUOUS,
                          o->given->device));
    FR_TRY(copy_tensor(ctx, o->stand_in, o->given));
    FR_TRY(show(f, o, o->stand_in, &shown));
    return shown ? FR_OK : refuse_layout(f, o);
}

fr_status stage_arguments(frame *f) {
    FR_TRY(find_clashes(f));
    for (operand *o = f->operands; o < f->operands + f->operand_count; o++) FR_TRY(stage(f, o));
    return FR_OK;
}

fr_status stage_in_place(frame *f, bool *shown) {
    *shown = true;
    for (operand *o = f->operands; *shown && o < f->operands + f->operand_count; o++) {
        FR_TRY(show(f, o, o->given, shown));
        *shown &= !is_generated_out(o) && !(is_written(o) && overlaps_itself(o->given));
    }
    return FR_OK;
}

/* For reading alone, and only of the arguments that have data. */
fr_status stage_views(frame *f) {
    for (operand *o = f->operands; o < f->operands + f->operand_count; o++) {
        give_address(o->given);
        o->seen->data = o->given->data;
        if (o->view && o->given->data) FR_TRY(stage(f, o));
    }
    return FR_OK;
}

fr_status announce_writes(frame *f) {
    const fr_host *host = f->context.host;
    if (f->op->flags & FR_OP_ATEN) return FR_OK;
    for (int64_t i = 0; host->will_write && i < f->operand_count; i++) {
        const operand *o = &f->operands[i];
        if (is_written(o)) FR_TRY(host->will_write(ctx_of(f), o->param->name, o->given));
    }
    return FR_OK;
}

fr_status copy_back(frame *f) {
    for (int64_t i = 0; i < f->operand_count; i++) {
        const operand *o = &f->operands[i];
        if (o->stand_in && is_written(o)) FR_TRY(copy_tensor(ctx_of(f), o->given, o->stand_in));
    }
    return FR_OK;
}
