/* The keys that guide `ferrule check` and `ferrule bench`. They are kept as the JSON that those read. */
#include "model.h"
#include "writer.h"

static const char *pair(arena *memory, const char *key, const char *value) {
    return format(memory, "%s: %s", json_string(memory, key), value);
}

/* An entry that lacks the key has its lender's, less the names that it lacks. */
static const node *guide(const op *o, const char *key, bool *is_own) {
    const op *owner = o;
    while (owner->lender && !lookup(owner->entry, key)) owner = owner->lender;
    *is_own = owner == o;
    return lookup(owner->entry, key);
}

static const char *sample_value(compiler *c, const node *n, const symbol *named, value_type type) {
    const char *what = format(c->memory, "`%s`", named->name);
    double number = 0;
    if (named->maybe && (is_null(n) || (n->kind == SCALAR && same(n->text, "None")))) return "null";
    if (type == INTS) {
        strings items = {0};
        EACH (const node *, item, as_list(c, n, what)->children)
            PUSH(c->memory, items, sample_value(c, *item, named, INT));
        return format(c->memory, "[%s]", join(c->memory, items, ", "));
    }
    if (type == BOOL || (type == TENSOR && named->maybe))
        return as_bool(c, n, what) ? "true" : type == BOOL ? "false" : "null";
    if (type == FLOAT) return as_number(c, n, what, &number) ? print_real(c->memory, number) : "";
    if (type == INT || type == OTHER_LIST) { /* for a list, its length */
        lexer l = start_lexer(c, n, what);
        int64_t sign = accept(&l, "-") ? -1 : 1, value = 0;
        return expect_integer(&l, &value) && expect_end(&l)
                   ? format(c->memory, "%lld", (long long)sign * value)
                   : "";
    }
    const char *text = as_text(c, n, what);
    if (type != TEXT && type != DTYPE && type != INVALID)
        error(c, at(n), "a sample cannot set %s; set the names in its pattern", what);
    if (text && type == DTYPE && !find_dtype(text)) error(c, at(n), "`%s` is not a dtype", text);
    return json_string(c->memory, text ? text : "");
}

static const char *read_samples(compiler *c, const op *o) {
    strings samples = {0};
    bool is_own;
    EACH (const node *, sample, as_list(c, guide(o, "samples", &is_own), "`samples`")->children) {
        strings pairs = {0};
        EACH_PAIR (key, value, as_mapping(c, *sample, "a sample")) {
            const symbol *named = find_symbol(o, same(key->text, "...") ? ELLIPSIS : key->text);
            if (named && named->origin != FROM_RESULT && !named->late)
                PUSH(c->memory, pairs,
                     pair(c->memory, named->field, sample_value(c, value, named, named->type)));
            else if (is_own)
                error(c, at(key), "`%s` is not a name that a sample can set%s", key->text,
                      suggest_symbol(c, o, key->text, ""));
        }
        PUSH(c->memory, samples, format(c->memory, "{%s}", join(c->memory, pairs, ", ")));
    }
    return format(c->memory, "[%s]", join(c->memory, samples, ", "));
}

static const char *two_numbers(compiler *c, const node *n, const char *what, bool is_range) {
    double first = 0, second = 0;
    if (n->kind == SCALAR && !is_range) {
        if (as_number(c, n, what, &first)) second = first;
    } else if (n->kind != SEQUENCE || n->children.count != 2) {
        error(c, at(n), "%s is %s", what, is_range ? "[low, high]" : "a number, or [rtol, atol]");
    } else if (as_number(c, n->children.items[0], what, &first)) {
        as_number(c, n->children.items[1], what, &second);
    }
    if (is_range ? first > second : first < 0 || second < 0)
        error(c, at(n), "%s cannot be %s", what, is_range ? "empty" : "negative");
    return format(c->memory, "[%s, %s]", print_real(c->memory, first), print_real(c->memory, second));
}

static const char *read_tolerance(compiler *c, const node *n) {
    if (is_null(n)) return "{}";
    if (n->kind != MAPPING)
        return format(c->memory, "{\"any\": %s}", two_numbers(c, n, "a tolerance", false));
    strings pairs = {0};
    EACH_PAIR (key, value, n) {
        if (!find_dtype(key->text))
            error(c, at(key), "`%s` is not a dtype; write `float32: [rtol, atol]`", key->text);
        PUSH(c->memory, pairs, pair(c->memory, key->text, two_numbers(c, value, "a tolerance", false)));
    }
    return format(c->memory, "{%s}", join(c->memory, pairs, ", "));
}

static const char *read_texts(compiler *c, const node *n) {
    strings texts = {0};
    EACH (const node *, item, as_list(c, n, "the range of a string")->children) {
        const char *text = as_text(c, *item, "a string to draw");
        if (text) PUSH(c->memory, texts, json_string(c->memory, text));
    }
    return format(c->memory, "[%s]", join(c->memory, texts, ", "));
}

static const char *read_ranges(compiler *c, const op *o) {
    strings pairs = {0};
    bool is_own;
    EACH_PAIR (key, value, as_mapping(c, guide(o, "ranges", &is_own), "`ranges`")) {
        tokens names = parse_names(c, key);
        EACH (token, name, names) {
            const symbol *named = find_symbol(o, name->text);
            if (named && (named->origin == FROM_ARGUMENT || named->origin == FROM_PATTERN))
                PUSH(c->memory, pairs,
                     pair(c->memory, named->field,
                          named->type == TEXT ? read_texts(c, value)
                                              : two_numbers(c, value, "a range", true)));
            else if (is_own)
                error(c, name->where, "`%s` is not an argument or dimension%s", name->text,
                      suggest_symbol(c, o, name->text, ""));
        }
    }
    return format(c->memory, "{%s}", join(c->memory, pairs, ", "));
}

static const char *read_draw(compiler *c, const op *o) {
    strings pairs = {0};
    EACH (param, p, o->arguments)
        if (p->pattern && p->pattern->is_handle)
            PUSH(c->memory, pairs,
                 format(c->memory, "\"%s\": \"%lld\"", p->symbol->field, (long long)FR_HANDLE_FOR_ONE_CALL));
    EACH_PAIR (key, value, as_mapping(c, lookup(o->entry, "draw"), "`draw`")) {
        const char *code = as_text(c, value, "what `draw` makes");
        tokens names = parse_names(c, key);
        EACH (token, name, names) {
            const symbol *named = find_symbol(o, name->text);
            if (!named || named->origin != FROM_ARGUMENT ||
                !holds_tensors(&o->arguments.items[named->argument]))
                error(c, name->where, "`%s` is not a tensor argument%s", name->text,
                      suggest_symbol(c, o, name->text, ""));
            else if (code)
                PUSH(c->memory, pairs, pair(c->memory, named->field, json_string(c->memory, code)));
        }
    }
    return format(c->memory, "{%s}", join(c->memory, pairs, ", "));
}

static const char *read_special_values(compiler *c, const node *n) {
    static const char *const all = "nan infinities zeros ties large";
    strings kinds = {0}, quoted = {0};
    if (!n || (n->kind == SCALAR && as_bool(c, n, "`special_values`, unless it is a list,")))
        kinds = split_words(c->memory, all);
    else if (n->kind != SCALAR)
        EACH (const node *, item, as_list(c, n, "`special_values`")->children)
            PUSH(c->memory, kinds, read_choice(c, *item, "a special value", all));
    EACH (const char *, kind, kinds)
        if (*kind) PUSH(c->memory, quoted, json_string(c->memory, *kind));
    return format(c->memory, "[%s]", join(c->memory, quoted, ", "));
}

void check_samples(compiler *c, op *o) {
    bool is_own;
    o->special_values = read_special_values(c, guide(o, "special_values", &is_own));
    o->samples = read_samples(c, o);
    o->tolerance = read_tolerance(c, guide(o, "tolerance", &is_own));
    o->ranges = read_ranges(c, o);
    o->draw = read_draw(c, o);
}
