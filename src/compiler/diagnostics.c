#include "source.h"

#include <stdlib.h>

static void report(compiler *c, span where, bool is_error, const char *pattern, va_list values) {
    if (is_error && ++c->errors > MAX_ERRORS) return;
    PUSH(c->memory, c->diagnostics,
         (diagnostic){where, is_error, c->diagnostics.count, format_list(c->memory, pattern, values)});
}

bool error(compiler *c, span where, const char *pattern, ...) {
    va_list values;
    va_start(values, pattern);
    report(c, where, true, pattern, values);
    va_end(values);
    return false;
}

void note(compiler *c, span where, const char *pattern, ...) {
    va_list values;
    va_start(values, pattern);
    report(c, where, false, pattern, values);
    va_end(values);
}

static bool continues_character(char byte) { return ((unsigned char)byte & 0xC0) == 0x80; }

/* Lines end where libyaml ends them, so that its line numbers can be used here. */
static void index_lines(compiler *c, source *file) {
    if (file->line_starts.count) return;
    PUSH(c->memory, file->line_starts, 0);
    for (size_t i = 0; i < file->size; i++) {
        const char *rest = file->text + i;
        if (*rest == '\n' || (*rest == '\r' && rest[1] != '\n'))
            PUSH(c->memory, file->line_starts, i + 1);
        else if (starts_with(rest, "\xC2\x85"))
            PUSH(c->memory, file->line_starts, i + 2);
        else if (starts_with(rest, "\xE2\x80\xA8") || starts_with(rest, "\xE2\x80\xA9"))
            PUSH(c->memory, file->line_starts, i + 3);
    }
}

/* Quotes, escapes and folding make a scalar's text differ from the file's, so the two are walked together. */
static size_t file_offset(span where) {
    const node *n = where.node;
    const source *file = n->file;
    size_t position =
        n->line < (size_t)file->line_starts.count ? file->line_starts.items[n->line] : file->size;
    for (size_t column = 0; column < n->column && position < file->size; column++) do
            position++;
        while (continues_character(file->text[position]));
    if (n->kind != SCALAR || !n->text || !*n->text) return position;
    size_t start = position;
    position += n->block ? strcspn(file->text + position, "\n") : n->quoted;
    for (size_t i = 0; n->text[i]; i++) {
        if (is_space(n->text[i])) continue;
        const char *found = position < file->size ? strchr(file->text + position, n->text[i]) : NULL;
        if (!found) return start;
        position = (size_t)(found - file->text);
        if (i >= where.offset) break;
        position++;
    }
    return position;
}

static void print_excerpt(FILE *stream, const char *line, const char *caret, bool is_utf8) {
    enum { BEFORE = 160, AFTER = 160 };
    if (caret - line > BEFORE) line = caret - BEFORE;
    while (line < caret && continues_character(*line)) line++;
    const char *end = caret;
    while (*end && *end != '\n' && *end != '\r' && (end - caret < AFTER || continues_character(*end))) end++;
    (void)fputs("  ", stream);
    for (const char *p = line; p < end; p++) {
        bool unprintable = ((unsigned char)*p < ' ' && *p != '\t') || (!is_utf8 && (unsigned char)*p >= 0x80);
        (void)fputc(unprintable ? '?' : *p, stream);
    }
    (void)fputs("\n  ", stream);
    for (const char *p = line; p < caret; p++)
        if (!continues_character(*p)) (void)fputc(*p == '\t' ? '\t' : ' ', stream);
    (void)fputs("^\n", stream);
}

static void print_diagnostic(compiler *c, FILE *stream, const diagnostic *d) {
    const node *n = d->where.node;
    if (!n) {
        (void)fprintf(stream, "ferrulec: error: %s\n", d->message);
        return;
    }
    source *file = n->file;
    if (!d->is_error) {
        (void)fprintf(stream, "%s:%zu:%zu: note: %s\n", file->path, n->line + 1, n->column + 1, d->message);
        return;
    }
    index_lines(c, file);
    size_t offset = file_offset(d->where), line = 0, column = 1;
    while (line + 1 < (size_t)file->line_starts.count && file->line_starts.items[line + 1] <= offset) line++;
    for (size_t i = file->line_starts.items[line]; i < offset; i++)
        column += !continues_character(file->text[i]);
    (void)fprintf(stream, "%s:%zu:%zu: error: %s\n", file->path, line + 1, column, d->message);
    print_excerpt(stream, file->text + file->line_starts.items[line], file->text + offset, !file->misencoded);
}

static int compare(const void *first, const void *second) {
    const diagnostic *a = first, *b = second;
    const node *x = a->where.node, *y = b->where.node;
    if (!x != !y) return x ? 1 : -1;
    if (x && x->file != y->file) return x->file->number - y->file->number;
    if (x && x->line != y->line) return x->line < y->line ? -1 : 1;
    return a->order - b->order;
}

void print_diagnostics(compiler *c, FILE *stream) {
    if (c->diagnostics.count)
        qsort(c->diagnostics.items, (size_t)c->diagnostics.count, sizeof(diagnostic), compare);
    const diagnostic *last = NULL;
    EACH (diagnostic, d, c->diagnostics) {
        bool repeats = last && last->where.node == d->where.node && last->where.offset == d->where.offset &&
                       same(last->message, d->message);
        if (!repeats) print_diagnostic(c, stream, d);
        last = d;
    }
    if (c->errors > MAX_ERRORS)
        (void)fprintf(stream, "ferrulec: %d more errors are not shown\n", c->errors - MAX_ERRORS);
}
