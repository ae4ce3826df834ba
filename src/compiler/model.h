/* A library as the reader builds it, the checker completes it and the emitters see it. */
#ifndef FERRULEC_MODEL_H
#define FERRULEC_MODEL_H

#include "contract.h"
#include "schema.h"

typedef enum origin {
    FROM_ARGUMENT,
    FROM_RESULT,
    FROM_CHOICE, /* T: [float32, int8] */
    FROM_PATTERN,
    FROM_LET, /* a computed dtype too */
    FROM_PREPARE
} origin;

typedef enum progress { WAITING, RESOLVING, RESOLVED } progress;

typedef struct symbol {
    const char *name;
    const char *field; /* in C and Python: the name, unless another project's manifest chose a reserved one */
    span where;
    origin origin;
    value_type type;
    progress progress;
    bool maybe;                /* may be absent at this point of the contract */
    bool has_flag;             /* the kernel's struct says whether it is present */
    bool late;                 /* known only after `prepare` */
    bool is_scalar;            /* a contract sees a `Scalar` as a float */
    bool per_item;             /* bound anew for each item of a list */
    const struct op *asked_by; /* the latest entry to borrow this let, and whether it could */
    bool is_lendable;
    int argument;           /* its index in the schema */
    clause value;           /* of a let */
    clause unpacked;        /* of `start, end: list`, the check of the list's length */
    VECTOR(expr *) choices; /* of a dtype; none for `any` */
    strings words;          /* that a str is compared with */
} symbol;

typedef VECTOR(symbol *) symbols;

/* An argument or a result. */
typedef struct param {
    const parameter *declared;
    const char *name;
    const char *code; /* its type, as in fr_param */
    symbol *symbol;   /* NULL for a result that the contract does not describe */
    pattern *pattern;
    bool written, is_view, is_out, viewed;
    int argument; /* that a result returns or views, or -1 */
} param;

typedef VECTOR(param) params;

/* A name under `tensors`, `types` or `let`, with its text, so that another entry can read that again. */
typedef struct tensor_pattern {
    token name;
    const node *text;
    param *of;         /* NULL if there is no such tensor */
    const param *lent; /* whose pattern it was, if it is borrowed */
} tensor_pattern;

typedef struct named_text {
    token name;
    const node *key, *text;
} named_text;

typedef struct requirement {
    const node *text;
    const expr *test;
} requirement;

typedef VECTOR(tensor_pattern) tensor_patterns;
typedef VECTOR(named_text) named_texts;

typedef enum step_kind {
    STEP_CHOOSE, /* binds a dtype variable from the tensors that use it */
    STEP_LET,
    STEP_BIND,    /* a tensor's dtype and rank, and its new names */
    STEP_DIVIDE,  /* the names that it binds by division */
    STEP_MATCH,   /* the rest of its sizes */
    STEP_CONVERT, /* what follows `as` */
    STEP_REQUIRE,
    STEP_REQUIRE_OF_ITEMS,
    STEP_RESULT
} step_kind;

typedef struct step {
    step_kind kind;
    symbol *symbol;
    const param *param;
    clause clause;
} step;

typedef VECTOR(step) steps;

typedef struct python_function {
    int file; /* in the library's python_files */
    const char *name;
    span where;
} python_function;

typedef struct formula {
    strings inputs; /* or for a tangent, the outputs */
    strings uses;
    const char *text;         /* with neither this nor the next, differentiate the reference */
    python_function function; /* its parameters are among `uses` */
} formula;

typedef VECTOR(formula) formulas;

typedef struct kernel {
    const char *name;
    span where;
    bool optional; /* a source need not define it */
} kernel;

/* A path in the manifest, relative to the first manifest's folder. */
typedef struct located {
    const char *path;
    span where;
} located;

typedef struct typed_source {
    located file;
    const char *variable;
} typed_source;

typedef struct op {
    const node *entry;
    schema *schema;
    const char *ns, *label, *name, *c_name; /* demo, scale.out, demo::scale.out, demo_scale_out */
    const char *registered_ns;              /* the one in `name`: `ns`, unless the build renames that */
    const char *python_name;
    bool foreign;     /* from a manifest in another project's format */
    bool is_optional; /* it exists only if a source defines a kernel */
    bool in_aten;     /* the operator is PyTorch's own, and the entry only gives it a kernel */
    fr_backend default_backend;

    const char *doc, *autocast; /* the second as Python */
    strings tags;
    kernel kernels[FR_BACKEND_END], prepares[FR_BACKEND_END], plan;
    python_function reference, fake, vmap, compare;
    const char *defined_by; /* a Python module, if the entry only adds kernels to its operator */
    clause flops, run;      /* the second is the dimensions that `one_call` treats apart */
    strings batchable;      /* the arguments that such a call gives one more dimension */
    strings numbers;        /* the tensor arguments that take a Python number too */
    bool wants_out, mixed_devices, guards_elements, inlined;
    bool takes_any_strides, vmap_in_one_call;
    bool refers_to_previous; /* the reference is the kernel that it had before */
    bool python_keywords;    /* torch.ops takes `input=` and `out=[a, b]` too, as torch_npu's does */

    struct op *lender;
    named_texts shared_types; /* its file's and its lender's, each declared at its first use */
    named_texts types, lets;
    tensor_patterns patterns;
    VECTOR(requirement) requirements;
    bool is_checked, in_items; /* the second while names that belong to an item may be used */

    params arguments, results;
    VECTOR(const param *) item_lists; /* the arguments whose pattern has `each` */
    symbols symbols;
    steps bind, elements, describe;
    bool data_dependent;
    formulas formulas, tangents, jax_formulas;
    strings constants;  /* the outputs that `output_differentiability` leaves outside the graph */
    strings surrogates; /* the arguments under `surrogate_gradients` */
    const char *samples, *tolerance, *ranges, *draw, *special_values; /* as JSON */
    uint64_t digest;

    struct op *out;           /* the generated overload */
    const struct op *base;    /* of a generated overload */
    struct op *next_overload; /* that shares its Python function */
    struct op *last_overload; /* in the first */
    bool first_overload;
} op;

typedef struct library {
    const char *name, *doc;
    const char *given_namespace; /* for the entries that have none, and in the place of the manifest's own */
    python_function layers;      /* a file alone, whose `name` is "" */
    VECTOR(source *) manifests;
    VECTOR(op *) ops; /* generated overloads are not listed */
    VECTOR(located) sources, tiered_sources, python_files, include_dirs, library_dirs;
    VECTOR(typed_source) typed_sources;
    strings typed_variables;
    strings cflags, cxxflags, ldflags, nvcc_flags, libraries;
    map python_names;      /* to the first overload */
    const char *extends;   /* the manifest that declares the operators, if this one only adds kernels */
    const char *aten_path; /* PyTorch's native_functions.yaml, or NULL */
    const char *device_name;
    kernel allocate, release;
    int device_count; /* 0 for one, whose allocator takes no index */
    bool falls_back;
    bool only_schemas;
} library;

/* manifest.c */
void read_manifest_file(compiler *c, library *lib, const char *path);
void read_manifest_text(compiler *c, library *lib, const char *path, const char *text, size_t size);
located locate(compiler *c, const node *n, const char *path);

const node *read_yaml_file(compiler *c, library *lib, const char *path);

/* entry.c */
void read_entry(compiler *c, library *lib, const node *entry, const op *defaults);
op *read_operator(compiler *c, library *lib, const node *entry, const node *func, const op *defaults);
const char *read_choice(compiler *c, const node *n, const char *what, const char *choices);
int add_python_file(compiler *c, library *lib, const node *n, const char *path);
python_function read_python_function(compiler *c, library *lib, const node *n, const char *what);
void read_key(compiler *c, library *lib, op *o, const node *key, const node *value);

/* keys.c. Word lists. */
const char *manifest_keys(compiler *c);
const char *entry_keys(compiler *c);

/* borrow.c */
void find_lender(compiler *c, const library *lib, op *o, const node *name);
tensor_patterns borrowed_patterns(compiler *c, op *o, tensor_patterns own);
/* Makes an argument's pattern fit for a result, or the reverse. */
void adapt_pattern(compiler *c, const op *o, const param *p, const param *lent);
bool has_names_of(const op *o, const expr *lent);

/* extension.c: keeps the operators that `entries` name, with the kernels that they give. */
void extend_operators(compiler *c, library *lib, const node *entries);

/* aten.c: kernels for PyTorch's own operators, and the memory of their device. */
void read_aten_entries(compiler *c, library *lib, const node *root);
void read_allocator(compiler *c, library *lib, const node *root);

/* foreign.c: other projects' manifests */
bool is_foreign_manifest(const node *root);
void report_manifest_key(compiler *c, const node *key, const char *ours, bool foreign);
void report_entry_key(compiler *c, const node *key, const char *ours, bool foreign);
bool pass_over_dispatch_key(compiler *c, token key);
void read_executorch_kernels(compiler *c, op *o, const node *kernels);

/* names.c */
enum { IN_C = 1, IN_PYTHON = 2, IN_CUDA = 4 };
/* Why a name cannot be used in those languages, or NULL. */
const char *reserved(const char *name, int languages);
bool in_c_library(const char *name);
int field_languages(const op *o);
kernel read_kernel_name(compiler *c, const node *n);
/* Whether an earlier back end has the same function. */
bool repeats_function(const kernel *functions, int backend);
fr_dtype find_dtype(const char *name);
/* A bit for each dtype that a variable or a dtype's name may stand for, or 0 if they are not listed. */
uint64_t dtypes_of(const op *o, const char *name);
strings dtype_constants(arena *memory, uint64_t dtypes);
const char *label_of(arena *memory, const op *o);
named_texts read_named_texts(compiler *c, const node *mapping, const char *what);
symbol *find_symbol(const op *o, const char *name);
symbol *add_symbol(compiler *c, op *o, const char *name, span where, origin from, value_type type);
const char *suggest_symbol(compiler *c, const op *o, const char *name, const char *more);

/* The checks, in the order that they run. */
void check_library(compiler *c, library *lib);
bool check_signature(compiler *c, op *o);
void check_contract(compiler *c, op *o);
void check_backward(compiler *c, library *lib, op *o);
void check_jvp(compiler *c, const library *lib, op *o);
void check_vmap(compiler *c, op *o);
void check_samples(compiler *c, op *o);
void add_out_overload(compiler *c, op *o, span where);

/* check_expression.c and check_pattern.c, for check_contract.c */
typedef struct scope {
    compiler *c;
    op *op;
    bool allows_elements;
    const struct narrowing *given; /* the optionals that an `if` has shown to be there */
    bool has_elements, has_items, is_late, is_maybe, is_narrowed; /* what the expression turned out to use */
} scope;

value_type check_expression(scope *s, expr *e);
bool check_as(scope *s, expr *e, value_type wanted);
symbol *declare_shared_type(compiler *c, op *o, const char *name);
bool resolve(compiler *c, op *o, symbol *named, span use);
void check_argument_pattern(compiler *c, op *o, param *p);
void check_computed_form(compiler *c, op *o, form *f, bool of_result);

static inline const char *registered_as(const library *lib, const char *ns) {
    return lib->given_namespace && lib->name && same(ns, lib->name) ? lib->given_namespace : ns;
}
static inline bool is_renamed(const library *lib) { return !same(registered_as(lib, lib->name), lib->name); }
static inline bool is_used(formulas all, const symbol *s) {
    EACH (formula, f, all)
        if (contains(f->uses, s->name)) return true;
    return false;
}
static inline const op *declaration_of(const op *o) { return o->base ? o->base : o; }
static inline bool is_requirement(const step *s) {
    return s->kind == STEP_REQUIRE || s->kind == STEP_REQUIRE_OF_ITEMS;
}
static inline bool has_prepare(const op *o) {
    for (int i = 0; i < FR_BACKEND_END; i++)
        if (o->prepares[i].name) return true;
    return false;
}
static inline bool is_result(const op *o, const param *p) {
    EACH (param, result, o->results)
        if (result == p) return true;
    return false;
}
static inline bool is_optional(const param *p) { return p->code[0] == FR_TYPE_OPTIONAL; }
static inline bool is_list(const param *p) { return p->code[is_optional(p)] == FR_TYPE_LIST; }
static inline bool holds_tensors(const param *p) { return strchr(p->code, FR_TYPE_TENSOR) != NULL; }

#endif
