/* A formula is one Python expression. It is parsed here so that its names are known, for saving no more
 * than it uses, and so that nothing but an expression can reach the generated module. */
#include "model.h"

#define BUILTINS "True False None abs bool float int len list max min range sum tuple"
static const char *const BINARY = "+ - * / // % ** @ & | ^ << >> == != < <= > >= and or";

typedef struct formula_parser {
    lexer l;
    const library *lib;
    const char *builtins;
    op *op;
    strings gradients, special;
    formula *formula;
} formula_parser;

static void parse_python(formula_parser *p);

static void use_name(formula_parser *p, token name) {
    compiler *c = p->l.c;
    const symbol *named = find_symbol(p->op, name.text);
    if (named && named->per_item) {
        error(c, name.where, "`%s` belongs to one item of a list, so a formula cannot name it", name.text);
    } else if (named && named->late) {
        error(c, name.where, "`prepare` sets `%s`, so a formula must take it from a result's shape",
              name.text);
    } else if (named && named->field != named->name) {
        error(c, name.where, "`%s` is reserved in Python, so a formula cannot name it", name.text);
    } else if (named || contains(p->gradients, name.text) || contains(p->special, name.text)) {
        if (!contains(p->formula->uses, name.text)) PUSH(c->memory, p->formula->uses, name.text);
    } else if (!is_among(name.text, p->builtins) && !map_get(&p->lib->python_names, name.text)) {
        strings known = {0};
        EACH (const char *, gradient, p->gradients) PUSH(c->memory, known, *gradient);
        EACH (symbol *, s, p->op->symbols) PUSH(c->memory, known, (*s)->name);
        for (int i = 0; c->errors <= MAX_ERRORS && i < p->lib->ops.count; i++)
            if (!p->lib->ops.items[i]->in_aten) PUSH(c->memory, known, p->lib->ops.items[i]->python_name);
        const char *near = suggest(c->memory, name.text, known);
        if (same(name.text, "grad") && p->gradients.count > 1)
            near = format(c->memory, "; with several outputs, each has its own, such as `%s`",
                          p->gradients.items[0]);
        error(c, name.where,
              "the formula names `%s`, which is not an argument, a gradient, a name in the contract or an "
              "operator of this library%s",
              name.text, near);
    }
}

/* Items up to `closer`: arguments, subscripts with slices, or the members of a tuple or list. */
static void parse_items(formula_parser *p, const char *closer, bool is_call, bool is_subscript) {
    lexer *l = &p->l;
    while (!l->failed && !accept(l, closer)) {
        const char *rest = l->node->text + l->token.end;
        while (is_space(*rest)) rest++;
        if (is_call && l->token.kind == NAME && rest[0] == '=' && rest[1] != '=') {
            next(l);
            next(l);
        } else if (!is_subscript) {
            accept(l, "*");
        }
        if (!is_subscript || !(peek(l, ":") || peek(l, "::"))) parse_python(p);
        while (is_subscript && (accept(l, ":") || accept(l, "::")))
            if (!peek(l, ":") && !peek(l, ",") && !peek(l, closer)) parse_python(p);
        if (!accept(l, ",") && !peek(l, closer))
            fail_expected(l, format(l->c->memory, "`,` or `%s`", closer));
    }
}

/* operand = {"-" | "+" | "~" | "not"} atom {"." NAME | "(" items ")" | "[" items "]"} */
static void parse_operand(formula_parser *p) {
    lexer *l = &p->l;
    while (accept(l, "-") || accept(l, "+") || accept(l, "~") || accept(l, "not")) continue;
    token t = l->token;
    if (accept(l, "("))
        parse_items(p, ")", false, false);
    else if (accept(l, "["))
        parse_items(p, "]", false, false);
    else if (t.kind == NAME && (is_among(t.text, p->builtins) || !reserved(t.text, IN_PYTHON)))
        use_name(p, next(l));
    else if (t.kind == INTEGER || t.kind == REAL || t.kind == STRING || peek(l, "..."))
        next(l);
    else
        fail_expected(l, "a value; a formula is one Python expression, with no lambda or comprehension");
    for (;;) {
        if (accept(l, "."))
            expect_name(l, "an attribute");
        else if (accept(l, "("))
            parse_items(p, ")", true, false);
        else if (accept(l, "["))
            parse_items(p, "]", false, true);
        else
            return;
    }
}

static bool accept_operator(lexer *l) {
    if (accept(l, "is") || accept(l, "in")) return true;
    if (accept(l, "not")) return expect(l, "in");
    return l->token.kind != STRING && is_among(l->token.text, BINARY) && next(l).kind != END;
}

static void parse_operators(formula_parser *p) {
    do parse_operand(p);
    while (accept_operator(&p->l));
}

static void parse_python(formula_parser *p) {
    if (!descend(&p->l)) return;
    parse_operators(p);
    if (accept(&p->l, "if")) {
        parse_operators(p);
        if (expect(&p->l, "else")) parse_python(p);
    }
    p->l.depth--;
}

/* The outputs are the written tensors and the results that are not those tensors again. */
static strings name_outputs(compiler *c, formula_parser *p) {
    strings outputs = {0};
    EACH (param, a, p->op->arguments) {
        if (!a->written) continue;
        PUSH(c->memory, outputs, a->name);
        PUSH(c->memory, p->special, format(c->memory, "new_%s", a->name));
    }
    EACH (param, r, p->op->results) {
        if (!holds_tensors(r) || (r->argument >= 0 && !r->is_view)) continue;
        PUSH(c->memory, outputs, r->name);
        PUSH(c->memory, p->special, r->name);
    }
    EACH (const char *, name, outputs) PUSH(c->memory, p->gradients, format(c->memory, "grad_%s", *name));
    if (outputs.count == 1) p->gradients.items[0] = "grad";
    return outputs;
}

static bool has_formula(formulas all, const char *input) {
    EACH (formula, f, all)
        if (contains(f->inputs, input)) return true;
    return false;
}

static strings check_inputs(compiler *c, const op *o, formulas earlier, const node *key) {
    strings inputs = {0};
    tokens names = parse_names(c, key);
    EACH (token, name, names) {
        const symbol *named = find_symbol(o, name->text);
        if (!named || named->origin != FROM_ARGUMENT)
            error(c, name->where, "`%s` is not an argument of `%s`%s", name->text, o->label,
                  suggest_symbol(c, o, name->text, ""));
        else if (!holds_tensors(&o->arguments.items[named->argument]))
            error(c, name->where, "`%s` is not a tensor, so it has no gradient", name->text);
        else if (has_formula(earlier, name->text) || contains(inputs, name->text))
            error(c, name->where, "`%s` already has a formula", name->text);
        PUSH(c->memory, inputs, name->text);
    }
    return inputs;
}

static bool asks_for_reference(compiler *c, const op *o, const node *n) {
    if (n->kind != SCALAR || !same(n->text, "reference")) return false;
    if (!o->reference.name) error(c, at(n), "this entry has no `reference` to differentiate");
    if (contains(o->tags, "nondeterministic_seeded"))
        error(c, at(n), "the reference would draw other random numbers in backward; write a formula");
    return true;
}

/* A formula may reach its own library through torch.ops. */
static const char *follow_renaming(arena *memory, const library *lib, const char *text) {
    if (!lib->name || !is_renamed(lib)) return text;
    const char *old = format(memory, "torch.ops.%s.", lib->name), *found = strstr(text, old);
    if (!found) return text;
    return format(memory, "%.*storch.ops.%s.%s", (int)(found - text), text, lib->given_namespace,
                  follow_renaming(memory, lib, found + strlen(old)));
}

static void parse_formula(compiler *c, formula_parser *p, const node *text, formula *f) {
    p->l = start_lexer(c, text, "a formula");
    p->formula = f;
    do parse_python(p);
    while (accept(&p->l, ","));
    expect_end(&p->l);
    f->text = follow_renaming(c->memory, p->lib, text_since(&p->l, at(text)));
    EACH (const char *, use, f->uses)
        if (find_symbol(p->op, *use) &&
            (contains(p->gradients, *use) || (starts_with(*use, "new_") && contains(p->special, *use))))
            error(c, at(text), "in a formula `%s` would mean two things; rename the argument", *use);
}

/* A flag for each result, as in torchgen's derivatives.yaml. Names reach the written arguments too. */
static void read_differentiability(compiler *c, op *o, strings outputs) {
    static const char *const what = "an item of `output_differentiability`";
    const node *flags = lookup(o->entry, "output_differentiability");
    if (is_null(flags)) return;
    if (flags->kind == MAPPING) {
        const named_texts named = read_named_texts(c, flags, "`output_differentiability`");
        EACH (named_text, flag, named) {
            if (!contains(outputs, flag->name.text))
                error(c, flag->name.where, "`%s` is not an output of `%s`%s", flag->name.text, o->label,
                      suggest(c->memory, flag->name.text, outputs));
            else if (!as_bool(c, flag->text, what))
                PUSH(c->memory, o->constants, flag->name.text);
        }
    } else if (flags->kind != SEQUENCE || flags->children.count != o->results.count) {
        error(c, at(flags),
              "`output_differentiability` is a list with true or false for each of the %d results, or a "
              "mapping by name",
              o->results.count);
    } else {
        for (int i = 0; i < o->results.count; i++) {
            const param *r = &o->results.items[i];
            if (r->argument >= 0 && !r->is_view) r = &o->arguments.items[r->argument];
            if (!as_bool(c, flags->children.items[i], what) && holds_tensors(r))
                PUSH(c->memory, o->constants, r->name);
        }
    }
}

static void check_constants(compiler *c, const formula_parser *p, strings outputs) {
    const op *o = p->op;
    for (int i = 0; i < outputs.count; i++) {
        bool is_named = false;
        EACH (formula, f, o->formulas) is_named |= f->text && contains(f->uses, p->gradients.items[i]);
        EACH (formula, f, o->jax_formulas) is_named |= contains(f->uses, p->gradients.items[i]);
        if (is_named && contains(o->constants, outputs.items[i]))
            error(c, at(lookup(o->entry, "output_differentiability")),
                  "this says that `%s` has no gradient, but a formula names `%s`", outputs.items[i],
                  p->gradients.items[i]);
    }
}

static bool names_a_function(const node *n) {
    const char *suffix = n->kind == SCALAR ? strstr(n->text, ".py:") : NULL;
    return suffix && !strpbrk(n->text, "([");
}

/* Only Python can read its parameters, so it is offered every name that a formula may use. */
static void read_function(compiler *c, library *lib, const formula_parser *p, const node *n, formula *f) {
    f->function = read_python_function(c, lib, n, "a backward function");
    EACH (const char *, name, p->gradients) PUSH(c->memory, f->uses, *name);
    EACH (const char *, name, p->special) PUSH(c->memory, f->uses, *name);
    EACH (symbol *, each, p->op->symbols) {
        const symbol *s = *each;
        if (s->origin == FROM_RESULT || s->per_item || s->late || s->field != s->name) continue;
        if (contains(f->uses, s->name))
            error(c, at(n), "`%s` would mean two things here; rename the argument", s->name);
        PUSH(c->memory, f->uses, s->name);
    }
}

static void read_formulas(compiler *c, library *lib, formula_parser *p, const node *backward) {
    op *o = p->op;
    if (names_a_function(backward) || asks_for_reference(c, o, backward)) {
        formula all = {0};
        if (names_a_function(backward)) read_function(c, lib, p, backward, &all);
        EACH (param, a, o->arguments)
            if (holds_tensors(a)) PUSH(c->memory, all.inputs, a->name);
        PUSH(c->memory, o->formulas, all);
        return;
    }
    EACH_PAIR (key, value,
               as_mapping(c, backward, "`backward`, unless it is a function or the word `reference`,")) {
        formula f = {.inputs = check_inputs(c, o, o->formulas, key)};
        if (names_a_function(value))
            read_function(c, lib, p, value, &f);
        else if (!asks_for_reference(c, o, value))
            parse_formula(c, p, value, &f);
        PUSH(c->memory, o->formulas, f);
    }
}

static void read_jax_formulas(compiler *c, formula_parser *p, const node *backward) {
    op *o = p->op;
    p->builtins = "jax jnp " BUILTINS;
    EACH_PAIR (key, value, as_mapping(c, backward, "`jax_backward`")) {
        formula f = {.inputs = check_inputs(c, o, o->jax_formulas, key)};
        parse_formula(c, p, value, &f);
        PUSH(c->memory, o->jax_formulas, f);
    }
}

void check_backward(compiler *c, library *lib, op *o) {
    const node *backward = lookup(o->entry, "backward"), *for_jax = lookup(o->entry, "jax_backward");
    const node *either = is_null(backward) ? for_jax : backward;
    formula_parser p = {.lib = lib, .builtins = "torch " BUILTINS, .op = o};
    const strings outputs = name_outputs(c, &p);
    read_differentiability(c, o, outputs);
    EACH (const node *, item,
          as_list(c, lookup(o->entry, "surrogate_gradients"), "`surrogate_gradients`")->children) {
        const strings names = check_inputs(c, o, (formulas){0}, *item);
        EACH (const char *, name, names) PUSH(c->memory, o->surrogates, *name);
    }
    if (is_null(either)) return;
    if (p.gradients.count == 0)
        error(c, at(either), "`%s` returns and writes no tensor, so it has no gradient", o->label);
    EACH (param, r, o->results)
        if (r->is_view) error(c, at(either), "an operator that returns a view cannot have a `backward`");
    if (!is_null(backward)) read_formulas(c, lib, &p, backward);
    if (!is_null(for_jax)) read_jax_formulas(c, &p, for_jax);
    check_constants(c, &p, outputs);
}

void check_jvp(compiler *c, const library *lib, op *o) {
    const node *jvp = lookup(o->entry, "jvp");
    if (is_null(jvp)) return;
    formula_parser p = {.lib = lib, .builtins = "torch " BUILTINS, .op = o};
    const strings outputs = name_outputs(c, &p);
    p.gradients = (strings){0};
    EACH (param, a, o->arguments)
        if (holds_tensors(a)) PUSH(c->memory, p.gradients, format(c->memory, "tangent_%s", a->name));
    bool has_view = false;
    EACH (param, r, o->results) has_view |= r->is_view;
    if (outputs.count == 0 || has_view) {
        error(c, at(jvp), "`jvp` is for an operator that returns or writes a tensor, and returns no view");
    } else if (jvp->kind != MAPPING) {
        formula all = {.inputs = outputs};
        parse_formula(c, &p, jvp, &all);
        PUSH(c->memory, o->tangents, all);
    } else {
        EACH_PAIR (key, value, jvp) {
            formula f = {0};
            const tokens names = parse_names(c, key);
            EACH (token, name, names) {
                if (!contains(outputs, name->text))
                    error(c, name->where, "`%s` is not an output of `%s`%s", name->text, o->label,
                          suggest(c->memory, name->text, outputs));
                else if (has_formula(o->tangents, name->text) || contains(f.inputs, name->text))
                    error(c, name->where, "`%s` already has a formula", name->text);
                PUSH(c->memory, f.inputs, name->text);
            }
            parse_formula(c, &p, value, &f);
            PUSH(c->memory, o->tangents, f);
        }
    }
}
