#include "contract.h"

#include <stdlib.h>

static void add_operand(arena *memory, expr *e, expr *operand) {
    PUSH(memory, e->operands, operand);
    e->weight = (int)fr_min((int64_t)e->weight + operand->weight, INT32_MAX);
}

expr *new_expr(arena *memory, expr_kind kind, span where, const char *text, expr *first, expr *second) {
    expr *e = NEW(memory, expr);
    *e = (expr){.kind = kind, .where = where, .text = text, .weight = 1};
    if (first) add_operand(memory, e, first);
    if (second) add_operand(memory, e, second);
    return e;
}

static expr *make(lexer *l, expr_kind kind, token t, expr *first, expr *second) {
    return new_expr(l->c->memory, kind, t.where, t.text, first, second);
}

/* Returns whether there was a comma. */
static bool parse_operands(lexer *l, expr *e) {
    bool comma = false;
    while (!l->failed && !accept(l, ")")) {
        add_operand(l->c->memory, e, parse_expression(l));
        if (accept(l, ","))
            comma = true;
        else if (!peek(l, ")"))
            fail_expected(l, "`,` or `)`");
    }
    return comma;
}

/* atom = NUMBER | STRING | "True" | "False" | NAME [".shape" | ".dtype"] | NAME "(" exprs ")" | "(" exprs ")"
 */
static expr *parse_atom(lexer *l) {
    token t = l->token;
    expr *e = make(l, EXPR_INT, t, NULL, NULL);
    if (t.kind == INTEGER) {
        expect_integer(l, &e->integer);
    } else if (t.kind == REAL) {
        e->kind = EXPR_FLOAT;
        e->real = strtod(next(l).text, NULL);
        if (e->real - e->real != 0) fail(l, t.where, "this number does not fit in a float");
    } else if (t.kind == STRING) {
        e->kind = EXPR_STRING;
        next(l);
    } else if (accept(l, "True") || accept(l, "False")) {
        e->kind = EXPR_BOOL;
        e->integer = same(t.text, "True");
    } else if (accept(l, "(")) {
        e->kind = EXPR_TUPLE;
        if (!parse_operands(l, e) && e->operands.count == 1) return e->operands.items[0];
    } else if (peek(l, "None")) {
        fail(l, t.where, "None is only for `is None` and `is not None`");
    } else if (t.kind != NAME || is_among(t.text, "and or not if else in is")) {
        fail_expected(l, peek(l, "[") ? "a value; a list is written (a, b)" : "a value");
    } else {
        next(l);
        e->kind = EXPR_NAME;
        if (accept(l, "(")) {
            e->kind = EXPR_CALL;
            parse_operands(l, e);
        } else if (accept(l, ".")) {
            e->kind = peek(l, "dtype") ? EXPR_DTYPE_OF : EXPR_SHAPE;
            if (!accept(l, "shape") && !accept(l, "dtype")) fail_expected(l, "`shape` or `dtype`");
        }
    }
    return e;
}

static expr *parse_bound(lexer *l, bool is_left_out, int64_t left_out) {
    if (!is_left_out) return parse_expression(l);
    expr *e = new_expr(l->c->memory, EXPR_INT, l->token.where, "", NULL, NULL);
    e->integer = left_out;
    return e;
}

/* subscript = "..." | expr | [expr] ":" [expr] */
static expr *parse_subscript(lexer *l) {
    token t = l->token;
    if (accept(l, "...")) return make(l, EXPR_ELLIPSIS, t, NULL, NULL);
    expr *first = parse_bound(l, peek(l, ":"), 0);
    if (!accept(l, ":")) return first;
    return make(l, EXPR_RANGE, t, first, parse_bound(l, peek(l, "]") || peek(l, ","), INT64_MAX));
}

/* unary = "-" unary | atom {"[" subscript {"," subscript} "]"} */
static expr *parse_unary(lexer *l) {
    token t = l->token;
    if (accept(l, "-") && descend(l)) {
        expr *operand = parse_unary(l);
        l->depth--;
        if (operand->kind != EXPR_INT && operand->kind != EXPR_FLOAT)
            return make(l, EXPR_ARITHMETIC, t, make(l, EXPR_INT, t, NULL, NULL), operand);
        operand->integer = -operand->integer;
        operand->real = -operand->real;
        return operand;
    }
    expr *e = parse_atom(l);
    for (token bracket = l->token; accept(l, "["); bracket = l->token) {
        e = make(l, EXPR_SUBSCRIPT, bracket, e, NULL);
        do add_operand(l->c->memory, e, parse_subscript(l));
        while (accept(l, ","));
        expect(l, "]");
        e->source = text_since(l, t.where);
    }
    return e;
}

/* operand {operator operand}, to the left */
static expr *parse_chain(lexer *l, expr_kind kind, const char *operators, expr *(*parse_operand)(lexer *)) {
    expr *e = parse_operand(l);
    while (l->token.kind != STRING && is_among(l->token.text, operators)) {
        token t = next(l);
        e = make(l, kind, t, e, parse_operand(l));
    }
    return e;
}

static expr *parse_term(lexer *l) {
    expr *e = parse_chain(l, EXPR_ARITHMETIC, "* // %", parse_unary);
    if (peek(l, "/")) fail(l, l->token.where, "sizes are integers; divide them with `//`");
    return e;
}

static expr *parse_sum(lexer *l) { return parse_chain(l, EXPR_ARITHMETIC, "+ -", parse_term); }

/* cmp = sum {COMPARISON sum} | sum ["not"] "in" sum | NAME "is" ["not"] "None" */
static expr *parse_comparison(lexer *l) {
    expr *left = parse_sum(l), *chain = NULL;
    token t = l->token;
    if (accept(l, "is")) {
        bool negated = accept(l, "not");
        if (expect(l, "None") && left->kind != EXPR_NAME) fail(l, left->where, "`is None` applies to a name");
        left->kind = EXPR_IS_NONE;
        return negated ? make(l, EXPR_NOT, t, left, NULL) : left;
    }
    if (peek(l, "not") || peek(l, "in")) {
        bool negated = accept(l, "not");
        expect(l, "in");
        expr *test = make(l, EXPR_IN, t, left, parse_sum(l));
        return negated ? make(l, EXPR_NOT, t, test, NULL) : test;
    }
    while (l->token.kind == SYMBOL && is_among(l->token.text, "== != < <= > >=")) {
        t = next(l);
        expr *right = parse_sum(l), *link = make(l, EXPR_COMPARE, t, left, right);
        chain = chain ? make(l, EXPR_AND, t, chain, link) : link;
        left = right;
    }
    if (peek(l, "=")) fail(l, l->token.where, "equality is written `==`");
    return chain ? chain : left;
}

static expr *parse_not(lexer *l) {
    token t = l->token;
    if (!accept(l, "not") || !descend(l)) return parse_comparison(l);
    expr *e = make(l, EXPR_NOT, t, parse_not(l), NULL);
    l->depth--;
    return e;
}

static expr *parse_and(lexer *l) { return parse_chain(l, EXPR_AND, "and", parse_not); }
static expr *parse_or(lexer *l) { return parse_chain(l, EXPR_OR, "or", parse_and); }

/* expr = or ["if" or "else" expr] */
expr *parse_expression(lexer *l) {
    descend(l);
    expr *e = parse_or(l);
    if (peek(l, "if")) {
        token t = next(l);
        e = make(l, EXPR_IF, t, e, parse_or(l));
        if (expect(l, "else")) add_operand(l->c->memory, e, parse_expression(l));
    }
    l->depth--;
    if (e->weight > MAX_EXPRESSION_NODES)
        fail(l, e->where, "an expression has at most %d terms", MAX_EXPRESSION_NODES);
    return e;
}

clause parse_clause(compiler *c, const node *n, const char *what) {
    lexer l = start_lexer(c, n, what);
    expr *e = parse_expression(&l);
    return expect_end(&l) ? (clause){e, text_since(&l, at(n)), NULL} : (clause){.text = ""};
}
