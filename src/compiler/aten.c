/* A device back end: PrivateUse1 kernels for PyTorch's own operators, in the sections that torch_npu and
 * op-plugin use. */
#include "model.h"

/* Every other layout is reached through these, so they take tensors as they are, from any device. */
static const char *const COPIES = "copy_ _copy_from _copy_from_and_resize _to_copy clone contiguous";

static void index_schemas(compiler *c, library *lib, map *schemas) {
    const node *root = read_yaml_file(c, lib, lib->aten_path);
    if (!root) return;
    EACH (const node *, entry, as_list(c, root, "native_functions.yaml")->children) {
        const node *func = (*entry)->kind == MAPPING ? lookup(*entry, "func") : NULL;
        if (func && func->kind == SCALAR)
            map_add(c->memory, schemas, copy_text(c->memory, func->text, strcspn(func->text, "(")), func);
    }
}

/* PyTorch's own file decides where there is one, since a vendor's lists the schemas of several releases. */
static const node *find_schema(compiler *c, library *lib, map *schemas, const node *func, const char *name) {
    if (!lib->aten_path) {
        if (strchr(func->text, '(')) return func;
        if (!map_add(c->memory, &c->noted, "no aten", func))
            note(c, at(func), "`%s` and others have no schema here, and are passed over; see --aten", name);
        return NULL;
    }
    if (schemas->count == 0) index_schemas(c, lib, schemas);
    const node *found = map_get(schemas, name);
    if (!found) note(c, at(func), "this release of PyTorch has no aten::%s, so it is passed over", name);
    return found;
}

/* A vendor's list is long, and is ported an operator at a time: only a kernel named for us must exist. */
static void choose_kernel(op *o) {
    const node *dispatch = lookup(o->entry, "dispatch");
    kernel own = o->kernels[FR_BACKEND_PRIVATE_USE1];
    own.optional = !dispatch || dispatch->kind != MAPPING ||
                   !(lookup(dispatch, "PrivateUse1") || lookup(dispatch, "AutogradPrivateUse1"));
    memset(o->kernels, 0, sizeof o->kernels);
    o->kernels[FR_BACKEND_PRIVATE_USE1] = own;
}

static void read_aten_entry(compiler *c, library *lib, const node *entry, map *schemas, map *seen) {
    const node *func = entry->kind == MAPPING ? lookup(entry, "func") : entry;
    if (!func || func->kind != SCALAR || !*func->text) {
        note(c, at(entry), "this entry names no operator under `func`, and is passed over");
        return;
    }
    const char *text = func->text + (starts_with(func->text, "aten::") ? strlen("aten::") : 0);
    const char *name = copy_text(c->memory, text, strcspn(text, "( "));
    if (map_add(c->memory, seen, name, entry)) {
        note(c, at(func), "aten::%s already has an entry, so this one is passed over", name);
        return;
    }
    const node *declared = find_schema(c, lib, schemas, func, name);
    const op defaults = {
        .ns = "aten", .foreign = true, .in_aten = true, .default_backend = FR_BACKEND_PRIVATE_USE1};
    op *o = declared ? read_operator(c, lib, entry, declared, &defaults) : NULL;
    if (!o) return;
    choose_kernel(o);
    o->takes_any_strides = is_among(o->schema->name, COPIES);
    o->mixed_devices |= o->takes_any_strides;
    static const char *const declarations[] = {"out", "tags", "autocast", "inline", "fake"};
    for (int i = 0; i < COUNT(declarations); i++)
        if (lookup(entry, declarations[i]))
            note(c, at(lookup(entry, declarations[i])),
                 "`%s` is PyTorch's to say for aten::%s, and is passed over", declarations[i], name);
    o->wants_out = o->inlined = false;
    o->autocast = NULL;
    o->fake = (python_function){0};
    o->tags.count = 0;
}

/* An operator that is also under `autograd` takes its entry from there. */
void read_aten_entries(compiler *c, library *lib, const node *root) {
    static const char *const sections[] = {"autograd", "supported", "official"};
    map schemas = {0}, seen = {0};
    for (int i = 0; i < COUNT(sections) && !lib->only_schemas; i++) {
        const char *what = format(c->memory, "`%s`", sections[i]);
        EACH (const node *, entry, as_list(c, lookup(root, sections[i]), what)->children)
            if (c->errors <= MAX_ERRORS) read_aten_entry(c, lib, *entry, &schemas, &seen);
    }
}

static int read_device_count(compiler *c, const node *n) {
    enum { MOST_DEVICES = 64 };
    lexer l = start_lexer(c, n, "`devices`");
    int64_t count = 0;
    if (expect_integer(&l, &count) && expect_end(&l) && (count < 1 || count > MOST_DEVICES))
        return error(c, at(n), "`devices` must be from 1 to %d, got %lld", MOST_DEVICES, (long long)count);
    return (int)count;
}

void read_allocator(compiler *c, library *lib, const node *root) {
    const node *given = lookup(root, "allocator"), *backend = lookup(root, "backend");
    if (lib->device_name) error(c, at(given), "a library has one `allocator`");
    EACH_PAIR (key, value, as_mapping(c, given, "`allocator`")) {
        if (is_among(key->text, "allocate release"))
            *(same(key->text, "allocate") ? &lib->allocate : &lib->release) = read_kernel_name(c, value);
        else if (same(key->text, "devices"))
            lib->device_count = read_device_count(c, value);
        else
            error(c, at(key), "`allocator` has the keys `allocate`, `release` and `devices`, not `%s`",
                  key->text);
    }
    const node *fallback = lookup(root, "fallback");
    lib->falls_back = fallback && read_choice(c, fallback, "`fallback`", "cpu");
    const kernel functions[] = {lib->allocate, lib->release};
    for (int i = 0; i < COUNT(functions); i++) {
        const char *name = functions[i].name, *why = name ? reserved(name, IN_C) : NULL;
        if (why) error(c, functions[i].where, "`%s` is %s; choose another name", name, why);
    }
    if (!lib->allocate.name || !lib->release.name || !backend) {
        error(c, at(given),
              "an `allocator` names two C functions, `allocate` and `release`, and needs the "
              "device's name under `backend`");
        return;
    }
    lexer l = start_lexer(c, backend, "`backend`");
    char *name = format(c->memory, "%s", expect_name(&l, "the device's name"));
    for (char *letter = name; *letter; letter++)
        if (*letter >= 'A' && *letter <= 'Z') *letter += 'a' - 'A';
    if (expect_end(&l)) lib->device_name = name;
}
