/* Operators as Python functions of NumPy's arrays, and of any that speak DLPack.
 *
 * C takes the commonest types as they are. It hands any other value to a function in Python, which gives one
 * of those or raises. A function that gives false or NULL has set a Python exception. */
#ifndef FERRULE_HOSTS_ARRAYS_H
#define FERRULE_HOSTS_ARRAYS_H

#include "../common/cpython.h"
#include "../common/values.h"

/* What follows the object header of an ndarray, and the places of three entries of NumPy's C API. */
typedef struct numpy_array {
    char *data;
    int nd;
    const intptr_t *dimensions, *strides;
    void *base, *descr;
    int flags;
} numpy_array;
enum { NUMPY_TYPE = 2, NUMPY_NEW_FROM_DESCR = 94, NUMPY_SET_BASE_OBJECT = 282, NUMPY_WRITEABLE = 0x400 };

typedef struct numpy_interface {
    int64_t header_bytes; /* which end with an object's type */
    void *array_type;
    void *(*new_array)(void *type, void *dtype, int rank, const intptr_t *sizes, const intptr_t *strides,
                       void *data, int flags, void *prototype);
    int (*set_base)(void *array, void *base);
    void *dtypes[FR_DTYPE_END]; /* NULL for one that NumPy lacks */
    void *convert; /* of a type, a value, a subject, a fixed length, and if a scalar is no array */
} numpy_interface;

extern numpy_interface numpy;

static inline void *type_of(void *object) { return ((void **)((char *)object + numpy.header_bytes))[-1]; }

/* An array that a call was given. It is its tensor's handle. */
typedef struct operand {
    struct operand *next;
    const fr_param *param;
    void *owner;
    bool is_writable, is_copied;
    char *data;
    const int64_t *steps; /* in bytes, and of either sign */
    fr_tensor tensor;     /* as the runtime gets it */
} operand;

typedef struct call {
    fr_context *ctx;
    const fr_op *op;
    void *objects[FR_MAX_PARAMS]; /* for each argument, or NULL for its default */
    operand *operands;
    struct held *held;              /* the objects that were made for it */
    bool has_copies, takes_scalars; /* the second for arrays that it reads */
} call;

/* arguments.c */
bool read_arguments(call *c, fr_value *in);
void release_held(call *c);
/* Raises with the names of the operator and the argument, and gives false. */
bool refuse(const call *c, void *const *exception, const fr_param *param, const char *problem);

/* operands.c */
bool is_known_array(void *object);
bool read_array(call *c, const fr_param *param, void *object, fr_tensor *t);
/* These two need no GIL. They serve the arrays whose steps or address no tensor can have. */
fr_status copy_in(const call *c);
void copy_out(const call *c);

/* results.c */
fr_host array_host(void);
void *make_results(const call *c, const fr_value *out);

/* functions.c. Both need the GIL. */

/* `table` is NumPy's _ARRAY_API, and `dtypes` a tuple with each fr_dtype's own, or None. */
FR_EXPORT fr_status fr_numpy_start(fr_context *ctx, int64_t header_bytes, void *table, void *dtypes,
                                   void *convert);

/* `self` is a module whose `overloads` is the address of a list of operators that ends with NULL. */
FR_EXPORT void *fr_numpy_function(const char *name, const char *doc, void *self, void *module_name);

#endif
