/* The parts of onnxruntime_c_api.h that the host uses. */
#ifndef FERRULE_HOSTS_ORT_H
#define FERRULE_HOSTS_ORT_H

#include <ferrule/onnx.h>

enum { ORT_VERSION = 17, ORT_STATUS_FAIL = 1, ORT_ANY_DTYPE = 0, ORT_VARIADIC = 2, ORT_DEFAULT_MEMORY = 0 };

/* Ours, the name in ONNX and its number. */
#define ORT_DTYPES(X)                                                                                        \
    X(FLOAT32, FLOAT, 1)                                                                                     \
    X(UINT8, UINT8, 2)                                                                                       \
    X(INT8, INT8, 3)                                                                                         \
    X(UINT16, UINT16, 4)                                                                                     \
    X(INT16, INT16, 5)                                                                                       \
    X(INT32, INT32, 6)                                                                                       \
    X(INT64, INT64, 7)                                                                                       \
    X(BOOL, BOOL, 9)                                                                                         \
    X(FLOAT16, FLOAT16, 10)                                                                                  \
    X(FLOAT64, DOUBLE, 11)                                                                                   \
    X(UINT32, UINT32, 12)                                                                                    \
    X(UINT64, UINT64, 13)                                                                                    \
    X(BFLOAT16, BFLOAT16, 16)                                                                                \
    X(FLOAT8_E4M3FN, FLOAT8E4M3FN, 17)                                                                       \
    X(FLOAT8_E4M3FNUZ, FLOAT8E4M3FNUZ, 18)                                                                   \
    X(FLOAT8_E5M2, FLOAT8E5M2, 19)                                                                           \
    X(FLOAT8_E5M2FNUZ, FLOAT8E5M2FNUZ, 20)

/* The place in OrtApi, result type, name and parameters. A `void *` result is a status, or NULL. */
#define ORT_FUNCTIONS(X)                                                                                     \
    X(0, void *, CreateStatus, (int code, const char *message))                                              \
    X(2, const char *, GetErrorMessage, (const void *status))                                                \
    X(26, void *, CreateCustomOpDomain, (const char *name, void **domain))                                   \
    X(27, void *, CustomOpDomain_Add, (void *domain, const void *op))                                        \
    X(28, void *, AddCustomOpDomain, (void *options, void *domain))                                          \
    X(51, void *, GetTensorMutableData, (void *value, void **data))                                          \
    X(60, void *, GetTensorElementType, (const void *shape, int *dtype))                                     \
    X(61, void *, GetDimensionsCount, (const void *shape, size_t *rank))                                     \
    X(62, void *, GetDimensions, (const void *shape, int64_t *sizes, size_t rank))                           \
    X(65, void *, GetTensorTypeAndShape, (const void *value, void **shape))                                  \
    X(87, void *, KernelInfoGetAttribute_string,                                                             \
      (const void *info, const char *name, char *text, size_t *size))                                        \
    X(88, void *, KernelContext_GetInputCount, (const void *call, size_t *count))                            \
    X(89, void *, KernelContext_GetOutputCount, (const void *call, size_t *count))                           \
    X(90, void *, KernelContext_GetInput, (const void *call, size_t index, void **value))                    \
    X(91, void *, KernelContext_GetOutput,                                                                   \
      (void *call, size_t index, const int64_t *sizes, size_t rank, void **value))                           \
    X(93, void, ReleaseStatus, (void *status))                                                               \
    X(99, void, ReleaseTensorTypeAndShapeInfo, (void *shape))                                                \
    X(274, void *, KernelContext_ParallelFor,                                                                \
      (const void *call, void (*run)(void *, size_t), size_t count, size_t batches, void *data))

typedef struct ort_api {
#define ORT_FIELD(place, result, name, parameters)                                                           \
    result(*name) parameters; /* NOLINT(bugprone-macro-parentheses) */
    ORT_FUNCTIONS(ORT_FIELD)
#undef ORT_FIELD
} ort_api;

typedef struct ort_base {
    const void *const *(*GetApi)(uint32_t version);
    const char *(*GetVersionString)(void);
} ort_base;

/* An OrtCustomOp of that version, and then what we keep with it. */
typedef struct ort_op ort_op;
struct ort_op {
    uint32_t version;
    void (*CreateKernel)(void);
    const char *(*GetName)(const ort_op *op);
    const char *(*GetExecutionProviderType)(const ort_op *op);
    int (*GetInputType)(const ort_op *op, size_t index);
    size_t (*GetInputTypeCount)(const ort_op *op);
    int (*GetOutputType)(const ort_op *op, size_t index);
    size_t (*GetOutputTypeCount)(const ort_op *op);
    void (*KernelCompute)(void);
    void (*KernelDestroy)(void *kernel);
    int (*GetInputCharacteristic)(const ort_op *op, size_t index);
    int (*GetOutputCharacteristic)(const ort_op *op, size_t index);
    int (*GetInputMemoryType)(const ort_op *op, size_t index);
    int (*GetVariadicInputMinArity)(const ort_op *op);
    int (*GetVariadicInputHomogeneity)(const ort_op *op);
    int (*GetVariadicOutputMinArity)(const ort_op *op);
    int (*GetVariadicOutputHomogeneity)(const ort_op *op);
    void *(*CreateKernelV2)(const ort_op *op, const void *api, const void *info, void **kernel);
    void *(*KernelComputeV2)(void *kernel, void *call);
    void (*InferOutputShapeFn)(void);
    int (*GetStartVersion)(const ort_op *op);
    int (*GetEndVersion)(const ort_op *op);
    void (*later[4])(void);

    const fr_op *op;
    const ort_api *api;
};

/* kernel.c */
ort_op describe_op(const ort_api *api, const fr_op *op);
/* Fails the context with the status, if there is one. */
fr_status checked(fr_context *ctx, const ort_api *api, void *status);

#endif
