/* Names each operator, runs its checks, and refuses names that clash across the library. */
#include "model.h"
#include "writer.h"

typedef struct names {
    map operators, in_c;
} names;

static const char *place_of(compiler *c, const op *o) {
    const node *n = o->schema->where.node;
    return format(c->memory, "%s:%zu", n->file->path, n->line + 1);
}

static void name_operator(compiler *c, const library *lib, op *o) {
    const schema *s = o->schema;
    o->label = label_of(c->memory, o);
    o->registered_ns = o->in_aten ? o->ns : registered_as(lib, o->ns);
    o->name = format(c->memory, "%s::%s", o->registered_ns, o->label);
    o->c_name = format(c->memory, "%s_%s%s%s", o->ns, s->name, *s->overload ? "_" : "", s->overload);
}

static bool claim_names(compiler *c, names *taken, op *o) {
    const op *other = map_add(c->memory, &taken->operators, o->name, o);
    if (other)
        return error(c, o->schema->where, "`%s` is already declared, at %s", o->label, place_of(c, other));
    /* Another project's names cannot be edited, so a clash there gets a suffix. */
    while ((other = map_add(c->memory, &taken->in_c, format(c->memory, "%s_args", o->c_name), o))) {
        if (!o->foreign)
            return error(c, o->schema->where, "`%s` and `%s`, at %s, would both be `%s` in C", o->label,
                         other->label, place_of(c, other), o->c_name);
        o->c_name = format(c->memory, "%s_", o->c_name);
    }
    static const char *const suffixes[] = {"call", "redispatch", "infer", "op"};
    for (int i = 0; i < COUNT(suffixes); i++) {
        const char *name = format(c->memory, "%s_%s", o->c_name, suffixes[i]);
        map_add(c->memory, &taken->in_c, name, o);
    }
    return true;
}

static void claim_python_name(compiler *c, library *lib, op *o) {
    const char *why = reserved(o->schema->name, IN_PYTHON);
    if (why && !o->foreign)
        error(c, o->schema->where, "`%s` is %s; choose another name", o->schema->name, why);
    o->python_name = why ? format(c->memory, "op_%s", o->schema->name) : o->schema->name;
    op *first = map_get(&lib->python_names, o->python_name);
    if (first && !same(first->ns, o->ns)) o->python_name = format(c->memory, "%s_%s", o->ns, o->python_name);
    first = map_add(c->memory, &lib->python_names, o->python_name, o);
    o->first_overload = !first;
    if (first) first->last_overload->next_overload = o;
    (first ? first : o)->last_overload = o;
}

/* A kernel's prototype has its operator's struct, so two operators cannot share one. */
static void claim_kernel(compiler *c, names *taken, op *o, kernel *k, bool shared_within) {
    if (!k->name) return;
    const char *why = reserved(k->name, IN_C | (field_languages(o) & IN_CUDA));
    if (!why && is_among(k->name, "ctx args a in main ferrule_library")) why = "reserved for generated code";
    if (!why && in_c_library(k->name)) {
        if (o->foreign)
            why = "in the C library";
        else if (!shared_within)
            note(c, k->where, "the C library has `%s` too, so a source that uses its header will not compile",
                 k->name);
    }
    const op *other = why ? NULL : map_add(c->memory, &taken->in_c, k->name, o);
    if (!why && (!other || shared_within)) return;
    if (!o->foreign) {
        if (why)
            error(c, k->where, "`%s` is %s; choose another name", k->name, why);
        else
            error(c, k->where, "`%s` already names a C function or type of `%s`, at %s", k->name,
                  other->label, place_of(c, other));
        return;
    }
    const char *renamed = format(c->memory, "%s_%s", o->c_name, k->name);
    note(c, k->where, "the name `%s` is taken, so this kernel is `%s`", k->name, renamed);
    k->name = renamed;
    map_add(c->memory, &taken->in_c, renamed, o);
}

static bool has_our_keys(const op *o) {
    return lookup(o->entry, "tensors") || lookup(o->entry, "require") || lookup(o->entry, "backward");
}

/* Libraries were built from other projects' files with no kernels for the entries that have these types. */
static bool is_optional_entry(const op *o) {
    if (!o->foreign || o->in_aten || has_our_keys(o)) return false;
    bool found = false;
    EACH (param, p, o->arguments)
        found |= p->code && (strchr(p->code, FR_TYPE_SCALAR) || strchr(p->code, FR_TYPE_GENERATOR));
    EACH (param, p, o->results) found |= p->code && strchr(p->code, FR_TYPE_SCALAR);
    return found;
}

static void claim_kernels(compiler *c, names *taken, op *o) {
    bool any = o->reference.name != NULL;
    for (int i = 0; i < FR_BACKEND_END; i++) any |= o->kernels[i].name != NULL;
    if (o->in_aten ? !o->kernels[o->default_backend].name : !any && o->foreign)
        o->kernels[o->default_backend] =
            (kernel){format(c->memory, "%s_kernel", o->c_name), o->schema->where, o->in_aten};
    for (int i = 0; i < FR_BACKEND_END; i++) {
        o->kernels[i].optional |= o->is_optional;
        claim_kernel(c, taken, o, &o->kernels[i], repeats_function(o->kernels, i));
        claim_kernel(c, taken, o, &o->prepares[i], repeats_function(o->prepares, i));
    }
    claim_kernel(c, taken, o, &o->plan, false);
}

/* The CPU's function also serves each device that has none, on host copies. */
static void check_prepares(compiler *c, const op *o) {
    if (!has_prepare(o)) return;
    const span where = at(lookup(o->entry, "prepare"));
    if (o->prepares[FR_BACKEND_COMPOSITE].name)
        error(c, where, "`prepare` is for `CPU`, `CUDA` or `PrivateUse1`; the CPU's serves any other device");
    bool needs_cpu = o->reference.name != NULL;
    for (int i = 0; i < FR_BACKEND_END; i++) needs_cpu |= o->kernels[i].name && !o->prepares[i].name;
    if (needs_cpu && !o->prepares[FR_BACKEND_CPU].name)
        error(c, where,
              "`prepare` needs a `CPU` function, for the reference and each kernel that has no other");
}

static void check_plan(compiler *c, const op *o) {
    if (!o->plan.name) return;
    if (!o->kernels[FR_BACKEND_CPU].name)
        error(c, o->plan.where, "`plan` is for a `CPU` kernel, which this operator does not have");
    if (find_symbol(o, "planned"))
        error(c, o->plan.where, "`plan` hands on its work in `planned`, so nothing else can have that name");
}

static const param *find_argument(const op *o, const char *name) {
    const symbol *named = find_symbol(o, name);
    return named && named->origin == FROM_ARGUMENT ? &o->arguments.items[named->argument] : NULL;
}

static const char *read_cast(compiler *c, const node *n) {
    const char *cast = read_choice(c, n, "`autocast`", "float32 bfloat16 float16 lower");
    return json_string(c->memory, cast ? cast : "");
}

static void check_autocast(compiler *c, op *o, const node *n, bool writes) {
    static const char *const copy = "`autocast` would make the operator write to a copy";
    if (n->kind != MAPPING) {
        o->autocast = read_cast(c, n);
        if (writes) error(c, at(n), "%s; name the arguments to cast, as in {x: lower}", copy);
        return;
    }
    strings pairs = {0};
    const named_texts casts = read_named_texts(c, n, "`autocast`");
    EACH (named_text, cast, casts) {
        const char *name = cast->name.text;
        const param *p = find_argument(o, name);
        if (!p || !holds_tensors(p))
            error(c, cast->name.where, "`%s` is not a tensor argument%s", name,
                  suggest_symbol(c, o, name, ""));
        else if (p->written)
            error(c, cast->name.where, "%s of `%s`", copy, name);
        PUSH(c->memory, pairs, format(c->memory, "\"%s\": %s", name, read_cast(c, cast->text)));
    }
    o->autocast = format(c->memory, "{%s}", join(c->memory, pairs, ", "));
}

static void check_numbers(compiler *c, op *o) {
    EACH (const node *, item, as_list(c, lookup(o->entry, "numbers"), "`numbers`")->children) {
        const char *name = as_text(c, *item, "an item of `numbers`");
        if (!name) continue;
        const param *p = find_argument(o, name);
        if (!p || !holds_tensors(p) || is_list(p) || p->written)
            error(c, at(*item), "`%s` is not a tensor argument that is only read%s", name,
                  p ? "" : suggest_symbol(c, o, name, ""));
        PUSH(c->memory, o->numbers, name);
    }
}

static void check_definer(compiler *c, const op *o) {
    if (o->refers_to_previous && !lookup(o->entry, "defined_by"))
        error(c, at(lookup(o->entry, "reference")), "`previous` is for an entry with `defined_by`");
    if (!o->defined_by) return;
    EACH_PAIR (key, value, o->entry)
        if (is_among(key->text, "backward jvp vmap fake out tags autocast inline numbers flops"))
            error(c, at(key),
                  "%s defines this operator, and so its `%s`; remove `defined_by` to take it over",
                  o->defined_by, key->text);
    const kernel *composite = &o->kernels[FR_BACKEND_COMPOSITE];
    if (composite->name)
        error(c, composite->where,
              "with `defined_by`, name each device that moves: CPU, CUDA or PrivateUse1");
}

static void check_options(compiler *c, op *o) {
    check_definer(c, o);
    bool writes = false;
    EACH (param, p, o->arguments) writes |= p->written;
    if (o->inlined && (!o->reference.name || writes || o->elements.count || has_prepare(o)))
        error(c, at(lookup(o->entry, "inline")),
              "`inline` needs a `reference`, and an operator that writes no argument and checks no data");
    if (lookup(o->entry, "autocast")) check_autocast(c, o, lookup(o->entry, "autocast"), writes);
}

static bool check_declaration(compiler *c, const library *lib, op *o) {
    name_operator(c, lib, o);
    o->is_checked = true;
    /* An extension lists only some of the operators, so it may be the first to need a lender. */
    if (o->lender && !o->lender->is_checked) check_declaration(c, lib, o->lender);
    if (!check_signature(c, o)) return false;
    o->is_optional = is_optional_entry(o);
    check_contract(c, o);
    return true;
}

static void check_typed_sources(compiler *c, const library *lib) {
    EACH (typed_source, typed, lib->typed_sources) {
        bool is_listed = false;
        EACH (op *, o, lib->ops)
            is_listed |= find_symbol(*o, typed->variable) && dtypes_of(*o, typed->variable);
        if (!is_listed && !c->errors)
            error(c, typed->file.where, "no entry has a dtype variable `%s` that lists its dtypes",
                  typed->variable);
    }
}

static void check_namespace(compiler *c, const op *o, const char *ns) {
    if (is_among(ns, "fr FR _") || starts_with(ns, "_fr") || starts_with(ns, "_ferrule") ||
        starts_with(ns, "__"))
        error(c, o->schema->where, "the namespace `%s` is reserved", ns);
}

static bool check_operator(compiler *c, library *lib, names *taken, op *o) {
    if (!o->ns) {
        if (!map_add(c->memory, &c->noted, "no namespace", o))
            error(c, o->schema->where,
                  "`%s` has no namespace; add `namespace:` to the manifest, or pass --namespace",
                  o->schema->name);
        o->ns = "unnamed";
    }
    check_namespace(c, o, o->ns);
    if (!same(registered_as(lib, o->ns), o->ns)) check_namespace(c, o, lib->given_namespace);
    const int errors = c->errors;
    if (!check_declaration(c, lib, o) || (o->is_optional && c->errors > errors)) return false;
    claim_names(c, taken, o);
    if (!o->in_aten) claim_python_name(c, lib, o);
    check_samples(c, o);
    check_vmap(c, o);
    check_options(c, o);
    check_numbers(c, o);
    check_prepares(c, o);
    check_plan(c, o);
    if (o->wants_out) add_out_overload(c, o, at(lookup(o->entry, "out")));
    if (o->out) {
        name_operator(c, lib, o->out);
        claim_names(c, taken, o->out);
    }
    return true;
}

/* One of ATen's schemas that C cannot take is no fault of a manifest that only lists its name. */
static bool check_or_pass_over(compiler *c, library *lib, names *taken, op *o) {
    const int errors = c->errors, first = c->diagnostics.count;
    const bool kept = check_operator(c, lib, taken, o);
    const bool is_listed = o->in_aten && o->kernels[FR_BACKEND_PRIVATE_USE1].optional && !has_our_keys(o);
    if (c->errors == errors || !(is_listed || (o->is_optional && !o->python_name))) return kept;
    const diagnostic cause = c->diagnostics.items[first];
    c->errors = errors;
    c->diagnostics.count = first;
    note(c, cause.where, "`%s` is passed over: %s", o->label, cause.message);
    return false;
}

void check_library(compiler *c, library *lib) {
    names taken = {0};
    int kept = 0;
    EACH (op *, o, lib->ops)
        if (c->errors <= MAX_ERRORS && check_or_pass_over(c, lib, &taken, *o)) lib->ops.items[kept++] = *o;
    lib->ops.count = kept;
    EACH (op *, o, lib->ops) {
        claim_kernels(c, &taken, *o);
        if (!lib->extends) check_backward(c, lib, *o);
        if (!lib->extends) check_jvp(c, lib, *o);
    }
    check_typed_sources(c, lib);
    if (lib->layers.name && map_get(&lib->python_names, "layers"))
        error(c, lib->layers.where, "an operator is named `layers`, so the library cannot have these");
    if (!lib->name) lib->name = lib->given_namespace;
    EACH (op *, o, lib->ops)
        if (!lib->name && !(*o)->in_aten) lib->name = (*o)->ns;
    if (!lib->name) lib->name = "ops";
}
