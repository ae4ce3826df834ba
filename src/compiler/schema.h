/* PyTorch's schema language. */
#ifndef FERRULEC_SCHEMA_H
#define FERRULEC_SCHEMA_H

#include "lexer.h"

typedef struct alias {
    strings before, after;
    bool written, has_arrow;
} alias;

typedef enum type_kind { NAMED, OPTIONAL, LIST, COMPOUND } type_kind;

typedef struct schema_type {
    type_kind kind;
    const char *name;          /* Tensor, SymInt; Dict or Future for a compound, or "" for a tuple */
    struct schema_type *inner; /* of an optional or a list */
    VECTOR(struct schema_type *) parts;
    int64_t length; /* of int[2]; otherwise -1 */
    alias *alias;
} schema_type;

typedef enum constant_kind {
    NO_DEFAULT,
    CONSTANT_NONE,
    CONSTANT_BOOL,
    CONSTANT_INT,
    CONSTANT_REAL,
    CONSTANT_STRING,
    CONSTANT_LIST
} constant_kind;

typedef struct constant {
    constant_kind kind;
    int64_t integer;
    double real;
    const char *text; /* a string's value, or the word for a dtype, layout or memory format */
    VECTOR(struct constant) items;
} constant;

typedef struct parameter {
    const char *name; /* "" for a result with none */
    span where, type_at, default_at;
    schema_type *type;
    constant fallback;
    bool keyword_only;
} parameter;

typedef VECTOR(parameter) parameters;

typedef struct schema {
    const char *ns, *name, *overload; /* "" where left out */
    span where;
    parameters arguments, results;
    bool more_arguments, more_results; /* `...` */
} schema;

/* NULL after an error. */
schema *parse_schema(compiler *c, const node *n);

/* As PyTorch prints it. */
const char *print_schema(arena *memory, const schema *s);

/* As PyTorch parses it back to the same meaning, with no namespace. */
const char *define_schema(arena *memory, const schema *s);
const char *print_type(arena *memory, const schema_type *type);

/* The shortest digits that read back as `value`, in a form that C, Python and JSON take for a float. */
const char *print_real(arena *memory, double value);

/* The type inside every optional and list. */
const schema_type *leaf_of(const schema_type *type);
static inline const schema_type *required(const schema_type *type) {
    return type->kind == OPTIONAL ? type->inner : type;
}

/* The annotation at any level of the type, or NULL. */
const alias *alias_of(const schema_type *type);

/* PyTorch's number for a dtype in a default, or -1; and the name that its Python module has for a number. */
int dtype_number(const char *word);
const char *dtype_word(int64_t number);

#endif
