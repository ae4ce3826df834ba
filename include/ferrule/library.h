/* The library ABI: how a built operator library describes itself to a runtime.
 *
 * FR_ABI_VERSION rises whenever a library starts to need something that older runtimes lack. Nothing is
 * ever moved, renumbered or removed, so a runtime loads every library of its own version or an older one. */
#ifndef FERRULE_LIBRARY_H
#define FERRULE_LIBRARY_H

#include <ferrule/kernel.h>

FR_BEGIN_C

#define FR_ABI_VERSION 3

/* Arguments or results of one operator, as in PyTorch's dispatcher. */
#define FR_MAX_PARAMS 64

/* A type is a string, read from the left: '?' and '[' wrap what follows them. "?[i" is `int[]?`. */
enum {
    FR_TYPE_OPTIONAL = '?',
    FR_TYPE_LIST = '[',
    FR_TYPE_TENSOR = 'T',
    FR_TYPE_INT = 'i',
    FR_TYPE_FLOAT = 'f',
    FR_TYPE_BOOL = 'b',
    FR_TYPE_STRING = 's',
    FR_TYPE_DTYPE = 'd',
    FR_TYPE_DEVICE = 'D',
    FR_TYPE_SCALAR = 'S',
    FR_TYPE_GENERATOR = 'G', /* never optional, since None means the default one */
    FR_TYPE_ENUM = 'e'       /* Layout or MemoryFormat */
};

typedef enum fr_layout {
    FR_CONTIGUOUS = 0,
    FR_DENSE_LAST = 1,
    FR_CHANNELS_LAST = 2,
    FR_STRIDED = 3
} fr_layout;

enum {
    FR_PARAM_WRITTEN = 1 << 0,
    FR_PARAM_NOCOPY = 1 << 1,
    FR_PARAM_OUT = 1 << 2,       /* a keyword-only written tensor */
    FR_PARAM_GUARD = 1 << 3,     /* the argument named `device` or `self` */
    FR_PARAM_DESCRIBED = 1 << 4, /* a result, or its generated `out`, that the contract describes */
    FR_PARAM_VIEW = 1 << 5,      /* a result that is a view of `argument` */
    FR_PARAM_ELEMENTS = 1 << 6,  /* a clause reads its elements */
    FR_PARAM_ZEROED = 1 << 7,    /* a result that the kernel gets full of zeros */
    FR_PARAM_KEYWORD = 1 << 8,   /* since version 3: an argument that is given only by its name */
    FR_PARAM_HANDLE = 1 << 9     /* since version 3: it names state; see fr_handle_state */
};

/* For tests: the handle of a state that is new for each call. No mistake is likely to give this number. */
#define FR_HANDLE_FOR_ONE_CALL INT64_C(0x6f6e652063616c6c)

typedef struct fr_param {
    const char *name;
    const char *type;
    uint32_t flags;
    fr_layout layout;
    int32_t offset;   /* of its field in the kernel's struct, or -1 */
    int32_t presence; /* of its has_ field, or -1 */
    int32_t argument; /* for a result: the argument that it returns or views, or -1 */
    int32_t length;   /* since version 3: of an `int[2]`, for which one number may stand; otherwise 0 */
} fr_param;

enum {
    FR_OP_MIXED_DEVICES = 1 << 0,
    FR_OP_DATA_DEPENDENT = 1 << 1, /* `prepare` sets a size of a result */
    FR_OP_ATEN = 1 << 2,           /* the operator is PyTorch's own, which tracks its writes itself */
    FR_OP_RANDOM = 1 << 3          /* since version 3: equal calls may give other results */
};

/* More flags, one for each back end. Without them, a device's tensors are copied to the host to be read. */
#define FR_OP_GUARDS_ELEMENTS(backend) (1u << (8 + (backend))) /* its kernel checks elements itself */
#define FR_OP_PREPARES(backend) (1u << (12 + (backend)))       /* it has a `prepare` of its own */

typedef fr_status (*fr_step)(fr_context *ctx, const fr_value *in, void *args);
typedef fr_status (*fr_kernel)(fr_context *ctx, const void *args);

struct fr_op {
    uint32_t abi_version;
    uint32_t flags;
    const char *name;  /* demo::scale_rows.out */
    const char *label; /* scale_rows.out, as messages call it */
    const char *schema;
    const fr_param *arguments;
    const fr_param *results;
    int32_t argument_count;
    int32_t result_count;
    int64_t args_size; /* of the kernel's struct */
    /* The steps of a call, in order. Any may be NULL. */
    fr_step bind;           /* checks dtypes, sizes and clauses, and binds the contract's names */
    fr_step check_elements; /* checks the clauses that read tensors */
    fr_step prepare;        /* the author's function that finds data-dependent sizes */
    fr_step describe;       /* sets the dtype, sizes and strides of the results */
    fr_kernel kernels[FR_BACKEND_END];
    /* Since version 2. If not NULL, the library's code is run through it. */
    fr_status (*catcher)(fr_context *ctx, fr_kernel run, const void *data);
    /* Since version 3. May be NULL. The author's function that runs before the CPU's kernel, with no data. */
    fr_step plan;
    const fr_value *const *defaults; /* may be NULL; for each argument, its default or NULL */
    const fr_param *names;           /* those of the contract that a gradient's formula uses */
    int32_t name_count;
};

/* Turns an exception into a failure. Only a library that has C++ sources defines it, in catch.h. */
__attribute__((weak, visibility("hidden"))) fr_status fr_catch(fr_context *ctx, fr_kernel run,
                                                               const void *data);

/* The memory of a library's own device. `allocate` gives NULL if there is none left. */
typedef struct fr_allocator {
    void *(*allocate)(int64_t bytes);
    void (*release)(void *memory);
} fr_allocator;

typedef struct fr_library {
    uint32_t abi_version; /* read this before anything else */
    uint32_t op_count;
    const char *name; /* its namespace */
    const fr_op *const *ops;
    const fr_allocator *allocator; /* since version 2; may be NULL */
} fr_library;

/* The symbol that a runtime looks for. */
FR_EXPORT const fr_library *ferrule_library(void);

#ifndef __cplusplus
_Static_assert(sizeof(fr_context) == 40 && sizeof(fr_param) == 40, "part of the ABI");
_Static_assert(offsetof(fr_op, bind) == 64 && offsetof(fr_op, kernels) == 96, "part of the ABI");
#endif

FR_END_C

#endif
