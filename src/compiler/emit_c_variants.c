/* Which build of a kernel a call runs: that of its dtype, and of the processor's tier. */
#include "emit.h"

static const char *by_tier(writer *w, const library *lib, const op *o, const char *name, const char *type) {
    if (!has_tiers(lib, o)) return name;
    line(w, "FR_TIERED_KERNEL(%s, %s)", name, type);
    return format(w->memory, "%s_fr_select", name);
}

/* Where no source is compiled for this variable's dtypes, each falls back to `untyped`. */
static const char *by_dtype(writer *w, const library *lib, const op *o, const char *name, const char *type,
                            const char *variable, const char *untyped) {
    arena *memory = w->memory;
    const strings dtypes = dtype_constants(memory, dtypes_of(o, variable));
    strings functions = {0};
    EACH (const char *, dtype, dtypes) {
        const char *typed = format(memory, "%s_%s_%s", name, variable, *dtype);
        line(w, "FR_FALLBACK(%s, %s, %s)", typed, untyped, type);
        PUSH(memory, functions, by_tier(w, lib, o, typed, type));
    }
    if (functions.count == 0) return untyped;
    open_block(w, "static fr_status %s_fr_by_%s(fr_context *ctx, %s *a) {", name, variable, type);
    for (int i = 1; i < functions.count; i++)
        line(w, "if (a->%s == FR_%s) return %s(ctx, a);", variable, dtypes.items[i], functions.items[i]);
    line(w, "return %s(ctx, a);", functions.items[0]);
    close_block(w, "}");
    return format(memory, "%s_fr_by_%s", name, variable);
}

const char *emit_selection(writer *w, const library *lib, const op *o, const char *name,
                           const char *qualifier) {
    const char *type = format(w->memory, "%s%s_args", qualifier, o->c_name),
               *chosen = by_tier(w, lib, o, name, type);
    EACH (const char *, variable, lib->typed_variables)
        chosen = by_dtype(w, lib, o, name, type, *variable, chosen);
    return chosen;
}
