/* An array as a tensor. One with a negative step, or that is not aligned, goes through a copy. */
#include "../common/dlpack.h"
#include "arrays.h"

#include <string.h>

static const numpy_array *fields_of(void *array) {
    return (const void *)((char *)array + numpy.header_bytes);
}

static fr_dtype numpy_dtype(const void *descr) {
    if (descr == numpy.dtypes[FR_FLOAT32]) return FR_FLOAT32;
    int dtype = FR_DTYPE_END - 1;
    while (dtype > FR_NO_DTYPE && numpy.dtypes[dtype] != descr) dtype--;
    return (fr_dtype)dtype;
}

static fr_dtype dlpack_dtype(const dl_tensor *t) {
#define MATCH(ours, theirs, kind, count)                                                                     \
    if (t->code == (kind) && t->lanes == (count) &&                                                          \
        (int64_t)t->bits * (count) == 8 * fr_dtype_size(FR_##ours))                                          \
        return FR_##ours;
    DL_DTYPES(MATCH)
    return FR_NO_DTYPE;
}

bool is_known_array(void *object) {
    return type_of(object) == numpy.array_type && numpy_dtype(fields_of(object)->descr);
}

/* With room for the sizes, the strides and the steps. They are copied, since another thread may reshape. */
static operand *new_operand(call *c, const fr_param *param, void *owner, int rank, int64_t **lists) {
    operand *o = fr_scratch(c->ctx, 1, (int64_t)(sizeof *o + 3 * (size_t)rank * sizeof **lists));
    if (!o) {
        python.PyErr_NoMemory();
        return NULL;
    }
    *lists = (int64_t *)(o + 1);
    *o = (operand){.next = c->operands, .param = param, .owner = owner, .steps = *lists + 2 * (int64_t)rank};
    o->tensor = (fr_tensor){NULL, FR_NO_DTYPE, rank, *lists, *lists + rank, {FR_DEVICE_CPU, -1}, o};
    return c->operands = o;
}

static operand *from_numpy(call *c, const fr_param *param, void *object) {
    const numpy_array *a = fields_of(object);
    int64_t *lists;
    operand *o = new_operand(c, param, object, a->nd, &lists);
    if (!o) return NULL;
    o->data = a->data, o->tensor.dtype = numpy_dtype(a->descr), o->is_writable = a->flags & NUMPY_WRITEABLE;
    for (int d = 0; d < a->nd; d++) lists[d] = a->dimensions[d], lists[2 * a->nd + d] = a->strides[d];
    return o;
}

/* The capsule is not consumed, so it frees its tensor when the call lets go of it. */
static operand *from_capsule(call *c, const fr_param *param, void *capsule) {
    const bool is_versioned = python.PyCapsule_IsValid(capsule, "dltensor_versioned");
    const void *managed =
        python.PyCapsule_GetPointer(capsule, is_versioned ? "dltensor_versioned" : "dltensor");
    if (!managed) return NULL;
    const dl_versioned *versioned = is_versioned ? managed : NULL;
    const dl_tensor *t = versioned ? &versioned->dl_tensor : managed;
    const char *problem = versioned && versioned->major != DL_MAJOR ? "must have version 1 of DLPack"
                          : t->device_type != DL_CPU && t->device_type != DL_CUDA_HOST ? "must be on the CPU"
                          : !dlpack_dtype(t) || t->ndim < 0 ? "has a dtype that Ferrule does not know"
                                                            : NULL;
    int64_t *lists;
    operand *o = problem ? NULL : new_operand(c, param, capsule, t->ndim, &lists);
    if (problem) refuse(c, python.PyExc_ValueError, param, problem);
    if (!o) return NULL;
    o->data = t->data ? (char *)t->data + t->byte_offset : NULL, o->tensor.dtype = dlpack_dtype(t);
    /* The older form cannot say that it may be written, and JAX's arrays come in it. */
    o->is_writable = versioned && !(versioned->flags & (DL_READ_ONLY | DL_IS_COPIED));
    uint64_t dense = 1;
    for (int d = t->ndim; d-- > 0; dense *= (uint64_t)t->shape[d]) {
        const uint64_t stride = t->strides ? (uint64_t)t->strides[d] : dense;
        lists[d] = t->shape[d];
        lists[2 * t->ndim + d] = (int64_t)(stride * (uint64_t)fr_dtype_size(o->tensor.dtype));
    }
    return o;
}

static bool take_strides(operand *o) {
    fr_tensor *t = &o->tensor;
    const int64_t bytes = fr_dtype_size(t->dtype);
    const int shift = __builtin_ctzll((unsigned long long)bytes);
    bool fits = is_aligned(o->data, t->dtype);
    for (int d = 0; d < t->rank; d++) {
        const bool is_stride = o->steps[d] >= 0 && (o->steps[d] & (bytes - 1)) == 0;
        ((int64_t *)t->strides)[d] = is_stride ? o->steps[d] >> shift : 1;
        fits &= is_stride || t->sizes[d] == 1;
    }
    t->data = fits ? o->data : NULL;
    return fits || fr_numel(t) == 0;
}

bool read_array(call *c, const fr_param *param, void *object, fr_tensor *t) {
    operand *o =
        type_of(object) == numpy.array_type ? from_numpy(c, param, object) : from_capsule(c, param, object);
    if (!o) return false;
    if ((param->flags & FR_PARAM_WRITTEN) && !o->is_writable)
        return refuse(c, python.PyExc_ValueError, param,
                      "is written, so it must be writable; got a read-only array");
    o->is_copied = !take_strides(o);
    if (o->is_copied && (param->flags & FR_PARAM_NOCOPY))
        return refuse(c, python.PyExc_RuntimeError, param,
                      "must be aligned and have no negative stride, since it is never copied");
    const fr_tensor *copy = o->is_copied ? fr_allocate(c->ctx, o->tensor.dtype, fr_shape(&o->tensor)) : NULL;
    if (o->is_copied && !copy) return refuse(c, python.PyExc_RuntimeError, param, fr_error(c->ctx));
    if (copy) o->tensor.data = copy->data, o->tensor.strides = copy->strides;
    c->has_copies |= o->is_copied;
    *t = o->tensor;
    return true;
}

/* The array's bytes, as a tensor of one more dimension that starts at the lowest address. */
typedef struct extent {
    fr_tensor bytes;
    int64_t sizes[FR_MAX_RANK + 1], strides[FR_MAX_RANK + 1];
} extent;

static const fr_tensor *extent_of(const operand *o, extent *e) {
    const int rank = o->tensor.rank;
    char *lowest = o->data;
    for (int d = 0; d < rank; d++) {
        e->sizes[d] = o->tensor.sizes[d];
        e->strides[d] = o->steps[d] < 0 ? -o->steps[d] : o->steps[d];
        if (o->steps[d] < 0 && e->sizes[d]) lowest += o->steps[d] * (e->sizes[d] - 1);
    }
    e->sizes[rank] = fr_dtype_size(o->tensor.dtype), e->strides[rank] = 1;
    e->bytes = (fr_tensor){lowest, FR_UINT8, rank + 1, e->sizes, e->strides, {FR_DEVICE_CPU, -1}, NULL};
    return &e->bytes;
}

static bool is_written(const operand *o) { return o->param->flags & FR_PARAM_WRITTEN; }

/* The runtime sees only the copy, so it cannot make these checks. */
static fr_status check_apart(const call *c, const operand *o) {
    extent own, others;
    if (fr_shares_memory(extent_of(o, &own), NULL))
        return fr_fail(c->ctx, "%s: %s is written, so its elements must not share memory", c->op->label,
                       o->param->name);
    for (const operand *other = c->operands; other; other = other->next)
        if (other != o && is_written(other) && other->tensor.rank <= FR_MAX_RANK &&
            fr_shares_memory(&own.bytes, extent_of(other, &others)))
            return fr_fail(c->ctx, "%s: %s must not share memory with %s, which is written", c->op->label,
                           o->param->name, other->param->name);
    return FR_OK;
}

static inline void move_row(char *to, int64_t to_step, const char *from, int64_t from_step, int64_t count,
                            size_t bytes) {
    for (int64_t i = 0; i < count; i++) memcpy(to + i * to_step, from + i * from_step, bytes);
}

static void move(const operand *o, int dimension, char *own, char *dense, bool is_back) {
    const fr_tensor *t = &o->tensor;
    const int64_t bytes = fr_dtype_size(t->dtype);
    const int64_t count = t->rank ? t->sizes[dimension] : 1, step = t->rank ? o->steps[dimension] : 0;
    for (int64_t i = 0; dimension + 1 < t->rank && i < count; i++)
        move(o, dimension + 1, own + i * step, dense + i * t->strides[dimension] * bytes, is_back);
    if (dimension + 1 < t->rank) return;
    char *to = is_back ? own : dense, *from = is_back ? dense : own;
    const int64_t to_step = is_back ? step : bytes, from_step = is_back ? bytes : step;
    if (step == bytes)
        memcpy(to, from, (size_t)(count * bytes));
    else if (bytes == 4) /* a constant, so that each is one instruction */
        move_row(to, to_step, from, from_step, count, 4);
    else if (bytes == 8)
        move_row(to, to_step, from, from_step, count, 8);
    else
        move_row(to, to_step, from, from_step, count, (size_t)bytes);
}

fr_status copy_in(const call *c) {
    for (const operand *o = c->operands; o; o = o->next) {
        if (o->is_copied && is_written(o)) FR_TRY(check_apart(c, o));
        if (o->is_copied) move(o, 0, o->data, o->tensor.data, false);
    }
    return FR_OK;
}

void copy_out(const call *c) {
    for (const operand *o = c->operands; o; o = o->next)
        if (o->is_copied && is_written(o)) move(o, 0, o->data, o->tensor.data, true);
}
