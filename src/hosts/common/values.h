/* What every host needs to make an fr_value. */
#ifndef FERRULE_HOSTS_VALUES_H
#define FERRULE_HOSTS_VALUES_H

#include <ferrule/host.h>

static inline const char *required(const char *type) { return type + (*type == FR_TYPE_OPTIONAL); }

/* A list of numbers or tensors holds the leading bytes of each fr_value; any other holds them whole. */
static inline size_t item_size(const char *type) {
    if (*required(type) == FR_TYPE_TENSOR) return sizeof(fr_tensor);
    if (*type == FR_TYPE_INT || *type == FR_TYPE_FLOAT) return 8;
    return *type == FR_TYPE_BOOL ? sizeof(bool) : sizeof(fr_value);
}

static inline fr_value item_at(const char *type, fr_values list, int64_t index) {
    fr_value item = {.tensor = {0}};
    __builtin_memcpy(&item, (const char *)list.data + (size_t)index * item_size(type), item_size(type));
    if (*required(type) == FR_TYPE_TENSOR) item.absent = !fr_present(&item.tensor);
    return item;
}

static inline fr_scalar whole_scalar(fr_dtype dtype, int64_t value) {
    return (fr_scalar){.dtype = dtype, .integer = value, .real = (double)value};
}

static inline fr_scalar real_scalar(fr_dtype dtype, double real, double imaginary) {
    return (fr_scalar){dtype, 0, real >= -0x1p63 && real < 0x1p63 ? (int64_t)real : 0, real, imaginary};
}

static inline const fr_value *default_of(const fr_op *op, int argument) {
    return op->defaults ? op->defaults[argument] : NULL;
}

/* The out of a generated overload. */
static inline bool is_generated(const fr_param *argument) { return argument->flags & FR_PARAM_DESCRIBED; }

static inline bool returns_argument(const fr_param *result) {
    return result->argument >= 0 && !(result->flags & FR_PARAM_VIEW);
}

static inline bool is_aligned(const void *data, fr_dtype dtype) {
    const bool is_complex = dtype >= FR_COMPLEX32 && dtype <= FR_COMPLEX128;
    return ((uintptr_t)data & ((uintptr_t)(fr_dtype_size(dtype) >> is_complex) - 1)) == 0;
}

/* Earlier descriptors have no defaults. */
static inline fr_status check_hostable(fr_context *ctx, const fr_library *library) {
    if (library->abi_version < 3)
        return fr_fail(ctx, "%s was built by Ferrule 0.2.0 or earlier, for PyTorch in Python; build it again",
                       library->name);
    return library->allocator ? fr_fail(ctx, "%s is a device back end, for PyTorch in Python", library->name)
                              : FR_OK;
}

#endif
