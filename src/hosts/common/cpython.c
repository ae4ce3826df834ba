#include "cpython.h"

#include "symbols.h"

python_interface python;

fr_status python_load(fr_context *ctx) {
    void *program = dlopen(NULL, RTLD_NOW);
#define FIND_OBJECT(name, symbol)                                                                            \
    if (!find_symbol(program, #symbol, &python.name))                                                        \
        return fr_fail(ctx, "this Python does not export %s", #symbol);
#define FIND(result, name, parameters) FIND_OBJECT(name, name)
#define FIND_EXCEPTION(name) FIND_OBJECT(PyExc_##name, PyExc_##name)
    PYTHON_FUNCTIONS(FIND)
    PYTHON_OBJECTS(FIND_OBJECT)
    PYTHON_EXCEPTIONS(FIND_EXCEPTION)
    return FR_OK;
}
