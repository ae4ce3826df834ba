/* Manifest files as trees of YAML nodes, and diagnostics that point into them. */
#ifndef FERRULEC_SOURCE_H
#define FERRULEC_SOURCE_H

#include "support.h"

#include <stdio.h>

/* Input past any of these is refused. The manifest reference lists them. */
enum {
    MAX_FILE_BYTES = 16 << 20,
    MAX_NESTING = 32,
    MAX_NODES = 2000000,           /* in a file, once its aliases are expanded */
    MAX_EXPANDED_BYTES = 64 << 20, /* of text, likewise */
    MAX_MANIFESTS = 256,
    MAX_OPERATORS = 20000,
    MAX_NAME_LENGTH = 128,
    MAX_CODE_BYTES = 8192, /* of one schema, pattern, clause or formula */
    MAX_EXPRESSION_NODES = 512,
    MAX_ENTRY_ITEMS = 256, /* under one key of an entry */
    MAX_ERRORS = 100
};

typedef struct source {
    const char *path;   /* as the user would write it */
    const char *folder; /* relative to the first manifest's, ending in a slash, or "" */
    const char *text;
    size_t size;
    int number;
    bool misencoded;
    VECTOR(size_t) line_starts;
} source;

typedef enum node_kind { SCALAR, SEQUENCE, MAPPING } node_kind;

typedef struct node {
    node_kind kind;
    source *file;
    size_t line, column; /* from 0, in characters */
    const char *text;    /* of a scalar. Every scalar is a string, so `N`, `on` and `no` are names */
    VECTOR(const struct node *) children; /* a mapping's keys and values alternate */
    bool quoted, block, in_flow;
    size_t nodes, bytes, height; /* with aliases expanded */
} node;

/* A place inside a node's text. */
typedef struct span {
    const node *node;
    size_t offset;
} span;

typedef struct diagnostic {
    span where;
    bool is_error;
    int order;
    const char *message;
} diagnostic;

typedef struct compiler {
    arena *memory;
    VECTOR(diagnostic) diagnostics;
    int errors;
    map noted;
    const char *manifest_keys, *entry_keys; /* word lists, made at their first use */
} compiler;

static inline span at(const node *n) { return (span){n, 0}; }

/* diagnostics.c. `error` returns false, so that a caller can return it. */
FR_PRINTF(3, 4) bool error(compiler *c, span where, const char *pattern, ...);
FR_PRINTF(3, 4) void note(compiler *c, span where, const char *pattern, ...);
void print_diagnostics(compiler *c, FILE *stream);

/* yaml_tree.c. Returns NULL after an error. */
const node *parse_yaml(compiler *c, source *file);

/* nodes.c */

bool is_null(const node *n);
const node *lookup(const node *mapping, const char *key);

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define EACH_PAIR(key, value, mapping)                                                                       \
    for (const node *key##_of = (mapping), *key, *value; key##_of; key##_of = NULL)                          \
        for (int key##_at = 0; pair_at(key##_of, key##_at, &key, &value); key##_at += 2)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline bool pair_at(const node *mapping, int index, const node **key, const node **value) {
    if (index >= mapping->children.count) return false;
    *key = mapping->children.items[index];
    *value = mapping->children.items[index + 1];
    return true;
}

/* These report a node of the wrong kind, and then give an empty one. A null node is empty without a report,
 * and a scalar stands for a list of one. */
const node *as_mapping(compiler *c, const node *n, const char *what);
const node *as_list(compiler *c, const node *n, const char *what);

/* NULL after reporting anything but a scalar with some text. */
const char *as_text(compiler *c, const node *n, const char *what);
bool as_bool(compiler *c, const node *n, const char *what);
bool as_number(compiler *c, const node *n, const char *what, double *number);

#endif
