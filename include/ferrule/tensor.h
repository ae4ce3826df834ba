/* The values that operators take and return. Every pointer here is borrowed for the length of a call. */
#ifndef FERRULE_TENSOR_H
#define FERRULE_TENSOR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* These headers are C++ too. */
#ifdef __cplusplus
#define FR_BEGIN_C extern "C" {
#define FR_END_C }
#else
#define FR_BEGIN_C
#define FR_END_C
#endif

/* Marks the functions that CUDA device code may call too. */
#ifdef __CUDACC__
#define FR_HOST_DEVICE __host__ __device__
#else
#define FR_HOST_DEVICE
#endif

#define FR_EXPORT __attribute__((visibility("default")))
#define FR_PRINTF(text, first) __attribute__((format(printf, text, first)))

#define FR_MAX_RANK 32

/* Constant, number, PyTorch's name and bytes per element. The numbers are part of the ABI. */
#define FR_DTYPES(X)                                                                                         \
    X(FR_BOOL, 1, bool, 1)                                                                                   \
    X(FR_UINT8, 2, uint8, 1)                                                                                 \
    X(FR_INT8, 3, int8, 1)                                                                                   \
    X(FR_INT16, 4, int16, 2)                                                                                 \
    X(FR_INT32, 5, int32, 4)                                                                                 \
    X(FR_INT64, 6, int64, 8)                                                                                 \
    X(FR_UINT16, 7, uint16, 2)                                                                               \
    X(FR_UINT32, 8, uint32, 4)                                                                               \
    X(FR_UINT64, 9, uint64, 8)                                                                               \
    X(FR_FLOAT16, 10, float16, 2)                                                                            \
    X(FR_BFLOAT16, 11, bfloat16, 2)                                                                          \
    X(FR_FLOAT32, 12, float32, 4)                                                                            \
    X(FR_FLOAT64, 13, float64, 8)                                                                            \
    X(FR_COMPLEX32, 14, complex32, 4)                                                                        \
    X(FR_COMPLEX64, 15, complex64, 8)                                                                        \
    X(FR_COMPLEX128, 16, complex128, 16)                                                                     \
    X(FR_FLOAT8_E4M3FN, 17, float8_e4m3fn, 1)                                                                \
    X(FR_FLOAT8_E5M2, 18, float8_e5m2, 1)                                                                    \
    X(FR_FLOAT8_E4M3FNUZ, 19, float8_e4m3fnuz, 1)                                                            \
    X(FR_FLOAT8_E5M2FNUZ, 20, float8_e5m2fnuz, 1)                                                            \
    X(FR_FLOAT8_E8M0FNU, 21, float8_e8m0fnu, 1)                                                              \
    X(FR_FLOAT4_E2M1FN_X2, 22, float4_e2m1fn_x2, 1)

typedef enum fr_dtype {
    FR_NO_DTYPE = 0, /* an optional tensor that is absent */
#define FR_DTYPE_CONSTANT(constant, number, name, bytes) constant = (number),
    FR_DTYPES(FR_DTYPE_CONSTANT)
#undef FR_DTYPE_CONSTANT
        FR_DTYPE_END
} fr_dtype;

typedef enum fr_device_type {
    FR_DEVICE_CPU = 0,
    FR_DEVICE_CUDA = 1,
    FR_DEVICE_PRIVATE_USE1 = 2,
    FR_DEVICE_META = 3,
    FR_DEVICE_XPU = 4,
    FR_DEVICE_MPS = 5,
    FR_DEVICE_OTHER = 6
} fr_device_type;

typedef struct fr_device {
    fr_device_type type;
    int32_t index; /* -1 for the current device; ignored for the CPU */
} fr_device;

typedef struct fr_tensor {
    void *data; /* the first element; NULL for an optional tensor that is absent */
    fr_dtype dtype;
    int32_t rank;
    const int64_t *sizes;
    const int64_t *strides; /* in elements, never negative */
    fr_device device;
    void *handle; /* the host's own object, or NULL */
} fr_tensor;

typedef struct fr_ints {
    const int64_t *data;
    int64_t size;
} fr_ints;

typedef struct fr_floats {
    const double *data;
    int64_t size;
} fr_floats;

typedef struct fr_bools {
    const bool *data;
    int64_t size;
} fr_bools;

typedef struct fr_tensors {
    const fr_tensor *data;
    int64_t size;
} fr_tensors;

/* A `Scalar`. Its value is in both forms, as far as each can hold it. */
typedef struct fr_scalar {
    fr_dtype dtype; /* FR_BOOL, FR_INT64, FR_FLOAT64 or FR_COMPLEX128 */
    int32_t padding;
    int64_t integer;
    double real, imaginary;
} fr_scalar;

/* What a call has drawn from a `Generator`. See random.h. */
typedef struct fr_generator {
    uint64_t seed, offset;
} fr_generator;

/* Any other list: of strings, of lists, of optional numbers. */
typedef struct fr_values {
    const struct fr_value *data;
    int64_t size;
} fr_values;

/* One argument or result of any type. The operator's schema says which member holds it. */
typedef struct fr_value {
    union {
        fr_tensor tensor;
        int64_t integer; /* also a Layout or MemoryFormat, in PyTorch's numbering */
        double real;
        bool boolean;
        const char *string; /* UTF-8 */
        fr_dtype dtype;
        fr_device device;
        fr_scalar scalar;
        fr_generator generator;
        fr_ints ints;
        fr_floats floats;
        fr_bools bools;
        fr_tensors tensors;
        fr_values values;
    };
    bool absent; /* None */
    uint8_t padding[7];
} fr_value;

#ifndef __cplusplus
_Static_assert(sizeof(fr_tensor) == 48 && offsetof(fr_tensor, device) == 32, "fr_tensor is part of the ABI");
_Static_assert(sizeof(fr_value) == 56 && offsetof(fr_value, absent) == 48, "fr_value is part of the ABI");
#endif

/* A list of integers in place: FR_INTS(rows, 4). */
#ifndef __cplusplus
#define FR_INTS(...)                                                                                         \
    ((fr_ints){(const int64_t[]){__VA_ARGS__}, sizeof((const int64_t[]){__VA_ARGS__}) / sizeof(int64_t)})
#else
/* A temporary array would end with its statement, so here the list lasts until the function returns. */
extern "C++" {
template <typename... Items> FR_HOST_DEVICE int64_t (&fr_room_for(Items...))[sizeof...(Items)];
template <typename... Items> FR_HOST_DEVICE inline fr_ints fr_ints_in(void *room, Items... items) {
    const int64_t values[] = {(int64_t)items...};
    for (size_t i = 0; i < sizeof...(items); i++) ((int64_t *)room)[i] = values[i];
    return fr_ints{(const int64_t *)room, sizeof...(items)};
}
}
#define FR_INTS(...) fr_ints_in(__builtin_alloca(sizeof fr_room_for(__VA_ARGS__)), __VA_ARGS__)
#endif

FR_HOST_DEVICE static inline int64_t fr_dtype_size(fr_dtype dtype) {
    /* A switch and not a table, which device code would have to fetch even for a constant. */
    switch (dtype) {
#define FR_DTYPE_SIZE(constant, number, name, bytes)                                                         \
    case constant: return bytes;
        FR_DTYPES(FR_DTYPE_SIZE)
#undef FR_DTYPE_SIZE
    default: return 0;
    }
}

static inline const char *fr_dtype_name(fr_dtype dtype) {
#define FR_DTYPE_NAME(constant, number, name, bytes) #name,
    static const char *const names[] = {"None", FR_DTYPES(FR_DTYPE_NAME)};
#undef FR_DTYPE_NAME
    return (unsigned)dtype < FR_DTYPE_END ? names[dtype] : "unknown";
}

FR_HOST_DEVICE static inline bool fr_present(const fr_tensor *t) { return t->dtype != FR_NO_DTYPE; }

FR_HOST_DEVICE static inline fr_ints fr_shape(const fr_tensor *t) {
    fr_ints shape = {t->sizes, t->rank};
    return shape;
}

FR_HOST_DEVICE static inline int64_t fr_product(fr_ints list) {
    uint64_t product = 1; /* unsigned: the sizes of an empty tensor may overflow before their 0 */
    for (int64_t i = 0; i < list.size; i++) product *= (uint64_t)list.data[i];
    return (int64_t)product;
}

FR_HOST_DEVICE static inline int64_t fr_numel(const fr_tensor *t) {
    return fr_present(t) ? fr_product(fr_shape(t)) : 0;
}

/* The element `offset` elements past the first, whatever the dtype. */
FR_HOST_DEVICE static inline void *fr_at(const fr_tensor *t, int64_t offset) {
    return (char *)t->data + offset * fr_dtype_size(t->dtype);
}

/* The element `offset` elements past the first of an int64 or int32 tensor. */
FR_HOST_DEVICE static inline int64_t fr_index_at(const fr_tensor *t, int64_t offset) {
    return t->dtype == FR_INT64 ? ((const int64_t *)t->data)[offset] : ((const int32_t *)t->data)[offset];
}

/* The offset of position `index`, counted in row-major order over the first `rank` dimensions. */
FR_HOST_DEVICE static inline int64_t fr_offset(const fr_tensor *t, int rank, int64_t index) {
    int64_t offset = 0;
    for (int d = rank - 1; d > 0; d--) {
        offset += index % t->sizes[d] * t->strides[d];
        index /= t->sizes[d];
    }
    return rank > 0 ? offset + index * t->strides[0] : 0;
}

/* The offset of the element at up to six indices, whatever the strides: FR_OFFSET(&a->x, row, column).
 * Indices that are left out are 0. */
#define FR_OFFSET(t, ...) FR_OFFSET_OF_SIX(t, __VA_ARGS__, 0, 0, 0, 0, 0, 0)
#define FR_OFFSET_OF_SIX(t, a, b, c, d, e, f, ...)                                                           \
    (fr_along(t, 0, a) + fr_along(t, 1, b) + fr_along(t, 2, c) + fr_along(t, 3, d) + fr_along(t, 4, e) +     \
     fr_along(t, 5, f) + FR_NO_SEVENTH_INDEX(__VA_ARGS__))
#define FR_NO_SEVENTH_INDEX(...)                                                                             \
    (0 * (int64_t)sizeof(char[FR_SEVENTH(__VA_ARGS__, 1, 1, 1, 1, 1, 1, 1) ? 1 : -1]))
#define FR_SEVENTH(a, b, c, d, e, f, g, ...) g

/* That element itself, to read or write: FR_AT(float, &a->x, row, column). */
#define FR_AT(type, t, ...) (((type *)(t)->data)[FR_OFFSET(t, __VA_ARGS__)])

FR_HOST_DEVICE static inline int64_t fr_along(const fr_tensor *t, int dimension, int64_t index) {
    return dimension < t->rank ? index * t->strides[dimension] : 0;
}

FR_HOST_DEVICE static inline bool fr_is_contiguous(const fr_tensor *t) {
    uint64_t expected = 1;
    for (int d = t->rank - 1; d >= 0; d--) {
        if (t->sizes[d] != 1 && (uint64_t)t->strides[d] != expected) return fr_numel(t) == 0;
        expected *= (uint64_t)t->sizes[d];
    }
    return true;
}

FR_HOST_DEVICE static inline int64_t fr_min(int64_t a, int64_t b) { return a < b ? a : b; }
FR_HOST_DEVICE static inline int64_t fr_max(int64_t a, int64_t b) { return a > b ? a : b; }

/* For a >= 0 and b > 0. */
FR_HOST_DEVICE static inline int64_t fr_ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }
FR_HOST_DEVICE static inline int64_t fr_round_up(int64_t a, int64_t b) { return fr_ceil_div(a, b) * b; }

#endif
