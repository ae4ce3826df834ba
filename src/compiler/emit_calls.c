/* <library>_calls.h: typed calls, for other kernels and for C programs. */
#include "emit.h"

static const char *member_of(const char *code) {
    static const char *const members[][2] = {
        {"fr_tensor ", "tensor"},      {"int64_t ", "integer"},    {"double ", "real"},
        {"bool ", "boolean"},          {"const char *", "string"}, {"fr_dtype ", "dtype"},
        {"fr_device ", "device"},      {"fr_ints ", "ints"},       {"fr_floats ", "floats"},
        {"fr_bools ", "bools"},        {"fr_tensors ", "tensors"}, {"fr_scalar ", "scalar"},
        {"fr_generator ", "generator"}};
    for (int i = 0; i < COUNT(members); i++)
        if (same(c_type(code), members[i][0])) return members[i][1];
    return "values";
}

/* A tensor, and any optional but a string, is passed by address, with NULL for None. */
static bool by_address(const param *p) {
    return same(p->code, "T") || (is_optional(p) && p->code[1] != FR_TYPE_STRING);
}

static const char *c_name_of(arena *memory, const param *p) {
    const char *name = p->symbol->field;
    return is_among(name, "ctx backend") || reserved(name, IN_CUDA) ? format(memory, "%s_", name) : name;
}

static bool returns_argument(const param *result) { return result->argument >= 0 && !result->is_view; }

static const char *parameter_list(arena *memory, const op *o, bool with_backend) {
    strings list = {0};
    PUSH(memory, list, with_backend ? "fr_context *ctx, fr_backend backend" : "fr_context *ctx");
    EACH (param, p, o->arguments)
        PUSH(memory, list,
             format(memory, by_address(p) ? "const %s*%s" : "%s%s", c_type(p->code), c_name_of(memory, p)));
    for (int i = 0; i < o->results.count; i++) {
        const param *p = &o->results.items[i];
        bool boxed = is_optional(p) && !same(p->code, "?T");
        if (!returns_argument(p))
            PUSH(memory, list, format(memory, "%s*fr_result%d", boxed ? "fr_value " : c_type(p->code), i));
    }
    return join(memory, list, ", ");
}

static void emit_call(writer *w, const op *o, const char *route) {
    arena *memory = w->memory;
    bool with_backend = same(route, "redispatch");
    open_block(w, "static inline fr_status %s_%s(%s) {", o->c_name, route,
               parameter_list(memory, o, with_backend));
    line(w, "fr_value fr_in[%d], fr_out[%d];", o->arguments.count + 1, o->results.count + 1);
    line(w, "__builtin_memset(fr_in, 0, sizeof fr_in);");
    for (int i = 0; i < o->arguments.count; i++) {
        const param *p = &o->arguments.items[i];
        const char *name = c_name_of(memory, p);
        if (by_address(p))
            line(w, "if (%s) fr_in[%d].%s = *%s; else fr_in[%d].absent = true;", name, i, member_of(p->code),
                 name, i);
        else
            line(w, "fr_in[%d].%s = %s;", i, member_of(p->code), name);
    }
    line(w, "#ifdef FR_CALLS_BY_NAME");
    line(w, "const fr_named_call fr_what = {\"built-in %s\", FR_ROUTE_%s, %s, %d, %d};", o->name,
         upper_case(memory, route), with_backend ? "backend" : "FR_BACKEND_CPU", o->arguments.count,
         o->results.count);
    line(w, "FR_TRY(ctx->services->call_builtin(ctx, &fr_what, fr_in, fr_out));");
    line(w, "#else");
    line(w, "FR_TRY(ctx->services->%s(ctx, %s%s_op(), fr_in, %d, fr_out));", route,
         with_backend ? "backend, " : "", o->c_name, o->arguments.count);
    line(w, "#endif");
    for (int i = 0; i < o->results.count; i++) {
        const param *p = &o->results.items[i];
        bool boxed = is_optional(p) && !same(p->code, "?T");
        if (!returns_argument(p))
            line(w, "if (fr_result%d) *fr_result%d = fr_out[%d]%s%s;", i, i, i, boxed ? "" : ".",
                 boxed ? "" : member_of(p->code));
    }
    line(w, "return FR_OK;");
    close_block(w, "}");
    blank_line(w);
}

static void emit_operator(writer *w, const op *o) {
    line(w, "/* %s */", comment_text(w->memory, define_schema(w->memory, o->schema)));
    line(w, "FR_EXPORT const fr_op *%s_op(void);\n", o->c_name);
    emit_call(w, o, "call");
    emit_call(w, o, "redispatch");
    emit_call(w, o, "infer");
}

void emit_calls(writer *w, const library *lib) {
    const char *guard = upper_case(w->memory, lib->name);
    line(w, "/* %s\n *", generated_notice(w->memory, lib));
    line(w, " * _call takes the whole path. _redispatch runs one back end's kernel with no guard or hooks. "
            "_infer gives");
    line(w, " * only the dtypes, sizes and strides of the results. Results belong to `ctx`. */");
    line(w, "#ifndef FR_GENERATED_%s_CALLS_H\n#define FR_GENERATED_%s_CALLS_H\n", guard, guard);
    line(w, "#include <ferrule/library.h>\n\nFR_BEGIN_C\n");
    EACH (op *, o, lib->ops) {
        if ((*o)->in_aten) continue;
        emit_operator(w, *o);
        if ((*o)->out) emit_operator(w, (*o)->out);
    }
    line(w, "FR_END_C\n\n#endif");
}
