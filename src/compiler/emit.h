/* The emitters. They see only a library that passed its checks, and have no errors left to report. */
#ifndef FERRULEC_EMIT_H
#define FERRULEC_EMIT_H

#include "model.h"
#include "writer.h"

/* One function for each generated file. */
void emit_header(writer *w, const library *lib);
void emit_calls(writer *w, const library *lib);
void emit_glue(writer *w, const library *lib);
void emit_python(writer *w, const library *lib);
void emit_description(writer *w, const library *lib);
void emit_stub(writer *w, const library *lib);
void emit_json_schema(writer *w);

/* emit_header.c */
const char *generated_notice(arena *memory, const library *lib);
const char *c_type(const char *code);
const char *symbol_code(const op *o, const symbol *s);
const char *word_constant(arena *memory, const op *o, const symbol *s, int word);
/* A vendor's kernel for ATen is no CPU kernel, so it has no tiers. */
static inline bool has_tiers(const library *lib, const op *o) {
    return lib->tiered_sources.count && !o->in_aten && !o->is_optional;
}

/* An absent optional either skips the statement, or counts as zero. */
typedef enum absence { SKIPS, IS_ZERO } absence;

/* emit_c_expression.c */
const char *c_expression(arena *memory, const expr *e, absence absent);
const char *c_quoted(arena *memory, const op *o, clause quoted);
expressions elements_of(arena *memory, const expr *e);

/* emit_c_contract.c */
void emit_c_steps(writer *w, const op *o, steps list);
void emit_c_require(writer *w, const op *o, clause test);

/* emit_c_defaults.c. Gives whether any argument has one. */
bool emit_defaults(writer *w, const op *o);

/* emit_c_elements.c */
void emit_c_element_checks(writer *w, const op *o);

/* emit_c_variants.c. Gives the function to call in place of the author's. */
const char *emit_selection(writer *w, const library *lib, const op *o, const char *name,
                           const char *qualifier);

/* emit_python_contract.c */
const char *python_expression(arena *memory, const expr *e, absence absent);
const char *python_tuple(arena *memory, strings items);
void emit_python_bindings(writer *w, const op *o, bool with_results);

/* emit_python.c: where a reference or fake file lies in a built library. */
const char *shipped_path(arena *memory, const library *lib, int file);

/* positions.c: where a dimension of a form starts, and how many it has, as C or Python. */
typedef struct dialect {
    const char *rank;
    const char *(*length)(arena *memory, const expr *list);
    const char *axis_prefix;
} dialect;

const char *form_rank(arena *memory, const form *f, const dialect *language);
const char *dim_start(arena *memory, const form *f, int index, const dialect *language);
const char *run_length(arena *memory, const form *f, int index, const dialect *language);

#endif
