/* The parts of dlpack.h that the hosts use. */
#ifndef FERRULE_HOSTS_DLPACK_H
#define FERRULE_HOSTS_DLPACK_H

#include <stdint.h>

enum { DL_MAJOR = 1, DL_CPU = 1, DL_CUDA_HOST = 3, DL_EXTENSION_DEVICE = 12, DL_UNSIGNED = 1 };
enum { DL_READ_ONLY = 1, DL_IS_COPIED = 2 };

/* Ours, DLPack's name for its kind, that kind's number, and the lanes that share an element. */
#define DL_DTYPES(X)                                                                                         \
    X(BOOL, Bool, 6, 1)                                                                                      \
    X(UINT8, UInt, 1, 1)                                                                                     \
    X(UINT16, UInt, 1, 1)                                                                                    \
    X(UINT32, UInt, 1, 1)                                                                                    \
    X(UINT64, UInt, 1, 1)                                                                                    \
    X(INT8, Int, 0, 1)                                                                                       \
    X(INT16, Int, 0, 1)                                                                                      \
    X(INT32, Int, 0, 1)                                                                                      \
    X(INT64, Int, 0, 1)                                                                                      \
    X(FLOAT16, Float, 2, 1)                                                                                  \
    X(FLOAT32, Float, 2, 1)                                                                                  \
    X(FLOAT64, Float, 2, 1)                                                                                  \
    X(BFLOAT16, Bfloat, 4, 1)                                                                                \
    X(COMPLEX32, Complex, 5, 1)                                                                              \
    X(COMPLEX64, Complex, 5, 1)                                                                              \
    X(COMPLEX128, Complex, 5, 1)                                                                             \
    X(FLOAT8_E4M3FN, Float8_e4m3fn, 10, 1)                                                                   \
    X(FLOAT8_E4M3FNUZ, Float8_e4m3fnuz, 11, 1)                                                               \
    X(FLOAT8_E5M2, Float8_e5m2, 12, 1)                                                                       \
    X(FLOAT8_E5M2FNUZ, Float8_e5m2fnuz, 13, 1)                                                               \
    X(FLOAT8_E8M0FNU, Float8_e8m0fnu, 14, 1)                                                                 \
    X(FLOAT4_E2M1FN_X2, Float4_e2m1fn, 17, 2)

typedef struct dl_tensor {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides; /* the second in elements, or NULL for a contiguous one */
    uint64_t byte_offset;
} dl_tensor;

/* A DLManagedTensor. */
typedef struct dl_managed {
    dl_tensor dl_tensor;
    void *manager_ctx;
    void (*deleter)(struct dl_managed *self);
} dl_managed;

/* A DLManagedTensorVersioned. */
typedef struct dl_versioned {
    uint32_t major, minor;
    void *manager_ctx;
    void (*deleter)(struct dl_versioned *self);
    uint64_t flags;
    dl_tensor dl_tensor;
} dl_versioned;

#endif
