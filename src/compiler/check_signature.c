/* Turns a schema into arguments and results that PyTorch's stable ABI can carry. */
#include "model.h"

static const struct {
    const char *names;
    char code;
} CARRIED[] = {
    {"Tensor", FR_TYPE_TENSOR}, {"int SymInt DeviceIndex", FR_TYPE_INT},
    {"float", FR_TYPE_FLOAT},   {"bool", FR_TYPE_BOOL},
    {"str", FR_TYPE_STRING},    {"ScalarType", FR_TYPE_DTYPE},
    {"Device", FR_TYPE_DEVICE}, {"Layout MemoryFormat", FR_TYPE_ENUM},
    {"Scalar", FR_TYPE_SCALAR}, {"Generator", FR_TYPE_GENERATOR},
};

static const struct {
    const char *names, *substitute;
} SUBSTITUTES[] = {
    {"complex", "`Scalar`"},
    {"SymBool", "`bool`"},
    {"Generator", "one `Generator?` argument"},
    {"Dimname DimnameList QScheme", "`int`"},
    {"Storage", "a `Tensor` of uint8"},
    {"Stream", "the stream in the kernel's context"},
};

/* The type as in fr_param, or NULL. */
static const char *type_code(arena *memory, const schema_type *type) {
    if (type->inner) {
        const char *inner = type_code(memory, type->inner);
        if (inner && *inner == FR_TYPE_GENERATOR) return type->kind == LIST ? NULL : inner;
        if (!inner || (type->kind == LIST && strchr(inner, FR_TYPE_LIST) && strchr(inner, FR_TYPE_TENSOR)))
            return NULL;
        return format(memory, "%c%s", type->kind == LIST ? FR_TYPE_LIST : FR_TYPE_OPTIONAL, inner);
    }
    for (int i = 0; i < COUNT(CARRIED); i++)
        if (is_among(type->name, CARRIED[i].names)) return format(memory, "%c", CARRIED[i].code);
    return NULL;
}

/* Another project's entry is passed over; one of ours is an error. */
static bool unsupported(compiler *c, const op *o, span where, const char *reason) {
    if (o->foreign) note(c, where, "`%s` is passed over: %s", o->label, reason);
    return !o->foreign && error(c, where, "%s", reason);
}

static bool add_params(compiler *c, op *o, parameters declared, params *list) {
    bool carried = true;
    EACH (parameter, d, declared) {
        const alias *a = alias_of(d->type);
        param p = {.declared = d,
                   .name = d->name,
                   .code = type_code(c->memory, d->type),
                   .written = a && a->written,
                   .argument = -1};
        if (p.code && *p.code == FR_TYPE_GENERATOR && list == &o->results) p.code = NULL;
        const char *substitute = same(leaf_of(d->type)->name, "Tensor")
                                     ? "a flat `Tensor[]` and an `int[]` of lengths"
                                     : "separate arguments or a list";
        for (int i = 0; i < COUNT(SUBSTITUTES); i++)
            if (is_among(leaf_of(d->type)->name, SUBSTITUTES[i].names))
                substitute = SUBSTITUTES[i].substitute;
        if (!p.code && (carried || !o->foreign))
            unsupported(c, o, d->type_at,
                        format(c->memory, "PyTorch's stable ABI cannot carry `%s` to a C kernel; use %s",
                               print_type(c->memory, d->type), substitute));
        else if (p.code && a && !holds_tensors(&p))
            carried = unsupported(c, o, d->type_at, "only a tensor can have an alias annotation");
        carried &= p.code != NULL;
        PUSH(c->memory, *list, p);
    }
    return carried;
}

static bool fits(const constant *value, const char *code, const schema_type *type) {
    if (*code == FR_TYPE_OPTIONAL) return value->kind == CONSTANT_NONE || fits(value, code + 1, type->inner);
    switch (*code) {
    case FR_TYPE_LIST:
        EACH (constant, item, value->items)
            if (!fits(item, code + 1, type->inner)) return false;
        if (value->kind == CONSTANT_INT) return type->length >= 0 && code[1] == FR_TYPE_INT;
        return value->kind == CONSTANT_LIST && strchr("ifbS", code[1]);
    case FR_TYPE_INT: return value->kind == CONSTANT_INT;
    case FR_TYPE_ENUM: return value->kind == CONSTANT_INT && value->integer == 0;
    case FR_TYPE_DTYPE: return value->kind == CONSTANT_INT && *dtype_word(value->integer);
    case FR_TYPE_FLOAT: return value->kind == CONSTANT_REAL || (value->kind == CONSTANT_INT && !value->text);
    case FR_TYPE_SCALAR:
        return value->kind == CONSTANT_REAL || value->kind == CONSTANT_BOOL ||
               (value->kind == CONSTANT_INT && !value->text);
    case FR_TYPE_GENERATOR: return value->kind == CONSTANT_NONE && type->kind == OPTIONAL;
    case FR_TYPE_BOOL: return value->kind == CONSTANT_BOOL;
    case FR_TYPE_STRING: return value->kind == CONSTANT_STRING;
    case FR_TYPE_DEVICE: return value->kind == CONSTANT_STRING && is_among(value->text, "cpu cuda meta");
    default: return false;
    }
}

static bool check_default(compiler *c, const op *o, const param *p, bool follows_default) {
    const parameter *d = p->declared;
    const constant *value = &d->fallback;
    if (value->kind == NO_DEFAULT)
        return !follows_default || d->keyword_only ||
               error(c, d->where,
                     "`%s` follows an argument with a default, so it needs one too, or a `*` before it",
                     d->name);
    if (!fits(value, p->code, d->type))
        return unsupported(
            c, o, d->default_at,
            format(c->memory, "this is not a default that `%s` can have", print_type(c->memory, d->type)));
    int64_t length = required(d->type)->length;
    if (!o->foreign && length >= 0 && value->items.count && value->items.count != length)
        return error(c, d->default_at, "`%s` has %lld elements, and its default %d", d->name,
                     (long long)length, value->items.count);
    for (const char *letter = value->kind == CONSTANT_STRING ? value->text : ""; *letter; letter++)
        if ((unsigned char)*letter > '~')
            return error(c, d->default_at, "PyTorch garbles a default that is not ASCII; use `str? %s=None`",
                         d->name);
    return true;
}

static value_type type_in_contracts(const char *code) {
    code += *code == FR_TYPE_OPTIONAL;
    switch (*code) {
    case FR_TYPE_TENSOR: return TENSOR;
    case FR_TYPE_INT: return INT;
    case FR_TYPE_SCALAR:
    case FR_TYPE_FLOAT: return FLOAT;
    case FR_TYPE_BOOL: return BOOL;
    case FR_TYPE_STRING: return TEXT;
    case FR_TYPE_DTYPE: return DTYPE;
    case FR_TYPE_LIST: return code[1] == FR_TYPE_INT ? INTS : OTHER_LIST;
    default: return OPAQUE;
    }
}

static bool link_result(compiler *c, op *o, param *result) {
    const alias *a = alias_of(result->declared->type);
    if (!a) return true;
    for (int i = o->arguments.count - 1; i >= 0; i--) {
        const alias *other = alias_of(o->arguments.items[i].declared->type);
        if (other && contains(other->before, a->before.items[0])) result->argument = i;
    }
    span where = result->declared->type_at;
    if (result->argument < 0) return unsupported(c, o, where, "no argument is in this result's alias set");
    param *argument = &o->arguments.items[result->argument];
    if (a->written != argument->written || (a->written && !same(result->code, argument->code)))
        return unsupported(
            c, o, where,
            format(c->memory, "this result must have the type and alias annotation of `%s`", argument->name));
    result->is_view = !a->written;
    argument->viewed |= result->is_view;
    return true;
}

bool check_signature(compiler *c, op *o) {
    const schema *s = o->schema;
    if (s->more_arguments || s->more_results)
        return unsupported(c, o, s->where, "a C kernel cannot take or return `...`; use a list");
    if (s->arguments.count + (o->wants_out ? s->results.count : 0) > FR_MAX_PARAMS ||
        s->results.count > FR_MAX_PARAMS)
        return error(c, s->where, "an operator has at most %d arguments and %d results", FR_MAX_PARAMS,
                     FR_MAX_PARAMS);
    bool valid = add_params(c, o, s->arguments, &o->arguments);
    if ((!valid && o->foreign) || !add_params(c, o, s->results, &o->results) || !valid) return false;

    bool follows_default = false;
    for (int i = 0; i < o->arguments.count; i++) {
        param *p = &o->arguments.items[i];
        valid &= o->in_aten || check_default(c, o, p, follows_default);
        follows_default |= p->declared->fallback.kind != NO_DEFAULT;
        p->is_out = p->written && p->declared->keyword_only;
        p->symbol = add_symbol(c, o, p->name, p->declared->where, FROM_ARGUMENT, type_in_contracts(p->code));
        if (*p->code == FR_TYPE_GENERATOR && !contains(o->tags, "nondeterministic_seeded"))
            PUSH(c->memory, o->tags, "nondeterministic_seeded");
        p->symbol->argument = i;
        p->symbol->is_scalar = p->code[is_optional(p)] == FR_TYPE_SCALAR;
        p->symbol->maybe = is_optional(p);
        p->symbol->has_flag = is_optional(p) && p->symbol->type != TENSOR;
    }
    for (int i = 0; i < o->results.count; i++) {
        param *p = &o->results.items[i];
        valid &= link_result(c, o, p);
        if (!*p->name) p->name = o->results.count == 1 ? "out" : format(c->memory, "out%d", i);
    }
    return valid || !o->foreign;
}

static schema_type *written_tensor(arena *memory, int number) {
    schema_type *type = NEW(memory, schema_type);
    *type = (schema_type){.kind = NAMED, .name = "Tensor", .length = -1, .alias = NEW(memory, alias)};
    type->alias->written = true;
    PUSH(memory, type->alias->before,
         number < 26 ? format(memory, "%c", 'a' + number) : format(memory, "a%d", number));
    return type;
}

static bool uses_alias_set(const op *o, const char *set) {
    EACH (param, p, o->arguments) {
        const alias *a = alias_of(p->declared->type);
        if (a && (contains(a->before, set) || contains(a->after, set))) return true;
    }
    return false;
}

void add_out_overload(compiler *c, op *o, span where) {
    bool described = o->results.count > 0 && !o->data_dependent;
    EACH (param, p, o->results) described &= p->symbol && same(p->code, "T");
    if (!described || (find_symbol(o, "out") && find_symbol(o, "out")->origin != FROM_RESULT)) {
        error(c, where,
              described
                  ? "`out` needs the name `out` to be free"
                  : "`out` needs every result to be a new tensor whose sizes `tensors` gives in advance");
        return;
    }
    arena *memory = c->memory;
    op *out = o->out = NEW(memory, op);
    schema *s = NEW(memory, schema);
    *s = (schema){.ns = "", .name = o->schema->name, .where = where};
    s->overload = *o->schema->overload ? format(memory, "%s_out", o->schema->overload) : "out";
    *out = (op){.base = o, .schema = s, .ns = o->ns, .entry = o->entry};
    EACH (param, p, o->arguments) {
        PUSH(memory, s->arguments, *p->declared);
        PUSH(memory, out->arguments, *p);
    }
    int set = 0;
    EACH (param, p, o->results) {
        parameter *declared = NEW(memory, parameter);
        *declared = (parameter){.name = p->name, .keyword_only = true};
        do declared->type = written_tensor(memory, set++);
        while (uses_alias_set(o, declared->type->alias->before.items[0]));
        param argument = {declared,   p->name,         p->code,        p->symbol,
                          p->pattern, .written = true, .is_out = true, .argument = -1},
              result = *p;
        result.argument = out->arguments.count;
        PUSH(memory, s->arguments, *declared);
        PUSH(memory, s->results, (parameter){.name = "", .type = declared->type});
        PUSH(memory, out->arguments, argument);
        PUSH(memory, out->results, result);
    }
}
