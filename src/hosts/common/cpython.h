/* What the hosts use of CPython's stable ABI. It is found at run time, so one build serves every version. */
#ifndef FERRULE_HOSTS_CPYTHON_H
#define FERRULE_HOSTS_CPYTHON_H

#include <ferrule/kernel.h>

/* A PyMethodDef. */
enum { PYTHON_KEYWORDS = 0x2, PYTHON_FAST_CALL = 0x80 };
typedef struct python_method {
    const char *name;
    void *(*call)(void *self, void *const *arguments, intptr_t positional, void *keywords);
    int flags;
    const char *doc;
} python_method;

#define PYTHON_FUNCTIONS(X)                                                                                  \
    X(int, PyGILState_Ensure, (void))                                                                        \
    X(void, PyGILState_Release, (int state))                                                                 \
    X(void *, PyEval_SaveThread, (void))                                                                     \
    X(void, PyEval_RestoreThread, (void *thread))                                                            \
    X(void, Py_IncRef, (void *object))                                                                       \
    X(void, Py_DecRef, (void *object))                                                                       \
    X(void *, PyObject_CallFunction, (void *callable, const char *format, ...))                              \
    X(void *, PyObject_CallNoArgs, (void *callable))                                                         \
    X(void *, PyObject_GenericGetAttr, (void *object, void *name))                                           \
    X(void *, PyObject_Type, (void *object))                                                                 \
    X(void *, PyIter_Next, (void *iterator))                                                                 \
    X(void *, PySequence_Tuple, (void *sequence))                                                            \
    X(void *, PyTuple_New, (intptr_t size))                                                                  \
    X(intptr_t, PyTuple_Size, (void *tuple))                                                                 \
    X(void *, PyTuple_GetItem, (void *tuple, intptr_t index))                                                \
    X(int, PyTuple_SetItem, (void *tuple, intptr_t index, void *item))                                       \
    X(void *, PyList_New, (intptr_t size))                                                                   \
    X(int, PyList_SetItem, (void *list, intptr_t index, void *item))                                         \
    X(intptr_t, PyDict_Size, (void *dict))                                                                   \
    X(void *, PyDict_GetItem, (void *dict, void *key))                                                       \
    X(int, PyDict_Next, (void *dict, intptr_t *position, void **key, void **value))                          \
    X(long long, PyLong_AsLongLongAndOverflow, (void *number, int *overflow))                                \
    X(void *, PyLong_AsVoidPtr, (void *number))                                                              \
    X(void *, PyLong_FromLongLong, (long long number))                                                       \
    X(double, PyFloat_AsDouble, (void *number))                                                              \
    X(void *, PyFloat_FromDouble, (double number))                                                           \
    X(double, PyComplex_RealAsDouble, (void *number))                                                        \
    X(double, PyComplex_ImagAsDouble, (void *number))                                                        \
    X(void *, PyComplex_FromDoubles, (double real, double imaginary))                                        \
    X(void *, PyBool_FromLong, (long truth))                                                                 \
    X(const char *, PyBytes_AsString, (void *bytes))                                                         \
    X(const char *, PyUnicode_AsUTF8AndSize, (void *text, intptr_t *size))                                   \
    X(void *, PyUnicode_DecodeUTF8, (const char *text, intptr_t size, const char *errors))                   \
    X(void *, PyUnicode_InternFromString, (const char *text))                                                \
    X(void *, PyCapsule_New, (void *pointer, const char *name, void (*destroy)(void *capsule)))              \
    X(void *, PyCapsule_GetPointer, (void *capsule, const char *name))                                       \
    X(int, PyCapsule_IsValid, (void *capsule, const char *name))                                             \
    X(void *, PyCFunction_NewEx, (python_method * method, void *self, void *module_name))                    \
    X(void *, PyModule_GetDict, (void *module))                                                              \
    X(void *, PyErr_Format, (void *type, const char *format, ...))                                           \
    X(void *, PyErr_NoMemory, (void))                                                                        \
    X(void *, PyErr_Occurred, (void))                                                                        \
    X(void, PyErr_Fetch, (void **type, void **value, void **traceback))                                      \
    X(void, PyErr_Restore, (void *type, void *value, void *traceback))                                       \
    X(int, PyErr_ExceptionMatches, (void *type))                                                             \
    X(int, PyErr_CheckSignals, (void))                                                                       \
    X(void, PyErr_Clear, (void))                                                                             \
    X(void, PyErr_SetInterrupt, (void))

/* Our name for an object, and its symbol. */
#define PYTHON_OBJECTS(X)                                                                                    \
    X(none, _Py_NoneStruct)                                                                                  \
    X(truth, _Py_TrueStruct)                                                                                 \
    X(bool_type, PyBool_Type)                                                                                \
    X(int_type, PyLong_Type)                                                                                 \
    X(float_type, PyFloat_Type)                                                                              \
    X(text_type, PyUnicode_Type)                                                                             \
    X(list_type, PyList_Type)                                                                                \
    X(tuple_type, PyTuple_Type)

#define PYTHON_EXCEPTIONS(X) X(KeyboardInterrupt) X(AttributeError) X(RuntimeError) X(TypeError) X(ValueError)

typedef struct {
#define DECLARE(result, name, parameters) result(*name) parameters; /* NOLINT(bugprone-macro-parentheses) */
#define DECLARE_OBJECT(name, symbol) void *name;                    /* NOLINT(bugprone-macro-parentheses) */
#define DECLARE_EXCEPTION(name) void **PyExc_##name;
    PYTHON_FUNCTIONS(DECLARE)
    PYTHON_OBJECTS(DECLARE_OBJECT)
    PYTHON_EXCEPTIONS(DECLARE_EXCEPTION)
#undef DECLARE
#undef DECLARE_OBJECT
#undef DECLARE_EXCEPTION
} python_interface;

extern python_interface python;

fr_status python_load(fr_context *ctx);

#endif
