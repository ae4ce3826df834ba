/* library.json: how to build the library, its contracts in the form that `ferrule check` draws from, and what
 * a host in Python needs beside the descriptors. Paths are relative to the first manifest's folder. */
#include "emit.h"

/* Contraction is off so that plain C rounds alike on every tier; fr_vfma fuses where that is wanted. */
#define COMMON_FLAGS                                                                                         \
    "-fPIC -fvisibility=hidden -ffunction-sections -ffp-contract=off -fno-math-errno -Werror=return-type"
static const char *const COMPILE_FLAGS =
    "-std=gnu11 " COMMON_FLAGS " -Werror=implicit-function-declaration -Werror=incompatible-pointer-types";
static const char *const CXX_FLAGS = "-std=gnu++17 " COMMON_FLAGS;

/* Tier selection leaves unused references to kernels, which only section collection removes. */
static const char *const LINK_FLAGS = "-Wl,--gc-sections -Wl,-Bsymbolic";

static const char *list_of(arena *memory, strings items) {
    return format(memory, "[%s]", join(memory, items, ", "));
}
static const char *text_or_null(arena *memory, const char *text) {
    return text ? json_string(memory, text) : "null";
}
static const char *truth(bool value) { return value ? "true" : "false"; }

static const char *texts(arena *memory, strings words) {
    strings items = {0};
    EACH (const char *, word, words) PUSH(memory, items, json_string(memory, *word));
    return list_of(memory, items);
}

static const char *manifest_path(arena *memory, const source *file) {
    const char *slash = strrchr(file->path, '/');
    return format(memory, "%s%s", file->folder, slash ? slash + 1 : file->path);
}

static const char *place(arena *memory, span where) {
    if (!where.node) return "null";
    return format(memory, "[%d, %zu, %zu]", where.node->file->number, where.node->line + 1,
                  where.node->column + 1);
}

static const char *describe_python_file(arena *memory, const library *lib, int file) {
    strings functions = {0};
    EACH (op *, o, lib->ops) {
        const python_function named[] = {(*o)->reference, (*o)->fake, (*o)->vmap, (*o)->compare};
        for (int i = 0; i < COUNT(named) + (*o)->formulas.count; i++) {
            const python_function f =
                i < COUNT(named) ? named[i] : (*o)->formulas.items[i - COUNT(named)].function;
            if (f.name && f.file == file)
                PUSH(memory, functions,
                     format(memory, "{\"name\": \"%s\", \"at\": %s}", f.name, place(memory, f.where)));
        }
    }
    return format(memory, ", \"shipped\": %s, \"functions\": %s",
                  json_string(memory, shipped_path(memory, lib, file)), list_of(memory, functions));
}

static void emit_paths(writer *w, const char *key, const located *paths, int count,
                       const library *shipped_with) {
    arena *memory = w->memory;
    strings items = {0};
    for (int i = 0; i < count; i++) {
        const char *shipped = shipped_with ? describe_python_file(memory, shipped_with, i) : "";
        PUSH(memory, items,
             format(memory, "{\"path\": %s, \"at\": %s%s}", json_string(memory, paths[i].path),
                    place(memory, paths[i].where), shipped));
    }
    line(w, "\"%s\": %s,", key, list_of(memory, items));
}

/* Each with the flags of its builds. */
static void emit_typed_sources(writer *w, const library *lib) {
    arena *memory = w->memory;
    strings items = {0};
    EACH (typed_source, typed, lib->typed_sources) {
        uint64_t dtypes = 0;
        strings builds = {0};
        EACH (op *, o, lib->ops) dtypes |= dtypes_of(*o, typed->variable);
        EACH (const char *, dtype, dtype_constants(memory, dtypes))
            PUSH(memory, builds,
                 format(memory, "[\"-DFR_ELEMENT=%s\", \"-DFR_ELEMENT_SUFFIX=%s_%s\"]", *dtype,
                        typed->variable, *dtype));
        PUSH(memory, items,
             format(memory, "{\"path\": %s, \"at\": %s, \"builds\": %s}",
                    json_string(memory, typed->file.path), place(memory, typed->file.where),
                    list_of(memory, builds)));
    }
    line(w, "\"typed_sources\": %s,", list_of(memory, items));
}

static const char *code(arena *memory, const expr *e) {
    return e ? json_string(memory, python_expression(memory, e, SKIPS)) : "null";
}

static const char *describe_form(arena *memory, const form *f) {
    strings sizes = {0};
    EACH (dim, d, f->dims) {
        const char *size = d->action == DIM_FACTOR && !d->offset
                               ? json_string(memory, format(memory, "%s * %s", d->symbol->field,
                                                            python_expression(memory, d->factor.expr, SKIPS)))
                           : d->symbol && !d->offset ? json_string(memory, d->symbol->field)
                                                     : code(memory, d->size.expr);
        PUSH(memory, sizes,
             format(memory, "{\"size\": %s, \"run\": %s, \"or_one\": %s, \"axis\": %s}", size,
                    truth(d->is_run), truth(d->or_one),
                    text_or_null(memory, d->axis ? d->axis->symbol->field : NULL)));
    }
    return format(memory, "{\"dtype\": %s, \"dims\": %s}", code(memory, f->dtype), list_of(memory, sizes));
}

static const char *strides_of(arena *memory, const pattern *given) {
    if (given->like) return format(memory, "like(%s)", given->like->text);
    if (given->strides.expr) return format(memory, "strides(%s)", given->strides.text);
    return given->layout == FR_CHANNELS_LAST ? "channels_last" : "contiguous";
}

static const char *describe_params(arena *memory, params list) {
    strings items = {0};
    EACH (param, p, list) {
        const pattern *given = p->pattern;
        strings forms = {0};
        if (given)
            EACH (form, f, given->forms) PUSH(memory, forms, describe_form(memory, f));
        PUSH(memory, items,
             format(memory,
                    "{\"name\": \"%s\", \"length\": %lld, \"pattern\": %s, \"each\": %s, \"forms\": %s, "
                    "\"strides\": %s, \"target\": %s, \"if\": %s, \"times\": %s}",
                    p->symbol ? p->symbol->field : p->name, (long long)required(p->declared->type)->length,
                    text_or_null(memory, given ? given->text : NULL), truth(given && given->each),
                    list_of(memory, forms), text_or_null(memory, given ? strides_of(memory, given) : NULL),
                    given && given->target ? describe_form(memory, given->target) : "null",
                    text_or_null(memory, given ? given->condition.text : NULL),
                    text_or_null(memory, given ? given->count.text : NULL)));
    }
    return list_of(memory, items);
}

static const char *describe_names(arena *memory, const op *o) {
    strings items = {0};
    EACH (symbol *, each, o->symbols) {
        const symbol *s = *each;
        if (s->origin == FROM_RESULT || s->late || s->type == TENSOR) continue;
        strings choices = {0};
        if (s->origin == FROM_CHOICE)
            EACH (expr *, choice, s->choices) PUSH(memory, choices, json_string(memory, (*choice)->text));
        EACH (const char *, word, s->words) PUSH(memory, choices, json_string(memory, *word));
        PUSH(memory, items,
             format(memory,
                    "\"%s\": {\"type\": \"%s\", \"choices\": %s, \"each\": %s, \"value\": %s, \"text\": %s}",
                    s->field, symbol_code(o, s), list_of(memory, choices), truth(s->per_item),
                    s->origin == FROM_LET ? code(memory, s->value.expr) : "null",
                    text_or_null(memory, s->origin == FROM_LET ? s->value.text : NULL)));
    }
    return format(memory, "{%s}", join(memory, items, ", "));
}

static const char *describe_part(arena *memory, const expr *part) {
    strings items = {0};
    EACH (expr *, item, part->operands) PUSH(memory, items, python_expression(memory, *item, IS_ZERO));
    return format(memory, "\"%s\": [\"%s\", %s]", part->part, part->symbol->field,
                  json_string(memory, python_tuple(memory, items)));
}

static const char *describe_clauses(arena *memory, const op *o) {
    strings items = {0};
    const steps lists[] = {o->bind, o->elements, o->describe};
    for (int i = 0; i < COUNT(lists); i++)
        EACH (step, s, lists[i]) {
            if (!is_requirement(s)) continue;
            strings names = {0}, parts = {0}, sums = {0};
            EACH (const expr *, part, elements_of(memory, s->clause.expr)) {
                if (!contains(names, (*part)->symbol->field)) PUSH(memory, names, (*part)->symbol->field);
                PUSH(memory, parts, describe_part(memory, *part));
                if ((*part)->is_summed) PUSH(memory, sums, (*part)->part);
            }
            PUSH(memory, items,
                 format(memory,
                        "{\"text\": %s, \"elements\": %s, \"parts\": {%s}, \"sums\": %s, \"code\": %s}",
                        json_string(memory, s->clause.text), texts(memory, names), join(memory, parts, ", "),
                        texts(memory, sums), code(memory, names.count ? s->clause.expr : NULL)));
        }
    return list_of(memory, items);
}

static const char *describe_formulas(arena *memory, formulas all) {
    strings items = {0};
    EACH (formula, f, all)
        PUSH(memory, items,
             format(memory, "{\"inputs\": %s, \"uses\": %s, \"text\": %s}", texts(memory, f->inputs),
                    texts(memory, f->uses), text_or_null(memory, f->text)));
    return list_of(memory, items);
}

static void emit_operator(writer *w, const op *o, bool last) {
    arena *memory = w->memory;
    strings kernels = {0};
    for (int i = 0; i <= 2 * FR_BACKEND_END; i++) {
        const kernel *k = i < FR_BACKEND_END       ? &o->kernels[i]
                          : i < 2 * FR_BACKEND_END ? &o->prepares[i - FR_BACKEND_END]
                                                   : &o->plan;
        if (k->name)
            PUSH(memory, kernels,
                 format(memory, "{\"name\": \"%s\", \"at\": %s}", k->name, place(memory, k->where)));
    }
    open_block(w, "{");
    line(w, "\"name\": \"%s\", \"function\": %s, \"out\": %s,", o->name, text_or_null(memory, o->python_name),
         text_or_null(memory, o->out ? o->out->name : NULL));
    if (o->is_optional) line(w, "\"optional\": true,");
    line(w, "\"doc\": %s, \"autocast\": %s,", text_or_null(memory, o->doc),
         text_or_null(memory, o->autocast));
    line(w, "\"kernels\": %s, \"has_reference\": %s, \"defined_by\": %s,", list_of(memory, kernels),
         truth(o->reference.name), text_or_null(memory, o->defined_by));
    line(w, "\"arguments\": %s,", describe_params(memory, o->arguments));
    line(w, "\"results\": %s,", describe_params(memory, o->results));
    line(w, "\"names\": %s,", describe_names(memory, o));
    line(w, "\"clauses\": %s,", describe_clauses(memory, o));
    line(w, "\"backward\": %s,", describe_formulas(memory, o->formulas));
    line(w, "\"jax_backward\": %s,", describe_formulas(memory, o->jax_formulas));
    line(w, "\"constants\": %s, \"one_call\": %s, \"numbers\": %s,", texts(memory, o->constants),
         texts(memory, o->batchable), texts(memory, o->numbers));
    line(w, "\"special_values\": %s, \"surrogate_gradients\": %s,", o->special_values,
         texts(memory, o->surrogates));
    line(w, "\"samples\": %s, \"tolerance\": %s, \"ranges\": %s, \"draw\": %s", o->samples, o->tolerance,
         o->ranges, o->draw);
    close_block(w, last ? "}" : "},");
}

static const char *tier_flags(arena *memory, const char *name, const char *flags) {
    return format(memory, "\"%s\": %s", name, texts(memory, split_words(memory, flags)));
}

static void emit_tiers(writer *w) {
    arena *memory = w->memory;
    strings common = {0}, x86 = {0}, arm = {0};
#define ADD_TIER(constant, name, flags, list) PUSH(memory, list, tier_flags(memory, #name, flags));
    FR_COMMON_TIERS(ADD_TIER, common)
    FR_X86_TIERS(ADD_TIER, x86)
    FR_ARM_TIERS(ADD_TIER, arm)
    line(w, "\"tiers\": {\"any\": {%s}, \"x86_64\": {%s}, \"aarch64\": {%s}},", join(memory, common, ", "),
         join(memory, x86, ", "), join(memory, arm, ", "));
}

static void emit_operators(writer *w, const library *lib, bool in_aten) {
    int left = 0;
    EACH (op *, o, lib->ops) left += (*o)->in_aten == in_aten;
    EACH (op *, o, lib->ops)
        if ((*o)->in_aten == in_aten) emit_operator(w, *o, --left == 0);
}

void emit_description(writer *w, const library *lib) {
    arena *memory = w->memory;
    strings manifests = {0};
    EACH (source *, file, lib->manifests) PUSH(memory, manifests, manifest_path(memory, *file));
    open_block(w, "{");
    line(w, "\"abi_version\": %d,", FR_ABI_VERSION);
    line(w, "\"name\": \"%s\", \"namespace\": \"%s\",", lib->name, registered_as(lib, lib->name));
    line(w, "\"doc\": %s, \"layers\": %s,", text_or_null(memory, lib->doc), truth(lib->layers.name));
    line(w, "\"manifests\": %s,", texts(memory, manifests));
    emit_paths(w, "sources", lib->sources.items, lib->sources.count, NULL);
    emit_paths(w, "tiered_sources", lib->tiered_sources.items, lib->tiered_sources.count, NULL);
    emit_typed_sources(w, lib);
    emit_paths(w, "python_files", lib->python_files.items, lib->python_files.count, lib);
    emit_paths(w, "include_dirs", lib->include_dirs.items, lib->include_dirs.count, NULL);
    emit_paths(w, "library_dirs", lib->library_dirs.items, lib->library_dirs.count, NULL);
    line(w, "\"cflags\": %s, \"ldflags\": %s,", texts(memory, lib->cflags), texts(memory, lib->ldflags));
    line(w, "\"nvcc_flags\": %s, \"libraries\": %s,", texts(memory, lib->nvcc_flags),
         texts(memory, lib->libraries));
    line(w, "\"base_cflags\": %s,", texts(memory, split_words(memory, COMPILE_FLAGS)));
    line(w, "\"cxxflags\": %s,", texts(memory, lib->cxxflags));
    line(w, "\"base_cxxflags\": %s,", texts(memory, split_words(memory, CXX_FLAGS)));
    line(w, "\"base_ldflags\": %s,", texts(memory, split_words(memory, LINK_FLAGS)));
    emit_tiers(w);
    line(w, "\"extends\": %s,", text_or_null(memory, lib->extends));
    open_block(w, "\"aten_ops\": [");
    emit_operators(w, lib, true);
    close_block(w, "],");
    open_block(w, "\"ops\": [");
    emit_operators(w, lib, false);
    close_block(w, "]");
    close_block(w, "}");
}
