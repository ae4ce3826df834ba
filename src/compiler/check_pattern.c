/* Decides what each dimension of a pattern does: bind a name, or be held against a value. */
#include "model.h"
#include "writer.h"

static bool is_new_name(const op *o, const expr *e) {
    return e && e->kind == EXPR_NAME && !find_symbol(o, e->text) && !find_dtype(e->text);
}

static symbol *bind_name(compiler *c, op *o, const expr *name, value_type type) {
    symbol *s = add_symbol(c, o, name->text, name->where, FROM_PATTERN, type);
    s->per_item = o->in_items;
    if (s->per_item)
        s->field = format(c->memory, "each_%s", s->name); /* so that no kernel takes it for all */
    return s;
}

/* `earlier` counts the symbols from before this pattern, whose alternatives each bind the same names. */
static bool binds_again(const op *o, const form *f, const dim *d, const expr *name, int earlier) {
    if (!name || name->kind != EXPR_NAME) return false;
    for (const dim *before = f->dims.items; before < d; before++)
        if (before->symbol && same(before->symbol->name, name->text)) return false;
    for (int i = earlier; i < o->symbols.count; i++)
        if (same(o->symbols.items[i]->name, name->text)) return true;
    return false;
}

static void choose_action(compiler *c, op *o, form *f, dim *d, int earlier) {
    expr *size = d->size.expr;
    value_type type = d->is_run ? INTS : INT;
    if (!size) return;
    d->action = DIM_MATCH;
    if (d->or_one) return;
    symbol *named = size->kind == EXPR_NAME ? find_symbol(o, size->text) : NULL;
    if (is_new_name(o, size)) {
        d->action = DIM_BIND;
        d->symbol = bind_name(c, o, size, type);
    } else if (named && named->origin == FROM_PATTERN && named->type == type) {
        if (binds_again(o, f, d, size, earlier))
            d->action = DIM_BIND;
        else if (named->maybe)
            d->action = DIM_BIND_OR_MATCH;
        if (d->action != DIM_MATCH) d->symbol = named;
    }
}

/* Of `rest + 1`, `1 + rest` or `rest - 1`, leaves the rest. */
static int64_t take_offset(expr **size) {
    const expr *whole = *size;
    for (int side = 1;
         whole->kind == EXPR_ARITHMETIC && is_among(whole->text, "+ -") && side >= same(whole->text, "-");
         side--) {
        const expr *number = whole->operands.items[side];
        if (number->kind != EXPR_INT || number->integer > INT32_MAX || number->integer < -INT32_MAX) continue;
        *size = whole->operands.items[!side];
        return same(whole->text, "+") ? number->integer : -number->integer;
    }
    return 0;
}

static void choose_factor(compiler *c, op *o, form *f, dim *d, int earlier) {
    expr *size = d->size.expr;
    if (d->action != DIM_MATCH || d->is_run || d->or_one) return;
    const int64_t offset = take_offset(&size);
    if (offset && size->kind == EXPR_NAME) {
        expr *one = new_expr(c->memory, EXPR_INT, d->where, "1", NULL, NULL);
        one->integer = 1, size = new_expr(c->memory, EXPR_ARITHMETIC, d->where, "*", size, one);
    }
    if (size->kind != EXPR_ARITHMETIC || !same(size->text, "*")) return;
    for (int side = 0; side < 2 && d->action == DIM_MATCH; side++) {
        expr *name = size->operands.items[side];
        bool again = binds_again(o, f, f->dims.items + f->dims.count, name, earlier) &&
                     find_symbol(o, name->text)->type == INT;
        if (!again && !is_new_name(o, name)) continue;
        d->action = DIM_FACTOR, d->offset = offset;
        d->factor = (clause){size->operands.items[1 - side], d->size.text, NULL};
        scope s = {.c = c, .op = o};
        if (check_as(&s, d->factor.expr, INT) && s.is_maybe)
            error(c, d->where, "cannot bind `%s` by dividing by a size that may be absent", name->text);
        d->symbol = find_symbol(o, name->text) ? find_symbol(o, name->text) : bind_name(c, o, name, INT);
        if (offset) check_as(&s, d->size.expr, INT);
    }
}

static bool check_axis_form(compiler *c, op *o, const form *f, const dim *d) {
    const symbol *axis = d->axis->symbol = find_symbol(o, d->axis->text);
    if (f->dims.count != 3 || d != f->dims.items + 1 || !d[-1].is_run || !d[1].is_run)
        return error(c, d->where, "`@` is for the form T[*Outer, N @ dim, *Inner]");
    if (!axis || axis->origin != FROM_ARGUMENT || axis->type != INT || axis->maybe)
        return error(c, d->axis->where, "`%s` is not an integer argument%s", d->axis->text,
                     suggest_symbol(c, o, d->axis->text, ""));
    return true;
}

/* Runs of known length come first, since the rank depends on them. */
static void check_runs(compiler *c, op *o, form *f, int earlier) {
    bool has_axis = false;
    EACH (dim, d, f->dims) {
        if (d->axis) check_axis_form(c, o, f, d);
        has_axis |= d->axis != NULL;
    }
    EACH (dim, d, f->dims) {
        if (!d->is_run) continue;
        bool repeats = false;
        for (const dim *before = f->dims.items; before < d; before++)
            repeats |=
                before->is_run && d->size.expr && same(before->size.text, d->size.text) && before->symbol;
        choose_action(c, o, f, d, earlier);
        scope s = {.c = c, .op = o};
        if (d->action == DIM_MATCH) check_as(&s, d->size.expr, INTS);
        if (has_axis || (d->action == DIM_MATCH && !s.is_maybe && !repeats)) continue;
        if (f->free_run >= 0)
            error(
                c, d->where,
                "the rank can decide the length of only one list; for two, write T[*Outer, N @ dim, *Inner]");
        f->free_run = (int)(d - f->dims.items);
    }
}

/* Equal for expressions of the same structure. */
static const char *outline(arena *memory, const expr *e) {
    strings operands = {0};
    EACH (expr *, operand, e->operands) PUSH(memory, operands, outline(memory, *operand));
    return format(memory, "%s(%s)", e->text, join(memory, operands, ","));
}

static void add_factors(arena *memory, strings *list, const expr *e) {
    if (e->kind == EXPR_ARITHMETIC && same(e->text, "*")) {
        EACH (expr *, operand, e->operands) add_factors(memory, list, *operand);
    } else if (e->kind != EXPR_INT || e->integer != 1) {
        PUSH(memory, *list, outline(memory, e));
    }
}

/* The factors of these sizes, in order, or NULL if one is not known. */
static const char *factors_of(arena *memory, dims sizes) {
    strings factors = {0};
    EACH (dim, d, sizes) {
        if (!d->size.expr || d->axis) return NULL;
        add_factors(memory, &factors, d->size.expr);
    }
    return join(memory, factors, " ");
}

static bool gives_a_size(const form *alternative, int index) {
    EACH (dim, d, alternative->seen_as)
        if (d->source == index) return true;
    return false;
}

/* An alternative is seen in the first form. A `B|1` there takes its size from the alternative, or is 1. The
 * other sizes of the two must have the same factors. */
static void check_alternative(compiler *c, const form *first, form *f) {
    dims fixed = {0}, own = {0};
    int from = 0;
    EACH (dim, d, first->dims) {
        dim size = *d;
        for (int i = from; d->or_one && size.source < 0 && i < f->dims.count; i++)
            if (same(f->dims.items[i].size.text, d->size.text) && !f->dims.items[i].axis) size.source = i;
        if (size.source >= 0) from = size.source + 1;
        PUSH(c->memory, f->seen_as, size);
        if (!d->or_one) PUSH(c->memory, fixed, *d);
    }
    bool valid = true;
    for (int i = 0; i < f->dims.count; i++) {
        if (gives_a_size(f, i)) continue;
        valid &= !f->dims.items[i].or_one;
        PUSH(c->memory, own, f->dims.items[i]);
    }
    const char *wanted = factors_of(c->memory, fixed), *given = factors_of(c->memory, own);
    if (!valid || !wanted || !given || !same(wanted, given))
        error(c, f->where,
              "an alternative may differ from the first form only by merged dimensions or 1s, and neither "
              "may use `_` or `@`");
    if (!first->dtype != !f->dtype || (f->dtype && !same(first->dtype->text, f->dtype->text)))
        error(c, f->where, "alternatives must have the same dtype");
}

static void check_alternatives(compiler *c, pattern *p) {
    for (int i = 0; p->forms.count > 1 && i < p->forms.count; i++) {
        form *f = &p->forms.items[i];
        if (f->free_run >= 0)
            error(c, f->where,
                  "the rank chooses among alternatives, so an earlier pattern must bind each list in them");
        for (int j = 0; j < i; j++)
            if (p->forms.items[j].dims.count == f->dims.count)
                error(c, f->where, "alternatives must differ in rank");
        if (i > 0) check_alternative(c, p->forms.items, f);
    }
}

static void check_layout(compiler *c, const param *p) {
    const pattern *given = p->pattern;
    bool broadcasts = given->target != NULL, reshapes = given->forms.count > 1;
    EACH (form, f, given->forms)
        EACH (dim, d, f->dims) broadcasts |= d->or_one;
    if (given->like || given->strides.expr)
        error(c, given->layout_at, "`like` and `strides` are for results");
    if (given->zeroed || given->condition.expr || given->count.expr)
        error(c, given->layout_at, "`zeroed`, `if` and `times` are for results");
    if (broadcasts && p->written)
        error(c, given->forms.items->where, "`%s` is written, so it cannot be converted or broadcast",
              p->name);
    if (given->target && given->nocopy)
        error(c, given->layout_at, "`as` may have to copy, so it cannot be `nocopy`");
    if (reshapes && given->layout == FR_CHANNELS_LAST)
        error(c, given->layout_at, "`channels_last` cannot follow alternatives");
    if ((broadcasts || reshapes) && p->viewed)
        error(c, given->forms.items->where, "`%s` is returned as a view, so it has one plain form", p->name);
}

/* The lists with `each` go item by item, so they are as long as the first. */
static bool check_item_list(compiler *c, op *o, const param *p) {
    const span where = p->pattern->forms.items->where;
    if (!is_list(p) || p->pattern->forms.count > 1 || p->pattern->target)
        return error(c, where, "`each` is for a list of tensors, with no `|` between forms and no `as`");
    if (o->item_lists.count == 0 && !same(p->code, "[T"))
        return error(c, where, "the first list with `each` must be a `Tensor[]`, with nothing optional");
    PUSH(c->memory, o->item_lists, p);
    if (o->item_lists.count == 1) return true;
    const char *names[] = {p->name, o->item_lists.items[0]->name};
    expr *lengths[2];
    for (int i = 0; i < 2; i++)
        lengths[i] = new_expr(c->memory, EXPR_CALL, where, "len",
                              new_expr(c->memory, EXPR_NAME, where, names[i], NULL, NULL), NULL);
    const clause test = {new_expr(c->memory, EXPR_COMPARE, where, "==", lengths[0], lengths[1]),
                         format(c->memory, "len(%s) == len(%s)", names[0], names[1]), NULL};
    PUSH(c->memory, o->bind, (step){.kind = STEP_REQUIRE, .clause = test});
    return check_as(&(scope){.c = c, .op = o}, test.expr, BOOL);
}

void check_argument_pattern(compiler *c, op *o, param *p) {
    pattern *given = p->pattern;
    bool always = !is_optional(p) && !is_list(p);
    check_layout(c, p);
    if (given->is_handle && (!p->written || is_list(p)))
        error(c, given->layout_at,
              "a handle is one written tensor, so that its calls keep their order: `Tensor(a!) %s`", p->name);
    if (given->is_handle && lookup(o->entry, "reference"))
        error(c, given->layout_at,
              "an entry with a handle can have no `reference`, which would not see its state");
    o->in_items = given->each && check_item_list(c, o, p);
    int earlier = o->symbols.count;
    EACH (form, f, given->forms) {
        if (f->dtype) check_as(&(scope){.c = c, .op = o}, f->dtype, DTYPE);
        check_runs(c, o, f, earlier);
        EACH (dim, d, f->dims)
            if (!d->is_run) choose_action(c, o, f, d, earlier);
    }
    PUSH(c->memory, o->bind, (step){.kind = STEP_BIND, .param = p});
    EACH (form, f, given->forms)
        EACH (dim, d, f->dims) choose_factor(c, o, f, d, earlier);
    /* A name stays optional until a tensor that is always there has bound it. */
    EACH (form, f, given->forms)
        EACH (dim, d, f->dims) {
            if (!d->symbol) continue;
            if (!d->symbol->per_item) {
                d->symbol->maybe = !always;
                d->symbol->has_flag |= !always;
                if (is_list(p) && d->action == DIM_BIND) d->action = DIM_BIND_OR_MATCH;
            } else if (!same(p->code, "[T")) {
                error(c, d->where, "a list that may lack items cannot be the first to bind `%s`",
                      d->symbol->name);
            }
            if (is_list(p) && (d->action == DIM_FACTOR || d->axis))
                error(c, d->where, "a pattern for a list of tensors can only bind plain names");
        }
    PUSH(c->memory, o->bind, (step){.kind = STEP_DIVIDE, .param = p});
    EACH (form, f, given->forms)
        EACH (dim, d, f->dims) {
            if (d->action != DIM_MATCH || d->is_run) continue;
            scope s = {.c = c, .op = o};
            if (check_as(&s, d->size.expr, INT) && s.is_maybe && (d->or_one || given->forms.count > 1) &&
                always)
                error(c, d->where, "a size that may be absent cannot be used with `|`");
        }
    check_alternatives(c, given);
    PUSH(c->memory, o->bind, (step){.kind = STEP_MATCH, .param = p});
    o->in_items = false;
}

void check_computed_form(compiler *c, op *o, form *f, bool of_result) {
    scope s = {.c = c, .op = o};
    if (f->dtype)
        check_as(&s, f->dtype, DTYPE);
    else if (of_result)
        error(c, f->where, "a result needs a dtype, not `any`");
    EACH (dim, d, f->dims) {
        if (!d->size.expr || d->or_one || d->axis)
            error(c, d->where, "this size must be known, so `_`, `|` and `@` cannot stand here");
        else
            check_as(&s, d->size.expr, d->is_run ? INTS : INT);
    }
    if (s.is_late && !of_result)
        error(c, f->where, "an argument cannot depend on a size that `prepare` sets");
}
