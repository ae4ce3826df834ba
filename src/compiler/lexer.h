/* Tokens of schemas, patterns, expressions and formulas. A parser stops at its first error. */
#ifndef FERRULEC_LEXER_H
#define FERRULEC_LEXER_H

#include "source.h"

typedef enum token_kind { END, NAME, INTEGER, REAL, STRING, SYMBOL } token_kind;

typedef struct token {
    token_kind kind;
    const char *text; /* for a string, its value */
    span where;
    size_t end;
} token;

typedef struct lexer {
    compiler *c;
    const node *node;
    token token;
    size_t previous_end;
    int depth;
    bool failed;
} lexer;

/* `what` names the text in an error about a node that is not text. */
lexer start_lexer(compiler *c, const node *n, const char *what);

token next(lexer *l);
bool peek(const lexer *l, const char *text);
bool accept(lexer *l, const char *text);
bool expect(lexer *l, const char *text);
const char *expect_name(lexer *l, const char *what);
bool expect_end(lexer *l);
bool expect_integer(lexer *l, int64_t *value);

/* These report, end the token stream and return false. */
FR_PRINTF(3, 4) bool fail(lexer *l, span where, const char *pattern, ...);
bool fail_expected(lexer *l, const char *what);

/* Counts a level of nesting, to be undone with l->depth--. */
bool descend(lexer *l);

/* The text from `start` to the end of the last token taken, on one line. */
const char *text_since(const lexer *l, span start);

typedef VECTOR(token) tokens;

/* A key such as `key, value`. */
tokens parse_names(compiler *c, const node *key);

#endif
