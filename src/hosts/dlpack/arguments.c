/* From Python's values to the runtime's. */
#include "arrays.h"

#include <stdio.h>
#include <string.h>

typedef struct held {
    struct held *next;
    void *object;
} held;

bool refuse(const call *c, void *const *exception, const fr_param *param, const char *problem) {
    python.PyErr_Format(*exception, "%s: %s %s", c->op->label, param->name, problem);
    return false;
}

/* Keeps a new reference until the call ends. */
static void *hold(call *c, void *object) {
    held *h = object ? fr_scratch(c->ctx, 1, sizeof *h) : NULL;
    if (!h) {
        python.Py_DecRef(object);
        return object ? python.PyErr_NoMemory() : NULL;
    }
    *h = (held){c->held, object};
    c->held = h;
    return object;
}

void release_held(call *c) {
    if (!c->held) return;
    /* A destructor may run Python, which must not find an exception set. */
    void *error[3];
    python.PyErr_Fetch(&error[0], &error[1], &error[2]);
    for (const held *h = c->held; h; h = h->next) python.Py_DecRef(h->object);
    python.PyErr_Restore(error[0], error[1], error[2]);
}

static bool is_plain(const char *type, void *object) {
    const void *kind = type_of(object);
    switch (*type) {
    case FR_TYPE_TENSOR: return is_known_array(object);
    case FR_TYPE_INT: return kind == python.int_type;
    case FR_TYPE_FLOAT: return kind == python.float_type || kind == python.int_type;
    case FR_TYPE_BOOL: return kind == python.bool_type;
    case FR_TYPE_SCALAR:
        return kind == python.float_type || kind == python.int_type || kind == python.bool_type;
    case FR_TYPE_STRING: return kind == python.text_type;
    case FR_TYPE_LIST: return kind == python.tuple_type || kind == python.list_type;
    default: return false;
    }
}

static void *convert(call *c, const fr_param *param, const char *type, void *object) {
    char subject[400];
    (void)snprintf(subject, sizeof subject, "%s: %s%s", c->op->label,
                   type == required(param->type) ? "" : "an item of ", param->name);
    const int length = type == required(param->type) ? param->length : 0;
    return hold(c, python.PyObject_CallFunction(numpy.convert, "sOsii", type, object, subject, length,
                                                !c->takes_scalars || (param->flags & FR_PARAM_WRITTEN)));
}

static bool read_integer(const call *c, const fr_param *param, void *object, int64_t *value) {
    int overflow;
    *value = python.PyLong_AsLongLongAndOverflow(object, &overflow);
    return !overflow || refuse(c, python.PyExc_ValueError, param, "must fit in 64 bits");
}

static bool read_scalar(const call *c, const fr_param *param, void *object, fr_scalar *scalar) {
    const void *kind = type_of(object);
    int64_t whole = object == python.truth;
    if (kind == python.int_type && !read_integer(c, param, object, &whole)) return false;
    if (kind == python.int_type || kind == python.bool_type)
        *scalar = whole_scalar(kind == python.int_type ? FR_INT64 : FR_BOOL, whole);
    else
        *scalar = real_scalar(kind == python.float_type ? FR_FLOAT64 : FR_COMPLEX128,
                              python.PyComplex_RealAsDouble(object), python.PyComplex_ImagAsDouble(object));
    return true;
}

static bool read_value(call *c, const fr_param *param, const char *type, void *object, fr_value *value);

/* Through a tuple, since another thread may change a list while the kernel runs. */
static bool read_list(call *c, const fr_param *param, const char *type, void *object, fr_values *list) {
    void *tuple = type_of(object) == python.tuple_type ? object : hold(c, python.PySequence_Tuple(object));
    if (!tuple) return false;
    const size_t step = item_size(type);
    char *items = fr_scratch(c->ctx, python.PyTuple_Size(tuple), (int64_t)step);
    if (!items) return python.PyErr_NoMemory();
    *list = (fr_values){(void *)items, python.PyTuple_Size(tuple)};
    for (intptr_t i = 0; i < list->size; i++) {
        fr_value item;
        if (!read_value(c, param, type, python.PyTuple_GetItem(tuple, i), &item)) return false;
        memcpy(items + (size_t)i * step, &item, step);
    }
    return true;
}

static bool read_value(call *c, const fr_param *param, const char *type, void *object, fr_value *value) {
    *value = (fr_value){.tensor = {0}, .absent = *type == FR_TYPE_OPTIONAL && object == python.none};
    if (value->absent) return true;
    type = required(type);
    if (!is_plain(type, object) && !(object = convert(c, param, type, object))) return false;
    intptr_t length;
    switch (*type) {
    case FR_TYPE_TENSOR: return read_array(c, param, object, &value->tensor);
    case FR_TYPE_LIST: return read_list(c, param, type + 1, object, &value->values);
    case FR_TYPE_SCALAR: return read_scalar(c, param, object, &value->scalar);
    case FR_TYPE_FLOAT: value->real = python.PyFloat_AsDouble(object); return !python.PyErr_Occurred();
    case FR_TYPE_BOOL: value->boolean = object == python.truth; return true;
    case FR_TYPE_DEVICE: value->device = (fr_device){FR_DEVICE_CPU, -1}; return true;
    case FR_TYPE_GENERATOR:
        memcpy(&value->generator, python.PyBytes_AsString(object), sizeof value->generator);
        return true;
    case FR_TYPE_STRING:
        if (!(value->string = python.PyUnicode_AsUTF8AndSize(object, &length))) return false;
        return strlen(value->string) == (size_t)length ||
               refuse(c, python.PyExc_ValueError, param, "must not contain a NUL character");
    case FR_TYPE_DTYPE: value->dtype = (fr_dtype)python.PyFloat_AsDouble(object); return true;
    default: return read_integer(c, param, object, &value->integer);
    }
}

bool read_arguments(call *c, fr_value *in) {
    for (int i = 0; i < c->op->argument_count; i++) {
        const fr_param *param = &c->op->arguments[i];
        const fr_value *fallback = c->objects[i] ? NULL : default_of(c->op, i);
        if (!c->objects[i] && !fallback) return refuse(c, python.PyExc_TypeError, param, "is missing");
        if (fallback && *param->type != FR_TYPE_GENERATOR)
            in[i] = *fallback;
        else if (!read_value(c, param, param->type, fallback ? python.none : c->objects[i], &in[i]))
            return false;
    }
    return true;
}
