/* What the bridge uses of CPython's stable ABI. It is found at run time, so one build serves every version.
 */
#ifndef FERRULE_TORCH_CPYTHON_H
#define FERRULE_TORCH_CPYTHON_H

#include <stdint.h>

#define PYTHON_FUNCTIONS(X)                                                                                  \
    X(int, PyGILState_Ensure, (void))                                                                        \
    X(void, PyGILState_Release, (int state))                                                                 \
    X(void, Py_IncRef, (void *object))                                                                       \
    X(void, Py_DecRef, (void *object))                                                                       \
    X(void *, PyObject_CallFunction, (void *callable, const char *format, ...))                              \
    X(void *, PyObject_CallNoArgs, (void *callable))                                                         \
    X(void *, PyObject_GenericGetAttr, (void *object, void *name))                                           \
    X(void *, PyObject_Type, (void *object))                                                                 \
    X(void *, PyIter_Next, (void *iterator))                                                                 \
    X(intptr_t, PyTuple_Size, (void *tuple))                                                                 \
    X(void *, PyTuple_GetItem, (void *tuple, intptr_t index))                                                \
    X(intptr_t, PyDict_Size, (void *dict))                                                                   \
    X(void *, PyDict_GetItem, (void *dict, void *key))                                                       \
    X(int, PyDict_Next, (void *dict, intptr_t *position, void **key, void **value))                          \
    X(void *, PyErr_Occurred, (void))                                                                        \
    X(void, PyErr_Fetch, (void **type, void **value, void **traceback))                                      \
    X(void, PyErr_Restore, (void *type, void *value, void *traceback))                                       \
    X(int, PyErr_ExceptionMatches, (void *type))                                                             \
    X(int, PyErr_CheckSignals, (void))                                                                       \
    X(void, PyErr_Clear, (void))                                                                             \
    X(void, PyErr_SetInterrupt, (void))

typedef struct {
#define DECLARE(result, name, parameters) result(*name) parameters; /* NOLINT(bugprone-macro-parentheses) */
    PYTHON_FUNCTIONS(DECLARE)
#undef DECLARE
    void **PyExc_KeyboardInterrupt, **PyExc_AttributeError;
} python_interface;

extern python_interface python;

#endif
