/* The keys that guide `ferrule check` and `ferrule bench`. They are kept as the JSON that those read. */
#include "model.h"
#include "writer.h"

static const char *pair(arena *memory, const char *key, const char *value) {
    return format(memory, "%s: %s", json_string(memory, key), value);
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
    if (type == INT) {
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
    EACH (const node *, sample, as_list(c, lookup(o->entry, "samples"), "`samples`")->children) {
        strings pairs = {0};
        EACH_PAIR (key, value, as_mapping(c, *sample, "a sample")) {
            const symbol *named = find_symbol(o, same(key->text, "...") ? ELLIPSIS : key->text);
            if (!named || named->origin == FROM_RESULT || named->late)
                error(c, at(key), "`%s` is not a name that a sample can set%s", key->text,
                      suggest_symbol(c, o, key->text, ""));
            else
                PUSH(c->memory, pairs,
                     pair(c->memory, named->field, sample_value(c, value, named, named->type)));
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
    EACH_PAIR (key, value, as_mapping(c, lookup(o->entry, "ranges"), "`ranges`")) {
        tokens names = parse_names(c, key);
        EACH (token, name, names) {
            const symbol *named = find_symbol(o, name->text);
            if (!named || (named->origin != FROM_ARGUMENT && named->origin != FROM_PATTERN))
                error(c, name->where, "`%s` is not an argument or dimension%s", name->text,
                      suggest_symbol(c, o, name->text, ""));
            else
                PUSH(c->memory, pairs,
                     pair(c->memory, named->field,
                          named->type == TEXT ? read_texts(c, value)
                                              : two_numbers(c, value, "a range", true)));
        }
    }
    return format(c->memory, "{%s}", join(c->memory, pairs, ", "));
}

static const char *read_draw(compiler *c, const op *o) {
    strings pairs = {0};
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

void check_samples(compiler *c, op *o) {
    o->samples = read_samples(c, o);
    o->tolerance = read_tolerance(c, lookup(o->entry, "tolerance"));
    o->ranges = read_ranges(c, o);
    o->draw = read_draw(c, o);
}
