/* The schema of the private operator that takes a Scalar or a Generator as words. */
#include "bridge.h"

#include <string.h>

static char *put_type(char *next, const char *type) {
    static const char *const names[] = {
        [FR_TYPE_TENSOR] = "Tensor", [FR_TYPE_INT] = "SymInt",   [FR_TYPE_FLOAT] = "float",
        [FR_TYPE_BOOL] = "bool",     [FR_TYPE_STRING] = "str",   [FR_TYPE_DTYPE] = "ScalarType",
        [FR_TYPE_DEVICE] = "Device", [FR_TYPE_SCALAR] = "int[]", [FR_TYPE_GENERATOR] = "int[]",
        [FR_TYPE_ENUM] = "int",      [FR_TYPE_OPTIONAL] = "?",   [FR_TYPE_LIST] = "[]"};
    for (size_t i = strlen(type); i-- > 0;) next = stpcpy(next, names[(int)type[i]]);
    return next;
}

static char *put_params(char *next, const fr_param *params, int count, bool with_names) {
    *next++ = '(';
    for (int i = 0; i < count; i++) {
        next = put_type(stpcpy(next, i ? ", " : ""), params[i].type);
        if (with_names) next = stpcpy(stpcpy(next, " "), params[i].name);
    }
    return stpcpy(next, ")");
}

const char *fr_torch_lowered_schema(fr_context *ctx, const fr_op *op, bool is_needed) {
    size_t bytes = strlen(op->label) + sizeof "() -> ()";
    for (int i = 0; i < op->argument_count + op->result_count; i++) {
        const fr_param *p = i < op->argument_count ? &op->arguments[i] : &op->results[i - op->argument_count];
        is_needed |= strchr(p->type, FR_TYPE_SCALAR) || strchr(p->type, FR_TYPE_GENERATOR);
        bytes += strlen(p->name) + 2 * strlen(p->type) + sizeof ", ScalarType ";
    }
    if (!is_needed) return "";
    char *schema = fr_scratch(ctx, (int64_t)bytes, 1);
    if (!schema) return NULL;
    char *next = put_params(stpcpy(schema, op->label), op->arguments, op->argument_count, true);
    put_params(stpcpy(next, " -> "), op->results, op->result_count, false);
    return schema;
}
