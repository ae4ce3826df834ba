/* Gives expressions their types. INVALID means that an error has been reported already. */
#include "model.h"

static const char *const TYPE_WORDS[] = {
    [INVALID] = "invalid",         [INT] = "an integer",
    [FLOAT] = "a float",           [BOOL] = "a truth value",
    [TEXT] = "a string",           [DTYPE] = "a dtype",
    [INTS] = "a list of integers", [TENSOR] = "a tensor",
    [OTHER_LIST] = "a list",       [OPAQUE] = "a value that contracts cannot use"};

static const char *const FUNCTIONS = "len sum prod min max cdiv is_pow2 broadcast promote";

typedef struct narrowing {
    const symbol *present;
    const struct narrowing *outer;
} narrowing;

static value_type wrong(scope *s, const expr *e, const char *wanted) {
    if (e->type != INVALID) error(s->c, e->where, "expected %s, found %s", wanted, TYPE_WORDS[e->type]);
    return INVALID;
}

bool check_as(scope *s, expr *e, value_type wanted) {
    return check_expression(s, e) == wanted || wrong(s, e, TYPE_WORDS[wanted]);
}

static bool check_integers(scope *s, expr *e) {
    value_type type = check_expression(s, e);
    if (type == FLOAT) return error(s->c, e->where, "floats can only be compared");
    return type == INT || type == INTS || wrong(s, e, "an integer or a list of integers");
}

static symbol *use_symbol(scope *s, expr *e) {
    symbol *named = find_symbol(s->op, e->text);
    if (!named) named = declare_shared_type(s->c, s->op, e->text);
    e->symbol = named;
    if (!named) {
        const char *near = suggest_symbol(
            s->c, s->op, e->text, "float32 float64 float16 bfloat16 int8 int32 int64 uint8 bool True False");
        if (same(e->text, ELLIPSIS))
            error(s->c, e->where, "no argument's pattern has bound `...` by this point");
        else
            error(s->c, e->where, "`%s` is not bound%s", e->text,
                  *near && strlen(e->text) > 2
                      ? near
                      : "; name it in an earlier argument's pattern or under `let`, or if it is a result's "
                        "size that depends on data, set it in a `prepare` function");
        return NULL;
    }
    if (named->origin == FROM_RESULT) {
        error(s->c, e->where, "`%s` is a result, which does not exist until the contract has passed",
              e->text);
        return NULL;
    }
    if (named->per_item && !s->op->in_items) {
        error(s->c, e->where,
              "`%s` belongs to one item of a list, so only an `each` pattern or a clause can use it",
              e->text);
        return NULL;
    }
    if (!resolve(s->c, s->op, named, e->where)) return NULL;
    e->may_be_absent = named->maybe;
    for (const narrowing *known = s->given; known; known = known->outer)
        e->may_be_absent &= known->present != named;
    s->has_items |= named->per_item;
    s->is_late |= named->late;
    s->is_narrowed |= named->maybe ? !e->may_be_absent : named->origin == FROM_LET && named->has_flag;
    s->is_maybe |= e->may_be_absent && e->kind != EXPR_IS_NONE;
    return named;
}

static bool holds_floats(const op *o, const symbol *tensor) {
    const pattern *given = o->arguments.items[tensor->argument].pattern;
    const expr *dtype = !given ? NULL : (given->target ? given->target : given->forms.items)->dtype;
    const uint64_t dtypes = dtype ? dtypes_of(o, dtype->text) : 0,
                   floats = 1u << FR_FLOAT16 | 1u << FR_BFLOAT16 | 1u << FR_FLOAT32 | 1u << FR_FLOAT64;
    return dtypes && !(dtypes & ~floats);
}

static bool check_subscripts(scope *s, expr *e) {
    bool valid = true, has_ellipsis = false;
    s->allows_elements = false;
    EACH (expr *, each, e->operands) {
        expr *item = *each;
        if (item->kind == EXPR_ELLIPSIS && has_ellipsis)
            valid = error(s->c, item->where, "`...` can stand only once here");
        has_ellipsis |= item->kind == EXPR_ELLIPSIS;
        if (item->kind == EXPR_RANGE)
            valid &= check_as(s, item->operands.items[0], INT) && check_as(s, item->operands.items[1], INT);
        else if (item->kind != EXPR_ELLIPSIS)
            valid &= check_as(s, item, INT);
    }
    s->allows_elements = true;
    return valid;
}

static value_type check_name(scope *s, expr *e) {
    if (!find_symbol(s->op, e->text) && (e->integer = find_dtype(e->text))) {
        e->kind = EXPR_DTYPE;
        return DTYPE;
    }
    const symbol *named = use_symbol(s, e);
    if (!named || named->type != TENSOR) return named ? named->type : INVALID;
    if (!s->allows_elements) {
        error(s->c, e->where, "only `require` can read the elements of `%s`; did you mean `%s.shape`?",
              e->text, e->text);
        return INVALID;
    }
    e->kind = EXPR_ELEMENT;
    if (!e->is_summed)
        e->part = e->operands.count ? format(s->c->memory, "fr_part%zu", e->where.offset) : named->field;
    if (!e->source) e->source = e->text;
    s->has_elements = true;
    return !check_subscripts(s, e) ? INVALID : holds_floats(s->op, named) ? FLOAT : INT;
}

static bool check_tensor_name(scope *s, expr *e) {
    const symbol *named = use_symbol(s, e);
    return named && (named->type == TENSOR || error(s->c, e->where, "`%s` is not a tensor", e->text));
}

static value_type check_arithmetic(scope *s, expr *e) {
    expr *a = e->operands.items[0], *b = e->operands.items[1];
    bool valid = check_integers(s, a);
    if (!check_integers(s, b) || !valid) return INVALID;
    return a->type == INTS || b->type == INTS ? INTS : INT;
}

/* f(a, b, c) becomes f(f(a, b), c). */
static void fold_left(scope *s, expr *e) {
    while (e->operands.count > 2) {
        e->operands.items[1] =
            new_expr(s->c->memory, e->kind, e->where, e->text, e->operands.items[0], e->operands.items[1]);
        e->operands.items++;
        e->operands.count--;
    }
}

static value_type check_promote(scope *s, expr *e) {
    bool valid = true;
    EACH (expr *, operand, e->operands)
        valid &= (*operand)->kind == EXPR_NAME
                     ? check_tensor_name(s, *operand)
                     : error(s->c, (*operand)->where, "`promote` takes the names of tensors");
    return valid ? DTYPE : INVALID;
}

static bool names_tensor(const scope *s, const expr *e) {
    const expr *whole = e->kind == EXPR_SUBSCRIPT ? e->operands.items[0] : e;
    const symbol *named =
        whole->kind == EXPR_NAME || whole->kind == EXPR_ELEMENT ? find_symbol(s->op, whole->text) : NULL;
    return named && named->type == TENSOR && (named->origin == FROM_ARGUMENT);
}

/* The sum stands in the clause as a part of one element. */
static value_type check_reduction(scope *s, expr *e) {
    expr *part = e->operands.items[0];
    const char *name = (part->kind == EXPR_SUBSCRIPT ? part->operands.items[0] : part)->text;
    if (same(e->text, "len"))
        return (value_type)error(s->c, e->where, "`%s` is a tensor, so write `%s.shape[0]`", name, name);
    if (!same(e->text, "sum") || !s->allows_elements)
        return (value_type)error(
            s->c, e->where,
            "a contract cannot take the `%s` of a tensor here. To bound its elements, put `%s <= N` under "
            "`require`; for a size that depends on them, use `prepare`",
            e->text, name);
    const value_type type = check_expression(s, part);
    if (type == FLOAT)
        return (value_type)error(s->c, e->where, "`sum` takes integers, and `%s` holds floats", name);
    if (type == INVALID) return INVALID;
    const size_t offset = e->where.offset;
    *e = *part;
    e->is_summed = true, e->part = format(s->c->memory, "fr_sum%zu", offset);
    e->source = format(s->c->memory, "sum(%s)", e->source);
    return INT;
}

static value_type check_call(scope *s, expr *e) {
    int count = e->operands.count;
    if (!is_among(e->text, FUNCTIONS)) {
        const char *near = suggest(s->c->memory, e->text, split_words(s->c->memory, FUNCTIONS));
        error(s->c, e->where, "unknown function `%s`%s%s", e->text,
              *near ? near : "; the functions are: ", *near ? "" : FUNCTIONS);
        return INVALID;
    }
    int least = is_among(e->text, "cdiv broadcast") ? 2 : 1;
    bool fixed = is_among(e->text, "len sum prod is_pow2 cdiv");
    if (count < least || (fixed && count > least)) {
        error(s->c, e->where, "`%s` takes %s%d argument%s, not %d", e->text, fixed ? "" : "at least ", least,
              least > 1 ? "s" : "", count);
        return INVALID;
    }
    if (same(e->text, "promote")) return check_promote(s, e);
    if (count == 1 && !same(e->text, "is_pow2") && names_tensor(s, e->operands.items[0]))
        return check_reduction(s, e);
    fold_left(s, e);
    expr *first = e->operands.items[0];
    if (same(e->text, "broadcast"))
        return check_as(s, first, INTS) && check_as(s, e->operands.items[1], INTS) ? INTS : INVALID;
    if (count > 1) {
        e->kind = EXPR_ARITHMETIC;
        return check_arithmetic(s, e);
    }
    if (same(e->text, "is_pow2")) return check_as(s, first, INT) ? BOOL : INVALID;
    value_type type = check_expression(s, first);
    return type == INTS || (type == OTHER_LIST && same(e->text, "len")) ? INT
                                                                        : wrong(s, first, TYPE_WORDS[INTS]);
}

static value_type check_slice(scope *s, expr *e) {
    if (!check_as(s, e->operands.items[0], INTS)) return INVALID;
    const bool was_late = s->is_late;
    s->is_late = false;
    if (!check_as(s, e->operands.items[1], INT) || !check_as(s, e->operands.items[2], INT)) return INVALID;
    if (s->is_late)
        return (value_type)error(s->c, e->where,
                                 "a list's length cannot depend on a size that `prepare` sets");
    s->is_late = was_late;
    return INTS;
}

static value_type check_subscript(scope *s, expr *e) {
    const expr *whole = e->operands.items[0], *item = e->operands.items[1];
    const symbol *named = whole->kind == EXPR_NAME ? find_symbol(s->op, whole->text) : NULL;
    if (named && named->type == TENSOR) {
        e->kind = EXPR_NAME, e->text = whole->text, e->where = whole->where;
        e->operands.items++, e->operands.count--;
    } else if (e->operands.count > 2 || item->kind == EXPR_ELLIPSIS) {
        return (value_type)error(s->c, e->where, "a list takes one index or slice");
    } else if (item->kind == EXPR_RANGE) {
        e->kind = EXPR_SLICE;
        e->operands.items[1] = item->operands.items[0];
        PUSH(s->c->memory, e->operands, item->operands.items[1]);
    } else {
        e->kind = EXPR_INDEX;
    }
    return check_expression(s, e);
}

/* One side of `a if test else b`. Where the test shows that an optional is there, it is no longer optional.
 */
static value_type check_branch(scope *s, expr *e, const expr *test, bool holds) {
    for (; test->kind == EXPR_NOT; holds = !holds) test = test->operands.items[0];
    const narrowing known = {test->kind == EXPR_IS_NONE && !holds ? test->symbol : NULL, s->given};
    s->given = &known;
    const value_type type = check_expression(s, e);
    s->given = known.outer;
    return type;
}

static void remember_word(scope *s, const expr *name, const expr *word) {
    bool is_argument = name->kind == EXPR_NAME && name->symbol->origin == FROM_ARGUMENT;
    if (is_argument && word->kind == EXPR_STRING && !contains(name->symbol->words, word->text))
        PUSH(s->c->memory, name->symbol->words, word->text);
}

static value_type check_comparison(scope *s, expr *e) {
    expr *a = e->operands.items[0], *b = e->operands.items[1];
    value_type x = check_expression(s, a), y = check_expression(s, b);
    if (x == INVALID || y == INVALID) return INVALID;
    bool numbers = (x == INT || x == FLOAT) && (y == INT || y == FLOAT),
         lists = !numbers && (x == INT || x == INTS) && (y == INT || y == INTS);
    bool equates = is_among(e->text, "== !=") && x == y && (x == BOOL || x == TEXT || x == DTYPE);
    if (lists && same(e->text, "!="))
        return (value_type)error(s->c, e->where,
                                 "`!=` on a list is ambiguous; write `not (a == b)` or `a not in b`");
    if (!numbers && !lists && !equates)
        return (value_type)error(s->c, e->where, "`%s` cannot compare %s with %s", e->text, TYPE_WORDS[x],
                                 TYPE_WORDS[y]);
    if (x == TEXT) remember_word(s, a, b);
    if (x == TEXT) remember_word(s, b, a);
    return BOOL;
}

/* `x in (a, b)` becomes `x == a or x == b`, which serves every type. */
static value_type check_membership(scope *s, expr *e) {
    expr *item = e->operands.items[0], *among = e->operands.items[1];
    if (among->kind != EXPR_TUPLE || among->operands.count == 0 || item->weight > 1)
        return check_as(s, item, INT) && check_as(s, among, INTS) ? BOOL : INVALID;
    expr **choices = among->operands.items;
    expr *any = new_expr(s->c->memory, EXPR_COMPARE, choices[0]->where, "==", item, choices[0]);
    for (int i = 1; i < among->operands.count; i++) {
        expr *test = new_expr(s->c->memory, EXPR_COMPARE, choices[i]->where, "==", item, choices[i]);
        any = new_expr(s->c->memory, EXPR_OR, e->where, "or", any, test);
    }
    *e = *any;
    return check_expression(s, e);
}

static value_type check_all(scope *s, expr *e, value_type each, value_type result) {
    bool valid = true;
    EACH (expr *, operand, e->operands) valid &= check_as(s, *operand, each);
    return valid ? result : INVALID;
}

static value_type find_type(scope *s, expr *e) {
    expr **operands = e->operands.items;
    switch (e->kind) {
    case EXPR_INT: return INT;
    case EXPR_FLOAT: return FLOAT;
    case EXPR_BOOL: return BOOL;
    case EXPR_STRING: return TEXT;
    case EXPR_DTYPE: return DTYPE;
    case EXPR_NAME:
    case EXPR_ELEMENT: return check_name(s, e);
    case EXPR_SHAPE: return check_tensor_name(s, e) ? INTS : INVALID;
    case EXPR_DTYPE_OF: return check_tensor_name(s, e) ? DTYPE : INVALID;
    case EXPR_IS_NONE:
        if (!use_symbol(s, e)) return INVALID;
        return e->symbol->maybe || (e->symbol->origin == FROM_LET && e->symbol->has_flag)
                   ? BOOL
                   : (value_type)error(s->c, e->where, "`%s` is not optional, so it is never None", e->text);
    case EXPR_TUPLE: return check_all(s, e, INT, INTS);
    case EXPR_SUBSCRIPT: return check_subscript(s, e);
    case EXPR_INDEX: return check_as(s, operands[0], INTS) && check_as(s, operands[1], INT) ? INT : INVALID;
    case EXPR_SLICE: return check_slice(s, e);
    case EXPR_CALL: return check_call(s, e);
    case EXPR_ARITHMETIC: return check_arithmetic(s, e);
    case EXPR_COMPARE: return check_comparison(s, e);
    case EXPR_IN: return check_membership(s, e);
    case EXPR_IF: {
        bool valid = check_as(s, operands[1], BOOL);
        value_type type = check_branch(s, operands[0], operands[1], true);
        if (type >= TENSOR)
            return wrong(s, operands[0], "a number, a truth value, a string, a dtype or a list of integers");
        if (type != INVALID && check_branch(s, operands[2], operands[1], false) != type)
            return wrong(s, operands[2], TYPE_WORDS[type]);
        return valid ? type : INVALID;
    }
    default: return check_all(s, e, BOOL, BOOL);
    }
}

value_type check_expression(scope *s, expr *e) {
    value_type type = find_type(s, e);
    return e->type = type;
}
