#include "schema.h"
#include "writer.h"

#include <stdlib.h>

const char *print_real(arena *memory, double value) {
    const char *text = format(memory, "%.15g", value);
    if (strtod(text, NULL) != value) text = format(memory, "%.17g", value);
    return strpbrk(text, ".e") ? text : format(memory, "%s.0", text);
}

/* `exact` keeps to PyTorch's printer, whose output PyTorch cannot always read back. */
static void put_alias(writer *w, const alias *a, bool exact) {
    if (!a) return;
    if (!exact && a->before.items[0][0] == '$') {
        put(w, "!");
        return;
    }
    put(w, "(%s%s", join(w->memory, a->before, "|"), a->written ? "!" : "");
    const char *after = join(w->memory, a->after, "|");
    if (a->has_arrow && !same(after, join(w->memory, a->before, "|"))) put(w, " -> %s", after);
    put(w, ")");
}

static void put_type(writer *w, const schema_type *type, bool exact) {
    /* PyTorch prints Tensor(a)?[] as Tensor?(a)[]. */
    if (exact && type->kind == LIST && type->inner->kind == OPTIONAL && type->inner->inner->kind == NAMED) {
        put(w, "%s?", type->inner->inner->name);
        put_alias(w, type->inner->inner->alias, exact);
    } else if (type->inner) {
        put_type(w, type->inner, exact);
    }
    put(w, "%s", exact && same(type->name, "DeviceIndex") ? "int" : type->name);
    if (type->kind == OPTIONAL) put(w, "?");
    if (type->kind == LIST)
        put(w, "[%s]", type->length < 0 ? "" : format(w->memory, "%lld", (long long)type->length));
    for (int i = 0; i < type->parts.count; i++) {
        put(w, i ? ", " : "(");
        put_type(w, type->parts.items[i], exact);
    }
    if (type->kind == COMPOUND) put(w, ")");
    put_alias(w, type->alias, exact);
}

const char *print_type(arena *memory, const schema_type *type) {
    writer w = {.memory = memory};
    put_type(&w, type, false);
    return text_of(&w);
}

static void put_string(writer *w, const char *text) {
    static const char special[] = "\\'\"\a\b\f\n\r\t\v", letters[] = "\\'\"abfnrtv";
    put(w, "\"");
    for (; *text; text++) {
        const char *found = strchr(special, *text);
        put(w, "%s%c", found ? "\\" : "", found ? letters[found - special] : *text);
    }
    put(w, "\"");
}

static bool repeats_one_integer(const constant *list) {
    EACH (constant, item, list->items)
        if (item->kind != CONSTANT_INT || item->integer != list->items.items[0].integer) return false;
    return list->items.count > 1;
}

static void put_constant(writer *w, const constant *value, const schema_type *type, bool exact) {
    switch (value->kind) {
    case CONSTANT_BOOL: put(w, value->integer ? "True" : "False"); break;
    case CONSTANT_INT: put(w, "%lld", (long long)value->integer); break;
    case CONSTANT_REAL:
        if (!exact)
            put(w, "%s", print_real(w->memory, value->real));
        else if (value->real > -1e17 && value->real < 1e17 && value->real == (double)(int64_t)value->real)
            put(w, "%lld.", (long long)value->real);
        else
            put(w, "%.17g", value->real);
        break;
    case CONSTANT_STRING:
        if (exact && same(leaf_of(type)->name, "Device"))
            put(w, "%s", value->text);
        else
            put_string(w, value->text);
        break;
    case CONSTANT_LIST:
        if (exact && type->kind == LIST && same(type->inner->name, "int") && repeats_one_integer(value)) {
            put_constant(w, value->items.items, type, exact);
            break;
        }
        put(w, "[");
        for (int i = 0; i < value->items.count; i++) {
            if (i) put(w, ", ");
            put_constant(w, &value->items.items[i], type, exact);
        }
        put(w, "]");
        break;
    default: put(w, "None");
    }
}

static const char *print_parameters(arena *memory, parameters list, bool more, bool exact) {
    writer w = {.memory = memory};
    for (int i = 0; i < list.count; i++) {
        const parameter *p = &list.items[i];
        if (i) put(&w, ", ");
        if (p->keyword_only && (i == 0 || !p[-1].keyword_only)) put(&w, "*, ");
        put_type(&w, p->type, exact);
        if (*p->name) put(&w, " %s", p->name);
        if (p->fallback.kind == NO_DEFAULT) continue;
        put(&w, "=");
        put_constant(&w, &p->fallback, p->type, exact);
    }
    if (more) put(&w, list.count ? ", ..." : "...");
    return text_of(&w);
}

static const char *print(arena *memory, const schema *s, bool exact) {
    const char *results = print_parameters(memory, s->results, s->more_results, exact);
    bool bare = s->results.count + s->more_results == 1 && *results != '(', qualified = exact && *s->ns;
    return format(memory, "%s%s%s%s%s(%s) -> %s%s%s", qualified ? s->ns : "", qualified ? "::" : "", s->name,
                  *s->overload ? "." : "", s->overload,
                  print_parameters(memory, s->arguments, s->more_arguments, exact), bare ? "" : "(", results,
                  bare ? "" : ")");
}

const char *print_schema(arena *memory, const schema *s) { return print(memory, s, true); }
const char *define_schema(arena *memory, const schema *s) { return print(memory, s, false); }
