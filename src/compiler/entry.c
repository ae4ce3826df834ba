/* Reads an operator's schema and the keys that need no scope. The checks read the contract's keys. */
#include "model.h"

static const char *const TAGS =
    "core cudagraph_unsafe data_dependent_output dynamic_output_shape flexible_layout generated inplace "
    "inplace_view "
    "maybe_aliasing_or_mutating needs_contiguous_strides needs_exact_strides needs_fixed_stride_order "
    "nondeterministic_bitwise nondeterministic_seeded out out_variant pointwise pt2_compliant_tag reduction "
    "view_copy";
static const char *const BACKENDS[FR_BACKEND_END] = {"CPU", "CUDA", "PrivateUse1",
                                                     "CompositeExplicitAutograd"};

static fr_backend find_backend(const op *o, const char *key) {
    for (int backend = 0; backend < FR_BACKEND_END; backend++)
        if (same(key, BACKENDS[backend])) return (fr_backend)backend;
    if (o->foreign && same(key, "NPU")) return FR_BACKEND_PRIVATE_USE1;
    if (o->foreign && is_among(key, "CompositeImplicitAutograd CompositeExplicitAutogradNonFunctional"))
        return FR_BACKEND_COMPOSITE;
    return FR_BACKEND_END;
}

static const char *advice_for_key(const char *key, const char *near) {
    if (same(key, "CompositeImplicitAutograd"))
        return "; for an operator that is made of PyTorch's own, leave `dispatch` out, and give it a "
               "`reference` and `backward: reference`";
    if (is_among(key, "XPU MPS XLA HPU MTIA"))
        return "; that device runs the entry's `reference`, or a kernel that you add with "
               "torch.library.register_kernel";
    if (same(key, "Meta")) return "; the contract gives the fake kernel, or else `fake` does";
    return *near ? near : "; the keys are CPU, CUDA, PrivateUse1 and CompositeExplicitAutograd";
}

static void read_functions(compiler *c, const op *o, const node *n, const char *what, kernel *functions) {
    /* A vendor's AutogradX kernel is what a call on device X runs, if X has no other. */
    const node *above_autograd[FR_BACKEND_END] = {0};
    EACH_PAIR (keys, value, as_mapping(c, n, what)) {
        tokens names = parse_names(c, keys);
        EACH (token, key, names) {
            const bool is_autograd = o->foreign && starts_with(key->text, "Autograd");
            const fr_backend backend = find_backend(o, key->text + (is_autograd ? strlen("Autograd") : 0));
            if (backend == FR_BACKEND_END) {
                if (o->foreign && pass_over_dispatch_key(c, *key)) continue;
                const char *near =
                    suggest(c->memory, key->text, (strings){(const char **)BACKENDS, FR_BACKEND_END, 0});
                error(c, key->where, "unknown dispatch key `%s`%s", key->text,
                      advice_for_key(key->text, near));
            } else if (is_autograd) {
                above_autograd[backend] = value;
            } else if (!functions[backend].name) {
                functions[backend] = read_kernel_name(c, value);
            } else if (!o->foreign) {
                error(c, key->where, "this operator already has a %s %s", BACKENDS[backend],
                      functions == o->kernels ? "kernel" : what);
            }
        }
    }
    for (int i = 0; i < FR_BACKEND_END; i++)
        if (above_autograd[i] && !functions[i].name) functions[i] = read_kernel_name(c, above_autograd[i]);
}

int add_python_file(compiler *c, library *lib, const node *n, const char *path) {
    const located file = locate(c, n, path);
    for (int index = 0; index < lib->python_files.count; index++)
        if (same(lib->python_files.items[index].path, file.path)) return index;
    PUSH(c->memory, lib->python_files, file);
    return lib->python_files.count - 1;
}

python_function read_python_function(compiler *c, library *lib, const node *n, const char *what) {
    const char *text = as_text(c, n, what);
    if (!text) return (python_function){0};
    const char *colon = strrchr(text, ':'), *name = colon ? colon + 1 : "";
    bool valid = colon && colon - text > 3 && starts_with(colon - 3, ".py") && is_letter(*name);
    for (const char *letter = name; valid && *letter; letter++)
        valid = is_letter(*letter) || is_digit(*letter);
    if (!valid) {
        error(c, at(n), "%s names a file and a function in it, as in reference.py:scale_rows", what);
        return (python_function){0};
    }
    const char *path = copy_text(c->memory, text, (size_t)(colon - text));
    return (python_function){add_python_file(c, lib, n, path), name, at(n)};
}

static const char *read_module_name(compiler *c, const node *n) {
    lexer l = start_lexer(c, n, "`defined_by`");
    const char *name = expect_name(&l, "the name of a Python module");
    while (accept(&l, "."))
        name = format(c->memory, "%s.%s", name, expect_name(&l, "the name of a Python module"));
    return expect_end(&l) ? name : NULL;
}

const char *read_choice(compiler *c, const node *n, const char *what, const char *choices) {
    const char *word = as_text(c, n, what);
    if (!word || is_among(word, choices)) return word;
    const char *near = suggest(c->memory, word, split_words(c->memory, choices));
    error(c, at(n), "%s cannot be `%s`%s%s", what, word,
          *near ? near : "; it is one of: ", *near ? "" : choices);
    return NULL;
}

void read_key(compiler *c, library *lib, op *o, const node *key, const node *value) {
    const char *name = key->text, *what = format(c->memory, "`%s`", name);
    if (!is_among(name, entry_keys(c))) {
        report_entry_key(c, key, entry_keys(c), o->foreign);
    } else if (same(name, "borrows")) {
        find_lender(c, lib, o, value);
    } else if (same(name, "vmap")) {
        if (value->kind == SCALAR && is_among(value->text, "one_call loop"))
            o->vmap_in_one_call = same(value->text, "one_call");
        else
            o->vmap = read_python_function(c, lib, value, "`vmap`, unless it is `one_call` or `loop`,");
    } else if (same(name, "doc")) {
        if (!is_null(value)) o->doc = as_text(c, value, what);
    } else if (same(name, "dispatch")) {
        read_functions(c, o, value, what, o->kernels);
    } else if (same(name, "kernels")) {
        read_executorch_kernels(c, o, value);
    } else if (same(name, "prepare")) {
        if (value->kind == MAPPING)
            read_functions(c, o, value, what, o->prepares);
        else
            o->prepares[FR_BACKEND_CPU] = read_kernel_name(c, value);
    } else if (same(name, "plan")) {
        o->plan = read_kernel_name(c, value);
    } else if (same(name, "reference")) {
        o->refers_to_previous = value->kind == SCALAR && same(value->text, "previous");
        if (!o->refers_to_previous) o->reference = read_python_function(c, lib, value, what);
    } else if (same(name, "defined_by")) {
        o->defined_by = read_module_name(c, value);
    } else if (same(name, "fake")) {
        o->fake = read_python_function(c, lib, value, what);
    } else if (same(name, "compare")) {
        o->compare = read_python_function(c, lib, value, what);
    } else if (same(name, "out")) {
        o->wants_out = as_bool(c, value, what);
    } else if (same(name, "inline")) {
        o->inlined = as_bool(c, value, what);
    } else if (same(name, "device_check")) {
        const char *check = read_choice(c, value, what, "NoCheck ExactSame");
        o->mixed_devices = check && same(check, "NoCheck");
    } else if (same(name, "element_check")) {
        const char *check = read_choice(c, value, what, "NoCheck OnHost");
        o->guards_elements = check && same(check, "NoCheck");
    } else if (same(name, "tags")) {
        EACH (const node *, item, as_list(c, value, what)->children) {
            const char *tag = read_choice(c, *item, "a tag", TAGS);
            if (tag && !contains(o->tags, tag)) PUSH(c->memory, o->tags, tag);
        }
    }
}

static uint64_t hash_node(uint64_t hash, const node *n) {
    hash = hash_text(hash, n->kind == SCALAR ? n->text : "(");
    EACH (const node *, child, n->children) hash = hash_node(hash, *child);
    return hash_text(hash, ")");
}

/* torch_npu also lists ATen's operators by name alone, and ExecuTorch under `op`. */
static const node *find_schema(compiler *c, const node *entry, bool foreign) {
    const node *func = entry->kind == MAPPING ? lookup(entry, "func") : NULL;
    const node *name = entry->kind == MAPPING ? lookup(entry, "op") : foreign ? entry : NULL;
    if (func && !(foreign && func->kind == SCALAR && *func->text && !strpbrk(func->text, "( "))) return func;
    if (func) name = func;
    if (name && name->kind == SCALAR) {
        note(c, at(name), "`%s` has no schema here, and is passed over", name->text);
        return NULL;
    }
    const char *hint = "";
    if (entry->kind == MAPPING)
        EACH_PAIR (key, value, entry)
            if (*suggest(c->memory, key->text, split_words(c->memory, "func")))
                hint = format(c->memory, ", not `%s`", key->text);
    error(c, at(entry), "an operator needs a `func` key with its schema%s", hint);
    return NULL;
}

op *read_operator(compiler *c, library *lib, const node *entry, const node *func, const op *defaults) {
    if (lib->ops.count > MAX_OPERATORS || c->errors > MAX_ERRORS) return NULL;
    op *o = NEW(c->memory, op);
    *o = *defaults;
    o->entry = entry;
    o->schema = parse_schema(c, func);
    o->digest = HASH_START;
    bool within_limits = true;
    EACH_PAIR (key, value, entry) {
        if (lib->only_schemas) break;
        if (value->children.count > (value->kind == MAPPING ? 2 : 1) * MAX_ENTRY_ITEMS)
            within_limits =
                error(c, at(key), "`%s` has more than the limit of %d items", key->text, MAX_ENTRY_ITEMS);
        else
            read_key(c, lib, o, key, value);
        if (!is_among(key->text, "doc samples tolerance ranges draw special_values flops compare "
                                 "surrogate_gradients jax_backward"))
            o->digest = hash_node(hash_node(o->digest, key), value);
    }
    if (!o->schema || !within_limits) return NULL;
    EACH (named_text, type, o->shared_types)
        o->digest = hash_node(hash_text(o->digest, type->name.text), type->text);
    if (o->lender)
        o->digest = hash_text(o->digest, format(c->memory, "%llx", (unsigned long long)o->lender->digest));
    if (*o->schema->ns) o->ns = o->schema->ns;
    if (lib->ops.count == MAX_OPERATORS)
        error(c, at(func), "a library has at most %d operators", MAX_OPERATORS);
    PUSH(c->memory, lib->ops, o);
    return o;
}

void read_entry(compiler *c, library *lib, const node *entry, const op *defaults) {
    if (lib->ops.count > MAX_OPERATORS || c->errors > MAX_ERRORS) return;
    const node *func = find_schema(c, entry, defaults->foreign);
    if (func) read_operator(c, lib, entry, func, defaults);
}
