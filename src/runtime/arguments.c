#include "frame.h"
#include "geometry.h"
#include "text.h"

#include <string.h>

fr_tensors tensors_in(const fr_value *value, const char *type) {
    type = without_optional(type);
    if (!value->absent && *type == FR_TYPE_TENSOR) return (fr_tensors){&value->tensor, 1};
    return !value->absent && is_tensor_list(type) ? value->tensors : (fr_tensors){NULL, 0};
}

size_t field_size(const char *type) {
    switch (*type) {
    case FR_TYPE_TENSOR: return sizeof(fr_tensor);
    case FR_TYPE_LIST: return sizeof(fr_values);
    case FR_TYPE_SCALAR: return sizeof(fr_scalar);
    case FR_TYPE_GENERATOR: return sizeof(fr_generator);
    case FR_TYPE_BOOL: return sizeof(bool);
    case FR_TYPE_DTYPE: return sizeof(fr_dtype);
    default: return 8;
    }
}

/* A C caller builds tensors by hand, and may leave out the strides of a contiguous one. */
static fr_status check_tensor(frame *f, operand *o, bool with_data) {
    fr_context *ctx = ctx_of(f);
    fr_tensor *t = o->given;
    const char *problem = NULL;
    char name[128];
    if (t->rank > FR_MAX_RANK)
        return fr_fail(ctx, "%s has rank %d; the limit is %d",
                       show_name(name, sizeof name, o->param->name, o->element), t->rank, FR_MAX_RANK);
    if (fr_dtype_size(t->dtype) == 0)
        problem = "has a dtype that Ferrule does not know";
    else if (t->rank < 0 || (t->rank > 0 && !t->sizes))
        problem = "has no sizes";
    else if (!t->strides) {
        int64_t *strides = take(&f->context, t->rank, sizeof *strides);
        if (!strides) return FR_ERROR;
        dense_strides(fr_shape(t), FR_CONTIGUOUS, strides);
        t->strides = strides;
    }
    for (int d = 0; !problem && !ctx->tracing && d < t->rank; d++)
        if (t->sizes[d] < 0 || t->strides[d] < 0) problem = "has a negative size or stride";
    if (!problem && with_data) {
        give_address(t);
        if (!t->data) problem = "has no data";
        if (span_bytes(t) < 0) problem = "is too large to address";
    }
    return problem ? fr_fail(ctx, "%s %s", show_name(name, sizeof name, o->param->name, o->element), problem)
                   : FR_OK;
}

static fr_status add_operand(frame *f, operand o, bool may_be_absent, bool with_data) {
    char name[128];
    if (!fr_present(o.given)) {
        *o.given = *o.seen = (fr_tensor){0};
        if (may_be_absent) return FR_OK;
        return fr_fail(ctx_of(f), "%s must be a tensor, got None",
                       show_name(name, sizeof name, o.param->name, o.element));
    }
    FR_TRY(check_tensor(f, &o, with_data));
    *o.seen = *o.given;
    f->operands[f->operand_count++] = o;
    return FR_OK;
}

static fr_status load_tensor_list(frame *f, const fr_param *param, fr_value *value, bool with_data) {
    fr_tensors list = value->tensors;
    fr_tensor *given = take(&f->context, 2 * list.size, sizeof *given);
    if (!given) return FR_ERROR;
    fr_tensor *seen = given + list.size;
    value->tensors.data = given;
    *(fr_tensors *)(f->args + param->offset) = (fr_tensors){seen, list.size};
    bool may_be_absent = without_optional(param->type)[1] == FR_TYPE_OPTIONAL;
    for (int64_t i = 0; i < list.size; i++) {
        given[i] = list.data[i];
        FR_TRY(add_operand(f, (operand){param, i, &given[i], &seen[i], NULL, NULL, NULL}, may_be_absent,
                           with_data));
    }
    return FR_OK;
}

static fr_status load_argument(frame *f, const fr_param *param, fr_value *value, bool with_data) {
    const char *type = without_optional(param->type);
    bool optional = type != param->type;
    if (*type == FR_TYPE_STRING && !value->string) value->absent = true;
    if (value->absent) *value = (fr_value){.tensor = {0}, .absent = true};
    if (*type == FR_TYPE_TENSOR) {
        operand o = {param, -1, &value->tensor, (fr_tensor *)(f->args + param->offset), NULL, NULL, NULL};
        value->absent = !fr_present(&value->tensor);
        FR_TRY(add_operand(f, o, optional, with_data));
    } else if (value->absent) {
        if (!optional) return fr_fail(ctx_of(f), "%s must not be None", param->name);
    } else if (is_tensor_list(type)) {
        FR_TRY(load_tensor_list(f, param, value, with_data));
    } else {
        memcpy(f->args + param->offset, value, field_size(type));
    }
    if (param->presence >= 0) *(bool *)(f->args + param->presence) = !value->absent;
    return FR_OK;
}

fr_status load_arguments(frame *f, const fr_value *in, int count, bool with_data) {
    const fr_op *op = f->op;
    if (op->abi_version > FR_ABI_VERSION)
        return fr_fail(ctx_of(f),
                       "built for library ABI version %u, but this Ferrule reads versions up to %d",
                       op->abi_version, FR_ABI_VERSION);
    if (count != op->argument_count)
        return fr_fail(ctx_of(f), "takes %d arguments, got %d", op->argument_count, count);
    int64_t tensor_count = 0;
    for (int i = 0; i < count; i++) tensor_count += tensors_in(&in[i], op->arguments[i].type).size;

    f->in = take(&f->context, count + op->result_count, sizeof *f->in);
    f->args = take(&f->context, op->args_size, 1);
    f->operands = take(&f->context, tensor_count, sizeof *f->operands);
    if (!f->in || !f->args || !f->operands) return FR_ERROR;
    f->out = f->in + count;
    memset(f->out, 0, (size_t)op->result_count * sizeof *f->out);
    memset(f->args, 0, (size_t)op->args_size);
    for (int i = 0; i < count; i++) {
        f->in[i] = in[i];
        FR_TRY(load_argument(f, &op->arguments[i], &f->in[i], with_data));
    }
    return FR_OK;
}
