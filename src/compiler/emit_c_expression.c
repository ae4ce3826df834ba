/* Contract expressions as C. A tensor is read from `in`, as the caller gave it, since the kernel's own field
 * may become a view or a copy. */
#include "emit.h"

static const char *const OPERATORS[][3] = {
    {"+", "fr_add", "FR_ADD"},   {"-", "fr_sub", "FR_SUB"},
    {"*", "fr_mul", "FR_MUL"},   {"//", "fr_floor_div", "FR_FLOOR_DIV"},
    {"%", "fr_mod", "FR_MOD"},   {"cdiv", "fr_cdiv", "FR_CDIV"},
    {"min", "fr_min", "FR_MIN"}, {"max", "fr_max", "FR_MAX"},
    {"==", "", "FR_EQ"},         {"!=", "", "FR_NE"},
    {"<", "", "FR_LT"},          {"<=", "", "FR_LE"},
    {">", "", "FR_GT"},          {">=", "", "FR_GE"}};

static const char *const *operator_of(const expr *e) {
    int i = 0;
    while (i < COUNT(OPERATORS) - 1 && !same(OPERATORS[i][0], e->text)) i++;
    return OPERATORS[i];
}

static const char *is_absent(arena *memory, const symbol *s) {
    return s->type == TENSOR ? format(memory, "in[%d].absent", s->argument)
                             : format(memory, "(!a->has_%s)", s->field);
}

static const char *value_of(arena *memory, const expr *e, absence absent) {
    const symbol *s = e->symbol;
    const char *value = e->kind == EXPR_SHAPE      ? format(memory, "fr_shape(&in[%d].tensor)", s->argument)
                        : e->kind == EXPR_DTYPE_OF ? format(memory, "in[%d].tensor.dtype", s->argument)
                                                   : format(memory, "a->%s%s", s->field,
                                                            s->words.count ? "_text"
                                                            : s->is_scalar ? ".real"
                                                                           : "");
    return e->may_be_absent && absent == SKIPS
               ? format(memory, "FR_NEEDS(!%s, %s)", is_absent(memory, s), value)
               : value;
}

static const char *elementwise(arena *memory, const expr *e, const char *a, const char *b) {
    bool a_scalar = e->operands.items[0]->type == INT, b_scalar = e->operands.items[1]->type == INT;
    return format(memory, "fr_each(ctx, %s, %s, %s, %d)", operator_of(e)[2],
                  a_scalar ? format(memory, "FR_INTS(%s)", a) : a,
                  b_scalar ? format(memory, "FR_INTS(%s)", b) : b, a_scalar | b_scalar << 1);
}

static const char *comparison(arena *memory, const expr *e, const char *a, const char *b) {
    value_type x = e->operands.items[0]->type, y = e->operands.items[1]->type;
    if (x == INTS || y == INTS) return format(memory, "fr_all(%s)", elementwise(memory, e, a, b));
    if (x == TEXT) return format(memory, "%sfr_same_text(%s, %s)", same(e->text, "!=") ? "!" : "", a, b);
    return format(memory, "(%s%s %s %s%s)", x == INT && y == FLOAT ? "(double)" : "", a, e->text,
                  x == FLOAT && y == INT ? "(double)" : "", b);
}

static const char *call(arena *memory, const expr *e, strings operands) {
    const char *all = join(memory, operands, ", ");
    if (same(e->text, "len")) return format(memory, "%s.size", all);
    if (same(e->text, "prod")) return format(memory, "fr_prod(ctx, %s)", all);
    if (same(e->text, "sum")) return format(memory, "fr_sum(ctx, %s)", all);
    if (same(e->text, "is_pow2")) return format(memory, "fr_is_pow2(%s)", all);
    if (same(e->text, "broadcast")) return format(memory, "FR_CONTRACT->broadcast(ctx, %s)", all);
    return format(memory, "fr_extreme(ctx, %s, %s)", operator_of(e)[2], all);
}

static const char *element_of(arena *memory, const expr *e) {
    if (e->is_summed) return format(memory, "total_%s", e->part);
    return e->operands.count ? format(memory, "each_%s[%s.rank ? element : 0]", e->part, e->part)
                             : format(memory, "each_%s[element]", e->part);
}

const char *c_expression(arena *memory, const expr *e, absence absent) {
    strings operands = {0};
    if (e->kind == EXPR_ELEMENT) return element_of(memory, e);
    if (e->kind == EXPR_CALL && same(e->text, "promote")) {
        EACH (expr *, name, e->operands)
            PUSH(memory, operands, format(memory, "in[%d].tensor", (*name)->symbol->argument));
        return format(memory, "FR_CONTRACT->promote(ctx, (fr_tensor[]){%s}, %d)",
                      join(memory, operands, ", "), operands.count);
    }
    EACH (expr *, operand, e->operands) PUSH(memory, operands, c_expression(memory, *operand, absent));
    const char *a = operands.count > 0 ? operands.items[0] : "",
               *b = operands.count > 1 ? operands.items[1] : "",
               *third = operands.count > 2 ? operands.items[2] : "";
    switch (e->kind) {
    case EXPR_INT: return format(memory, "%lld", (long long)e->integer);
    case EXPR_FLOAT: return print_real(memory, e->real);
    case EXPR_BOOL: return e->integer ? "true" : "false";
    case EXPR_STRING: return c_string(memory, e->text);
    case EXPR_DTYPE: return format(memory, "FR_%s", upper_case(memory, e->text));
    case EXPR_IS_NONE: return is_absent(memory, e->symbol);
    case EXPR_TUPLE:
        return operands.count ? format(memory, "FR_INTS(%s)", join(memory, operands, ", ")) : "FR_NO_INTS";
    case EXPR_INDEX: return format(memory, "fr_index(ctx, %s, %s)", a, b);
    case EXPR_SLICE: return format(memory, "fr_sublist(%s, %s, %s)", a, b, third);
    case EXPR_CALL: return call(memory, e, operands);
    case EXPR_ARITHMETIC:
        if (e->type == INTS) return elementwise(memory, e, a, b);
        return format(memory, "%s(%s%s, %s)", operator_of(e)[1], is_among(e->text, "min max") ? "" : "ctx, ",
                      a, b);
    case EXPR_COMPARE: return comparison(memory, e, a, b);
    case EXPR_IN: return format(memory, "fr_contains(%s, %s)", b, a);
    case EXPR_NOT: return format(memory, "(!%s)", a);
    case EXPR_AND: return format(memory, "(%s && %s)", a, b);
    case EXPR_OR: return format(memory, "(%s || %s)", a, b);
    case EXPR_IF: return format(memory, "(%s ? %s : %s)", b, a, third);
    default: return value_of(memory, e, absent);
    }
}

/* The first use of each name, preferring one that takes its value to one that tests for None. */
static void collect(arena *memory, const expr *e, expressions *found) {
    EACH (expr *, operand, e->operands) collect(memory, *operand, found);
    if (!e->symbol) return;
    EACH (const expr *, use, *found) {
        if ((*use)->symbol != e->symbol || ((*use)->kind == EXPR_ELEMENT) != (e->kind == EXPR_ELEMENT) ||
            (e->kind == EXPR_ELEMENT && !same((*use)->part, e->part)))
            continue;
        if ((*use)->kind == EXPR_IS_NONE) *use = e;
        return;
    }
    PUSH(memory, *found, e);
}

expressions elements_of(arena *memory, const expr *e) {
    expressions found = {0}, tensors = {0};
    collect(memory, e, &found);
    EACH (const expr *, use, found)
        if ((*use)->kind == EXPR_ELEMENT) PUSH(memory, tensors, *use);
    return tensors;
}

static const char *named_value(arena *memory, const op *o, const expr *use) {
    const symbol *s = use->symbol;
    if (use->kind == EXPR_ELEMENT)
        return format(memory, "{%s, \"%s\", &%s}", c_string(memory, use->source),
                      use->type == FLOAT ? "f" : "i", element_of(memory, use));
    if (s->type == TENSOR) return format(memory, "{\"%s\", \"T\", &in[%d].tensor}", s->name, s->argument);
    if (use->kind == EXPR_IS_NONE) return format(memory, "{\"%s\", \"?\", &a->has_%s}", s->name, s->field);
    if (s->type == OTHER_LIST) return format(memory, "{\"len(%s)\", \"i\", &a->%s.size}", s->name, s->field);
    return format(memory, "{\"%s\", \"%s\", &a->%s%s}", s->name, symbol_code(o, s), s->field,
                  s->words.count ? "_text" : "");
}

/* The trailing arguments of FR_REQUIRE and FR_LET: the clause, and the values that a failure quotes. */
const char *c_quoted(arena *memory, const op *o, clause quoted) {
    expressions found = {0};
    strings parts = {0};
    collect(memory, quoted.expr, &found);
    PUSH(memory, parts, c_string(memory, quoted.text));
    if (quoted.message)
        PUSH(memory, parts, format(memory, "{%s, \"m\", NULL}", c_string(memory, quoted.message)));
    EACH (const expr *, use, found) PUSH(memory, parts, named_value(memory, o, *use));
    bool has_each = false;
    EACH (const expr *, use, found) has_each |= (*use)->kind == EXPR_ELEMENT && !(*use)->is_summed;
    if (has_each) PUSH(memory, parts, "{\"element\", \"i\", &element}");
    PUSH(memory, parts, "FR_END");
    return join(memory, parts, ", ");
}
