/* Reads a node's text. Each value is read by its argument's type, so the schema bounds the nesting. */
#define _GNU_SOURCE
#include "node.h"

#include <errno.h>
#include <ferrule/glue.h>
#include <locale.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

typedef struct parser {
    fr_context *ctx;
    const fr_op *op;
    const char *next, *subject;
    fr_tensors inputs;
} parser;

static fr_status expected(const parser *p, const char *what) {
    return fr_fail(p->ctx, "%s: in the node's arguments, %s must be %s; got `%.40s`", p->op->label,
                   p->subject, what, p->next);
}

static bool accept(parser *p, const char *word) {
    p->next += strspn(p->next, " ");
    if (strncmp(p->next, word, strlen(word)) != 0) return false;
    p->next += strlen(word);
    return true;
}

static size_t name_length(parser *p) {
    p->next += strspn(p->next, " ");
    return strcspn(p->next, "=,] ");
}

static bool accept_name(parser *p, const char *name) {
    return name_length(p) == strlen(name) && accept(p, name);
}

static bool accept_integer(parser *p, int64_t *value) {
    char *end;
    errno = 0;
    *value = strtoll(p->next, &end, 10);
    if (errno || end == p->next || !strchr(",] ", *end)) return false;
    p->next = end;
    return true;
}

/* A program's locale may have a comma for its decimal point. */
static locale_t plain_locale;
static void make_locale(void) { plain_locale = newlocale(LC_ALL_MASK, "C", (locale_t)0); }

static bool accept_real(parser *p, double *value) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_locale);
    char *end = (char *)p->next;
    if (plain_locale) *value = strtod_l(p->next, &end, plain_locale);
    if (end == p->next) return false;
    p->next = end;
    return true;
}

static bool accept_number(parser *p, fr_scalar *number) {
    int64_t whole;
    double real, imaginary = 0;
    if (accept(p, "complex(")) {
        if (!accept_real(p, &real) || !accept(p, ",") || !accept_real(p, &imaginary)) return false;
        *number = real_scalar(FR_COMPLEX128, real, imaginary);
        return accept(p, ")");
    }
    if ((whole = accept_name(p, "True")) || accept_name(p, "False"))
        *number = whole_scalar(FR_BOOL, whole);
    else if (accept_integer(p, &whole))
        *number = whole_scalar(FR_INT64, whole);
    else if (accept_real(p, &real))
        *number = real_scalar(FR_FLOAT64, real, 0);
    else
        return false;
    return true;
}

static const fr_tensor *parse_input(parser *p) {
    int64_t index;
    if (accept(p, "%") && accept_integer(p, &index) && index >= 0 && index < p->inputs.size)
        return &p->inputs.data[index];
    expected(p, "one of the node's inputs, such as %0");
    return NULL;
}

static fr_status load_number(parser *p, fr_scalar *number) {
    const fr_tensor *t = parse_input(p);
    if (!t) return FR_ERROR;
    const bool is_one = fr_numel(t) == 1;
    if (is_one && !t->data) {
        *number = whole_scalar(FR_INT64, FR_UNKNOWN);
        return FR_OK;
    }
    switch (is_one ? t->dtype : FR_NO_DTYPE) {
    case FR_BOOL: *number = whole_scalar(FR_BOOL, *(const uint8_t *)t->data != 0); return FR_OK;
    case FR_INT32:
    case FR_INT64: *number = whole_scalar(FR_INT64, fr_index_at(t, 0)); return FR_OK;
    case FR_FLOAT32: *number = real_scalar(FR_FLOAT64, *(const float *)t->data, 0); return FR_OK;
    case FR_FLOAT64: *number = real_scalar(FR_FLOAT64, *(const double *)t->data, 0); return FR_OK;
    default:
        return fr_fail(p->ctx, "%s: %s must be one bool, int32, int64, float32 or float64; got %lld of %s",
                       p->op->label, p->subject, (long long)fr_numel(t), fr_dtype_name(t->dtype));
    }
}

static fr_status parse_number(parser *p, char type, fr_value *value) {
    fr_scalar number = {0};
    const char *start = p->next += strspn(p->next, " ");
    if (*start == '%') FR_TRY(load_number(p, &number));
    const bool is_number = number.dtype || accept_number(p, &number);
    const bool is_whole = number.dtype == FR_INT64 || number.dtype == FR_BOOL;
    if (is_number && type == FR_TYPE_SCALAR)
        value->scalar = number;
    else if (is_number && type == FR_TYPE_FLOAT && number.dtype != FR_COMPLEX128)
        value->real = number.real;
    else if (type == FR_TYPE_BOOL && number.dtype == FR_BOOL)
        value->boolean = number.integer;
    else if ((type == FR_TYPE_INT || type == FR_TYPE_ENUM) && is_whole)
        value->integer = number.integer;
    else {
        p->next = start;
        return expected(p, type == FR_TYPE_BOOL                          ? "True or False"
                           : type == FR_TYPE_INT || type == FR_TYPE_ENUM ? "an integer of 64 bits"
                                                                         : "a number");
    }
    return FR_OK;
}

static fr_status parse_string(parser *p, fr_value *value) {
    if (!accept(p, "\"")) return expected(p, "a text in double quotes");
    const char *end = p->next;
    while (*end && *end != '"') end += 1 + (end[0] == '\\' && (end[1] == '"' || end[1] == '\\'));
    if (!*end) return expected(p, "a text with a closing quote");
    char *text = fr_scratch(p->ctx, end - p->next + 1, 1);
    if (!(value->string = text)) return FR_ERROR;
    for (; p->next < end; p->next++) {
        if (*p->next == '\\' && !strchr("\"\\", *++p->next))
            return expected(p, "a text that escapes only \" and \\");
        *text++ = *p->next;
    }
    *text = '\0';
    p->next++;
    return FR_OK;
}

static fr_status parse_dtype(parser *p, fr_value *value) {
    for (value->dtype = FR_BOOL; value->dtype < FR_DTYPE_END; value->dtype++)
        if (accept_name(p, fr_dtype_name(value->dtype))) return FR_OK;
    return expected(p, "the name of a dtype");
}

static fr_status parse_generator(parser *p, fr_value *value) {
    const fr_tensor *t = parse_input(p);
    if (!t) return FR_ERROR;
    const int64_t bytes = fr_numel(t) * fr_dtype_size(t->dtype);
    if (bytes != sizeof value->generator)
        return fr_fail(p->ctx, "%s: %s must be 16 random bytes, got %lld", p->op->label, p->subject,
                       (long long)bytes);
    if (t->data) memcpy(&value->generator, t->data, sizeof value->generator);
    return FR_OK;
}

static fr_status parse_value(parser *p, const char *type, fr_value *value);

static fr_status parse_list(parser *p, const char *type, fr_value *value) {
    if (!accept(p, "[")) return expected(p, "a list in brackets");
    const size_t step = item_size(type);
    char *items = NULL;
    int64_t count = 0;
    for (int64_t room = 0; !accept(p, "]"); count++) {
        if (count && !accept(p, ",")) return expected(p, "a list with commas and a closing bracket");
        if (count == room) {
            char *more = fr_scratch(p->ctx, room = 2 * room + 8, (int64_t)step);
            if (!more) return FR_ERROR;
            items = items ? memcpy(more, items, (size_t)count * step) : more;
        }
        fr_value item;
        FR_TRY(parse_value(p, type, &item));
        memcpy(items + (size_t)count * step, &item, step);
    }
    value->values = (fr_values){(void *)items, count};
    return FR_OK;
}

static fr_status parse_value(parser *p, const char *type, fr_value *value) {
    *value = (fr_value){.tensor = {0}, .absent = *type == FR_TYPE_OPTIONAL && accept_name(p, "None")};
    if (value->absent) return FR_OK;
    const fr_tensor *t;
    switch (*(type = required(type))) {
    case FR_TYPE_TENSOR:
        if ((t = parse_input(p))) value->tensor = *t;
        return t ? FR_OK : FR_ERROR;
    case FR_TYPE_LIST: return parse_list(p, type + 1, value);
    case FR_TYPE_STRING: return parse_string(p, value);
    case FR_TYPE_DTYPE: return parse_dtype(p, value);
    case FR_TYPE_GENERATOR: return parse_generator(p, value);
    case FR_TYPE_DEVICE:
        value->device = (fr_device){FR_DEVICE_CPU, -1};
        return accept_name(p, "cpu") ? FR_OK : expected(p, "cpu");
    default: return parse_number(p, *type, value);
    }
}

fr_status parse_arguments(fr_context *ctx, const fr_op *op, const char *text, fr_tensors inputs,
                          fr_value *in) {
    parser p = {ctx, op, text, NULL, inputs};
    uint64_t given = 0;
    while (p.next[strspn(p.next, " ")]) {
        if (given && !accept(&p, ",")) return expected(&p, "followed by a comma");
        int i = 0;
        while (i < op->argument_count && ((given >> i & 1) || !accept_name(&p, op->arguments[i].name))) i++;
        p.subject = "each name";
        if (i == op->argument_count || !accept(&p, "="))
            return expected(&p, "another of the operator's arguments, and then =");
        given |= UINT64_C(1) << i;
        p.subject = op->arguments[i].name;
        FR_TRY(parse_value(&p, op->arguments[i].type, &in[i]));
    }
    for (int i = 0; i < op->argument_count; i++) {
        if (given >> i & 1) continue;
        if (!default_of(op, i) || *op->arguments[i].type == FR_TYPE_GENERATOR)
            return fr_fail(ctx, "%s: the node's arguments lack %s", op->label, op->arguments[i].name);
        in[i] = *default_of(op, i);
    }
    return FR_OK;
}
