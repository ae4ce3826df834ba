#include "writer.h"

#include <stdio.h>

static void reserve(writer *w, size_t more) {
    if (w->length + more < w->capacity) return;
    w->capacity = 2 * (w->length + more) + 64;
    char *grown = allocate(w->memory, w->capacity);
    if (w->data) memcpy(grown, w->data, w->length);
    w->data = grown;
}

static void put_list(writer *w, const char *pattern, va_list values) {
    reserve(w, 0);
    va_list again;
    va_copy(again, values);
    size_t length =
        (size_t)fr_max(vsnprintf(w->data + w->length, w->capacity - w->length, pattern, again), 0);
    va_end(again);
    if (w->length + length >= w->capacity) {
        reserve(w, length);
        (void)vsnprintf(w->data + w->length, length + 1, pattern, values);
    }
    w->length += length;
}

void put(writer *w, const char *pattern, ...) {
    va_list values;
    va_start(values, pattern);
    put_list(w, pattern, values);
    va_end(values);
}

static void put_char(writer *w, char c) {
    reserve(w, 1);
    w->data[w->length++] = c;
}

static void put_line(writer *w, const char *pattern, va_list values) {
    for (int i = 0; i < 4 * w->depth; i++) put_char(w, ' ');
    put_list(w, pattern, values);
    put_char(w, '\n');
}

void line(writer *w, const char *pattern, ...) {
    va_list values;
    va_start(values, pattern);
    put_line(w, pattern, values);
    va_end(values);
}

void blank_line(writer *w) { put_char(w, '\n'); }

void open_block(writer *w, const char *pattern, ...) {
    va_list values;
    va_start(values, pattern);
    put_line(w, pattern, values);
    va_end(values);
    w->depth++;
}

void close_block(writer *w, const char *text) {
    w->depth--;
    if (text) line(w, "%s", text);
}

const char *join(arena *memory, strings parts, const char *separator) {
    writer w = {.memory = memory};
    for (int i = 0; i < parts.count; i++) put(&w, "%s%s", i ? separator : "", parts.items[i]);
    return text_of(&w);
}

const char *c_string(arena *memory, const char *text) {
    writer w = {.memory = memory};
    put_char(&w, '"');
    for (const char *c = text; *c; c++) {
        bool trigraph = *c == '?' && c > text && c[-1] == '?';
        if (*c == '"' || *c == '\\' || trigraph) put_char(&w, '\\');
        if (*c < ' ' || *c > '~')
            put(&w, "\\%03o", (unsigned char)*c);
        else
            put_char(&w, *c);
    }
    put_char(&w, '"');
    return w.data;
}

static void put_escaped(writer *w, char c) {
    if (c == '"' || c == '\\') put_char(w, '\\');
    if ((unsigned char)c < ' ')
        put(w, "\\u%04x", c);
    else
        put_char(w, c);
}

const char *json_string(arena *memory, const char *text) {
    writer w = {.memory = memory};
    put_char(&w, '"');
    for (; *text; text++) put_escaped(&w, *text);
    put_char(&w, '"');
    return w.data;
}

const char *comment_text(arena *memory, const char *text) {
    writer w = {.memory = memory};
    char last = ' ';
    for (; *text; text++) {
        char c = *text;
        if ((unsigned char)c < ' ' || c == '\\') c = ' ';
        bool splits = (last == '*' && c == '/') || (last == '/' && c == '*') || (last == '?' && c == '?');
        if (splits) put_char(&w, ' ');
        if (c != ' ' || (last != ' ' && text[1])) put_char(&w, c);
        last = c;
    }
    return text_of(&w);
}

void write_docstring(writer *w, const char *text) {
    size_t length = strlen(text);
    while (length && is_space(text[length - 1])) length--;
    put(w, "%*s\"\"\"", 4 * w->depth, "");
    for (size_t i = 0; i < length; i++) {
        if (text[i] != '\n')
            put_escaped(w, text[i]);
        else
            put(w, "\n%*s", text[i + 1] == '\n' ? 0 : 4 * w->depth, "");
    }
    if (memchr(text, '\n', length)) put(w, "\n%*s", 4 * w->depth, "");
    put(w, "\"\"\"\n");
}
