/* From the runtime's values to Python's. A result's memory is allocated with no GIL, and wrapped afterwards.
 */
#define _GNU_SOURCE
#include "arrays.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { ALIGNMENT = 64, PAGE = 4096, HUGE_FROM = 4 << 20 };

/* A tensor's handle, which its data follows. The context holds it, and so may an array. */
typedef struct block {
    atomic_int holders;
} block;

static char *aligned_after(void *start, uintptr_t alignment) {
    return (char *)start + (alignment - (uintptr_t)start % alignment);
}

static fr_status allocate(fr_context *ctx, fr_tensor *t, int64_t bytes) {
    if (t->device.type != FR_DEVICE_CPU) return fr_fail(ctx, "NumPy's arrays are on the CPU only");
    block *b = malloc((size_t)bytes + ALIGNMENT);
    if (!b) return fr_fail(ctx, "out of memory for an array of %lld bytes", (long long)bytes);
    atomic_init(&b->holders, 1);
    t->handle = b, t->data = aligned_after(b, ALIGNMENT);
    /* As NumPy does, since faulting in small pages can take longer than the kernel. */
    if (bytes >= HUGE_FROM) madvise(aligned_after(b, PAGE), (size_t)bytes - PAGE, MADV_HUGEPAGE);
    return FR_OK;
}

static void release(void *handle) {
    if (atomic_fetch_sub(&((block *)handle)->holders, 1) == 1) free(handle);
}

fr_host array_host(void) {
    fr_host host = *fr_standalone_host();
    host.allocate = allocate, host.release = release;
    return host;
}

static void release_capsule(void *capsule) { release(python.PyCapsule_GetPointer(capsule, NULL)); }

static void *shared(void *object) {
    python.Py_IncRef(object);
    return object;
}

static int64_t last_offset(const fr_tensor *t) {
    int64_t offset = 0;
    for (int d = 0; d < t->rank; d++) offset += (t->sizes[d] - 1) * t->strides[d];
    return offset;
}

static const operand *viewed(const call *c, const fr_tensor *t) {
    const operand *o = c->operands;
    while (o && o != t->handle) o = o->next;
    if (!o || o->tensor.dtype != t->dtype || t->rank > FR_MAX_RANK) return NULL;
    for (int d = 0; d < t->rank; d++)
        if (t->sizes[d] < 0 || t->strides[d] < 0) return NULL;
    const bool is_within = fr_numel(&o->tensor) && t->data >= o->tensor.data &&
                           fr_at(t, last_offset(t)) <= fr_at(&o->tensor, last_offset(&o->tensor));
    return is_within || !fr_numel(t) ? o : NULL;
}

static void *dtype_for(const call *c, const fr_param *param, fr_dtype dtype) {
    if ((unsigned)dtype < FR_DTYPE_END && numpy.dtypes[dtype]) return shared(numpy.dtypes[dtype]);
    return python.PyErr_Format(
        *python.PyExc_RuntimeError,
        "%s: %s has dtype %s, which NumPy lacks; the package ml_dtypes has bfloat16 and float8", c->op->label,
        param->name, fr_dtype_name(dtype));
}

static void *make_array(const call *c, const fr_param *param, const fr_tensor *t) {
    const operand *of = param->flags & FR_PARAM_VIEW ? viewed(c, t) : NULL;
    if (!of && (param->flags & FR_PARAM_VIEW)) {
        refuse(c, python.PyExc_RuntimeError, param,
               "must be a view within its argument, with its dtype and handle");
        return NULL;
    }
    intptr_t sizes[FR_MAX_RANK], steps[FR_MAX_RANK];
    for (int d = 0; d < t->rank; d++)
        sizes[d] = t->sizes[d], steps[d] = t->strides[d] * fr_dtype_size(t->dtype);
    void *dtype = dtype_for(c, param, t->dtype);
    void *array = dtype ? numpy.new_array(numpy.array_type, dtype, t->rank, sizes, steps, t->data,
                                          !of || of->is_writable ? NUMPY_WRITEABLE : 0, NULL)
                        : NULL;
    void *base = !array ? NULL
                 : of   ? shared(of->owner)
                        : python.PyCapsule_New(t->handle, NULL, release_capsule);
    if (base && !of) atomic_fetch_add(&((block *)t->handle)->holders, 1);
    if (base && numpy.set_base(array, base) == 0) return array;
    python.Py_DecRef(array);
    return NULL;
}

static void *make_scalar(const fr_scalar *s) {
    switch (s->dtype) {
    case FR_BOOL: return python.PyBool_FromLong(s->integer != 0);
    case FR_INT64: return python.PyLong_FromLongLong(s->integer);
    case FR_FLOAT64: return python.PyFloat_FromDouble(s->real);
    case FR_COMPLEX128: return python.PyComplex_FromDoubles(s->real, s->imaginary);
    default:
        return python.PyErr_Format(*python.PyExc_RuntimeError,
                                   "a Scalar's dtype must be FR_BOOL, FR_INT64, FR_FLOAT64 or FR_COMPLEX128");
    }
}

static void *make_text(const char *text) {
    return python.PyUnicode_DecodeUTF8(text, (intptr_t)strlen(text), NULL);
}

static void *make_value(const call *c, const fr_param *param, const char *type, const fr_value *value);

static void *make_list(const call *c, const fr_param *param, const char *type, fr_values items) {
    void *list = python.PyList_New(items.size);
    for (int64_t i = 0; list && i < items.size; i++) {
        const fr_value item = item_at(type, items, i);
        void *made = make_value(c, param, type, &item);
        if (made && python.PyList_SetItem(list, i, made) == 0) continue;
        python.Py_DecRef(list);
        return NULL;
    }
    return list;
}

static void *make_value(const call *c, const fr_param *param, const char *type, const fr_value *value) {
    if (value->absent) return shared(python.none);
    switch (*(type = required(type))) {
    case FR_TYPE_TENSOR: return make_array(c, param, &value->tensor);
    case FR_TYPE_LIST: return make_list(c, param, type + 1, value->values);
    case FR_TYPE_FLOAT: return python.PyFloat_FromDouble(value->real);
    case FR_TYPE_BOOL: return python.PyBool_FromLong(value->boolean);
    case FR_TYPE_SCALAR: return make_scalar(&value->scalar);
    case FR_TYPE_STRING: return make_text(value->string);
    case FR_TYPE_DTYPE: return dtype_for(c, param, value->dtype);
    case FR_TYPE_DEVICE:
        if (value->device.type == FR_DEVICE_CPU) return make_text("cpu");
        refuse(c, python.PyExc_RuntimeError, param, "is a device other than the CPU, which NumPy lacks");
        return NULL;
    default: return python.PyLong_FromLongLong(value->integer);
    }
}

static void *make_result(const call *c, const fr_value *out, int index) {
    const fr_param *result = &c->op->results[index];
    if (!returns_argument(result)) return make_value(c, result, result->type, &out[index]);
    return shared(c->objects[result->argument] ? c->objects[result->argument] : python.none);
}

void *make_results(const call *c, const fr_value *out) {
    const int count = c->op->result_count;
    if (count <= 1) return count ? make_result(c, out, 0) : shared(python.none);
    void *tuple = python.PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        void *made = make_result(c, out, i);
        if (made && python.PyTuple_SetItem(tuple, i, made) == 0) continue;
        python.Py_DecRef(tuple);
        return NULL;
    }
    return tuple;
}
