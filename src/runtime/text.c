#include "text.h"

#include <ferrule/glue.h>
#include <stdio.h>
#include <stdlib.h>

text text_in(char *buffer, size_t capacity) {
    buffer[0] = '\0';
    return (text){buffer, 0, capacity};
}

void text_add_list(text *out, const char *format, va_list values) {
    size_t room = out->capacity - out->length;
    int wanted = vsnprintf(out->data + out->length, room, format, values);
    if (wanted < 0) return;
    if ((size_t)wanted < room) {
        out->length += (size_t)wanted;
        return;
    }
    /* Python refuses a message that ends in part of a UTF-8 character. */
    out->length = out->capacity - 1;
    while (out->length > 0 && (unsigned char)out->data[out->length - 1] >= 0x80) out->length--;
    out->data[out->length] = '\0';
    out->capacity = out->length + 1;
}

void text_add(text *out, const char *format, ...) {
    va_list values;
    va_start(values, format);
    text_add_list(out, format, values);
    va_end(values);
}

void text_add_ints(text *out, fr_ints list) {
    enum { SHOWN = FR_MAX_RANK };
    text_add(out, "[");
    for (int64_t i = 0; i < fr_min(list.size, SHOWN); i++) {
        if (i) text_add(out, ", ");
        if (list.data[i] == FR_UNKNOWN)
            text_add(out, "?");
        else
            text_add(out, "%lld", (long long)list.data[i]);
    }
    text_add(out, list.size > SHOWN ? ", ...]" : "]");
}

void text_add_real(text *out, double value) {
    char digits[32];
    (void)snprintf(digits, sizeof digits, "%.15g", value);
    text_add(out, strtod(digits, NULL) == value ? "%.15g" : "%.17g", value);
}

void text_add_tensor(text *out, const fr_tensor *t) {
    text_add(out, "%s", fr_dtype_name(t->dtype));
    if (fr_present(t)) text_add_ints(out, fr_shape(t));
}

const char *show_ints(char *buffer, size_t capacity, fr_ints list) {
    text out = text_in(buffer, capacity);
    text_add_ints(&out, list);
    return buffer;
}

const char *show_tensor(char *buffer, size_t capacity, const fr_tensor *t) {
    text out = text_in(buffer, capacity);
    text_add_tensor(&out, t);
    return buffer;
}

const char *show_device(char *buffer, size_t capacity, fr_device device) {
    static const char *const names[] = {"cpu", "cuda", "privateuse1", "meta", "xpu", "mps"};
    text out = text_in(buffer, capacity);
    text_add(&out, "%s", (unsigned)device.type < FR_DEVICE_OTHER ? names[device.type] : "another device");
    if (device.type != FR_DEVICE_CPU && device.index >= 0) text_add(&out, ":%d", device.index);
    return buffer;
}

const char *show_name(char *buffer, size_t capacity, const char *name, int64_t element) {
    text out = text_in(buffer, capacity);
    text_add(&out, "%s", name);
    if (element >= 0) text_add(&out, "[%lld]", (long long)element);
    return buffer;
}
