/* Messages, built in a fixed buffer and cut short if they outgrow it. */
#ifndef FERRULE_RUNTIME_TEXT_H
#define FERRULE_RUNTIME_TEXT_H

#include <ferrule/kernel.h>

typedef struct text {
    char *data;
    size_t length, capacity;
} text;

text text_in(char *buffer, size_t capacity);
void text_add_list(text *out, const char *format, va_list values);
FR_PRINTF(2, 3) void text_add(text *out, const char *format, ...);
void text_add_ints(text *out, fr_ints list);
void text_add_real(text *out, double value);
void text_add_tensor(text *out, const fr_tensor *t);

/* Each returns `buffer`, for use as an argument of fr_fail. */
const char *show_ints(char *buffer, size_t capacity, fr_ints list);
const char *show_tensor(char *buffer, size_t capacity, const fr_tensor *t);
const char *show_device(char *buffer, size_t capacity, fr_device device);
const char *show_name(char *buffer, size_t capacity, const char *name, int64_t element);

#endif
