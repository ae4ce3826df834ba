/* What a backward entry takes from the contract of its forward: each pattern whose tensor it has, or has the
 * gradient of, and each `let` and clause whose names it has. */
#include "model.h"

void find_lender(compiler *c, const library *lib, op *o, const node *name) {
    const char *label = as_text(c, name, "`borrows`");
    strings labels = {0};
    for (int i = lib->ops.count - 1; label && !o->lender && i >= 0; i--) {
        PUSH(c->memory, labels, label_of(c->memory, lib->ops.items[i]));
        if (same(label, labels.items[labels.count - 1])) o->lender = lib->ops.items[i];
    }
    if (label && !o->lender)
        error(c, at(name), "no earlier entry declares `%s`%s", label, suggest(c->memory, label, labels));
    int depth = 0;
    for (const op *lender = o->lender; lender; lender = lender->lender) depth++;
    if (depth > MAX_NESTING) {
        error(c, at(name), "entries borrow from each other more deeply than the limit of %d", MAX_NESTING);
        o->lender = NULL;
    }
}

static bool is_only_output(const op *o, const param *p) {
    int outputs = 0;
    EACH (param, a, o->arguments) outputs += a->written;
    EACH (param, r, o->results) outputs += holds_tensors(r) && r->argument < 0;
    return outputs == 1 && (p->written || is_result(o, p));
}

static bool takes_pattern_of(compiler *c, const op *o, const param *own, const param *lent) {
    if (!holds_tensors(own) || own->argument >= 0) return false;
    if (same(own->name, "grad") && is_only_output(o->lender, lent)) return true;
    /* A result with no name of its own is not the forward's `out`. */
    return (*own->declared->name && same(own->name, lent->name)) ||
           same(own->name, format(c->memory, "grad_%s", lent->name));
}

tensor_patterns borrowed_patterns(compiler *c, op *o, tensor_patterns own) {
    tensor_patterns taken = {0};
    if (!o->lender) return taken;
    EACH (tensor_pattern, lent, o->lender->patterns) {
        const params lists[] = {o->arguments, o->results};
        for (int i = 0; lent->of && i < COUNT(lists); i++)
            EACH (param, p, lists[i]) {
                bool is_free = takes_pattern_of(c, o, p, lent->of);
                EACH (tensor_pattern, other, own) is_free &= other->of != p;
                EACH (tensor_pattern, other, taken) is_free &= other->of != p;
                if (is_free)
                    PUSH(c->memory, taken,
                         (tensor_pattern){{NAME, p->name, p->declared->where, 0}, lent->text, p, lent->of});
            }
    }
    return taken;
}

static clause about(compiler *c, const param *p, expr_kind outer, const char *word, expr_kind inner,
                    const char *text) {
    const span where = p->declared->where;
    expr *name = new_expr(c->memory, inner, where, p->name, NULL, NULL);
    return (clause){new_expr(c->memory, outer, where, word, name, NULL), format(c->memory, text, p->name),
                    NULL};
}

void adapt_pattern(compiler *c, const op *o, const param *p, const param *lent) {
    pattern *given = p->pattern;
    if (!is_result(o, p)) {
        *given = (pattern){.text = given->text,
                           .forms = given->forms,
                           .target = given->target,
                           .layout_at = given->layout_at,
                           .layout = given->layout,
                           .nocopy = given->nocopy,
                           .is_handle = given->is_handle,
                           .each = given->each};
        return;
    }
    given->nocopy = false;
    if (given->layout != FR_CHANNELS_LAST) given->layout = FR_CONTIGUOUS;
    const symbol *named = find_symbol(o, lent->name);
    const param *input =
        named && named->origin == FROM_ARGUMENT ? &o->arguments.items[named->argument] : NULL;
    if (input && is_optional(input) && same(p->code, "?T"))
        given->condition = about(c, input, EXPR_NOT, "not", EXPR_IS_NONE, "%s is not None");
    if (input && is_list(input) && is_list(p) && !given->each)
        given->count = about(c, input, EXPR_CALL, "len", EXPR_NAME, "len(%s)");
}

static bool mentions(const expr *e, const char *name) {
    if (!e) return false;
    EACH (expr *, operand, e->operands)
        if (mentions(*operand, name)) return true;
    return e->kind == EXPR_NAME && same(e->text, name);
}

static bool is_in_a_pattern(const op *o, const char *name) {
    EACH (param, p, o->arguments) {
        if (!p->pattern) continue;
        EACH (form, f, p->pattern->forms) {
            if (mentions(f->dtype, name)) return true;
            EACH (dim, d, f->dims)
                if (mentions(d->size.expr, name)) return true;
        }
    }
    return false;
}

bool has_names_of(const op *o, const expr *e) {
    if (!e) return false;
    EACH (expr *, operand, e->operands)
        if (!has_names_of(o, *operand)) return false;
    symbol *lent = e->symbol;
    if (!lent || find_symbol(o, lent->name)) return true;
    if (lent->origin != FROM_LET) return is_in_a_pattern(o, lent->name);
    /* Remembered, since lets that each use the last twice would take exponential time. */
    if (lent->asked_by != o) {
        lent->asked_by = o;
        lent->is_lendable = false;
        lent->is_lendable = has_names_of(o, lent->value.expr);
    }
    return lent->is_lendable;
}
