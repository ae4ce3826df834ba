/* The parts of XLA's foreign function interface, xla/ffi/api/c_api.h, that the host uses. */
#ifndef FERRULE_HOSTS_XLA_FFI_H
#define FERRULE_HOSTS_XLA_FFI_H

#include <ferrule/host.h>

/* The oldest version that has all of this. XLA refuses a handler that states one newer than its own. */
enum { XLA_MAJOR = 0, XLA_MINOR = 1 };
enum { XLA_METADATA = 1, XLA_INVALID_ARGUMENT = 3, XLA_STRING = 4 };

/* Ours, XLA's name and its number. */
#define XLA_DTYPES(X)                                                                                        \
    X(BOOL, PRED, 1)                                                                                         \
    X(INT8, S8, 2)                                                                                           \
    X(INT16, S16, 3)                                                                                         \
    X(INT32, S32, 4)                                                                                         \
    X(INT64, S64, 5)                                                                                         \
    X(UINT8, U8, 6)                                                                                          \
    X(UINT16, U16, 7)                                                                                        \
    X(UINT32, U32, 8)                                                                                        \
    X(UINT64, U64, 9)                                                                                        \
    X(FLOAT16, F16, 10)                                                                                      \
    X(FLOAT32, F32, 11)                                                                                      \
    X(FLOAT64, F64, 12)                                                                                      \
    X(COMPLEX64, C64, 15)                                                                                    \
    X(BFLOAT16, BF16, 16)                                                                                    \
    X(COMPLEX128, C128, 18)                                                                                  \
    X(FLOAT8_E5M2, F8E5M2, 19)                                                                               \
    X(FLOAT8_E4M3FN, F8E4M3FN, 20)                                                                           \
    X(FLOAT8_E5M2FNUZ, F8E5M2FNUZ, 24)                                                                       \
    X(FLOAT8_E4M3FNUZ, F8E4M3FNUZ, 25)                                                                       \
    X(FLOAT8_E8M0FNU, F8E8M0FNU, 33)

typedef struct xla_version {
    size_t struct_size;
    void *extension_start;
    int major_version, minor_version;
} xla_version;

typedef struct xla_metadata {
    size_t struct_size;
    xla_version api_version;
    uint32_t traits;
} xla_metadata;

typedef struct xla_extension {
    size_t struct_size;
    int type;
    struct xla_extension *next;
    xla_metadata *metadata; /* if the type says so */
} xla_extension;

typedef struct xla_buffer {
    size_t struct_size;
    void *extension_start;
    int dtype;
    void *data;
    int64_t rank;
    const int64_t *dims;
} xla_buffer;

typedef struct xla_text {
    const char *ptr;
    size_t len;
} xla_text;

typedef struct xla_buffers {
    size_t struct_size;
    void *extension_start;
    int64_t size;
    const int *types;
    const xla_buffer *const *args;
} xla_buffers;

typedef struct xla_attributes {
    size_t struct_size;
    void *extension_start;
    int64_t size;
    const int *types;
    const xla_text *const *names;
    const void *const *attrs;
} xla_attributes;

typedef struct xla_new_error {
    size_t struct_size;
    void *extension_start;
    const char *message;
    int errc;
} xla_new_error;

typedef struct xla_old_error {
    size_t struct_size;
    void *extension_start, *error;
} xla_old_error;

typedef struct xla_task {
    size_t struct_size;
    void *extension_start, *ctx;
    void (*task)(void *data);
    void *data;
} xla_task;

typedef struct xla_thread_count {
    size_t struct_size;
    void *extension_start, *ctx;
    int64_t *num_threads;
} xla_thread_count;

/* A function that gives a pointer gives an error or NULL. */
typedef struct xla_api {
    size_t struct_size;
    void *extension_start;
    xla_version api_version;
    const void *internal_api;
    void *(*Error_Create)(xla_new_error *error);
    void (*unused_message)(void);
    void (*Error_Destroy)(xla_old_error *error);
    void (*unused[8])(void);
    void *(*ThreadPool_Schedule)(xla_task *task);
    void *(*ThreadPool_NumThreads)(xla_thread_count *count);
} xla_api;

typedef struct xla_frame {
    size_t struct_size;
    xla_extension *extension_start;
    const xla_api *api;
    void *ctx;
    int stage;
    xla_buffers args, rets;
    xla_attributes attrs;
} xla_frame;

/* threads.c. The standalone host, with the pool of the frame that this thread has entered. */
fr_host enter_frame(const xla_frame *frame);
void leave_frame(void);

/* handler.c */

/* Runs the operator that the attribute `op` names, as a node with the attribute `arguments`. */
FR_EXPORT void *fr_xla_handler(xla_frame *frame);

/* Lets `op` be named by `key`, for good. Gives false if there is no memory. One thread at a time. */
FR_EXPORT bool fr_xla_add(const char *key, const fr_op *op);

#endif
