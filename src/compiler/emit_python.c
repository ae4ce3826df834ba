/* __init__.py: fake kernels, gradient formulas and typed wrappers. Its own names begin with _fr. */
#include "emit.h"

const char *shipped_path(arena *memory, const library *lib, int file) {
    const char *path = lib->python_files.items[file].path, *slash = strrchr(path, '/');
    return format(memory, "references/%d_%s", file, slash ? slash + 1 : path);
}

static const char *annotation(arena *memory, const schema_type *type, bool of_result) {
    static const char *const names[][2] = {{"Tensor", "torch.Tensor"},
                                           {"float", "float"},
                                           {"bool", "bool"},
                                           {"Scalar", "complex"},
                                           {"Generator", "torch.Generator"},
                                           {"str", "str"},
                                           {"ScalarType", "torch.dtype"},
                                           {"Device", "torch.device"},
                                           {"Layout", "torch.layout"},
                                           {"MemoryFormat", "torch.memory_format"}};
    if (type->kind == OPTIONAL)
        return format(memory, "%s | None", annotation(memory, type->inner, of_result));
    if (type->kind == LIST) {
        bool takes_one = !of_result && type->length >= 0 && same(type->inner->name, "int");
        return format(memory, "%s[%s]%s", of_result ? "list" : "_fr.Sequence",
                      annotation(memory, type->inner, of_result), takes_one ? " | int" : "");
    }
    if (!of_result && same(type->name, "Device")) return "torch.device | str";
    for (int i = 0; i < COUNT(names); i++)
        if (same(type->name, names[i][0])) return names[i][1];
    return "int";
}

static const char *default_value(arena *memory, const constant *value, const schema_type *type) {
    const char *leaf = leaf_of(type)->name;
    strings items = {0};
    switch (value->kind) {
    case CONSTANT_BOOL: return value->integer ? "True" : "False";
    case CONSTANT_REAL: return print_real(memory, value->real);
    case CONSTANT_STRING: return json_string(memory, value->text);
    case CONSTANT_INT:
        if (same(leaf, "ScalarType"))
            return format(memory, "torch.%s", split_words(memory, dtype_word(value->integer)).items[0]);
        if (is_among(leaf, "Layout MemoryFormat"))
            return same(leaf, "Layout") ? "torch.strided" : "torch.contiguous_format";
        if (required(type)->kind != LIST) return format(memory, "%lld", (long long)value->integer);
        for (int64_t i = 0; i < required(type)->length; i++)
            PUSH(memory, items, format(memory, "%lld", (long long)value->integer));
        return python_tuple(memory, items);
    case CONSTANT_LIST:
        EACH (constant, item, value->items) PUSH(memory, items, default_value(memory, item, leaf_of(type)));
        return python_tuple(memory, items);
    default: return "None";
    }
}

static const char *public_name(const op *o, const param *p) {
    return same(p->name, "self") && !find_symbol(declaration_of(o), "input") ? "input" : p->symbol->field;
}

static int count_outs(const op *o) {
    int count = 0;
    EACH (param, p, o->arguments) count += p->is_out;
    return count;
}

/* Several outs are one Python argument, out=(a, b). */
static bool packs_outs(const op *o) {
    const symbol *named = find_symbol(declaration_of(o), "out");
    bool name_is_free =
        !named || named->origin != FROM_ARGUMENT || o->arguments.items[named->argument].is_out;
    return o->base || (count_outs(o) > 1 && name_is_free);
}

static const char *out_annotation(arena *memory, const op *o) {
    strings outs = {0};
    EACH (param, p, o->arguments)
        if (p->is_out) PUSH(memory, outs, annotation(memory, p->declared->type, false));
    return outs.count == 1 ? outs.items[0] : format(memory, "tuple[%s]", join(memory, outs, ", "));
}

static const char *signature(arena *memory, const op *o) {
    strings parts = {0}, results = {0};
    EACH (param, p, o->arguments) {
        const parameter *d = p->declared;
        if (d->keyword_only && !contains(parts, "*")) PUSH(memory, parts, "*");
        if (p->is_out && packs_outs(o)) continue;
        const char *fallback = d->fallback.kind == NO_DEFAULT
                                   ? ""
                                   : format(memory, " = %s", default_value(memory, &d->fallback, d->type));
        const char *number = contains(declaration_of(o)->numbers, p->name) ? " | complex" : "";
        PUSH(memory, parts,
             format(memory, "%s: %s%s%s", public_name(o, p), annotation(memory, d->type, false), number,
                    fallback));
    }
    if (o->out && !contains(parts, "*")) PUSH(memory, parts, "*");
    if (o->out)
        PUSH(memory, parts, format(memory, "out: %s | None = None", out_annotation(memory, o->out)));
    else if (packs_outs(o))
        PUSH(memory, parts, format(memory, "out: %s", out_annotation(memory, o)));
    EACH (param, p, o->results) PUSH(memory, results, annotation(memory, p->declared->type, true));
    const char *returns = results.count == 0   ? "None"
                          : results.count == 1 ? results.items[0]
                                               : format(memory, "tuple[%s]", join(memory, results, ", "));
    return format(memory, "(%s) -> %s", join(memory, parts, ", "), returns);
}

static void emit_dispatch(writer *w, const op *o) {
    arena *memory = w->memory;
    strings values = {0}, positional = {0}, tensors = {0};
    bool packed = packs_outs(o), several = packed && count_outs(o) > 1;
    int out = 0;
    if (several) line(w, "_fr.check_outs(\"%s\", out, %d)", o->label, count_outs(o));
    EACH (param, p, o->arguments) {
        const char *value = !p->is_out || !packed ? public_name(o, p)
                            : several             ? format(memory, "out[%d]", out++)
                                                  : "out";
        PUSH(memory, positional, value);
        if (!p->declared->keyword_only)
            PUSH(memory, values, value);
        else
            PUSH(memory, values,
                 format(memory, p->symbol->field == p->symbol->name ? "%s=%s" : "**{\"%s\": %s}", p->name,
                        value));
        if (holds_tensors(p))
            PUSH(memory, tensors, is_list(p) ? format(memory, "*_fr.tensors(%s)", value) : value);
    }
    open_block(w, "if not (_fr_compiling() or _fr_watched(%s)):", join(memory, tensors, ", "));
    open_block(w, "try:");
    line(w, "return _fr_%s.direct(%s)", o->c_name, join(memory, positional, ", "));
    close_block(w, NULL);
    open_block(w, "except _fr.CallError:");
    open_block(w, "if _fr_%s.converts(%s):", o->c_name, join(memory, positional, ", "));
    line(w, "raise");
    for (int level = 0; level < 3; level++) close_block(w, NULL);
    if (o->formulas.count) {
        open_block(w, "if not _fr_compiling() and (_fr_apply := _fr_%s.shortcut(%s)):", o->c_name,
                   join(memory, positional, ", "));
        line(w, "return _fr_apply(_fr_%s.direct, %s)", o->c_name, join(memory, positional, ", "));
        close_block(w, NULL);
    }
    line(w, "return _fr_%s.public(%s)", o->c_name, join(memory, values, ", "));
}

static const char *documentation(arena *memory, const op *o) {
    writer w = {.memory = memory};
    if (o->doc) {
        size_t length = strlen(o->doc);
        while (length && is_space(o->doc[length - 1])) length--;
        put(&w, "%.*s\n\n", (int)length, o->doc);
    }
    put(&w, "%s::%s\n", o->registered_ns, define_schema(memory, o->schema));
    EACH (param, p, o->arguments)
        if (p->pattern) put(&w, "    %s: %s\n", p->name, p->pattern->text);
    EACH (param, p, o->results)
        if (p->pattern) put(&w, "    %s: %s\n", p->name, p->pattern->text);
    const steps lists[] = {o->bind, o->elements, o->describe};
    for (int i = 0; i < COUNT(lists); i++)
        EACH (step, s, lists[i])
            if (is_requirement(s)) put(&w, "    requires %s\n", s->clause.text);
    return text_of(&w);
}

static void emit_wrapper(writer *w, const op *o, const char *name) {
    open_block(w, "\n\ndef %s%s:", name, signature(w->memory, o));
    write_docstring(w, documentation(w->memory, o));
    if (o->out) {
        open_block(w, "if out is not None:");
        emit_dispatch(w, o->out);
        close_block(w, NULL);
    }
    emit_dispatch(w, o);
    close_block(w, NULL);
}

static void emit_overloads(writer *w, const op *first) {
    arena *memory = w->memory;
    strings choices = {0}, docs = {0};
    for (const op *o = first; o; o = o->next_overload) {
        emit_wrapper(w, o, format(memory, "_fr_%s_wrapper", o->c_name));
        PUSH(memory, choices, format(memory, "(_fr_%s, _fr_%s_wrapper)", o->c_name, o->c_name));
        PUSH(memory, docs, documentation(memory, o));
    }
    line(w, "\n\n_fr_%s_overloads = _fr.Overloads(%s)\n", first->c_name, join(memory, choices, ", "));
    for (const op *o = first; o; o = o->next_overload)
        line(w, "\n@_fr.overload\ndef %s%s: ...", o->python_name, signature(memory, o));
    open_block(w, "\ndef %s(*args: _fr.Value, **kwargs: _fr.Value) -> _fr.Value:", first->python_name);
    write_docstring(w, join(memory, docs, "\n"));
    line(w, "return _fr_%s_overloads.choose(args, kwargs)(*args, **kwargs)", first->c_name);
    close_block(w, NULL);
}

static const char *untyped_parameters(arena *memory, strings names) {
    strings parts = {0};
    EACH (const char *, name, names) PUSH(memory, parts, format(memory, "%s: _fr.Value", *name));
    return join(memory, parts, ", ");
}

static const char *quoted_tuple(arena *memory, strings words) {
    strings quoted = {0};
    EACH (const char *, word, words) PUSH(memory, quoted, json_string(memory, *word));
    return python_tuple(memory, quoted);
}

static const char *emit_fake(writer *w, const op *o, strings arguments) {
    strings results = {0};
    EACH (param, p, o->results)
        if (p->symbol) PUSH(w->memory, results, p->symbol->field);
    if (results.count == 0) return NULL;
    open_block(w, "\n\ndef _fr_%s_fake(_fr_device: torch.device, %s) -> _fr.Value:", o->c_name,
               untyped_parameters(w->memory, arguments));
    emit_python_bindings(w, o, true);
    line(w, "return %s", python_tuple(w->memory, results));
    close_block(w, NULL);
    return format(w->memory, "describe=_fr_%s_fake", o->c_name);
}

/* Only the contract's names that a formula uses are computed for it. */
static const char *emit_names(writer *w, const op *o, strings arguments) {
    strings pairs = {0};
    EACH (symbol *, s, o->symbols) {
        if ((is_used(o->formulas, *s) || is_used(o->tangents, *s)) && (*s)->origin > FROM_RESULT)
            PUSH(w->memory, pairs, format(w->memory, "\"%s\": %s", (*s)->name, (*s)->field));
    }
    if (pairs.count == 0) return NULL;
    open_block(w, "\n\ndef _fr_%s_names(%s) -> _fr.Value:", o->c_name,
               untyped_parameters(w->memory, arguments));
    emit_python_bindings(w, o, false);
    line(w, "return {%s}", join(w->memory, pairs, ", "));
    close_block(w, NULL);
    return format(w->memory, "names=_fr_%s_names", o->c_name);
}

/* A function of the arguments that gives a value of the contract's. */
static const char *emit_value(writer *w, const op *o, strings arguments, const char *key, clause value) {
    if (!value.expr) return NULL;
    const bool is_name = value.expr->kind == EXPR_NAME; /* one that binds has no symbol */
    open_block(w, "\n\ndef _fr_%s_%s(%s) -> _fr.Value:", o->c_name, key,
               untyped_parameters(w->memory, arguments));
    emit_python_bindings(w, o, false);
    line(w, "return %s",
         is_name ? find_symbol(o, value.expr->text)->field
                 : python_expression(w->memory, value.expr, IS_ZERO));
    close_block(w, NULL);
    return format(w->memory, "%s=_fr_%s_%s", key, o->c_name, key);
}

static const char *place_of_function(arena *memory, const library *lib, python_function function) {
    return format(memory, "(%s, \"%s\")", json_string(memory, shipped_path(memory, lib, function.file)),
                  function.name);
}

static const char *emit_formulas(writer *w, const library *lib, const op *o, formulas all, const char *role,
                                 const char *key) {
    arena *memory = w->memory;
    strings made = {0};
    EACH (formula, f, all) {
        const char *function = f->text ? format(memory, "_fr_%s_%s%d", o->c_name, role, made.count) : "None";
        if (f->text) {
            open_block(w, "\n\ndef %s(%s) -> _fr.Value:", function, untyped_parameters(memory, f->uses));
            line(w, "return %s", f->text);
            close_block(w, NULL);
        }
        if (f->function.name) function = place_of_function(memory, lib, f->function);
        PUSH(memory, made,
             format(memory, "%s(%s, %s, %s)", f->function.name ? "_fr_library.formula" : "_fr.Formula",
                    quoted_tuple(memory, f->inputs), quoted_tuple(memory, f->uses), function));
    }
    return made.count ? format(memory, "%s=%s", key, python_tuple(memory, made)) : NULL;
}

static const char *words_option(arena *memory, const char *key, strings words) {
    return words.count ? format(memory, "%s=%s", key, quoted_tuple(memory, words)) : NULL;
}

static const char *function_option(arena *memory, const library *lib, const char *key,
                                   python_function function) {
    return function.name ? format(memory, "%s=%s", key, place_of_function(memory, lib, function)) : NULL;
}

static void emit_declaration(writer *w, const library *lib, const op *o) {
    arena *memory = w->memory;
    strings arguments = {0};
    EACH (param, p, o->arguments) PUSH(memory, arguments, p->symbol->field);
    const char *fake = emit_fake(w, o, arguments), *names = emit_names(w, o, arguments),
               *gradients = emit_formulas(w, lib, o, o->formulas, "backward", "formulas"),
               *tangents = emit_formulas(w, lib, o, o->tangents, "jvp", "tangents"),
               *flops = emit_value(w, o, arguments, "flops", o->flops),
               *run = emit_value(w, o, arguments, "run", o->run);
    const char *options[] = {
        format(memory, "digest=\"%016llx\"", (unsigned long long)o->digest),
        fake,
        names,
        gradients,
        tangents,
        flops,
        run,
        o->defined_by ? format(memory, "defined_by=\"%s\"", o->defined_by) : NULL,
        o->refers_to_previous ? "refers_to_previous=True" : NULL,
        words_option(memory, "constants", o->constants),
        words_option(memory, "one_call", o->batchable),
        words_option(memory, "numbers", o->numbers),
        function_option(memory, lib, "vmap", o->vmap),
        function_option(memory, lib, "reference", o->reference),
        function_option(memory, lib, "fake", o->fake),
        function_option(memory, lib, "compare", o->compare),
        words_option(memory, "tags", o->tags),
        o->autocast ? format(memory, "autocast=%s", o->autocast) : NULL,
        o->inlined ? "inline=True" : NULL,
        o->python_keywords && !o->in_aten ? "python_keywords=True" : NULL,
        o->is_optional ? "optional=True" : NULL,
    };
    if (o->in_aten)
        open_block(w, "\n\n_fr_library.aten_kernel(");
    else
        open_block(w, "\n\n_fr_%s = _fr_library.operator(", o->c_name);
    line(w, "\"%s\",", o->name);
    for (int i = 0; i < COUNT(options); i++)
        if (options[i]) line(w, "%s,", options[i]);
    close_block(w, ")");
    if (o->out)
        line(w, "_fr_%s = _fr_library.out_operator(\"%s\", \"%s\")", o->out->c_name, o->out->name, o->name);
}

static void emit_extension(writer *w, const op *o) {
    line(w, "_fr_library.extend(\"%s\", digest=\"%016llx\")", o->name,
         (unsigned long long)declaration_of(o)->digest);
    if (o->out) emit_extension(w, o->out);
}

void emit_stub(writer *w, const library *lib) {
    line(w, "# %s", generated_notice(w->memory, lib));
    line(w, "# mypy: disable-error-code=\"overload-overlap, overload-cannot-match\"");
    line(w, "import torch\n\nimport ferrule._abi1 as _fr");
    EACH (op *, first, lib->ops)
        for (const op *o = (*first)->first_overload ? *first : NULL; o; o = o->next_overload) {
            open_block(w, "\n%sdef %s%s:", (*first)->next_overload ? "@_fr.overload\n" : "", o->python_name,
                       signature(w->memory, o));
            write_docstring(w, documentation(w->memory, o));
            close_block(w, NULL);
        }
}

/* The quoted names of a wrapper's operators, or NULL if one of them always exists. */
static const char *optional_operators(arena *memory, const op *first) {
    strings names = {0};
    for (const op *o = first; o; o = o->next_overload) {
        if (!o->is_optional) return NULL;
        PUSH(memory, names, json_string(memory, o->name));
    }
    return join(memory, names, ", ");
}

void emit_python(writer *w, const library *lib) {
    line(w, "# %s", generated_notice(w->memory, lib));
    line(w, "# mypy: disable-error-code=\"no-any-return, overload-overlap, overload-cannot-match\"");
    write_docstring(w,
                    lib->doc ? lib->doc : format(w->memory, "The operators of the %s library.", lib->name));
    line(w, "\nfrom __future__ import annotations\n\nimport torch\n\nimport ferrule._abi1 as _fr\n");
    line(w, "_fr_compiling = _fr.compiling\n_fr_watched = _fr.watched");
    line(w, "_fr_library = _fr.Library(__file__, \"lib%s_ops.so\"%s)", lib->name,
         is_renamed(lib) ? format(w->memory, ", renamed_from=\"%s\"", lib->name) : "");
    strings names = {0}, optional = {0};
    if (lib->device_name)
        line(w, "_fr_library.device(\"%s\", count=%d, falls_back=%s)", lib->device_name,
             lib->device_count ? lib->device_count : 1, lib->falls_back ? "True" : "False");
    EACH (op *, o, lib->ops) {
        if (lib->extends)
            emit_extension(w, *o);
        else
            emit_declaration(w, lib, *o);
    }
    EACH (op *, each, lib->ops) {
        const op *o = *each;
        if (!o->first_overload || lib->extends) continue;
        PUSH(w->memory, names, json_string(w->memory, o->python_name));
        const char *operators = optional_operators(w->memory, o);
        if (operators)
            PUSH(w->memory, optional, format(w->memory, "\"%s\": (%s,)", o->python_name, operators));
        if (o->next_overload)
            emit_overloads(w, o);
        else
            emit_wrapper(w, o, o->python_name);
        line(w, "\n\n_fr.script_as(%s, \"%s::%s\")", o->python_name, o->registered_ns, o->schema->name);
    }
    line(w, "\n\n__all__ = [%s]\n", join(w->memory, names, ", "));
    if (optional.count)
        line(w, "_fr_library.drop_undefined(globals(), {%s})", join(w->memory, optional, ", "));
    line(w, "_fr_library.register()");
    if (lib->layers.name)
        line(w, "layers = _fr_library.file(%s).module",
             json_string(w->memory, shipped_path(w->memory, lib, lib->layers.file)));
}
