#include "schema.h"

#include <stdlib.h>

static const char *const TYPE_NAMES =
    "Tensor int SymInt float bool str ScalarType Device Layout MemoryFormat Scalar complex SymBool "
    "Generator Dimname DimnameList DeviceIndex QScheme Storage Stream Any NoneType";

/* Indexed by PyTorch's number. The first word of each is its attribute in the torch module. */
static const char *const DTYPE_WORDS[] = {"uint8",
                                          "int8",
                                          "int16 short",
                                          "int32 int",
                                          "int64 long",
                                          "float16 half",
                                          "float32 float",
                                          "float64 double",
                                          "complex32 chalf",
                                          "complex64 complex cfloat",
                                          "complex128 cdouble",
                                          "bool",
                                          "",
                                          "",
                                          "",
                                          "bfloat16"};

int dtype_number(const char *word) {
    for (int i = 0; i < COUNT(DTYPE_WORDS); i++)
        if (is_among(word, DTYPE_WORDS[i])) return i;
    return -1;
}

const char *dtype_word(int64_t number) {
    return number >= 0 && number < COUNT(DTYPE_WORDS) ? DTYPE_WORDS[number] : "";
}

const schema_type *leaf_of(const schema_type *type) { return type->inner ? leaf_of(type->inner) : type; }

const alias *alias_of(const schema_type *type) {
    return !type ? NULL : type->alias ? type->alias : alias_of(type->inner);
}

typedef struct parser {
    lexer l;
    arena *memory;
    int unnamed_sets;
} parser;

/* sets = ("*" | NAME) {"|" ("*" | NAME)} */
static strings parse_sets(parser *p) {
    strings sets = {0};
    do PUSH(p->memory, sets, accept(&p->l, "*") ? "*" : expect_name(&p->l, "an alias set such as `a`"));
    while (accept(&p->l, "|"));
    return sets;
}

/* alias = "!" | "(" sets ["!"] ["->" sets] ")" */
static alias *parse_alias(parser *p) {
    if (!peek(&p->l, "!") && !peek(&p->l, "(")) return NULL;
    alias *a = NEW(p->memory, alias);
    if (accept(&p->l, "!")) {
        PUSH(p->memory, a->before, format(p->memory, "$%d", p->unnamed_sets++));
        a->written = a->has_arrow = true;
        return a;
    }
    next(&p->l);
    a->before = parse_sets(p);
    a->written = accept(&p->l, "!");
    a->has_arrow = accept(&p->l, "->");
    if (a->has_arrow) a->after = parse_sets(p);
    expect(&p->l, ")");
    return a;
}

static schema_type *new_type(parser *p, type_kind kind, schema_type *inner) {
    schema_type *type = NEW(p->memory, schema_type);
    *type = (schema_type){.kind = kind, .name = "", .inner = inner, .length = -1};
    return type;
}

/* type = (NAME [alias] | [NAME] "(" type {"," type} ")") {"?" | "[" [INTEGER] "]" [alias]} */
static schema_type *parse_type(parser *p) {
    lexer *l = &p->l;
    int depth = l->depth;
    schema_type *type = new_type(p, NAMED, NULL);
    span where = l->token.where;
    if (!peek(l, "(")) type->name = expect_name(l, "a type");
    if (!*type->name || is_among(type->name, "Dict Future Await RRef Union")) {
        type->kind = COMPOUND;
        if (descend(l) && expect(l, "(")) {
            do {
                schema_type *part = parse_type(p);
                PUSH(p->memory, type->parts, part);
            } while (accept(l, ","));
        }
        expect(l, ")");
    } else if (is_among(type->name, TYPE_NAMES)) {
        type->alias = parse_alias(p);
    } else {
        const char *meant = is_among(type->name, "double float32 float64") ? "float"
                            : is_among(type->name, "int64_t int64 long")   ? "int"
                            : same(type->name, "string")                   ? "str"
                                                                           : NULL;
        fail(l, where, "unknown type `%s`%s", type->name,
             meant ? format(p->memory, "; did you mean `%s`?", meant)
                   : suggest(p->memory, type->name, split_words(p->memory, TYPE_NAMES)));
    }
    while ((peek(l, "[") || (peek(l, "?") && type->kind != OPTIONAL)) && descend(l)) {
        type = new_type(p, same(next(l).text, "?") ? OPTIONAL : LIST, type);
        if (type->kind == OPTIONAL) continue;
        span length_at = l->token.where;
        if (!peek(l, "]") && expect_integer(l, &type->length) && type->length > MAX_ENTRY_ITEMS)
            fail(l, length_at, "a list's fixed length is at most %d", MAX_ENTRY_ITEMS);
        expect(l, "]");
        type->alias = parse_alias(p);
    }
    l->depth = depth;
    return type;
}

static constant parse_word(parser *p) {
    token word = next(&p->l);
    if (same(word.text, "None")) return (constant){.kind = CONSTANT_NONE};
    if (is_among(word.text, "True False"))
        return (constant){.kind = CONSTANT_BOOL, .integer = *word.text == 'T'};
    int number = is_among(word.text, "strided contiguous_format") ? 0
                 : same(word.text, "Mean")                        ? 1
                                                                  : dtype_number(word.text);
    if (number < 0)
        fail(&p->l, word.where, "PyTorch has no default named `%s`%s", word.text,
             suggest(p->memory, word.text, split_words(p->memory, "True False None")));
    return (constant){.kind = CONSTANT_INT, .integer = number, .text = word.text};
}

/* scalar = STRING | NAME | ["-"] NUMBER */
static constant parse_scalar(parser *p, const schema_type *type) {
    lexer *l = &p->l;
    if (l->token.kind == STRING) return (constant){.kind = CONSTANT_STRING, .text = next(l).text};
    if (l->token.kind == NAME) return parse_word(p);
    int sign = accept(l, "-") ? -1 : 1;
    constant value = {.kind = CONSTANT_INT};
    bool wants_real = type->kind == NAMED && same(type->name, "float");
    if (l->token.kind == REAL || (l->token.kind == INTEGER && wants_real)) {
        token digits = next(l);
        value = (constant){.kind = CONSTANT_REAL, .real = sign * strtod(digits.text, NULL)};
        if (value.real - value.real != 0) fail(l, digits.where, "this number does not fit in a float");
    } else if (l->token.kind != INTEGER) {
        fail_expected(l, "a default value");
    } else if (sign < 0 && same(l->token.text, "9223372036854775808")) {
        next(l);
        value.integer = INT64_MIN;
    } else if (expect_integer(l, &value.integer)) {
        value.integer *= sign;
    }
    return value;
}

/* default = scalar | "[" [scalar {"," scalar}] "]". A number for int[2] stands for each element. */
static constant parse_default(parser *p, const schema_type *type) {
    constant list = {.kind = CONSTANT_LIST};
    const schema_type *element = required(type)->kind == LIST ? required(type)->inner : type;
    if (accept(&p->l, "[")) {
        if (!peek(&p->l, "]")) {
            do PUSH(p->memory, list.items, parse_scalar(p, element));
            while (accept(&p->l, ","));
        }
        expect(&p->l, "]");
        return list;
    }
    if (type->kind != LIST || type->length < 0 || p->l.token.kind == NAME) return parse_scalar(p, type);
    constant each = parse_scalar(p, element);
    for (int64_t i = 0; !p->l.failed && i < type->length; i++) PUSH(p->memory, list.items, each);
    return list;
}

/* argument = type NAME ["=" default];  result = type [NAME] */
static parameter parse_parameter(parser *p, bool is_result) {
    parameter param = {.name = "", .type_at = p->l.token.where, .where = p->l.token.where};
    param.type = parse_type(p);
    if (is_result && p->l.token.kind != NAME) return param;
    param.where = p->l.token.where;
    param.name = expect_name(&p->l, "the argument's name");
    if (!is_result && accept(&p->l, "=")) {
        param.default_at = p->l.token.where;
        param.fallback = parse_default(p, param.type);
    }
    return param;
}

static void parse_arguments(parser *p, schema *s) {
    lexer *l = &p->l;
    bool keyword_only = false;
    expect(l, "(");
    if (accept(l, ")")) return;
    do {
        if (!keyword_only && accept(l, "*")) {
            keyword_only = true;
        } else if (accept(l, "...")) {
            s->more_arguments = true;
        } else {
            parameter argument = parse_parameter(p, false);
            argument.keyword_only = keyword_only;
            PUSH(p->memory, s->arguments, argument);
        }
    } while (!s->more_arguments && accept(l, ","));
    if (!accept(l, ")")) fail_expected(l, "`,` or `)`");
}

static void parse_results(parser *p, schema *s) {
    lexer *l = &p->l;
    bool several = accept(l, "(");
    if (several && accept(l, ")")) return;
    do {
        if (accept(l, "..."))
            s->more_results = true;
        else
            PUSH(p->memory, s->results, parse_parameter(p, true));
    } while (several && !s->more_results && accept(l, ","));
    if (several) expect(l, ")");
}

/* schema = [NAME "::"] NAME ["." NAME] "(" arguments ")" "->" results */
schema *parse_schema(compiler *c, const node *n) {
    parser p = {start_lexer(c, n, "`func`"), c->memory, 0};
    lexer *l = &p.l;
    schema *s = NEW(c->memory, schema);
    *s = (schema){.ns = "", .overload = "", .where = l->token.where};
    s->name = expect_name(l, "the operator's name");
    if (accept(l, "::")) {
        s->ns = s->name;
        s->name = expect_name(l, "the operator's name");
    }
    if (accept(l, ".")) {
        span where = l->token.where;
        s->overload = expect_name(l, "an overload's name");
        if (same(s->overload, "default") || starts_with(s->overload, "__"))
            fail(l, where, "PyTorch does not allow an overload named `%s`", s->overload);
    }
    parse_arguments(&p, s);
    if (!accept(l, "->")) fail_expected(l, "`->` and the results, or `-> ()` for none");
    parse_results(&p, s);
    return expect_end(l) ? s : NULL;
}
