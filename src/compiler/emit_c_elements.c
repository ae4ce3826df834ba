/* The clauses on tensors' elements, as loops in C. */
#include "emit.h"

static const char *subscript_of(arena *memory, const expr *item) {
    if (item->kind == EXPR_ELLIPSIS) return "{FR_SUBSCRIPT_ELLIPSIS, 0, 0}";
    if (item->kind != EXPR_RANGE)
        return format(memory, "{FR_SUBSCRIPT_INDEX, %s, 0}", c_expression(memory, item, IS_ZERO));
    return format(memory, "{FR_SUBSCRIPT_SLICE, %s, %s}",
                  c_expression(memory, item->operands.items[0], IS_ZERO),
                  c_expression(memory, item->operands.items[1], IS_ZERO));
}

static void emit_part(writer *w, const expr *e) {
    strings items = {0};
    EACH (expr *, item, e->operands) PUSH(w->memory, items, subscript_of(w->memory, *item));
    line(w, "fr_tensor %s = a->%s;", e->part, e->symbol->field);
    line(w, "FR_TRY(FR_CONTRACT->part(ctx, %s, &%s, (fr_subscript[]){%s}, %d));",
         c_string(w->memory, e->source), e->part, join(w->memory, items, ", "), items.count);
}

static void emit_sum(writer *w, const expr *e) {
    if (e->operands.count)
        emit_part(w, e);
    else
        line(w, "const fr_tensor %s = a->%s;", e->part, e->symbol->field);
    line(w, "int64_t total_%s = 0;", e->part);
    line(w, "FR_TRY(fr_sum_elements(ctx, %s, &%s, &total_%s));", c_string(w->memory, e->source), e->part,
         e->part);
}

/* C for the tensor whose sizes all must have. One element that a subscript picks stands for any sizes. */
static const char *leader_of(arena *memory, expressions parts) {
    EACH (const expr *, e, parts)
        if ((*e)->operands.count == 0) return format(memory, "&a->%s", (*e)->symbol->field);
    const char *leader = format(memory, "&%s", parts.items[0]->part);
    for (int i = 1; i < parts.count; i++)
        leader = format(memory, "%s.rank ? &%s : %s", parts.items[i]->part, parts.items[i]->part, leader);
    return leader;
}

void emit_c_element_checks(writer *w, const op *o) {
    arena *memory = w->memory;
    EACH (step, s, o->elements) {
        const expressions all = elements_of(memory, s->clause.expr);
        expressions parts = {0};
        strings present = {0};
        EACH (const expr *, e, all)
            PUSH(memory, present, format(memory, "fr_present(&a->%s)", (*e)->symbol->field));
        open_block(w, "if (%s) {", join(memory, present, " && "));
        EACH (const expr *, e, all) {
            if ((*e)->is_summed)
                emit_sum(w, *e);
            else
                PUSH(memory, parts, *e);
        }
        if (!parts.count) {
            emit_c_require(w, o, s->clause);
            close_block(w, "}");
            continue;
        }
        EACH (const expr *, e, parts)
            if ((*e)->operands.count) emit_part(w, *e);
        line(w, "const fr_tensor *leader = %s;", leader_of(memory, parts));
        EACH (const expr *, each, parts) {
            const expr *e = *each;
            const char *tensors =
                e->operands.count ? format(memory, "&%s, %s.rank ? leader : &%s", e->part, e->part, e->part)
                                  : format(memory, "&a->%s, leader", e->part);
            line(w, "const %s *each_%s = FR_CONTRACT->%s(ctx, %s, %s);",
                 e->type == FLOAT ? "double" : "int64_t", e->part, e->type == FLOAT ? "reals" : "elements",
                 c_string(memory, e->source), tensors);
            line(w, "if (!each_%s) return FR_ERROR;", e->part);
        }
        open_block(w, "for (int64_t element = 0, count = fr_numel(leader); element < count; element++)");
        emit_c_require(w, o, s->clause);
        close_block(w, NULL);
        close_block(w, "}");
    }
}
