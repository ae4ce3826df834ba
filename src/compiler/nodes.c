#include "source.h"

#include <stdlib.h>

static const node no_pairs = {.kind = MAPPING}, no_items = {.kind = SEQUENCE};

bool is_null(const node *n) {
    return !n || (n->kind == SCALAR && !n->quoted && (!*n->text || is_among(n->text, "~ null")));
}

const node *lookup(const node *mapping, const char *key) {
    EACH_PAIR (name, value, mapping)
        if (same(name->text, key)) return value;
    return NULL;
}

const node *as_mapping(compiler *c, const node *n, const char *what) {
    if (n && n->kind == MAPPING) return n;
    if (!is_null(n)) error(c, at(n), "%s must be a mapping of `key: value` lines", what);
    return &no_pairs;
}

const node *as_list(compiler *c, const node *n, const char *what) {
    if (is_null(n)) return &no_items;
    if (n->kind == SEQUENCE) return n;
    if (n->kind == MAPPING) {
        error(c, at(n), "%s must be a list, with `- ` before each item", what);
        return &no_items;
    }
    node *list = NEW(c->memory, node);
    *list = *n;
    list->kind = SEQUENCE;
    PUSH(c->memory, list->children, n);
    return list;
}

const char *as_text(compiler *c, const node *n, const char *what) {
    if (n->kind == SCALAR && *n->text) return n->text;
    if (n->kind == SCALAR)
        error(c, at(n), "%s is empty%s", what,
              n->in_flow ? "; inside {}, a comma ends an item, so write this in block style" : "");
    else
        error(c, at(n), "%s must be text, but YAML reads this as a %s; put it in quotes", what,
              n->kind == SEQUENCE ? "list" : "mapping");
    return NULL;
}

bool as_bool(compiler *c, const node *n, const char *what) {
    if (n->kind == SCALAR && is_among(n->text, "true True TRUE yes Yes on")) return true;
    if (n->kind != SCALAR || !is_among(n->text, "false False FALSE no No off"))
        error(c, at(n), "%s must be true or false", what);
    return false;
}

bool as_number(compiler *c, const node *n, const char *what, double *number) {
    char *end = NULL;
    if (n->kind == SCALAR && *n->text) *number = strtod(n->text, &end);
    return (end && !*end && *number - *number == 0) || error(c, at(n), "%s must be a finite number", what);
}
