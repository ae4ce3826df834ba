/* <library>_glue.c: each operator's contract, and the table that describes the library to a runtime. */
#include "emit.h"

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

static const char *entry_point(writer *w, const library *lib, const op *o, const char *name,
                               const char *qualifier) {
    if (!lib->tiered_sources.count) return name;
    line(w, "FR_TIERED_KERNEL(%s, %s%s_args)", name, qualifier, o->c_name);
    return format(w->memory, "%s_fr_select", name);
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
    if (o->prepare.name) {
        const char *function = entry_point(w, lib, o, o->prepare.name, "");
        open_step(w, o, "prepare");
        PUSH(memory, fields, close_step(w, o, "prepare", format(memory, "%s(ctx, a)", function)));
    }
    if (o->describe.count) {
        open_step(w, o, "describe");
        emit_c_steps(w, o, o->describe);
        PUSH(memory, fields, close_step(w, o, "describe", "FR_OK"));
    }
    for (int i = 0; i < FR_BACKEND_END; i++) {
        const char *name = o->kernels[i].name;
        PUSH(memory, kernels, name ? format(memory, "fr_run_%s", name) : "NULL");
        if (!name || repeats_kernel(o, i)) continue;
        const char *function = entry_point(w, lib, o, name, "const ");
        line(w, "static fr_status fr_run_%s(fr_context *ctx, const void *args) { return %s(ctx, args); }\n",
             name, function);
    }
    PUSH(memory, fields, format(memory, ".kernels = {%s},", join(memory, kernels, ", ")));
    return fields;
}

static const char *flags_of(arena *memory, const param *p, bool is_result) {
    strings flags = {0};
    if (p->written && !is_result) PUSH(memory, flags, "FR_PARAM_WRITTEN");
    if (p->viewed || (p->pattern && p->pattern->nocopy)) PUSH(memory, flags, "FR_PARAM_NOCOPY");
    if (p->is_out) PUSH(memory, flags, "FR_PARAM_OUT");
    if (!is_result && (holds_tensors(p) ? same(p->name, "self") : p->code[is_optional(p)] == FR_TYPE_DEVICE))
        PUSH(memory, flags, "FR_PARAM_GUARD");
    if (p->symbol && p->symbol->origin == FROM_RESULT) PUSH(memory, flags, "FR_PARAM_DESCRIBED");
    if (p->is_view) PUSH(memory, flags, "FR_PARAM_VIEW");
    return flags.count ? join(memory, flags, " | ") : "0";
}

static const char *emit_params(writer *w, const op *o, params list, const char *role) {
    static const char *const layouts[] = {"FR_CONTIGUOUS", "FR_DENSE_LAST", "FR_CHANNELS_LAST", "FR_STRIDED"};
    arena *memory = w->memory;
    if (list.count == 0) return "NULL";
    const char *type = declaration_of(o)->c_name;
    open_block(w, "static const fr_param fr_%s_%s[] = {", o->c_name, role);
    EACH (param, p, list) {
        const symbol *s = p->symbol;
        const char *offset =
            s ? format(memory, "offsetof(%s_args, %s%s)", type, s->field, s->words.count ? "_text" : "")
              : "-1";
        const char *presence =
            s && s->has_flag ? format(memory, "offsetof(%s_args, has_%s)", type, s->field) : "-1";
        line(w, "{\"%s\", \"%s\", %s, %s, %s, %s, %d, 0},", p->name, p->code,
             flags_of(memory, p, same(role, "results")),
             layouts[p->pattern  ? p->pattern->layout
                     : p->viewed ? FR_STRIDED
                                 : FR_CONTIGUOUS],
             offset, presence, p->argument);
    }
    close_block(w, "};");
    return format(memory, "fr_%s_%s", o->c_name, role);
}

static void emit_descriptor(writer *w, const op *o, strings functions) {
    const op *declared = declaration_of(o);
    const char *arguments = emit_params(w, o, o->arguments, "arguments"),
               *results = emit_params(w, o, o->results, "results");
    open_block(w, "static const fr_op fr_%s_descriptor = {", o->c_name);
    line(w, ".abi_version = FR_ABI_VERSION,");
    if (declared->mixed_devices || declared->data_dependent)
        line(w, ".flags = %s | %s,", declared->mixed_devices ? "FR_OP_MIXED_DEVICES" : "0",
             declared->data_dependent ? "FR_OP_DATA_DEPENDENT" : "0");
    line(w, ".name = \"%s\",", o->name);
    line(w, ".label = \"%s\",", o->label);
    line(w, ".schema = %s,", c_string(w->memory, define_schema(w->memory, o->schema)));
    line(w, ".arguments = %s,", arguments);
    line(w, ".results = %s,", results);
    line(w, ".argument_count = %d,", o->arguments.count);
    line(w, ".result_count = %d,", o->results.count);
    line(w, ".args_size = sizeof(%s_args),", declared->c_name);
    EACH (const char *, field, functions) line(w, "%s", *field);
    close_block(w, "};");
    line(w, "FR_EXPORT const fr_op *%s_op(void);", o->c_name);
    line(w, "const fr_op *%s_op(void) { return &fr_%s_descriptor; }\n", o->c_name, o->c_name);
}

void emit_glue(writer *w, const library *lib) {
    line(w, "/* %s */", generated_notice(w->memory, lib));
    line(w, "#include \"%s.h\"\n\n#include <ferrule/glue.h>\n", lib->name);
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
    open_block(w, "const fr_library *ferrule_library(void) {");
    line(w, "static const fr_library library = {FR_ABI_VERSION, %d, \"%s\", fr_descriptors};", count,
         lib->name);
    line(w, "return &library;");
    close_block(w, "}");
}
