/* Which names are allowed, and an entry's one scope. */
#include "model.h"

static const char *const C_WORDS = "auto break case char const continue default do double else enum extern "
                                   "float for goto if inline int long register restrict "
                                   "return short signed sizeof static struct switch typedef union unsigned "
                                   "void volatile while alignas alignof asm bool constexpr "
                                   "false nullptr static_assert thread_local true typeof NULL offsetof errno "
                                   "stdin stdout stderr linux unix EOF NAN INFINITY "
                                   "int64_t size_t";
static const char *const CPP_WORDS = "catch class delete explicit export friend mutable namespace new "
                                     "operator private protected public template "
                                     "this throw typeid typename using virtual xor";
static const char *const PYTHON_WORDS =
    "False None True and as assert async await break class continue def del elif else except finally for "
    "from "
    "global if import in is lambda nonlocal not or pass raise return try while with yield";

/* The limits in <stdint.h>, and the guards of Ferrule's headers. */
static bool is_macro(const char *name) {
    const char *suffix = strrchr(name, '_');
    if (suffix && same(suffix, "_H")) return starts_with(name, "FERRULE_");
    char stem[16];
    if (!suffix || !is_among(suffix, "_MIN _MAX") || suffix - name >= (int)sizeof stem) return false;
    (void)snprintf(stem, sizeof stem, "%.*s", (int)(suffix - name), name);
    const bool has_minimum = is_among(stem, "PTRDIFF SIG_ATOMIC WCHAR WINT"), is_unsigned = *stem == 'U';
    const bool sized =
        is_among(stem + is_unsigned, "INT8 INT16 INT32 INT64 INT_LEAST8 INT_LEAST16 INT_LEAST32 INT_LEAST64 "
                                     "INT_FAST8 INT_FAST16 INT_FAST32 INT_FAST64 INTPTR INTMAX");
    return has_minimum || (sized && !is_unsigned) || (same(suffix, "_MAX") && (sized || same(stem, "SIZE")));
}

const char *reserved(const char *name, int languages) {
    bool implementation = name[0] == '_' && (name[1] == '_' || (name[1] >= 'A' && name[1] <= 'Z'));
    if ((languages & IN_C) && (is_among(name, C_WORDS) || implementation)) return "reserved in C";
    if ((languages & IN_C) && is_macro(name)) return "a macro in C";
    if ((languages & IN_CUDA) && is_among(name, CPP_WORDS)) return "reserved in CUDA C++";
    if ((languages & IN_PYTHON) && (is_among(name, PYTHON_WORDS) || starts_with(name, "__")))
        return "reserved in Python";
    if (starts_with(name, "_fr") || starts_with(name, "FR_") ||
        ((languages & IN_C) && starts_with(name, "fr_")) ||
        ((languages & IN_PYTHON) && is_among(name, "torch _")))
        return "reserved for generated code";
    return NULL;
}

int field_languages(const op *o) {
    return IN_C | IN_PYTHON | (o->kernels[FR_BACKEND_CUDA].name ? IN_CUDA : 0);
}

/* a::b becomes a_b. */
kernel read_kernel_name(compiler *c, const node *n) {
    lexer l = start_lexer(c, n, "a kernel's name");
    const char *name = expect_name(&l, "the name of a C function");
    while (accept(&l, "::"))
        name = format(c->memory, "%s_%s", name, expect_name(&l, "the name of a C function"));
    return (kernel){.name = expect_end(&l) ? name : NULL, .where = at(n)};
}

bool repeats_function(const kernel *functions, int backend) {
    for (int i = 0; functions[backend].name && i < backend; i++)
        if (functions[i].name && same(functions[i].name, functions[backend].name)) return true;
    return false;
}

fr_dtype find_dtype(const char *name) {
    for (int dtype = 1; dtype < FR_DTYPE_END; dtype++)
        if (same(name, fr_dtype_name((fr_dtype)dtype))) return (fr_dtype)dtype;
    return FR_NO_DTYPE;
}

static uint64_t dtypes_within(const op *o, const char *name, int depth, int *steps_left) {
    const symbol *variable = find_symbol(o, name);
    if (!variable) return find_dtype(name) ? UINT64_C(1) << find_dtype(name) : 0;
    uint64_t all = 0;
    EACH (expr *, choice, variable->choices) {
        const bool may_go_on = depth < MAX_NESTING && --*steps_left > 0;
        const uint64_t some = may_go_on ? dtypes_within(o, (*choice)->text, depth + 1, steps_left) : 0;
        if (!some) return 0;
        all |= some;
    }
    return all;
}

uint64_t dtypes_of(const op *o, const char *name) {
    return dtypes_within(o, name, 0, &(int){MAX_EXPRESSION_NODES});
}

strings dtype_constants(arena *memory, uint64_t dtypes) {
    strings constants = {0};
    for (int dtype = 1; dtype < FR_DTYPE_END; dtype++)
        if (dtypes >> dtype & 1) PUSH(memory, constants, upper_case(memory, fr_dtype_name((fr_dtype)dtype)));
    return constants;
}

const char *label_of(arena *memory, const op *o) {
    const schema *s = o->schema;
    return format(memory, "%s%s%s", s->name, *s->overload ? "." : "", s->overload);
}

named_texts read_named_texts(compiler *c, const node *mapping, const char *what) {
    named_texts all = {0};
    EACH_PAIR (key, value, as_mapping(c, mapping, what)) {
        const tokens names = parse_names(c, key);
        EACH (token, name, names) PUSH(c->memory, all, (named_text){*name, key, value});
    }
    return all;
}

symbol *find_symbol(const op *o, const char *name) {
    EACH (symbol *, s, o->symbols)
        if (same((*s)->name, name)) return *s;
    return NULL;
}

symbol *add_symbol(compiler *c, op *o, const char *name, span where, origin from, value_type type) {
    symbol *s = NEW(c->memory, symbol);
    *s = (symbol){
        .name = name, .field = name, .where = where, .origin = from, .type = type, .progress = RESOLVED};
    const char *why = reserved(name, field_languages(o));
    if (!why && from != FROM_ARGUMENT && (find_dtype(name) || same(name, "any"))) why = "a dtype";
    if (why && o->foreign && from == FROM_ARGUMENT && name[0] != '_') {
        s->field = format(c->memory, "%s_", name);
        why = reserved(s->field, field_languages(o));
    }
    if (why) error(c, where, "`%s` is %s; choose another name", name, why);
    if (same(name, "I") && type != DTYPE && !map_add(c->memory, &c->noted, "named I", s))
        note(c, where, "`I` is a macro in <complex.h>; to include that, choose another name, such as `In`");
    if (o->symbols.count == 2 * MAX_ENTRY_ITEMS)
        error(c, where, "an entry has at most %d names", 2 * MAX_ENTRY_ITEMS);
    if (find_symbol(o, name))
        error(c, where,
              "`%s` is already a name in this entry, where arguments, results, dtypes and dimensions share "
              "one scope",
              name);
    else if (o->symbols.count <= 2 * MAX_ENTRY_ITEMS)
        PUSH(c->memory, o->symbols, s);
    return s;
}

const char *suggest_symbol(compiler *c, const op *o, const char *name, const char *more) {
    if (c->errors > MAX_ERRORS) return "";
    strings names = split_words(c->memory, more);
    EACH (symbol *, s, o->symbols) PUSH(c->memory, names, (*s)->name);
    return suggest(c->memory, name, names);
}
