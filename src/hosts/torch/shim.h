/* The functions of PyTorch's stable C ABI that the bridge uses. PyTorch's own headers are C++, so they are
 * declared here, and found at run time in the libtorch that the process has already loaded. */
#ifndef FERRULE_TORCH_SHIM_H
#define FERRULE_TORCH_SHIM_H

#include "../common/symbols.h"
#include "../common/values.h"

/* Makes PyTorch box values as release 2.10 did, whichever release is running. */
#define TORCH_ABI ((UINT64_C(2) << 56) | (UINT64_C(10) << 48))

typedef uint64_t boxed;
typedef void (*boxed_kernel)(boxed *stack, uint64_t arguments, uint64_t results);

/* Result type, name and parameters. An int32_t result is 0 on success. */
#define SHIM_REQUIRED(X)                                                                                     \
    X(int32_t, torch_library_impl, (void *library, const char *name, boxed_kernel kernel, uint64_t abi))     \
    X(int32_t, aoti_torch_library_init_impl,                                                                 \
      (const char *ns, const char *key, const char *file, uint32_t line, void **library))                    \
    X(int32_t, aoti_torch_delete_library_object, (void *library))                                            \
    X(int32_t, torch_call_dispatcher, (const char *name, const char *overload, boxed *stack, uint64_t abi))  \
    X(void, aoti_torch_check,                                                                                \
      (bool ok, const char *function, const char *file, uint32_t line, const char *message))                 \
    X(int32_t, torch_parallel_for,                                                                           \
      (int64_t begin, int64_t end, int64_t grain, void (*run)(int64_t, int64_t, void *), void *data))        \
    X(int32_t, torch_get_num_threads, (uint32_t * count))                                                    \
    X(int32_t, aoti_torch_is_defined, (void *tensor, bool *defined))                                         \
    X(int32_t, aoti_torch_get_dim, (void *tensor, int64_t *rank))                                            \
    X(int32_t, aoti_torch_get_sizes, (void *tensor, const int64_t **sizes))                                  \
    X(int32_t, aoti_torch_get_strides, (void *tensor, const int64_t **strides))                              \
    X(int32_t, aoti_torch_get_dtype, (void *tensor, int32_t *dtype))                                         \
    X(int32_t, aoti_torch_get_layout, (void *tensor, int32_t *layout))                                       \
    X(int32_t, aoti_torch_get_device_type, (void *tensor, int32_t *type))                                    \
    X(int32_t, aoti_torch_get_device_index, (void *tensor, int32_t *index))                                  \
    X(int32_t, aoti_torch_get_storage_offset, (void *tensor, int64_t *offset))                               \
    X(int32_t, aoti_torch_get_storage_size, (void *tensor, int64_t *bytes))                                  \
    X(int32_t, torch_get_const_data_ptr, (void *tensor, void **data))                                        \
    X(int32_t, torch_get_mutable_data_ptr, (void *tensor, void **data))                                      \
    X(int32_t, aoti_torch_new_tensor_handle, (void *tensor, void **handle))                                  \
    X(int32_t, aoti_torch_delete_tensor_object, (void *tensor))                                              \
    X(int32_t, aoti_torch_empty_strided,                                                                     \
      (int64_t rank, const int64_t *sizes, const int64_t *strides, int32_t dtype, int32_t device,            \
       int32_t index, void **tensor))                                                                        \
    X(int32_t, aoti_torch_create_tensor_from_blob,                                                           \
      (void *data, int64_t rank, const int64_t *sizes, const int64_t *strides, int64_t offset,               \
       int32_t dtype, int32_t device, int32_t index, void **tensor))                                         \
    X(int32_t, aoti_torch__reinterpret_tensor,                                                               \
      (void *tensor, int64_t rank, const int64_t *sizes, const int64_t *strides, int64_t shift,              \
       void **view))                                                                                         \
    X(int32_t, aoti_torch_copy_, (void *to, void *from, int32_t non_blocking))                               \
    X(int32_t, torch_new_list_reserve_size, (size_t size, void **list))                                      \
    X(int32_t, torch_list_size, (void *list, size_t *size))                                                  \
    X(int32_t, torch_list_get_item, (void *list, size_t index, boxed *item))                                 \
    X(int32_t, torch_list_push_back, (void *list, boxed item))                                               \
    X(int32_t, torch_delete_list, (void *list))                                                              \
    X(int32_t, torch_new_string_handle, (const char *data, size_t length, void **string))                    \
    X(int32_t, torch_string_length, (void *string, size_t *length))                                          \
    X(int32_t, torch_string_c_str, (void *string, const char **data))                                        \
    X(int32_t, torch_delete_string, (void *string))                                                          \
    X(int32_t, aoti_torch_create_device_guard, (int32_t index, void **guard))                                \
    X(int32_t, aoti_torch_delete_device_guard, (void *guard))                                                \
    X(int32_t, aoti_torch_get_current_device_index, (int32_t * index))                                       \
    X(int32_t, aoti_torch_get_current_stream, (int32_t index, void **stream))                                \
    X(int32_t, aoti_torch_stream_id, (void *stream, int64_t *id))                                            \
    X(int32_t, aoti_torch_delete_stream, (void *stream))

/* NULL before PyTorch 2.13. */
#define SHIM_OPTIONAL(X)                                                                                     \
    X(int32_t, torch_new_stable_ivalue, (boxed * *slot))                                                     \
    X(int32_t, torch_delete_stable_ivalue, (boxed * slot))                                                   \
    X(int32_t, torch_stream_native_handle, (void *stream, void **native))                                    \
    X(const char *, torch_exception_get_what_without_backtrace, (void))

/* NULL in a build for the CPU. A build for ROCm has them under the same names. */
#define SHIM_CUDA(X)                                                                                         \
    X(int32_t, aoti_torch_create_cuda_guard, (int32_t index, void **guard))                                  \
    X(int32_t, aoti_torch_delete_cuda_guard, (void *guard))                                                  \
    X(int32_t, aoti_torch_get_current_cuda_stream, (int32_t index, void **native))

typedef struct torch_shim {
#define SHIM_FIELD(result, name, parameters)                                                                 \
    result(*name) parameters; /* NOLINT(bugprone-macro-parentheses) */
    SHIM_REQUIRED(SHIM_FIELD)
    SHIM_OPTIONAL(SHIM_FIELD)
    SHIM_CUDA(SHIM_FIELD)
#undef SHIM_FIELD
    /* Before 2.13, an optional's slot belongs to the C++ heap. */
    void *(*operator_new)(size_t bytes);
    void (*operator_delete)(void *memory);
    /* Once there is one, the functions that name no kind of device mean that back end's. May be NULL. */
    bool (*has_private_use_backend)(void);
    /* These two are the CUDA or HIP runtime's, and may be NULL. */
    int (*get_device)(int *index);
    int (*stream_is_capturing)(void *stream, int *status);

    int32_t dtypes[FR_DTYPE_END]; /* PyTorch's number for each of ours */
    int32_t devices[FR_DEVICE_OTHER];
    int32_t strided_layout;
} torch_shim;

extern torch_shim shim;

fr_status shim_load(fr_context *ctx);

/* Why the latest shim call on this thread failed, if PyTorch will say. */
const char *shim_error(void);

/* FR_NO_DTYPE for one that Ferrule does not know. */
fr_dtype dtype_from_torch(int32_t code);

/* The two keep PyTorch's own number for a device type that Ferrule has no name for. */
fr_device_type device_from_torch(int32_t code);
int32_t device_to_torch(fr_device_type type);

#endif
