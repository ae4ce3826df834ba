/* The syntax of contracts: expressions and tensor patterns. The checker fills in types and symbols. */
#ifndef FERRULEC_CONTRACT_H
#define FERRULEC_CONTRACT_H

#include "lexer.h"

#include <ferrule/library.h>

typedef enum value_type {
    INVALID,
    INT,
    FLOAT,
    BOOL,
    TEXT,
    DTYPE,
    INTS,
    TENSOR,
    OTHER_LIST,
    OPAQUE
} value_type;

typedef enum expr_kind {
    EXPR_INT,
    EXPR_FLOAT,
    EXPR_BOOL,
    EXPR_STRING,
    EXPR_NAME, /* the checker turns some into the next two */
    EXPR_DTYPE,
    EXPR_ELEMENT, /* a tensor that stands for each of its elements; the operands are any subscripts */
    EXPR_SHAPE,
    EXPR_DTYPE_OF,
    EXPR_IS_NONE, /* of the name in `text` */
    EXPR_TUPLE,
    EXPR_SUBSCRIPT, /* operands: the value and its subscripts; the checker makes it an index, slice or element
                     */
    EXPR_RANGE,     /* a subscript; operands: both bounds */
    EXPR_ELLIPSIS,
    EXPR_INDEX,
    EXPR_SLICE, /* operands: the list and both bounds */
    EXPR_CALL,
    EXPR_ARITHMETIC, /* `text` is the operator; the checker adds min, max and cdiv */
    EXPR_COMPARE,
    EXPR_IN,
    EXPR_NOT,
    EXPR_AND,
    EXPR_OR,
    EXPR_IF /* operands: the value, the condition, the alternative */
} expr_kind;

typedef struct expr {
    expr_kind kind;
    span where;
    const char *text;
    int64_t integer;
    double real;
    VECTOR(struct expr *) operands;
    int weight; /* nodes, with a shared one counted at each use */
    value_type type;
    struct symbol *symbol;
    bool may_be_absent;        /* the symbol, at this point of the contract */
    bool is_summed;            /* an element that stands for the sum of them all */
    const char *source, *part; /* of an element: as the author wrote it, and as generated code names it */
} expr;

typedef VECTOR(const expr *) expressions;

/* An expression with the text that messages quote. */
typedef struct clause {
    expr *expr;
    const char *text;
    const char *message; /* the author's words for its failure, or NULL */
} clause;

typedef enum dim_action {
    DIM_IGNORE,
    DIM_MATCH,
    DIM_BIND,
    DIM_BIND_OR_MATCH, /* the name is bound only if an earlier optional tensor was given */
    DIM_FACTOR         /* binds `symbol` to the size, less `offset`, divided by `factor` */
} dim_action;

typedef struct dim {
    clause size; /* NULL expr for `_` */
    span where;
    bool is_run, or_one;
    expr *axis; /* N @ axis */
    dim_action action;
    struct symbol *symbol;
    clause factor;
    int64_t offset;
    int source; /* in an alternative's `seen_as`: the dimension that gives this one's size, or -1 */
} dim;

typedef VECTOR(dim) dims;

typedef struct form {
    expr *dtype; /* NULL for `any` */
    dims dims;
    span where;
    int free_run; /* the run whose length the rank decides, or -1 */
    dims seen_as; /* for an alternative: the first form's dimensions */
} form;

typedef struct pattern {
    const char *text; /* without the layout */
    VECTOR(form) forms;
    form *target; /* after `as` */
    span layout_at;
    fr_layout layout;
    bool nocopy;
    bool is_handle; /* and otherwise int64[] */
    expr *like;
    clause strides;
    bool each;               /* a list's new names are bound anew for each item */
    bool zeroed;             /* the rest are for results */
    clause condition, count; /* after `if` and `times` */
} pattern;

static inline const expr *form_axis(const form *f) {
    return f->dims.count == 3 ? f->dims.items[1].axis : NULL;
}

/* The name that `...` binds. */
#define ELLIPSIS "ellipsis"

expr *new_expr(arena *memory, expr_kind kind, span where, const char *text, expr *first, expr *second);
expr *parse_expression(lexer *l);

/* These give a NULL expr or pattern after an error. */
clause parse_clause(compiler *c, const node *n, const char *what);
pattern *parse_pattern(compiler *c, const node *n);

#endif
