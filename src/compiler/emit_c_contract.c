/* A contract's steps as C statements over `a`, the kernel's struct, and `m`, the tensor being matched. */
#include "emit.h"

static const char *c_length(arena *memory, const expr *list) {
    return format(memory, "%s.size", c_expression(memory, list, IS_ZERO));
}

static const dialect C = {"m.tensor->rank", c_length, "a->"};

static void comment(writer *w, const char *name, const char *text) {
    line(w, "/* %s%s%s */", name, *name ? ": " : "", comment_text(w->memory, text));
}

/* Opens a block that runs for each tensor that the argument holds. */
static void open_tensors(writer *w, const param *p) {
    const char *field = p->symbol->field, *text = c_string(w->memory, p->pattern->text);
    if (is_list(p)) {
        open_block(w, "for (int64_t i = 0; i < a->%s.size; i++) {", field);
        line(w, "fr_match m = {ctx, \"%s\", i, %s, &a->%s.data[i]};", p->name, text, field);
        line(w, "if (!fr_present(m.tensor)) continue;");
    } else {
        open_block(w, "%s{", is_optional(p) ? format(w->memory, "if (fr_present(&a->%s)) ", field) : "");
        line(w, "fr_match m = {ctx, \"%s\", -1, %s, &a->%s};", p->name, text, field);
    }
}

/* Binds again, for item `i`, the names of the lists before `last`, or of all. */
static void emit_item_names(writer *w, const op *o, const param *last, bool includes_last) {
    arena *memory = w->memory;
    EACH (const param *, list, o->item_lists) {
        if (last && *list == last && !includes_last) return;
        const char *item = format(memory, "a->%s.data[i]", (*list)->symbol->field);
        const dialect language = {format(memory, "%s.rank", item), c_length, "a->"};
        const form *f = (*list)->pattern->forms.items;
        for (int i = 0; i < f->dims.count; i++) {
            const dim *d = &f->dims.items[i];
            if (d->action != DIM_BIND) continue;
            const char *start = dim_start(memory, f, i, &language);
            if (d->is_run)
                line(w, "a->%s = fr_slice(&%s, %s, %s);", d->symbol->field, item, start,
                     run_length(memory, f, i, &language));
            else
                line(w, "a->%s = %s.sizes[%s];", d->symbol->field, item, start);
        }
        if (*list == last) return;
    }
}

static bool is_plain(const expr *e) {
    return e->kind == EXPR_INT || (e->kind == EXPR_NAME && !e->may_be_absent);
}

/* A list that is written out lasts only for its block in C, so one that is kept is copied. */
static const char *lasting(arena *memory, const expr *e, absence absent) {
    const char *code = c_expression(memory, e, absent);
    return e->type == INTS && e->kind != EXPR_NAME ? format(memory, "FR_CONCAT(1, %s)", code) : code;
}

/* Gives C for the value, after declaring `name`, and for SKIPS `known`, if evaluating it can fail or be
 * skipped. */
static const char *evaluate(writer *w, const op *o, clause given, absence absent, const char *name) {
    const char *code = lasting(w->memory, given.expr, absent), *type = given.expr->type == INTS   ? "[i"
                                                                       : given.expr->type == BOOL ? "b"
                                                                                                  : "i";
    if (is_plain(given.expr)) return code;
    line(w, "%s%s;", c_type(type), name);
    if (absent == SKIPS) {
        line(w, "bool known;");
        line(w, "FR_LET_MAYBE(%s, known, \"%s\", %s, %s);", name, type, code, c_quoted(w->memory, o, given));
    } else {
        line(w, "FR_LET(%s, \"%s\", %s, %s);", name, type, code, c_quoted(w->memory, o, given));
    }
    return name;
}

static const char *match_call(arena *memory, const form *f, int index, const char *value) {
    const dim *d = &f->dims.items[index];
    const char *start = dim_start(memory, f, index, &C), *name = c_string(memory, d->size.text);
    if (d->is_run)
        return format(memory, "FR_TRY(FR_CONTRACT->match_run(&m, %s, %s, %s, %s));", start,
                      run_length(memory, f, index, &C), value, name);
    return format(memory, "FR_TRY(fr_match_size(&m, %s, %s, %s, %s));", start, value,
                  d->or_one ? "true" : "false", name);
}

static void emit_bind_form(writer *w, const op *o, const param *p, const form *f) {
    (void)o;
    arena *memory = w->memory;
    const expr *axis = form_axis(f);
    if (axis)
        line(w, "FR_TRY(fr_match_axis(&m, &a->%s, \"%s\"));", axis->symbol->field, axis->text);
    else if (p->pattern->forms.count == 1)
        line(w, "FR_TRY(fr_match_%srank(&m, %s));", f->free_run >= 0 ? "least_" : "",
             form_rank(memory, f, &C));
    for (int i = 0; i < f->dims.count; i++) {
        const dim *d = &f->dims.items[i];
        if (d->action != DIM_BIND && d->action != DIM_BIND_OR_MATCH) continue;
        const char *field = d->symbol->field, *start = dim_start(memory, f, i, &C);
        const char *value =
            d->is_run ? format(memory, "fr_slice(m.tensor, %s, %s)", start, run_length(memory, f, i, &C))
                      : format(memory, "m.tensor->sizes[%s]", start);
        if (d->action == DIM_BIND_OR_MATCH)
            line(w, "if (a->has_%s) %s", field, match_call(memory, f, i, format(memory, "a->%s", field)));
        line(w, "a->%s = %s;", field, value);
        if (d->symbol->has_flag) line(w, "a->has_%s = true;", field);
    }
}

static void emit_divide_form(writer *w, const op *o, const param *p, const form *f) {
    (void)p;
    for (int i = 0; i < f->dims.count; i++) {
        const dim *d = &f->dims.items[i];
        if (d->action != DIM_FACTOR) continue;
        const char *factor = evaluate(w, o, d->factor, IS_ZERO, format(w->memory, "factor%d", i));
        const char *offset = d->offset ? format(w->memory, "%lld, ", (long long)d->offset) : "";
        line(w, "FR_TRY(fr_match_%s(&m, %s, %s, %s&a->%s, %s));", d->offset ? "offset" : "factor",
             dim_start(w->memory, f, i, &C), factor, offset, d->symbol->field,
             c_string(w->memory, d->size.text));
        if (d->symbol->has_flag) line(w, "a->has_%s = true;", d->symbol->field);
    }
}

/* C for a list of sizes that lasts for the call. With `given`, a `B|1` has the size that the tensor has. */
static const char *sizes_of(writer *w, const op *o, dims list, const form *given, const char *prefix) {
    arena *memory = w->memory;
    strings parts = {0}, singles = {0};
    for (int i = 0; i <= list.count; i++) {
        const dim *d = i < list.count ? &list.items[i] : NULL;
        if (singles.count && (!d || d->is_run)) {
            PUSH(memory, parts, format(memory, "FR_INTS(%s)", join(memory, singles, ", ")));
            singles = (strings){0};
        }
        if (!d) break;
        const char *value;
        if (d->or_one && given)
            value = d->source < 0
                        ? "1"
                        : format(memory, "m.tensor->sizes[%s]", dim_start(memory, given, d->source, &C));
        else if (d->action == DIM_BIND || d->action == DIM_BIND_OR_MATCH)
            value = format(memory, "a->%s", d->symbol->field);
        else if (d->action == DIM_FACTOR && !d->offset)
            value = format(memory, "fr_mul(ctx, a->%s, %s)", d->symbol->field,
                           c_expression(memory, d->factor.expr, IS_ZERO));
        else
            value = evaluate(w, o, d->size, IS_ZERO, format(memory, "%s%d", prefix, i));
        strings *destination = d->is_run ? &parts : &singles;
        PUSH(memory, *destination, value);
    }
    return format(memory, "FR_CONCAT(%d, %s)", parts.count,
                  parts.count ? join(memory, parts, ", ") : "FR_NO_INTS");
}

static bool broadcasts(const form *f) {
    EACH (dim, d, f->dims)
        if (d->or_one) return true;
    return false;
}

/* The first form's sizes. A dimension that the tensor itself decides, such as `_`, keeps its size. */
static const char *expanded_sizes(writer *w, const op *o, const form *first, const form *f) {
    if (f != first) return sizes_of(w, o, first->dims, NULL, "whole");
    line(w, "fr_ints whole = FR_CONCAT(1, fr_shape(m.tensor));");
    line(w, "if (ctx->fault) return FR_ERROR;");
    for (int i = 0; i < f->dims.count; i++) {
        if (!f->dims.items[i].or_one) continue;
        const char *size = evaluate(w, o, f->dims.items[i].size, IS_ZERO, format(w->memory, "whole%d", i));
        line(w, "((int64_t *)whole.data)[%s] = %s;", dim_start(w->memory, f, i, &C), size);
    }
    return "whole";
}

static void emit_match_form(writer *w, const op *o, const param *p, const form *f) {
    for (int i = 0; i < f->dims.count; i++) {
        const dim *d = &f->dims.items[i];
        if (d->action != DIM_MATCH) continue;
        bool plain = is_plain(d->size.expr);
        if (!plain) open_block(w, "{");
        const char *value = evaluate(w, o, d->size, SKIPS, "size");
        line(w, "%s%s", plain ? "" : "if (known) ", match_call(w->memory, f, i, value));
        if (!plain) close_block(w, "}");
    }
    const form *first = p->pattern->forms.items;
    if (f == first && !broadcasts(first)) return;
    open_block(w, "if (!ctx->tracing) {");
    const char *reshaped = f == first ? "FR_NO_INTS" : sizes_of(w, o, f->seen_as, f, "size");
    const char *expanded = broadcasts(first) ? expanded_sizes(w, o, first, f) : "FR_NO_INTS";
    line(w, "FR_TRY(FR_CONTRACT->view(ctx, m.tensor, &(fr_view){%s, %s, FR_NO_DTYPE, false}));", reshaped,
         expanded);
    close_block(w, "}");
}

typedef void (*form_emitter)(writer *w, const op *o, const param *p, const form *f);

static void emit_forms(writer *w, const op *o, const param *p, form_emitter emit, bool reports_rank) {
    const pattern *given = p->pattern;
    if (given->forms.count == 1) {
        emit(w, o, p, given->forms.items);
        return;
    }
    strings ranks = {0}, formats = {0};
    EACH (form, f, given->forms) {
        const char *rank = form_rank(w->memory, f, &C);
        open_block(w, "%sif (m.tensor->rank == %s) {", ranks.count ? "} else " : "", rank);
        emit(w, o, p, f);
        close_block(w, NULL);
        PUSH(w->memory, ranks, format(w->memory, "(int)(%s)", rank));
        PUSH(w->memory, formats, "%d");
    }
    if (reports_rank) {
        open_block(w, "} else {");
        line(w, "return fr_mismatch(&m, \"rank %s\", %s);", join(w->memory, formats, " or "),
             join(w->memory, ranks, ", "));
        close_block(w, NULL);
    }
    line(w, "}");
}

static bool has_action(const pattern *given, dim_action action) {
    EACH (form, f, given->forms)
        EACH (dim, d, f->dims)
            if (d->action == action) return true;
    return false;
}

static void emit_dtype_match(writer *w, const expr *dtype) {
    if (!dtype) return;
    const char *guard =
        dtype->may_be_absent ? format(w->memory, "if (a->has_%s) ", dtype->symbol->field) : "";
    line(w, "%sFR_TRY(fr_match_dtype(&m, %s));", guard, c_expression(w->memory, dtype, IS_ZERO));
}

/* Consecutive steps of one tensor share a block. Returns the last step taken. */
static const step *emit_pattern(writer *w, const op *o, const step *s, const step *end) {
    const param *p = s->param;
    const pattern *given = p->pattern;
    comment(w, p->name, given->text);
    open_tensors(w, p);
    line(w, "(void)m;");
    if (given->each) emit_item_names(w, o, p, s->kind != STEP_BIND);
    for (; s < end && s->param == p && s->kind != STEP_CONVERT; s++) {
        if (s->kind == STEP_BIND) emit_dtype_match(w, given->forms.items->dtype);
        if (s->kind == STEP_BIND) emit_forms(w, o, p, emit_bind_form, true);
        if (s->kind == STEP_DIVIDE && has_action(given, DIM_FACTOR))
            emit_forms(w, o, p, emit_divide_form, false);
        if (s->kind == STEP_MATCH) emit_forms(w, o, p, emit_match_form, false);
    }
    close_block(w, "}");
    return s - 1;
}

static void emit_choose(writer *w, const op *o, const symbol *variable) {
    strings choices = {0}, names = {0};
    EACH (expr *, choice, variable->choices) {
        PUSH(w->memory, choices, c_expression(w->memory, *choice, IS_ZERO));
        PUSH(w->memory, names, (*choice)->text);
    }
    comment(w, variable->name, names.count ? join(w->memory, names, ", ") : "any");
    EACH (param, p, o->arguments) {
        const expr *dtype = p->pattern ? p->pattern->forms.items->dtype : NULL;
        if (!dtype || dtype->symbol != variable) continue;
        open_tensors(w, p);
        if (choices.count)
            line(w,
                 "if (!a->%s) FR_TRY(FR_CONTRACT->match_choice(&m, \"%s\", (fr_dtype[]){%s, FR_DTYPE_END}));",
                 variable->field, variable->name, join(w->memory, choices, ", "));
        line(w, "if (!a->%s) a->%s = m.tensor->dtype;", variable->field, variable->field);
        close_block(w, "}");
        if (!is_optional(p) && !is_list(p)) break;
    }
    if (variable->has_flag) line(w, "a->has_%s = a->%s != FR_NO_DTYPE;", variable->field, variable->field);
}

static void emit_convert(writer *w, const op *o, const param *p) {
    const form *target = p->pattern->target;
    comment(w, p->name, p->pattern->text);
    open_tensors(w, p);
    const char *sizes = sizes_of(w, o, target->dims, NULL, "size");
    line(w, "fr_view view = {FR_NO_INTS, %s, %s, true};", sizes,
         target->dtype ? c_expression(w->memory, target->dtype, IS_ZERO) : "FR_NO_DTYPE");
    line(w, "FR_TRY(FR_CONTRACT->match_broadcast(&m, view.expanded));");
    line(w, "FR_TRY(FR_CONTRACT->view(ctx, m.tensor, &view));");
    close_block(w, "}");
}

static void emit_result(writer *w, const op *o, const param *p) {
    arena *memory = w->memory;
    const pattern *given = p->pattern;
    comment(w, p->name, given->text);
    open_block(w, "{");
    if (given->condition.expr)
        open_block(w, "if (%s) {", evaluate(w, o, given->condition, IS_ZERO, "is_given"));
    if (is_list(p)) {
        const char *count = given->each ? format(memory, "a->%s.size", o->item_lists.items[0]->symbol->field)
                                        : evaluate(w, o, given->count, IS_ZERO, "count");
        line(w, "fr_tensor *items = FR_CONTRACT->new_list(ctx, \"%s\", %s, &a->%s);", p->name, count,
             p->symbol->field);
        line(w, "if (!items) return FR_ERROR;");
        open_block(w, "for (int64_t i = 0; i < a->%s.size; i++) {", p->symbol->field);
        if (given->each) emit_item_names(w, o, NULL, true);
    }
    const char *sizes = sizes_of(w, o, given->forms.items->dims, NULL, "size");
    const char *strides =
        given->strides.expr ? evaluate(w, o, given->strides, IS_ZERO, "strides") : "FR_NO_INTS";
    const char *layout = given->like           ? format(memory, "FR_CONTRACT->layout_like(&in[%d].tensor)",
                                                        given->like->symbol->argument)
                         : given->strides.expr ? "FR_STRIDED"
                         : given->layout       ? "FR_CHANNELS_LAST"
                                               : "FR_CONTIGUOUS";
    line(w, "FR_TRY(FR_CONTRACT->describe(ctx, \"%s\", %s, %s, %s, %s, %s));", p->name,
         is_list(p) ? "&items[i]" : format(memory, "&a->%s", p->symbol->field),
         c_expression(memory, given->forms.items->dtype, IS_ZERO), sizes, layout, strides);
    if (given->condition.expr || is_list(p)) close_block(w, "}");
    close_block(w, "}");
}

static void emit_let(writer *w, const op *o, const symbol *named) {
    const char *value = lasting(w->memory, named->value.expr, SKIPS),
               *quoted = c_quoted(w->memory, o, named->value);
    if (named->has_flag)
        line(w, "FR_LET_MAYBE(a->%s, a->has_%s, \"%s\", %s, %s);", named->field, named->field,
             symbol_code(o, named), value, quoted);
    else
        line(w, "FR_LET(a->%s, \"%s\", %s, %s);", named->field, symbol_code(o, named), value, quoted);
}

void emit_c_require(writer *w, const op *o, clause test) {
    line(w, "FR_REQUIRE(%s, %s);", c_expression(w->memory, test.expr, SKIPS), c_quoted(w->memory, o, test));
}

static void emit_require_of_items(writer *w, const op *o, clause test) {
    open_block(w, "for (int64_t i = 0; i < a->%s.size; i++) {", o->item_lists.items[0]->symbol->field);
    emit_item_names(w, o, NULL, true);
    emit_c_require(w, o, test);
    close_block(w, "}");
}

void emit_c_steps(writer *w, const op *o, steps list) {
    EACH (const step, s, list) {
        switch (s->kind) {
        case STEP_CHOOSE: emit_choose(w, o, s->symbol); break;
        case STEP_LET: emit_let(w, o, s->symbol); break;
        case STEP_REQUIRE: emit_c_require(w, o, s->clause); break;
        case STEP_REQUIRE_OF_ITEMS: emit_require_of_items(w, o, s->clause); break;
        case STEP_CONVERT: emit_convert(w, o, s->param); break;
        case STEP_RESULT: emit_result(w, o, s->param); break;
        default: s = emit_pattern(w, o, s, list.items + list.count);
        }
    }
}
