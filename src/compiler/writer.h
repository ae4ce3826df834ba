/* Builds a file in memory. Users' text enters generated code only through the quoting functions here. */
#ifndef FERRULEC_WRITER_H
#define FERRULEC_WRITER_H

#include "support.h"

typedef struct writer {
    arena *memory;
    char *data;
    size_t length, capacity;
    int depth;
} writer;

FR_PRINTF(2, 3) void put(writer *w, const char *pattern, ...);

/* A whole line, indented. */
FR_PRINTF(2, 3) void line(writer *w, const char *pattern, ...);
void blank_line(writer *w);

/* A line, after which lines are indented one more step; and a line at the step before, or none for NULL. */
FR_PRINTF(2, 3) void open_block(writer *w, const char *pattern, ...);
void close_block(writer *w, const char *text);

static inline const char *text_of(const writer *w) { return w->data ? w->data : ""; }

const char *join(arena *memory, strings parts, const char *separator);

/* String literals, quotes included. JSON's form is also valid Python. */
const char *c_string(arena *memory, const char *text);
const char *json_string(arena *memory, const char *text);

/* Text that cannot end a C or Python comment, or a line. */
const char *comment_text(arena *memory, const char *text);

void write_docstring(writer *w, const char *text);

#endif
