/* <library>_glue.c: each operator's contract, and the table that describes the library to a runtime. */
#include "emit.h"

static const char *const BACKENDS[] = {"FR_BACKEND_CPU", "FR_BACKEND_CUDA", "FR_BACKEND_PRIVATE_USE1",
                                       "FR_BACKEND_COMPOSITE"};

static bool has_cuda_sources(const library *lib) {
    EACH (located, file, lib->sources)
        if (same(strrchr(file->path, '.'), ".cu")) return true;
    EACH (typed_source, typed, lib->typed_sources)
        if (same(strrchr(typed->file.path, '.'), ".cu")) return true;
    return false;
}

static void open_step(writer *w, const op *o, const char *step_name) {
    open_block(w, "static fr_status fr_%s_%s(fr_context *ctx, const fr_value *in, void *args) {", o->c_name,
               step_name);
    line(w, "%s_args *a = args;", o->c_name);
    line(w, "(void)ctx, (void)in, (void)a;");
}

static const char *close_step(writer *w, const op *o, const char *step_name, const char *result) {
    line(w, "return %s;", result);
    close_block(w, "}");
    blank_line(w);
    return format(w->memory, ".%s = fr_%s_%s,", step_name, o->c_name, step_name);
}

/* Several back ends may name one function. */
static void select_functions(writer *w, const library *lib, const op *o, const kernel *functions,
                             const char *qualifier, const char **selected) {
    for (int i = 0; i < FR_BACKEND_END; i++) {
        const char *name = selected[i] = functions[i].name;
        if (!name || functions[i].optional) continue;
        int first = 0;
        while (!functions[first].name || !same(functions[first].name, name)) first++;
        selected[i] = first < i ? selected[first] : emit_selection(w, lib, o, name, qualifier);
    }
}

static const char *emit_prepare(writer *w, const library *lib, const op *o) {
    const char *functions[FR_BACKEND_END] = {0};
    if (!lib->extends) select_functions(w, lib, o, o->prepares, "", functions);
    open_step(w, o, "prepare");
    for (int i = FR_BACKEND_CPU + 1; i < FR_BACKEND_END; i++)
        if (functions[i])
            line(w, "if (fr_backend_of(ctx->device) == %s) return %s(ctx, a);", BACKENDS[i], functions[i]);
    return close_step(w, o, "prepare",
                      functions[FR_BACKEND_CPU] ? format(w->memory, "%s(ctx, a)", functions[FR_BACKEND_CPU])
                                                : "fr_fail(ctx, \"has no `prepare` for this device\")");
}

static const char *emit_kernel(writer *w, const library *lib, const op *o, int backend,
                               const char *function) {
    const kernel *k = &o->kernels[backend];
    if (!k->name) return "NULL";
    if (k->optional) {
        line(w, "#pragma weak %s\n", k->name);
        return format(w->memory, "(fr_kernel)%s", k->name);
    }
    if (!repeats_function(o->kernels, backend))
        line(w, "static fr_status fr_run_%s(fr_context *ctx, const void *args) { return %s(ctx, args); }\n",
             k->name, function);
    if (!has_cuda_sources(lib) || (backend != FR_BACKEND_CUDA && backend != FR_BACKEND_COMPOSITE))
        return format(w->memory, "fr_run_%s", k->name);
    line(w,
         "static fr_status fr_launch%d_%s(fr_context *ctx, const void *args) { return fr_launched(ctx, "
         "fr_run_%s, args); }\n",
         backend, k->name, k->name);
    return format(w->memory, "fr_launch%d_%s", backend, k->name);
}

/* Emits the operator's functions, and returns the lines of its descriptor that point to them. */
static strings emit_functions(writer *w, const library *lib, const op *o) {
    arena *memory = w->memory;
    strings fields = {0}, kernels = {0};
    if (o->bind.count || o->elements.count || o->describe.count) {
        open_step(w, o, "bind");
        EACH (symbol *, s, o->symbols)
            for (int i = 0; i < (*s)->words.count; i++)
                line(w, "if (fr_same_text(a->%s_text, %s)) a->%s = %s;", (*s)->field,
                     c_string(memory, (*s)->words.items[i]), (*s)->field, word_constant(memory, o, *s, i));
        emit_c_steps(w, o, o->bind);
        PUSH(memory, fields, close_step(w, o, "bind", "FR_OK"));
    }
    if (o->elements.count) {
        open_step(w, o, "check_elements");
        emit_c_element_checks(w, o);
        PUSH(memory, fields, close_step(w, o, "check_elements", "FR_OK"));
    }
    if (has_prepare(o)) PUSH(memory, fields, emit_prepare(w, lib, o));
    if (o->describe.count) {
        open_step(w, o, "describe");
        EACH (symbol *, s, o->symbols)
            if ((*s)->origin == FROM_PREPARE) line(w, "if (ctx->tracing) a->%s = FR_UNKNOWN;", (*s)->field);
        emit_c_steps(w, o, o->describe);
        PUSH(memory, fields, close_step(w, o, "describe", "FR_OK"));
    }
    if (o->plan.name && !lib->extends) {
        const char *plan = emit_selection(w, lib, o, o->plan.name, "");
        open_step(w, o, "plan");
        PUSH(memory, fields, close_step(w, o, "plan", format(memory, "%s(ctx, a)", plan)));
    }
    const char *selected[FR_BACKEND_END];
    select_functions(w, lib, o, o->kernels, "const ", selected);
    for (int i = 0; i < FR_BACKEND_END; i++) PUSH(memory, kernels, emit_kernel(w, lib, o, i, selected[i]));
    PUSH(memory, fields, format(memory, ".kernels = {%s},", join(memory, kernels, ", ")));
    PUSH(memory, fields, ".catcher = fr_catch,");
    return fields;
}

static bool has_checked_elements(arena *memory, const op *o, const param *p) {
    EACH (step, s, o->elements)
        EACH (const expr *, part, elements_of(memory, s->clause.expr))
            if ((*part)->symbol == p->symbol) return true;
    return false;
}

static const char *flags_of(arena *memory, const op *o, const param *p, bool of_result) {
    strings flags = {0};
    if (p->written && !of_result) PUSH(memory, flags, "FR_PARAM_WRITTEN");
    if (p->viewed || (p->pattern && p->pattern->nocopy)) PUSH(memory, flags, "FR_PARAM_NOCOPY");
    if (!of_result && p->declared->keyword_only) PUSH(memory, flags, "FR_PARAM_KEYWORD");
    if (p->is_out) PUSH(memory, flags, "FR_PARAM_OUT");
    if (!of_result && (holds_tensors(p) ? same(p->name, "self") : p->code[is_optional(p)] == FR_TYPE_DEVICE))
        PUSH(memory, flags, "FR_PARAM_GUARD");
    if (p->symbol && p->symbol->origin == FROM_RESULT) PUSH(memory, flags, "FR_PARAM_DESCRIBED");
    if (of_result && p->pattern && p->pattern->zeroed) PUSH(memory, flags, "FR_PARAM_ZEROED");
    if (p->pattern && p->pattern->is_handle) PUSH(memory, flags, "FR_PARAM_HANDLE");
    if (p->is_view) PUSH(memory, flags, "FR_PARAM_VIEW");
    if (has_checked_elements(memory, declaration_of(o), p)) PUSH(memory, flags, "FR_PARAM_ELEMENTS");
    return flags.count ? join(memory, flags, " | ") : "0";
}

/* Of the symbol's field and of its flag, in the kernel's struct. */
static const char *offsets_of(arena *memory, const op *o, const symbol *s) {
    if (!s) return "-1, -1";
    const char *type = declaration_of(o)->c_name;
    return format(memory, "offsetof(%s_args, %s%s), %s", type, s->field, s->words.count ? "_text" : "",
                  s->has_flag ? format(memory, "offsetof(%s_args, has_%s)", type, s->field) : "-1");
}

static const char *emit_params(writer *w, const op *o, params list, const char *role) {
    static const char *const layouts[] = {"FR_CONTIGUOUS", "FR_DENSE_LAST", "FR_CHANNELS_LAST", "FR_STRIDED"};
    arena *memory = w->memory;
    if (list.count == 0) return "NULL";
    open_block(w, "static const fr_param fr_%s_%s[] = {", o->c_name, role);
    EACH (param, p, list) {
        line(w, "{\"%s\", \"%s\", %s, %s, %s, %d, %lld},", p->name, p->code,
             flags_of(memory, o, p, same(role, "results")),
             layouts[p->pattern                          ? p->pattern->layout
                     : p->viewed || o->takes_any_strides ? FR_STRIDED
                                                         : FR_CONTIGUOUS],
             offsets_of(memory, o, p->symbol), p->argument,
             (long long)fr_max(required(p->declared->type)->length, 0));
    }
    close_block(w, "};");
    return format(memory, "fr_%s_%s", o->c_name, role);
}

static int emit_names(writer *w, const op *o) {
    strings names = {0};
    EACH (symbol *, s, o->symbols)
        if ((*s)->origin > FROM_RESULT && (is_used(o->formulas, *s) || is_used(o->jax_formulas, *s)))
            PUSH(w->memory, names,
                 format(w->memory, "{\"%s\", \"%s\", 0, FR_CONTIGUOUS, %s, -1, 0}", (*s)->name,
                        symbol_code(o, *s), offsets_of(w->memory, o, *s)));
    if (names.count)
        line(w, "static const fr_param fr_%s_names[] = {%s};", o->c_name, join(w->memory, names, ", "));
    return names.count;
}

static strings operator_flags(arena *memory, const op *o) {
    strings flags = {0};
    if (o->mixed_devices) PUSH(memory, flags, "FR_OP_MIXED_DEVICES");
    if (o->data_dependent) PUSH(memory, flags, "FR_OP_DATA_DEPENDENT");
    if (o->in_aten) PUSH(memory, flags, "FR_OP_ATEN");
    if (contains(o->tags, "nondeterministic_seeded")) PUSH(memory, flags, "FR_OP_RANDOM");
    for (int i = FR_BACKEND_CPU + 1; i < FR_BACKEND_END; i++) {
        if (o->guards_elements && o->kernels[i].name)
            PUSH(memory, flags, format(memory, "FR_OP_GUARDS_ELEMENTS(%s)", BACKENDS[i]));
        if (o->prepares[i].name) PUSH(memory, flags, format(memory, "FR_OP_PREPARES(%s)", BACKENDS[i]));
    }
    return flags;
}

static void emit_descriptor(writer *w, const op *o, strings functions) {
    const op *declared = declaration_of(o);
    const char *arguments = emit_params(w, o, o->arguments, "arguments"),
               *results = emit_params(w, o, o->results, "results");
    const bool has_defaults = emit_defaults(w, o);
    const int names = emit_names(w, o);
    open_block(w, "static const fr_op fr_%s_descriptor = {", o->c_name);
    line(w, ".abi_version = FR_ABI_VERSION,");
    const strings flags = operator_flags(w->memory, declared);
    if (flags.count) line(w, ".flags = %s,", join(w->memory, flags, " | "));
    line(w, ".name = \"%s\",", o->name);
    line(w, ".label = \"%s\",", o->label);
    line(w, ".schema = %s,", c_string(w->memory, define_schema(w->memory, o->schema)));
    line(w, ".arguments = %s,", arguments);
    line(w, ".results = %s,", results);
    line(w, ".argument_count = %d,", o->arguments.count);
    line(w, ".result_count = %d,", o->results.count);
    line(w, ".args_size = sizeof(%s_args),", declared->c_name);
    EACH (const char *, field, functions) line(w, "%s", *field);
    if (has_defaults) line(w, ".defaults = fr_%s_defaults,", o->c_name);
    if (names) line(w, ".names = fr_%s_names, .name_count = %d,", o->c_name, names);
    close_block(w, "};");
    line(w, "FR_EXPORT const fr_op *%s_op(void);", o->c_name);
    line(w, "const fr_op *%s_op(void) { return &fr_%s_descriptor; }\n", o->c_name, o->c_name);
}

/* One for each device. */
static void emit_allocators(writer *w, const library *lib) {
    strings each = {0};
    for (int i = 0; i < lib->device_count; i++) {
        line(w, "static void *fr_allocate_%d(int64_t bytes) { return %s(bytes, %d); }", i, lib->allocate.name,
             i);
        line(w, "static void fr_release_%d(void *memory) { %s(memory, %d); }", i, lib->release.name, i);
        PUSH(w->memory, each, format(w->memory, "{fr_allocate_%d, fr_release_%d}", i, i));
    }
    if (!each.count)
        PUSH(w->memory, each, format(w->memory, "{%s, %s}", lib->allocate.name, lib->release.name));
    line(w, "static const fr_allocator fr_memory[] = {%s};\n", join(w->memory, each, ", "));
}

void emit_glue(writer *w, const library *lib) {
    line(w, "/* %s */", generated_notice(w->memory, lib));
    line(w, "#include \"%s.h\"\n\n#include <ferrule/glue.h>\n", lib->name);
    if (has_cuda_sources(lib)) line(w, "FR_LAUNCH_CHECK\n");
    int count = 0;
    EACH (op *, each, lib->ops) {
        const op *o = *each;
        line(w, "/* %s */\n", o->name);
        strings functions = emit_functions(w, lib, o);
        emit_descriptor(w, o, functions);
        if (o->out) emit_descriptor(w, o->out, functions);
        count += o->out ? 2 : 1;
    }
    open_block(w, "static const fr_op *const fr_descriptors[] = {");
    EACH (op *, o, lib->ops) {
        line(w, "&fr_%s_descriptor,", (*o)->c_name);
        if ((*o)->out) line(w, "&fr_%s_descriptor,", (*o)->out->c_name);
    }
    line(w, "NULL,");
    close_block(w, "};\n");
    if (lib->device_name) emit_allocators(w, lib);
    open_block(w, "const fr_library *ferrule_library(void) {");
    line(w, "static const fr_library library = {FR_ABI_VERSION, %d, \"%s\", fr_descriptors, %s};", count,
         registered_as(lib, lib->name), lib->device_name ? "fr_memory" : "NULL");
    line(w, "return &library;");
    close_block(w, "}");
}
