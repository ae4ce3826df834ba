#include "lexer.h"

#include <errno.h>
#include <stdlib.h>

bool fail(lexer *l, span where, const char *pattern, ...) {
    if (!l->failed) {
        va_list values;
        va_start(values, pattern);
        error(l->c, where, "%s", format_list(l->c->memory, pattern, values));
        va_end(values);
    }
    l->failed = true;
    l->token.kind = END;
    l->token.text = "";
    return false;
}

bool fail_expected(lexer *l, const char *what) {
    bool split = l->node->in_flow && !l->node->quoted && (l->token.kind == END || peek(l, ")"));
    return fail(l, l->token.where, "expected %s, found %s%s", what,
                l->token.kind == END ? "the end" : format(l->c->memory, "`%s`", l->token.text),
                split ? "; inside {} or [], YAML splits text at each comma, so write this in block style"
                      : "");
}

static size_t number_length(const char *text, token_kind *kind) {
    const char *digits = "0123456789";
    size_t length = strspn(text, digits);
    *kind = INTEGER;
    if (text[length] == '.') {
        *kind = REAL;
        length += 1 + strspn(text + length + 1, digits);
    }
    if (text[length] == 'e' || text[length] == 'E') {
        size_t sign = text[length + 1] == '+' || text[length + 1] == '-',
               count = strspn(text + length + 1 + sign, digits);
        if (count) *kind = REAL;
        if (count) length += 1 + sign + count;
    }
    return length;
}

static size_t scan_string(lexer *l, const char *text) {
    static const char escapes[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    char *value = allocate(l->c->memory, strlen(text)), *end = value;
    l->token.kind = STRING;
    l->token.text = value;
    size_t i = 1;
    for (; text[i] != text[0]; i++) {
        if (!text[i] || text[i] == '\n' || text[i] == '\r')
            return fail(l, l->token.where, "this string has no closing quote");
        if (text[i] != '\\') {
            *end++ = text[i];
            continue;
        }
        const char *escape = text[++i] ? strchr(escapes, text[i]) : NULL;
        if (!escape)
            return fail(l, (span){l->node, l->token.where.offset + i - 1}, "unknown escape in a string");
        *end++ = meanings[escape - escapes];
    }
    return i + 1;
}

static size_t symbol_length(const char *text) {
    static const char *const symbols[] = {"...", "->", "::", "//", "**", "==", "!=", "<=", ">=", "<<", ">>"};
    for (int i = 0; i < COUNT(symbols); i++)
        if (starts_with(text, symbols[i])) return strlen(symbols[i]);
    return strchr("()[]{},.:=*/%+-<>!?|&^~@", *text) ? 1 : 0;
}

static void scan(lexer *l, size_t offset) {
    while (is_space(l->node->text[offset])) offset++;
    const char *text = l->node->text + offset;
    token *t = &l->token;
    *t = (token){END, "", {l->node, offset}, offset};
    size_t length = 0;
    if (!*text) return;
    if (*text == '"' || *text == '\'') {
        t->end += scan_string(l, text);
        return;
    }
    if (is_letter(*text)) {
        t->kind = NAME;
        while (is_letter(text[length]) || is_digit(text[length])) length++;
    } else if (is_digit(*text) || (*text == '.' && is_digit(text[1]))) {
        length = number_length(text, &t->kind);
    } else {
        t->kind = SYMBOL;
        length = symbol_length(text);
    }
    t->text = copy_text(l->c->memory, text, length);
    t->end += length;
    if (length > MAX_NAME_LENGTH)
        fail(l, t->where, "a name or number has at most %d characters", MAX_NAME_LENGTH);
    if (length > 0) return;
    if ((unsigned char)*text >= 0x80)
        fail(l, t->where,
             "only ASCII is allowed here; look for a curly quote, a long dash or a no-break space");
    else
        fail(l, t->where, "unexpected character `%c`", *text < ' ' ? '?' : *text);
}

lexer start_lexer(compiler *c, const node *n, const char *what) {
    lexer l = {.c = c, .node = n, .token = {END, "", at(n), 0}};
    if (!as_text(c, n, what))
        l.failed = true;
    else if (n->bytes > MAX_CODE_BYTES)
        fail(&l, at(n), "%s is longer than the limit of %d bytes", what, MAX_CODE_BYTES);
    else
        scan(&l, 0);
    return l;
}

token next(lexer *l) {
    token taken = l->token;
    if (taken.kind == END) return taken;
    l->previous_end = taken.end;
    scan(l, taken.end);
    return taken;
}

bool peek(const lexer *l, const char *text) {
    return (l->token.kind == NAME || l->token.kind == SYMBOL) && same(l->token.text, text);
}

bool accept(lexer *l, const char *text) {
    bool found = peek(l, text);
    if (found) next(l);
    return found;
}

bool expect(lexer *l, const char *text) {
    return accept(l, text) || fail_expected(l, format(l->c->memory, "`%s`", text));
}

const char *expect_name(lexer *l, const char *what) {
    if (l->token.kind != NAME) fail_expected(l, what);
    return next(l).text;
}

bool expect_end(lexer *l) { return l->token.kind == END ? !l->failed : fail_expected(l, "the end"); }

bool expect_integer(lexer *l, int64_t *value) {
    if (l->token.kind != INTEGER) return fail_expected(l, "an integer");
    token digits = next(l);
    errno = 0;
    *value = strtoll(digits.text, NULL, 10);
    return errno == 0 || fail(l, digits.where, "this integer does not fit in 64 bits");
}

bool descend(lexer *l) {
    return ++l->depth <= MAX_NESTING ||
           fail(l, l->token.where, "nesting is deeper than the limit of %d", MAX_NESTING);
}

const char *text_since(const lexer *l, span start) {
    if (l->failed || l->previous_end < start.offset) return "";
    return one_line(l->c->memory, l->node->text + start.offset, l->previous_end - start.offset);
}

tokens parse_names(compiler *c, const node *key) {
    lexer l = start_lexer(c, key, "a name");
    tokens names = {0};
    do {
        PUSH(c->memory, names, l.token);
        expect_name(&l, "a name");
    } while (accept(&l, ","));
    return expect_end(&l) ? names : (tokens){0};
}
