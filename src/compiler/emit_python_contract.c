/* A contract as Python, for fake kernels. It only binds names and computes sizes, never branching on one:
 * the glue's own checks have already run on the example's sizes. An absent name is None. */
#include "emit.h"

static const char *value_of(arena *memory, const expr *e, absence absent) {
    const char *name = e->symbol->field;
    if (e->symbol->origin == FROM_PREPARE) return format(memory, "%s()", name);
    if (e->may_be_absent && absent == SKIPS) name = format(memory, "_fr.needs(%s)", name);
    bool defaults = e->may_be_absent && absent == IS_ZERO;
    if (e->kind == EXPR_SHAPE) return format(memory, "_fr.shape(%s)", name);
    if (e->kind == EXPR_DTYPE_OF) return format(memory, "_fr.dtype(%s)", name);
    return defaults ? format(memory, "_fr.given(%s, %s)", name,
                             e->type == INT || e->type == FLOAT || e->type == BOOL ? "0" : "()")
                    : name;
}

const char *python_tuple(arena *memory, strings items) {
    return format(memory, "(%s%s)", join(memory, items, ", "), items.count == 1 ? "," : "");
}

const char *python_expression(arena *memory, const expr *e, absence absent) {
    strings operands = {0};
    bool promotes = e->kind == EXPR_CALL && same(e->text, "promote"), lists = false;
    EACH (expr *, operand, e->operands) {
        PUSH(memory, operands,
             promotes ? (*operand)->symbol->field : python_expression(memory, *operand, absent));
        lists |= (*operand)->type == INTS;
    }
    const char *a = operands.count > 0 ? operands.items[0] : "",
               *b = operands.count > 1 ? operands.items[1] : "",
               *third = operands.count > 2 ? operands.items[2] : "";
    switch (e->kind) {
    case EXPR_INT: return format(memory, "%lld", (long long)e->integer);
    case EXPR_FLOAT: return print_real(memory, e->real);
    case EXPR_BOOL: return e->integer ? "True" : "False";
    case EXPR_STRING: return json_string(memory, e->text);
    case EXPR_DTYPE: return format(memory, "torch.%s", e->text);
    case EXPR_ELEMENT: return e->part;
    case EXPR_RANGE: return format(memory, "slice(%s, %s)", a, b);
    case EXPR_ELLIPSIS: return "...";
    case EXPR_IS_NONE: return format(memory, "(%s is None)", e->symbol->field);
    case EXPR_TUPLE: return python_tuple(memory, operands);
    case EXPR_INDEX: return format(memory, "_fr.item(%s, %s)", a, b);
    case EXPR_SLICE: return format(memory, "%s[%s:%s]", a, b, third);
    case EXPR_CALL:
        return format(memory, "_fr.%s(%s)",
                      same(e->text, "len")   ? "length"
                      : same(e->text, "sum") ? "total"
                      : same(e->text, "min") ? "least"
                      : same(e->text, "max") ? "most"
                                             : e->text,
                      join(memory, operands, ", "));
    case EXPR_ARITHMETIC:
        if (lists || is_letter(*e->text)) return format(memory, "_fr.each(\"%s\", %s, %s)", e->text, a, b);
        return format(memory, "(%s %s %s)", a, e->text, b);
    case EXPR_COMPARE:
        return lists ? format(memory, "_fr.every(\"%s\", %s, %s)", e->text, a, b)
                     : format(memory, "(%s %s %s)", a, e->text, b);
    case EXPR_IN: return format(memory, "_fr.among(%s, %s)", a, b);
    case EXPR_NOT: return format(memory, "_fr.negate(%s)", a);
    case EXPR_AND: return format(memory, "_fr.both(%s, lambda: %s)", a, b);
    case EXPR_OR: return format(memory, "_fr.either(%s, lambda: %s)", a, b);
    case EXPR_IF: return format(memory, "_fr.choose(%s, lambda: %s, lambda: %s)", b, a, third);
    default: return value_of(memory, e, absent);
    }
}

static const char *python_length(arena *memory, const expr *list) {
    return format(memory, "_fr.length(%s)", python_expression(memory, list, IS_ZERO));
}

static bool binds_in(const dim *d, step_kind kind) {
    return kind == STEP_DIVIDE ? d->action == DIM_FACTOR
                               : d->action == DIM_BIND || d->action == DIM_BIND_OR_MATCH;
}

static bool form_binds(const form *f, step_kind kind) {
    EACH (dim, d, f->dims)
        if (binds_in(d, kind)) return true;
    return kind == STEP_BIND && form_axis(f);
}

static void emit_form(writer *w, const form *f, step_kind kind, const char *tensor, const dialect *language) {
    arena *memory = w->memory;
    if (kind == STEP_BIND && form_axis(f)) line(w, "%s %%= %s", form_axis(f)->symbol->field, language->rank);
    for (int i = 0; i < f->dims.count; i++) {
        const dim *d = &f->dims.items[i];
        if (!binds_in(d, kind)) continue;
        const char *start = dim_start(memory, f, i, language);
        if (d->is_run)
            line(w, "%s = _fr.run(%s, %s, %s)", d->symbol->field, tensor, start,
                 run_length(memory, f, i, language));
        else if (d->action == DIM_FACTOR)
            line(w, "%s = %s // %s", d->symbol->field,
                 d->offset ? format(memory, "(%s.shape[%s] - %lld)", tensor, start, (long long)d->offset)
                           : format(memory, "%s.shape[%s]", tensor, start),
                 python_expression(memory, d->factor.expr, IS_ZERO));
        else
            line(w, "%s = %s.shape[%s]", d->symbol->field, tensor, start);
    }
}

static void emit_pattern(writer *w, const param *p, step_kind kind) {
    const pattern *given = p->pattern;
    bool binds = false, loops = is_optional(p) || is_list(p);
    EACH (form, f, given->forms) binds |= form_binds(f, kind);
    if (!binds) return;
    const char *tensor = loops ? "_fr_tensor" : p->symbol->field;
    dialect language = {format(w->memory, "%s.ndim", tensor), python_length, ""};
    if (loops) open_block(w, "for _fr_tensor in _fr.tensors(%s):", p->symbol->field);
    EACH (form, f, given->forms) {
        if (!form_binds(f, kind)) continue;
        if (given->forms.count > 1)
            open_block(w, "if %s == %s:", language.rank, form_rank(w->memory, f, &language));
        emit_form(w, f, kind, tensor, &language);
        if (given->forms.count > 1) close_block(w, NULL);
    }
    if (loops) close_block(w, NULL);
}

static void emit_choose(writer *w, const op *o, const symbol *variable) {
    strings tensors = {0};
    EACH (param, p, o->arguments)
        if (p->pattern && p->pattern->forms.items->dtype &&
            p->pattern->forms.items->dtype->symbol == variable)
            PUSH(w->memory, tensors, p->symbol->field);
    line(w, "%s = _fr.dtype(%s)", variable->field, join(w->memory, tensors, ", "));
}

static const char *new_result(arena *memory, const pattern *given) {
    strings sizes = {0};
    EACH (dim, d, given->forms.items->dims)
        PUSH(memory, sizes,
             format(memory, "%s%s", d->is_run ? "*" : "", python_expression(memory, d->size.expr, IS_ZERO)));
    const char *layout =
        given->like ? format(memory, ", channels_last=_fr.like(%s)", given->like->symbol->field)
        : given->strides.expr
            ? format(memory, ", strides=%s", python_expression(memory, given->strides.expr, IS_ZERO))
        : given->layout ? ", channels_last=True"
                        : "";
    return format(memory, "_fr.empty(_fr_device, %s, %s%s)",
                  python_expression(memory, given->forms.items->dtype, IS_ZERO), python_tuple(memory, sizes),
                  layout);
}

static void emit_result(writer *w, const op *o, const param *p) {
    arena *memory = w->memory;
    const pattern *given = p->pattern;
    const char *field = p->symbol->field, *result = new_result(memory, given);
    if (given->condition.expr) {
        line(w, "%s = %s if %s else None", field, result,
             python_expression(memory, given->condition.expr, IS_ZERO));
    } else if (given->count.expr) {
        line(w, "%s = [%s for _ in _fr.counting(%s)]", field, result,
             python_expression(memory, given->count.expr, IS_ZERO));
    } else if (given->each) {
        line(w, "%s = []", field);
        open_block(w, "for _fr_item in _fr.counting(_fr.length(%s)):", o->item_lists.items[0]->symbol->field);
        EACH (const param *, list, o->item_lists) {
            const char *item = format(memory, "%s[_fr_item]", (*list)->symbol->field);
            if (same((*list)->code, "[T"))
                emit_form(w, (*list)->pattern->forms.items, STEP_BIND, item,
                          &(dialect){format(memory, "%s.ndim", item), python_length, ""});
        }
        line(w, "%s.append(%s)", field, result);
        close_block(w, NULL);
    } else {
        line(w, "%s = %s", field, result);
    }
}

static void emit_assumption(writer *w, const expr *e) {
    if (e->kind != EXPR_AND) {
        line(w, "_fr.assume(lambda: %s)", python_expression(w->memory, e, SKIPS));
        return;
    }
    EACH (expr *, operand, e->operands) emit_assumption(w, *operand);
}

static void emit_steps(writer *w, const op *o, steps list, bool late) {
    EACH (step, s, list) {
        if (s->kind == STEP_CHOOSE) emit_choose(w, o, s->symbol);
        if (s->kind == STEP_BIND || s->kind == STEP_DIVIDE) emit_pattern(w, s->param, s->kind);
        if (s->kind == STEP_REQUIRE && late) emit_assumption(w, s->clause.expr);
        if (s->kind == STEP_RESULT) emit_result(w, o, s->param);
        if (s->kind == STEP_LET)
            line(w, s->symbol->has_flag ? "%s = _fr.maybe(lambda: %s)" : "%s = %s", s->symbol->field,
                 python_expression(w->memory, s->clause.expr, SKIPS));
    }
}

void emit_python_bindings(writer *w, const op *o, bool with_results) {
    EACH (symbol *, s, o->symbols)
        if ((*s)->origin == FROM_PATTERN && (*s)->has_flag) line(w, "%s: _fr.Value = None", (*s)->field);
    emit_steps(w, o, o->bind, false);
    if (!with_results) return;
    EACH (symbol *, s, o->symbols)
        if ((*s)->origin == FROM_PREPARE) line(w, "%s = _fr.lazy_size()", (*s)->field);
    emit_steps(w, o, o->describe, true);
}
