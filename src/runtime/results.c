#include "frame.h"
#include "geometry.h"
#include "text.h"

#include <stdlib.h>
#include <string.h>

/* A result as the contract has described it: a tensor, a list of them or none. */
static fr_tensors described(const frame *f, const fr_param *result) {
    const void *field = f->args + result->offset;
    return *result->type == FR_TYPE_LIST ? *(const fr_tensors *)field
                                         : (fr_tensors){field, fr_present(field)};
}

static fr_status check_resizable(frame *f, const operand *o, fr_ints sizes) {
    const fr_host *host = f->context.host;
    char wanted[256], got[256];
    if (!host->resize || !o->given->handle || o->element >= 0)
        return fr_fail(ctx_of(f), "%s must have sizes %s, since it cannot be resized here; got %s",
                       o->param->name, show_ints(wanted, sizeof wanted, sizes),
                       show_tensor(got, sizeof got, o->given));
    /* Resizing could move the other tensor's memory, or grow over it. */
    const void *storage = host->storage ? host->storage(o->given) : NULL;
    for (int64_t i = 0; storage && i < f->operand_count; i++) {
        const operand *other = &f->operands[i];
        if (other != o && other->given->handle && host->storage(other->given) == storage)
            return fr_fail(ctx_of(f), "%s must have sizes %s, since it shares its storage with %s; got %s",
                           o->param->name, show_ints(wanted, sizeof wanted, sizes), other->param->name,
                           show_tensor(got, sizeof got, o->given));
    }
    return FR_OK;
}

static fr_status resize(frame *f, operand *o, fr_ints sizes) {
    FR_TRY(f->context.host->resize(ctx_of(f), o->given, sizes));
    give_address(o->given);
    return FR_OK;
}

fr_status check_outs(frame *f) {
    for (int64_t i = 0; i < f->operand_count; i++) {
        const operand *o = &f->operands[i];
        if (!is_generated_out(o)) continue;
        if (o->given->dtype != o->seen->dtype)
            return fr_fail(ctx_of(f), "%s must have dtype %s, got %s", o->param->name,
                           fr_dtype_name(o->seen->dtype), fr_dtype_name(o->given->dtype));
        if (o->given->data && !same_ints(fr_shape(o->given), fr_shape(o->seen)))
            FR_TRY(check_resizable(f, o, fr_shape(o->seen)));
    }
    return FR_OK;
}

/* The kernel writes straight into an out that has the layout the contract promised it. */
static fr_status place_out(frame *f, operand *o) {
    if (!same_ints(fr_shape(o->given), fr_shape(o->seen))) FR_TRY(resize(f, o, fr_shape(o->seen)));
    if (same_strides(o->seen, o->given) && same_device(o->seen->device, o->given->device)) {
        o->seen->data = o->given->data;
        o->seen->handle = o->given->handle;
        return FR_OK;
    }
    o->stand_in = o->seen;
    return allocate_tensor(&f->context, o->seen);
}

static fr_status allocate_result(frame *f, fr_tensor *t, int64_t number) {
    const fr_tensor *place = number < f->places.size ? &f->places.data[number] : NULL;
    if (!place || place->dtype != t->dtype || !same_ints(fr_shape(place), fr_shape(t)) ||
        !same_strides(place, t))
        return allocate_tensor(&f->context, t);
    t->data = place->data;
    give_address(t);
    return FR_OK;
}

static fr_status fill_with_zeros(frame *f, const fr_tensor *t) {
    if (t->device.type == FR_DEVICE_CPU && fr_is_contiguous(t)) {
        memset(t->data, 0, (size_t)(fr_numel(t) * fr_dtype_size(t->dtype)));
        return FR_OK;
    }
    int64_t zero[2] = {0};
    return copy_tensor(ctx_of(f), t, &(fr_tensor){zero, t->dtype, 0, zero, zero, {FR_DEVICE_CPU, -1}, NULL});
}

fr_status allocate_results(frame *f) {
    for (int64_t i = 0; i < f->operand_count; i++)
        if (is_generated_out(&f->operands[i])) FR_TRY(place_out(f, &f->operands[i]));
    int64_t place = 0;
    for (int i = 0; i < f->op->result_count; i++) {
        const fr_param *result = &f->op->results[i];
        const fr_tensors tensors =
            result->flags & FR_PARAM_DESCRIBED ? described(f, result) : (fr_tensors){NULL, 0};
        for (int64_t item = 0; item < tensors.size; item++) {
            fr_tensor *t = (fr_tensor *)&tensors.data[item];
            if (result->argument < 0) FR_TRY(allocate_result(f, t, place + item));
            if (result->flags & FR_PARAM_ZEROED) FR_TRY(fill_with_zeros(f, t));
        }
        place += *result->type == FR_TYPE_LIST ? tensors.size : 1;
    }
    return FR_OK;
}

fr_status resize_argument(fr_context *ctx, const fr_tensor *out, fr_ints sizes) {
    frame *f = context_of(ctx)->frame;
    for (int64_t i = 0; f && i < f->operand_count; i++) {
        operand *o = &f->operands[i];
        if (o->seen != out || !is_written(o) || is_generated_out(o) || o->view) continue;
        if (same_ints(fr_shape(out), sizes)) return FR_OK;
        fr_tensor checked;
        FR_TRY(lay_out(ctx, o->param->name, &checked, out->dtype, sizes, FR_CONTIGUOUS, FR_NO_INTS));
        FR_TRY(check_resizable(f, o, fr_shape(&checked)));
        FR_TRY(resize(f, o, fr_shape(&checked)));
        o->stand_in = NULL;
        *o->seen = *o->given;
        return FR_OK;
    }
    return fr_fail(ctx, "fr_resize needs the address of a written tensor in the kernel's struct");
}

static bool kernel_sets(const fr_param *result) {
    return (result->flags & FR_PARAM_VIEW) || (!(result->flags & FR_PARAM_DESCRIBED) && result->argument < 0);
}

fr_value *result_slot(fr_context *ctx, int index) {
    static _Thread_local fr_value nowhere;
    frame *f = context_of(ctx)->frame;
    if (f && index >= 0 && index < f->op->result_count && kernel_sets(&f->op->results[index]))
        return &f->out[index];
    fr_fail(ctx, "result %d is not one that the kernel sets", index);
    return &nowhere;
}

typedef struct owner {
    uintptr_t handle;
    owned *entry;
} owner;

static int by_handle(const void *a, const void *b) {
    const owner *x = a, *y = b;
    return (x->handle > y->handle) - (x->handle < y->handle);
}

static fr_status index_owners(frame *f) {
    enum { FEW = 16 };
    size_t count = 0;
    for (const owned *entry = f->context.tensors; entry; entry = entry->next) count++;
    if (count <= FEW) return FR_OK;
    owner *next = f->index = take(&f->context, (int64_t)count, sizeof *next);
    if (!next) return FR_ERROR;
    for (owned *entry = f->context.tensors; entry; entry = entry->next)
        *next++ = (owner){(uintptr_t)entry->tensor.handle, entry};
    f->index_size = count;
    qsort(f->index, count, sizeof *next, by_handle);
    return FR_OK;
}

static owned *owner_of(const frame *f, const fr_tensor *t) {
    if (f->index) {
        const owner *found =
            bsearch(&(owner){(uintptr_t)t->handle, NULL}, f->index, f->index_size, sizeof *found, by_handle);
        return found && found->entry->tensor.handle ? found->entry : NULL;
    }
    for (owned *entry = f->context.tensors; entry; entry = entry->next)
        if (entry->tensor.handle && entry->tensor.handle == t->handle) return entry;
    return NULL;
}

/* The schema promises a tensor of its own, so anything else that the kernel returned is copied. */
static fr_status make_fresh(frame *f, fr_tensor *t) {
    owned *entry = owner_of(f, t);
    const fr_tensor *made = entry ? &entry->tensor : NULL;
    if (!made || made->data != t->data || made->dtype != t->dtype ||
        !same_ints(fr_shape(made), fr_shape(t)) || !same_strides(made, t)) {
        fr_tensor source = *t;
        FR_TRY(allocate_dense(&f->context, t, source.dtype, fr_shape(&source), FR_CONTIGUOUS, source.device));
        FR_TRY(copy_tensor(ctx_of(f), t, &source));
        entry = f->context.tensors;
    }
    entry->tensor.data = NULL; /* so that returning it a second time copies it */
    return FR_OK;
}

static fr_status check_kernel_result(frame *f, const fr_param *result, fr_value *value) {
    const char *type = without_optional(result->type);
    bool may_be_absent = is_tensor_list(type) ? type[1] == FR_TYPE_OPTIONAL : type != result->type;
    if (*type == FR_TYPE_STRING && !value->string) value->absent = true;
    if (*type == FR_TYPE_TENSOR && !fr_present(&value->tensor)) value->absent = true;
    bool missing = value->absent && type == result->type;
    fr_tensors tensors = tensors_in(value, type);
    fr_tensor *own = take(&f->context, tensors.size, sizeof *own);
    if (!own) return FR_ERROR;
    for (int64_t i = 0; i < tensors.size; i++) {
        own[i] = tensors.data[i];
        if (!fr_present(&own[i]))
            missing |= !may_be_absent;
        else if (!own[i].data || (own[i].rank > 0 && (!own[i].sizes || !own[i].strides)))
            missing = true;
        else if (!(result->flags & FR_PARAM_VIEW))
            FR_TRY(make_fresh(f, &own[i]));
    }
    if (missing)
        return fr_fail(ctx_of(f),
                       "the kernel did not set its result %s; see fr_result and fr_allocate_result",
                       result->name);
    if (tensors.size && *type == FR_TYPE_TENSOR) value->tensor = own[0];
    if (tensors.size && *type == FR_TYPE_LIST) value->tensors.data = own;
    return FR_OK;
}

fr_status collect_results(frame *f, bool with_data) {
    FR_TRY(index_owners(f));
    for (int i = 0; i < f->op->result_count; i++) {
        const fr_param *result = &f->op->results[i];
        if (kernel_sets(result)) {
            if (!with_data)
                return fr_fail(ctx_of(f),
                               "cannot infer %s, which only the kernel knows; describe it under `tensors`",
                               result->name);
            FR_TRY(check_kernel_result(f, result, &f->out[i]));
        } else if ((result->flags & FR_PARAM_DESCRIBED) && (result->argument < 0 || !with_data)) {
            const fr_tensors tensors = described(f, result);
            if (*result->type == FR_TYPE_LIST)
                f->out[i].tensors = tensors;
            else
                f->out[i] = (fr_value){.tensor = *tensors.data, .absent = tensors.size == 0};
            for (int64_t item = 0; with_data && item < tensors.size; item++) {
                owned *entry = owner_of(f, &tensors.data[item]);
                if (entry) entry->tensor.data = NULL;
            }
        } else {
            f->out[i] = f->in[result->argument];
        }
    }
    return FR_OK;
}

static void *duplicate(context *keeper, const void *data, int64_t count, size_t size) {
    void *copy = take(keeper, count, size);
    return copy && count ? memcpy(copy, data, (size_t)count * size) : copy;
}

static fr_status hand_over_tensor(frame *f, context *caller, fr_tensor *t) {
    if (!fr_present(t)) return FR_OK;
    t->sizes = duplicate(caller, t->sizes, t->rank, sizeof *t->sizes);
    t->strides = duplicate(caller, t->strides, t->rank, sizeof *t->strides);
    if (!t->sizes || !t->strides) return FR_ERROR;
    owned *entry = owner_of(f, t);
    if (!entry) return FR_OK;
    entry->tensor.handle = NULL;
    FR_TRY(fr_context_own(&caller->base, t->handle));
    caller->tensors->tensor = *t;
    return FR_OK;
}

/* Moves everything that a value points to out of the frame, which is about to end. */
static fr_status hand_over(frame *f, context *caller, fr_value *value, const char *type) {
    type = without_optional(type);
    if (value->absent) return FR_OK;
    if (*type == FR_TYPE_TENSOR) return hand_over_tensor(f, caller, &value->tensor);
    if (*type == FR_TYPE_STRING) {
        const char *string = value->string ? value->string : "";
        value->string = duplicate(caller, string, (int64_t)strlen(string) + 1, 1);
        return value->string ? FR_OK : FR_ERROR;
    }
    if (*type != FR_TYPE_LIST) return FR_OK;

    bool tensors = is_tensor_list(type), numbers = type[1] == FR_TYPE_INT || type[1] == FR_TYPE_FLOAT,
         bools = type[1] == FR_TYPE_BOOL;
    size_t size = tensors ? sizeof(fr_tensor) : numbers ? 8 : bools ? sizeof(bool) : sizeof(fr_value);
    void *items = duplicate(caller, value->values.data, value->values.size, size);
    if (!items) return FR_ERROR;
    value->values.data = items;
    for (int64_t i = 0; !numbers && !bools && i < value->values.size; i++)
        FR_TRY(tensors ? hand_over_tensor(f, caller, (fr_tensor *)items + i)
                       : hand_over(f, caller, (fr_value *)items + i, type + 1));
    return FR_OK;
}

fr_status hand_over_results(frame *f, context *caller, fr_value *out) {
    FR_TRY(index_owners(f));
    for (int i = 0; i < f->op->result_count; i++) {
        out[i] = f->out[i];
        FR_TRY(hand_over(f, caller, &out[i], f->op->results[i].type));
    }
    return FR_OK;
}

fr_status hand_over_names(frame *f, context *caller, fr_value *names) {
    for (int i = 0; f->op->abi_version > 2 && i < f->op->name_count; i++) {
        const fr_param *name = &f->op->names[i];
        names[i] = (fr_value){.tensor = {0}, .absent = name->presence >= 0 && !f->args[name->presence]};
        memcpy(&names[i], f->args + name->offset, field_size(name->type));
        FR_TRY(hand_over(f, caller, &names[i], name->type));
    }
    return FR_OK;
}
