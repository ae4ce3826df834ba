/* Lowers an entry's contract to steps, in the order that a call takes them. */
#include "model.h"

static steps *steps_for(op *o, bool late) { return late ? &o->describe : &o->bind; }

static bool uses_variable(const param *p, const symbol *variable) {
    const expr *dtype = p->pattern ? p->pattern->forms.items->dtype : NULL;
    return dtype && same(dtype->text, variable->name);
}

static void resolve_choice(compiler *c, op *o, symbol *variable) {
    bool used = false, always = false;
    EACH (param, p, o->arguments) {
        used |= uses_variable(p, variable);
        always |= uses_variable(p, variable) && !is_optional(p) && !is_list(p);
    }
    scope s = {.c = c, .op = o};
    EACH (expr *, choice, variable->choices) check_as(&s, *choice, DTYPE);
    if (!used && variable->choices.count == 1) {
        variable->origin = FROM_LET;
        variable->value = (clause){variable->choices.items[0], variable->choices.items[0]->text, NULL};
        variable->maybe = s.is_maybe;
        variable->has_flag = s.is_maybe || s.is_narrowed;
        PUSH(c->memory, o->bind, (step){STEP_LET, variable, NULL, variable->value});
        return;
    }
    if (!used)
        error(c, variable->where, "no argument's pattern has the dtype `%s`, so nothing chooses it",
              variable->name);
    variable->maybe = variable->has_flag = !always;
    PUSH(c->memory, o->bind, (step){.kind = STEP_CHOOSE, .symbol = variable});
}

static void resolve_let(compiler *c, op *o, symbol *named) {
    scope s = {.c = c, .op = o};
    if (!named->value.expr) return;
    if (named->type == DTYPE) {
        if (!check_as(&s, named->value.expr, DTYPE)) named->type = INVALID;
    } else {
        named->type = check_expression(&s, named->value.expr);
    }
    if (named->type >= TENSOR)
        named->type = (value_type)error(c, named->where, "a `let` cannot name this kind of value");
    named->maybe = s.is_maybe;
    named->has_flag = s.is_maybe || s.is_narrowed; /* kernels may read the flag, though it is always true */
    named->late = s.is_late;
    if (named->unpacked.expr && named->type != INVALID && check_as(&s, named->unpacked.expr, BOOL))
        PUSH(c->memory, *steps_for(o, s.is_late), (step){.kind = STEP_REQUIRE, .clause = named->unpacked});
    PUSH(c->memory, *steps_for(o, s.is_late), (step){STEP_LET, named, NULL, named->value});
}

/* A let or dtype variable is evaluated just before its first use. */
bool resolve(compiler *c, op *o, symbol *named, span use) {
    if (named->progress == RESOLVING) return error(c, use, "`%s` depends on itself", named->name);
    if (named->progress == WAITING) {
        int depth = 0;
        EACH (symbol *, other, o->symbols) depth += (*other)->progress == RESOLVING;
        if (depth == MAX_NESTING)
            return error(c, use, "names depend on each other more deeply than the limit of %d", MAX_NESTING);
        named->progress = RESOLVING;
        const bool in_items = o->in_items;
        o->in_items = false;
        (named->origin == FROM_CHOICE ? resolve_choice : resolve_let)(c, o, named);
        o->in_items = in_items;
        named->progress = RESOLVED;
    }
    return named->type != INVALID;
}

static symbol *declare_type(compiler *c, op *o, const named_text *type) {
    const node *value = type->text;
    bool is_choice = value->kind == SEQUENCE || (value->kind == SCALAR && same(value->text, "any"));
    symbol *variable =
        add_symbol(c, o, type->name.text, type->name.where, is_choice ? FROM_CHOICE : FROM_LET, DTYPE);
    variable->progress = WAITING;
    if (!is_choice) variable->value = parse_clause(c, value, "a dtype");
    if (!is_choice && variable->value.expr && variable->value.expr->kind == EXPR_NAME) {
        variable->origin = FROM_CHOICE;
        PUSH(c->memory, variable->choices, variable->value.expr);
    }
    if (value->kind == SEQUENCE && value->children.count == 0)
        error(c, at(value), "a choice of dtypes cannot be empty");
    if (value->children.count > MAX_ENTRY_ITEMS)
        error(c, at(value), "a choice has at most %d dtypes", MAX_ENTRY_ITEMS);
    for (int i = 0; value->kind == SEQUENCE && i < fr_min(value->children.count, MAX_ENTRY_ITEMS); i++) {
        expr *choice = parse_clause(c, value->children.items[i], "a dtype").expr;
        if (choice && choice->kind != EXPR_NAME)
            error(c, choice->where, "a choice lists dtypes and dtype variables");
        else if (choice)
            PUSH(c->memory, variable->choices, choice);
    }
    return variable;
}

static const named_text *find_shared_type(const op *o, const char *name) {
    EACH (named_text, type, o->shared_types)
        if (same(type->name.text, name)) return type;
    return NULL;
}

symbol *declare_shared_type(compiler *c, op *o, const char *name) {
    const named_text *type = find_shared_type(o, name);
    return type && o->symbols.count < 2 * MAX_ENTRY_ITEMS ? declare_type(c, o, type) : NULL;
}

static void declare_types(compiler *c, op *o) {
    o->types = read_named_texts(c, lookup(o->entry, "types"), "`types`");
    EACH (named_text, type, o->types) declare_type(c, o, type);
    if (!o->lender) return;
    const named_texts lists[] = {o->lender->types, o->lender->shared_types, o->shared_types};
    o->shared_types = (named_texts){0};
    for (int i = 0; i < COUNT(lists); i++)
        EACH (named_text, type, lists[i])
            if (!find_shared_type(o, type->name.text)) PUSH(c->memory, o->shared_types, *type);
}

static expr *integer(compiler *c, span where, int value) {
    expr *e = new_expr(c->memory, EXPR_INT, where, "", NULL, NULL);
    e->integer = value;
    return e;
}

static clause length_clause(compiler *c, clause list, span where, int length) {
    expr *count = new_expr(c->memory, EXPR_CALL, where, "len", list.expr, NULL);
    return (clause){new_expr(c->memory, EXPR_COMPARE, where, "==", count, integer(c, where, length)),
                    format(c->memory, "len(%s) == %d", list.text, length), NULL};
}

static void declare_let(compiler *c, op *o, const node *key, const node *value) {
    tokens names = parse_names(c, key);
    clause whole = parse_clause(c, value, "a `let`'s value");
    for (int i = 0; i < names.count; i++) {
        span where = names.items[i].where;
        symbol *named = add_symbol(c, o, names.items[i].text, where, FROM_LET, INVALID);
        PUSH(c->memory, o->lets, (named_text){names.items[i], key, value});
        named->progress = WAITING;
        named->value = whole;
        if (names.count == 1 || !whole.expr) continue;
        named->value = (clause){new_expr(c->memory, EXPR_INDEX, where, "[", whole.expr, integer(c, where, i)),
                                format(c->memory, "%s[%d]", whole.text, i), NULL};
        named->unpacked = length_clause(c, whole, where, names.count);
    }
}

static void borrow_lets(compiler *c, op *o) {
    EACH (named_text, let, o->lender->lets) {
        const symbol *lent = find_symbol(o->lender, let->name.text);
        if (lent && !find_symbol(o, lent->name) && has_names_of(o, lent->value.expr))
            declare_let(c, o, let->key, let->text);
    }
}

/* PyTorch does not check the length of an int[2]. ATen uses it loosely, so its own manifests are exempt. */
static void require_lengths(compiler *c, op *o) {
    EACH (param, p, o->arguments) {
        const parameter *d = p->declared;
        int64_t length = required(d->type)->length;
        if (o->foreign || length < 0 || find_symbol(o, p->name) != p->symbol) continue;
        clause list = {new_expr(c->memory, EXPR_NAME, d->where, p->name, NULL, NULL), p->name, NULL},
               test = length_clause(c, list, d->where, (int)length);
        if (d->fallback.kind == CONSTANT_LIST && d->fallback.items.count == 0) {
            clause empty = length_clause(c, list, d->where, 0);
            test = (clause){new_expr(c->memory, EXPR_OR, d->where, "or", test.expr, empty.expr),
                            format(c->memory, "%s or %s", test.text, empty.text), NULL};
        }
        check_as(&(scope){.c = c, .op = o}, test.expr, BOOL);
        PUSH(c->memory, o->bind, (step){.kind = STEP_REQUIRE, .clause = test});
    }
}

static param *find_tensor(compiler *c, op *o, token name) {
    strings names = {0};
    EACH (param, p, o->arguments) {
        if (same(p->name, name.text)) return p;
        PUSH(c->memory, names, p->name);
    }
    EACH (param, p, o->results) {
        if (same(p->name, name.text) || (o->results.count == 1 && same(name.text, "return"))) return p;
        PUSH(c->memory, names, p->name);
    }
    if (o->results.count == 1) PUSH(c->memory, names, "return");
    if (same(name.text, "return") && o->results.count > 1)
        error(c, name.where, "there are several results, so list each by name: `%s`, `%s`",
              o->results.items[0].name, o->results.items[1].name);
    else
        error(c, name.where, "`%s` is not an argument or result of `%s`%s", name.text, o->label,
              suggest(c->memory, name.text, names));
    return NULL;
}

typedef VECTOR(param *) param_order;

static void gather_patterns(compiler *c, op *o) {
    tensor_patterns own = {0};
    const named_texts texts = read_named_texts(c, lookup(o->entry, "tensors"), "`tensors`");
    EACH (named_text, given, texts)
        PUSH(c->memory, own,
             (tensor_pattern){given->name, given->text, find_tensor(c, o, given->name), NULL});
    o->patterns = borrowed_patterns(c, o, own);
    EACH (tensor_pattern, given, own) PUSH(c->memory, o->patterns, *given);
}

static param_order attach_patterns(compiler *c, op *o) {
    param_order order = {0};
    const node *unparsed = NULL;
    gather_patterns(c, o);
    EACH (tensor_pattern, given, o->patterns) {
        const token *name = &given->name;
        param *p = given->of;
        /* Each tensor gets its own copy, since a name that binds for the first must match for the rest. */
        pattern *parsed = given->text == unparsed ? NULL : parse_pattern(c, given->text);
        if (!parsed) {
            unparsed = given->text;
            continue;
        }
        if (!p) {
            /* Its names are still bound, so that one misspelling is one error. */
            p = NEW(c->memory, param);
            *p = (param){.name = name->text, .code = "T"};
        } else if (!holds_tensors(p) || p->pattern) {
            error(c, name->where, p->pattern ? "`%s` already has a pattern" : "`%s` is not a tensor",
                  name->text);
            continue;
        } else if (is_result(o, p) && (p->argument >= 0 || !is_among(p->code, "T ?T [T"))) {
            error(c, name->where, "only a new `Tensor`, `Tensor?` or `Tensor[]` result can have a pattern");
            continue;
        } else if (is_result(o, p)) {
            p->symbol = add_symbol(c, o, p->name, name->where, FROM_RESULT, is_list(p) ? OTHER_LIST : TENSOR);
        }
        p->pattern = parsed;
        if (given->lent) adapt_pattern(c, o, p, given->lent);
        PUSH(c->memory, order, p);
    }
    return order;
}

/* `prepare` sets each name in a result's sizes, or in a `let` that they use, that nothing has bound. */
static void declare_prepared_in(compiler *c, op *o, const expr *e, map *seen, int depth) {
    if (!e) return;
    EACH (expr *, operand, e->operands) declare_prepared_in(c, o, *operand, seen, depth);
    if (e->kind != EXPR_NAME || map_add(c->memory, seen, e->text, e)) return;
    const symbol *named = find_symbol(o, e->text);
    if (named && named->progress == WAITING && depth < MAX_NESTING)
        declare_prepared_in(c, o, named->value.expr, seen, depth + 1);
    if (named || find_dtype(e->text) || find_shared_type(o, e->text)) return;
    add_symbol(c, o, e->text, e->where, FROM_PREPARE, INT)->late = true;
    o->data_dependent = true;
}

static void declare_prepared(compiler *c, op *o) {
    map seen = {0};
    EACH (param, p, o->results) {
        if (!p->pattern) continue;
        EACH (dim, d, p->pattern->forms.items->dims) {
            const expr *size = d->size.expr;
            if (size && !(d->is_run && size->kind == EXPR_NAME && !find_symbol(o, size->text)))
                declare_prepared_in(c, o, size, &seen, 0);
        }
    }
}

static clause read_requirement(compiler *c, const node *item) {
    const node *test = item->kind == MAPPING ? lookup(item, "clause") : NULL;
    if (!test) return parse_clause(c, item, "a clause");
    clause parsed = parse_clause(c, test, "a clause");
    EACH_PAIR (key, value, item) {
        const char *text = same(key->text, "message") ? as_text(c, value, "`message`") : NULL;
        if (text) parsed.message = one_line(c->memory, text, strlen(text));
        if (!is_among(key->text, "clause message"))
            error(c, at(key), "unknown key `%s`; a clause can only have a `message`", key->text);
    }
    return parsed;
}

static void check_requirement(compiler *c, op *o, const node *item) {
    scope s = {.c = c, .op = o, .allows_elements = true};
    clause test = read_requirement(c, item);
    o->in_items = true;
    const bool valid = test.expr && check_as(&s, test.expr, BOOL);
    o->in_items = false;
    if (!valid) return;
    if (s.has_elements && s.is_late)
        error(c, at(item),
              "elements are checked before `prepare`, so this clause cannot use a size that it sets");
    if (s.has_items && (s.has_elements || s.is_late))
        error(c, at(item), "a clause on a list's items cannot use elements, or a size that `prepare` sets");
    steps *list = s.has_elements ? &o->elements : steps_for(o, s.is_late);
    PUSH(c->memory, *list,
         (step){.kind = s.has_items ? STEP_REQUIRE_OF_ITEMS : STEP_REQUIRE, .clause = test});
    PUSH(c->memory, o->requirements, (requirement){item, test.expr});
}

static void check_requirements(compiler *c, op *o) {
    if (o->lender)
        EACH (requirement, lent, o->lender->requirements)
            if (has_names_of(o, lent->test)) check_requirement(c, o, lent->text);
    EACH (const node *, item, as_list(c, lookup(o->entry, "require"), "`require`")->children)
        check_requirement(c, o, *item);
}

static void check_presence(compiler *c, op *o, const param *p) {
    const pattern *given = p->pattern;
    const span where = given->forms.items->where;
    scope s = {.c = c, .op = o};
    if (given->condition.expr && check_as(&s, given->condition.expr, BOOL) && !is_optional(p))
        error(c, where, "`if` is for a `Tensor?` result");
    if (given->count.expr) check_as(&s, given->count.expr, INT);
    if (s.is_late) error(c, where, "how many results there are cannot depend on a size that `prepare` sets");
    if (given->each + (given->count.expr != NULL) != is_list(p))
        error(c, where,
              is_list(p) ? "a `Tensor[]` result needs either `each` before its pattern or `times N` after it"
                         : "`each` and `times` are for a `Tensor[]` result");
    else if (given->each && o->item_lists.count == 0)
        error(c, where, "`each` on a result needs an argument that has it too");
}

static void check_result(compiler *c, op *o, const param *p) {
    pattern *given = p->pattern;
    if (given->is_handle)
        error(c, given->layout_at, "a handle is an argument; ferrule.new_handle() makes one");
    if (given->forms.count > 1 || given->target)
        error(c, given->forms.items->where, "a result has one form, with no `|` or `as`");
    if (given->nocopy || given->layout == FR_DENSE_LAST || given->layout == FR_STRIDED)
        error(c, given->layout_at,
              "a result's layout is `channels_last`, `like(x)` or `strides(list)`, or else contiguous");
    check_presence(c, o, p);
    o->in_items = given->each;
    check_computed_form(c, o, given->forms.items, true);
    scope s = {.c = c, .op = o};
    if (given->like) given->like->kind = EXPR_SHAPE;
    if (given->like) check_expression(&s, given->like);
    if (given->strides.expr) check_as(&s, given->strides.expr, INTS);
    o->in_items = false;
    PUSH(c->memory, o->describe, (step){.kind = STEP_RESULT, .param = p});
}

static void check_fields(compiler *c, const op *o) {
    EACH (symbol *, each, o->symbols) {
        const symbol *s = *each, *clash = NULL;
        if (s->has_flag) clash = find_symbol(o, format(c->memory, "has_%s", s->field));
        if (s->words.count && !clash) clash = find_symbol(o, format(c->memory, "%s_text", s->field));
        if (s->field != s->name && !clash) clash = find_symbol(o, s->field);
        if (clash)
            error(c, clash->where, "the kernel's struct needs the name `%s` for `%s`; choose another",
                  clash->name, s->name);
    }
}

static void check_flops(compiler *c, op *o, const node *n) {
    scope s = {.c = c, .op = o};
    o->flops = parse_clause(c, n, "`flops`");
    if (o->flops.expr && check_as(&s, o->flops.expr, INT) && s.is_late)
        error(c, at(n), "`flops` cannot use a size that `prepare` sets");
}

void check_contract(compiler *c, op *o) {
    declare_types(c, o);
    EACH_PAIR (key, value, as_mapping(c, lookup(o->entry, "let"), "`let`")) declare_let(c, o, key, value);
    param_order order = attach_patterns(c, o);
    if (o->lender) borrow_lets(c, o);
    require_lengths(c, o);
    EACH (param *, p, order)
        if (!is_result(o, *p)) check_argument_pattern(c, o, *p);
    if (has_prepare(o)) declare_prepared(c, o);
    check_requirements(c, o);
    EACH (param *, p, order) {
        if (is_result(o, *p) || !(*p)->pattern->target) continue;
        check_computed_form(c, o, (*p)->pattern->target, false);
        PUSH(c->memory, o->bind, (step){.kind = STEP_CONVERT, .param = *p});
    }
    for (int i = 0; i < o->symbols.count; i++) resolve(c, o, o->symbols.items[i], o->symbols.items[i]->where);
    EACH (param, p, o->results)
        if (p->pattern) check_result(c, o, p);
    if (lookup(o->entry, "flops")) check_flops(c, o, lookup(o->entry, "flops"));
    check_fields(c, o);
}
