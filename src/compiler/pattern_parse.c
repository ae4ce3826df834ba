#include "contract.h"

static clause parse_size(lexer *l) {
    span start = l->token.where;
    expr *e = parse_expression(l);
    return (clause){e, text_since(l, start), NULL};
}

static expr *parse_name(lexer *l, const char *what) {
    span where = l->token.where;
    return new_expr(l->c->memory, EXPR_NAME, where, expect_name(l, what), NULL, NULL);
}

/* dim = "..." | ["*"] ("_" | expr) | expr "|" "1" | ("_" | expr) "@" NAME */
static dim parse_dim(lexer *l) {
    dim d = {.where = l->token.where, .size = {.text = "_"}, .source = -1};
    if (accept(l, "...")) {
        d.is_run = true;
        d.size = (clause){new_expr(l->c->memory, EXPR_NAME, d.where, ELLIPSIS, NULL, NULL), "...", NULL};
        return d;
    }
    d.is_run = accept(l, "*");
    if (!accept(l, "_")) d.size = parse_size(l);
    if (d.is_run) return d;
    if (accept(l, "@")) {
        d.axis = parse_name(l, "an integer argument");
    } else if (d.size.expr && accept(l, "|")) {
        if (l->token.kind != INTEGER || !same(l->token.text, "1")) fail_expected(l, "`1`, as in `B|1`");
        next(l);
        d.or_one = true;
    }
    return d;
}

/* form = ("any" | NAME) "[" [dim {"," dim}] "]" */
static form parse_form(lexer *l) {
    form f = {.where = l->token.where, .free_run = -1};
    if (!accept(l, "any")) f.dtype = parse_name(l, "a dtype, as in float32[N, D]");
    if (!expect(l, "[") || accept(l, "]")) return f;
    do PUSH(l->c->memory, f.dims, parse_dim(l));
    while (accept(l, ","));
    if (!accept(l, "]")) fail_expected(l, "`,` or `]`");
    if (f.dims.count > FR_MAX_RANK) fail(l, f.where, "a tensor has at most %d dimensions", FR_MAX_RANK);
    return f;
}

/* layout = ["dense_last" | "channels_last" | "strided" | "like" "(" NAME ")" | "strides" "(" expr ")"]
 * ["nocopy" | "zeroed"] ["if" expr | "times" expr] */
static void parse_layout(lexer *l, pattern *p) {
    p->layout_at = l->token.where;
    if (accept(l, "dense_last")) {
        p->layout = FR_DENSE_LAST;
    } else if (accept(l, "channels_last")) {
        p->layout = FR_CHANNELS_LAST;
    } else if (accept(l, "strided")) {
        p->layout = FR_STRIDED;
    } else if (accept(l, "like")) {
        expect(l, "(");
        p->like = parse_name(l, "a tensor argument");
        expect(l, ")");
    } else if (accept(l, "strides")) {
        expect(l, "(");
        p->strides = parse_size(l);
        expect(l, ")");
    } else {
        accept(l, "contiguous");
    }
    p->nocopy = accept(l, "nocopy");
    p->zeroed = accept(l, "zeroed");
    if (accept(l, "if"))
        p->condition = parse_size(l);
    else if (accept(l, "times"))
        p->count = parse_size(l);
    if (l->token.kind == NAME)
        fail(l, l->token.where, "`%s` is not a layout that can stand here%s", l->token.text,
             suggest(l->c->memory, l->token.text,
                     split_words(l->c->memory,
                                 "dense_last channels_last strided like strides nocopy zeroed times")));
}

/* pattern = "handle" | ["each"] form ({"|" form} | "as" form) layout */
pattern *parse_pattern(compiler *c, const node *n) {
    if (n->kind == SCALAR && same(n->text, "handle")) {
        pattern *p = NEW(c->memory, pattern);
        *p = (pattern){.text = "int64[]", .layout_at = at(n), .is_handle = true};
        expr *dtype = new_expr(c->memory, EXPR_NAME, at(n), "int64", NULL, NULL);
        PUSH(c->memory, p->forms, (form){.where = at(n), .dtype = dtype, .free_run = -1});
        return p;
    }
    lexer l = start_lexer(c, n, "a pattern");
    pattern *p = NEW(c->memory, pattern);
    if (peek(&l, "each")) {
        const char *rest = n->text + l.token.end; /* a dtype variable may have that name */
        p->each = rest[strspn(rest, " ")] != '[' && accept(&l, "each");
    }
    do PUSH(c->memory, p->forms, parse_form(&l));
    while (accept(&l, "|"));
    if (p->forms.count == 1 && accept(&l, "as")) {
        p->target = NEW(c->memory, form);
        *p->target = parse_form(&l);
    }
    p->text = text_since(&l, at(n));
    parse_layout(&l, p);
    return expect_end(&l) ? p : NULL;
}
