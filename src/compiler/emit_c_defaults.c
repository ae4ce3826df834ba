/* The defaults of an operator's arguments, as constant fr_values. */
#include "emit.h"

static const char *integer(arena *memory, int64_t value) {
    return value == INT64_MIN ? "INT64_MIN" : format(memory, "%lld", (long long)value);
}

static double real_of(const constant *value) {
    return value->kind == CONSTANT_REAL ? value->real : (double)value->integer;
}

static const char *scalar(arena *memory, const constant *value) {
    const double real = real_of(value);
    const bool is_real = value->kind == CONSTANT_REAL, fits = real > -0x1p63 && real < 0x1p63;
    return format(memory, "{%s, 0, %s, %s, 0}",
                  is_real                        ? "FR_FLOAT64"
                  : value->kind == CONSTANT_BOOL ? "FR_BOOL"
                                                 : "FR_INT64",
                  integer(memory, !is_real ? value->integer
                                  : fits   ? (int64_t)real
                                           : 0),
                  print_real(memory, real));
}

static const char *list(arena *memory, const constant *value, char item_code, int64_t length) {
    const char *member = item_code == FR_TYPE_INT     ? "ints = {(const int64_t[])"
                         : item_code == FR_TYPE_FLOAT ? "floats = {(const double[])"
                         : item_code == FR_TYPE_BOOL  ? "bools = {(const bool[])"
                                                      : "values = {(const fr_value[])";
    strings items = {0};
    for (int64_t i = 0; value->kind == CONSTANT_INT && i < length; i++)
        PUSH(memory, items, integer(memory, value->integer));
    EACH (constant, item, value->items)
        PUSH(memory, items,
             item_code == FR_TYPE_SCALAR  ? format(memory, "{.scalar = %s}", scalar(memory, item))
             : item_code == FR_TYPE_FLOAT ? print_real(memory, real_of(item))
                                          : integer(memory, item->integer));
    if (items.count == 0) return "values = {NULL, 0}";
    return format(memory, "%s{%s}, %d}", member, join(memory, items, ", "), items.count);
}

static const char *member(arena *memory, const param *p) {
    const constant *value = &p->declared->fallback;
    const char *code = p->code + is_optional(p);
    if (value->kind == CONSTANT_NONE) return "absent = true";
    switch (*code) {
    case FR_TYPE_LIST: return list(memory, value, code[1], required(p->declared->type)->length);
    case FR_TYPE_FLOAT: return format(memory, "real = %s", print_real(memory, real_of(value)));
    case FR_TYPE_BOOL: return value->integer ? "boolean = true" : "boolean = false";
    case FR_TYPE_SCALAR: return format(memory, "scalar = %s", scalar(memory, value));
    case FR_TYPE_STRING: return format(memory, "string = %s", c_string(memory, value->text));
    case FR_TYPE_DEVICE:
        return format(memory, "device = {FR_DEVICE_%s, -1}", upper_case(memory, value->text));
    case FR_TYPE_DTYPE:
        return format(memory, "dtype = FR_%s",
                      upper_case(memory, split_words(memory, dtype_word(value->integer)).items[0]));
    default: return format(memory, "integer = %s", integer(memory, value->integer));
    }
}

bool emit_defaults(writer *w, const op *o) {
    bool any = false;
    EACH (param, p, o->arguments) any |= p->declared->fallback.kind != NO_DEFAULT;
    if (!any || o->in_aten) return false; /* PyTorch fills in those of its own operators */
    open_block(w, "static const fr_value *const fr_%s_defaults[] = {", o->c_name);
    EACH (param, p, o->arguments) {
        if (p->declared->fallback.kind == NO_DEFAULT)
            line(w, "NULL,");
        else
            line(w, "&(const fr_value){.%s},", member(w->memory, p));
    }
    close_block(w, "};");
    return true;
}
