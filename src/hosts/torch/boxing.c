/* Converts between PyTorch's 64-bit stack slots and fr_value. A kernel owns every argument it is given. */
#include "bridge.h"

#include <string.h>

static void free_slot(boxed *slot) {
    if (shim.torch_delete_stable_ivalue)
        shim.torch_delete_stable_ivalue(slot);
    else
        shim.operator_delete(slot);
}

static boxed *new_slot(void) {
    boxed *slot = NULL;
    if (!shim.torch_new_stable_ivalue) return shim.operator_new(sizeof *slot);
    return shim.torch_new_stable_ivalue(&slot) ? NULL : slot;
}

static size_t list_size(void *list) {
    size_t size = 0;
    shim.torch_list_size(list, &size);
    return size;
}

static boxed list_item(void *list, size_t index) {
    boxed item = 0;
    shim.torch_list_get_item(list, index, &item);
    return item;
}

/* PyTorch's ABI cannot carry a Scalar or a Generator, so Python sends the words of its struct as an `int[]`.
 */
enum { SCALAR_WORDS = sizeof(fr_scalar) / sizeof(int64_t) };

void discard(const char *type, boxed value) {
    if (*type == FR_TYPE_SCALAR || *type == FR_TYPE_GENERATOR) type = "[i";
    void *pointer = unbox_pointer(value);
    if (*type == FR_TYPE_TENSOR) shim.aoti_torch_delete_tensor_object(pointer);
    if (*type == FR_TYPE_STRING) shim.torch_delete_string(pointer);
    if (*type == FR_TYPE_OPTIONAL && pointer) {
        discard(type + 1, *(boxed *)pointer);
        free_slot(pointer);
    }
    if (*type == FR_TYPE_LIST) {
        for (size_t i = 0, size = list_size(pointer); i < size; i++) discard(type + 1, list_item(pointer, i));
        shim.torch_delete_list(pointer);
    }
}

static fr_status refuse(const site *at, const char *problem) {
    return at->op ? fr_fail(at->ctx, "%s: %s %s", at->op->label, at->param->name, problem)
                  : fr_fail(at->ctx, "a list %s", problem);
}

static fr_status unbox_list(const site *at, const char *type, void *list, fr_value *out) {
    size_t size = list_size(list), step = item_size(type);
    char *items = fr_scratch(at->ctx, (int64_t)size, (int64_t)step);
    fr_status status = items ? FR_OK : FR_ERROR;
    for (size_t i = 0; i < size; i++) {
        fr_value item;
        if (status != FR_OK)
            discard(type, list_item(list, i));
        else if ((status = unbox(at, type, list_item(list, i), &item)) == FR_OK)
            memcpy(items + i * step, &item, step);
    }
    shim.torch_delete_list(list);
    out->values = (fr_values){(void *)items, (int64_t)size};
    return status;
}

static fr_status unbox_string(const site *at, void *string, fr_value *out) {
    const char *text = "";
    size_t length = 0;
    shim.torch_string_c_str(string, &text);
    shim.torch_string_length(string, &length);
    char *copy = fr_scratch(at->ctx, (int64_t)length + 1, 1);
    if (copy) out->string = memcpy(copy, text, length + 1);
    shim.torch_delete_string(string);
    if (!copy) return FR_ERROR;
    return strlen(copy) == length ? FR_OK : refuse(at, "must not contain a NUL character");
}

static fr_status unbox_words(const site *at, boxed value, size_t bytes, fr_value *out) {
    FR_TRY(unbox(at, "[i", value, out));
    if ((size_t)out->ints.size * sizeof(int64_t) != bytes) return refuse(at, "has the wrong number of words");
    memcpy(out, out->ints.data, bytes);
    return FR_OK;
}

fr_status unbox(const site *at, const char *type, boxed value, fr_value *out) {
    void *pointer = unbox_pointer(value);
    *out = (fr_value){.tensor = {0}};
    switch (*type) {
    case FR_TYPE_TENSOR: {
        FR_TRY(fr_context_own(at->ctx, pointer));
        const char *problem = read_tensor(pointer, at->param->flags & FR_PARAM_WRITTEN, &out->tensor);
        return problem ? refuse(at, problem) : FR_OK;
    }
    case FR_TYPE_OPTIONAL:
        out->absent = !pointer;
        if (!pointer) return FR_OK;
        value = *(boxed *)pointer;
        free_slot(pointer);
        return unbox(at, type + 1, value, out);
    case FR_TYPE_LIST: return unbox_list(at, type + 1, pointer, out);
    case FR_TYPE_STRING: return unbox_string(at, pointer, out);
    case FR_TYPE_SCALAR: return unbox_words(at, value, sizeof out->scalar, out);
    case FR_TYPE_GENERATOR: return unbox_words(at, value, sizeof out->generator, out);
    case FR_TYPE_BOOL: out->boolean = (value & 0xFF) != 0; return FR_OK;
    case FR_TYPE_ENUM: out->integer = (int32_t)value; return FR_OK;
    case FR_TYPE_DTYPE:
        out->dtype = dtype_from_torch((int32_t)value);
        return out->dtype ? FR_OK
                          : refuse(at, "is a dtype that Ferrule does not support, such as a quantized one");
    case FR_TYPE_DEVICE:
        out->device = (fr_device){device_from_torch((int32_t)(value >> 32)), (int32_t)value};
        return FR_OK;
    default: memcpy(out, &value, sizeof value); return FR_OK;
    }
}

/* Through the dispatcher, so that the view is bounds-checked and shares its base's version counter. */
static fr_status box_view(const site *at, const fr_tensor *t, boxed *out) {
    fr_tensor base;
    int64_t offset;
    if (!t->handle || read_tensor(t->handle, false, &base) || base.dtype != t->dtype ||
        shim.aoti_torch_get_storage_offset(t->handle, &offset))
        return refuse(at, "must be a view of its argument, with the argument's dtype and handle");
    if (base.data && fr_numel(t)) offset += elements_in((char *)t->data - (char *)base.data, t);
    boxed stack[4] = {0};
    void *view;
    FR_TRY(box(at, "[i", &(fr_value){.ints = fr_shape(t)}, &stack[1]));
    FR_TRY(box(at, "[i", &(fr_value){.ints = {t->strides, t->rank}}, &stack[2]));
    FR_TRY(box(at, "?i", &(fr_value){.integer = offset}, &stack[3]));
    if (!call_aten("aten::as_strided", t->handle, stack, &view))
        return refuse(at, "is not a view that its argument's storage can hold");
    *out = box_pointer(view);
    return FR_OK;
}

static fr_status box_list(const site *at, const char *type, fr_values items, boxed *out) {
    void *list;
    if (shim.torch_new_list_reserve_size((size_t)items.size, &list))
        return refuse(at, "does not fit in memory");
    *out = box_pointer(list);
    for (int64_t i = 0; i < items.size; i++) {
        const fr_value item = item_at(type, items, i);
        boxed slot;
        if (box(at, type, &item, &slot) != FR_OK) {
            discard(type - 1, *out);
            return FR_ERROR;
        }
        shim.torch_list_push_back(list, slot);
    }
    return FR_OK;
}

fr_status box(const site *at, const char *type, const fr_value *value, boxed *out) {
    void *pointer = NULL;
    switch (*type) {
    case FR_TYPE_TENSOR:
        if (at->param->flags & FR_PARAM_VIEW) return box_view(at, &value->tensor, out);
        shim.aoti_torch_new_tensor_handle(value->tensor.handle, &pointer);
        break;
    case FR_TYPE_STRING: shim.torch_new_string_handle(value->string, strlen(value->string), &pointer); break;
    case FR_TYPE_OPTIONAL:
        *out = 0;
        if (value->absent) return FR_OK;
        pointer = new_slot();
        if (pointer && box(at, type + 1, value, pointer) != FR_OK) {
            free_slot(pointer);
            return FR_ERROR;
        }
        break;
    case FR_TYPE_LIST: return box_list(at, type + 1, value->values, out);
    case FR_TYPE_SCALAR: return box(at, "[i", &(fr_value){.values = {value, SCALAR_WORDS}}, out);
    case FR_TYPE_BOOL: *out = value->boolean; return FR_OK;
    case FR_TYPE_DTYPE:
        if (fr_dtype_size(value->dtype) == 0) return refuse(at, "is not a dtype");
        *out = (uint32_t)shim.dtypes[value->dtype];
        return FR_OK;
    case FR_TYPE_DEVICE:
        *out = (boxed)(uint32_t)device_to_torch(value->device.type) << 32 | (uint32_t)value->device.index;
        return FR_OK;
    default: memcpy(out, value, sizeof *out); return FR_OK;
    }
    *out = box_pointer(pointer);
    return pointer ? FR_OK : refuse(at, "does not fit in memory");
}
