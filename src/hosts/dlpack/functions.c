/* Binds a Python call to one of a function's overloads, and runs it with the GIL released. */
#include "arrays.h"

#include <stdlib.h>
#include <string.h>

numpy_interface numpy;
static void *overloads_key;
static fr_host host;

typedef struct given {
    void *const *values;
    intptr_t positional, keywords;
    void *names;
} given;

static const char *keyword(const given *g, intptr_t index) {
    const char *name = python.PyUnicode_AsUTF8AndSize(python.PyTuple_GetItem(g->names, index), NULL);
    if (!name) python.PyErr_Clear();
    return name ? name : "?";
}

static int find_name(const fr_op *op, const char *name, size_t length) {
    for (int i = 0; i < op->argument_count; i++)
        if (strncmp(op->arguments[i].name, name, length) == 0 && !op->arguments[i].name[length]) return i;
    return -1;
}

/* As in PyTorch, `input` stands for `self`, and `from_` for a name that Python reserves. */
static int find_keyword(const fr_op *op, const char *name) {
    const size_t length = strlen(name);
    const int found = find_name(op, name, length);
    if (found >= 0) return found;
    if (strcmp(name, "input") == 0) return find_name(op, "self", 4);
    return length > 1 && name[length - 1] == '_' ? find_name(op, name, length - 1) : -1;
}

static bool is_generated_overload(const fr_op *op) {
    return op && op->argument_count && is_generated(&op->arguments[op->argument_count - 1]);
}

static int count_outs(const fr_op *op) {
    int count = 0;
    for (int i = 0; i < op->argument_count; i++) count += (op->arguments[i].flags & FR_PARAM_OUT) != 0;
    return count;
}

static bool assign(call *c, int index, void *value) {
    if (c->objects[index])
        return refuse(c, python.PyExc_TypeError, &c->op->arguments[index], "was given twice");
    c->objects[index] = value;
    return true;
}

static bool assign_outs(call *c, void *value) {
    const int count = count_outs(c->op);
    if (count > 1 && (type_of(value) != python.tuple_type || python.PyTuple_Size(value) != count))
        return python.PyErr_Format(*python.PyExc_TypeError, "%s: out must be a tuple of %d arrays",
                                   c->op->label, count);
    for (int i = 0, item = 0; i < c->op->argument_count; i++)
        if ((c->op->arguments[i].flags & FR_PARAM_OUT) &&
            !assign(c, i, count > 1 ? python.PyTuple_GetItem(value, item++) : value))
            return false;
    return true;
}

static bool bind_keyword(call *c, const char *name, void *value) {
    const fr_op *op = c->op;
    const int index = find_keyword(op, name);
    if (strcmp(name, "out") == 0 && (index < 0 || (op->arguments[index].flags & FR_PARAM_OUT))) {
        if (value == python.none && index < 0) return true;
        if (count_outs(op) > 1 || is_generated_overload(op)) return assign_outs(c, value);
    }
    if (index >= 0) return assign(c, index, value);
    return python.PyErr_Format(*python.PyExc_TypeError, "%s: has no argument %s", op->label, name);
}

static bool bind(call *c, const given *g) {
    const fr_op *op = c->op;
    int most = 0;
    while (most < op->argument_count && !(op->arguments[most].flags & FR_PARAM_KEYWORD)) most++;
    if (g->positional > most)
        return python.PyErr_Format(*python.PyExc_TypeError, "%s: takes %d arguments by position, got %zd",
                                   op->label, most, g->positional);
    for (int i = 0; i < op->argument_count; i++) c->objects[i] = i < g->positional ? g->values[i] : NULL;
    for (intptr_t i = 0; i < g->keywords; i++)
        if (!bind_keyword(c, keyword(g, i), g->values[g->positional + i])) return false;
    return true;
}

static void *run(call *c, const fr_value *in) {
    fr_value out[FR_MAX_PARAMS];
    void *thread = python.PyEval_SaveThread();
    fr_status status = c->has_copies ? copy_in(c) : FR_OK;
    if (status == FR_OK) status = fr_call(c->ctx, c->op, in, c->op->argument_count, out);
    if (status == FR_OK && c->has_copies) copy_out(c);
    python.PyEval_RestoreThread(thread);
    return status == FR_OK ? make_results(c, out)
                           : python.PyErr_Format(*python.PyExc_RuntimeError, "%s", fr_error(c->ctx));
}

/* Leaves *fits false if the arguments are not of the overload's types. */
static void *try_overload(const fr_op *op, const given *g, bool takes_scalars, bool *fits) {
    fr_context_storage storage;
    fr_value in[FR_MAX_PARAMS];
    call c;
    c.ctx = fr_context_init(&storage, &host), c.op = op;
    c.operands = NULL, c.held = NULL, c.has_copies = false, c.takes_scalars = takes_scalars;
    const bool is_read = bind(&c, g) && read_arguments(&c, in);
    *fits = is_read || !python.PyErr_ExceptionMatches(*python.PyExc_TypeError);
    void *result = is_read ? run(&c, in) : NULL;
    release_held(&c);
    fr_context_clear(c.ctx);
    return result;
}

static void *call_function(void *self, void *const *values, intptr_t positional, void *names) {
    void *address = python.PyDict_GetItem(python.PyModule_GetDict(self), overloads_key);
    if (!address) return python.PyErr_Format(*python.PyExc_RuntimeError, "the library has been unloaded");
    const fr_op *const *overloads = python.PyLong_AsVoidPtr(address);
    const given g = {values, positional, names ? python.PyTuple_Size(names) : 0, names};
    bool has_out = false;
    for (intptr_t i = 0; i < g.keywords; i++)
        has_out |= strcmp(keyword(&g, i), "out") == 0 && values[positional + i] != python.none;
    int tried = 0;
    /* A NumPy scalar is a number, unless only an array will do. */
    for (int takes_scalars = 0; takes_scalars < 2; takes_scalars++) {
        tried = 0;
        /* A generated overload follows the one that it was made from. */
        for (const fr_op *const *op = overloads; *op; op++) {
            if (has_out ? is_generated_overload(op[1]) : is_generated_overload(op[0])) continue;
            if (tried++ || takes_scalars) python.PyErr_Clear();
            bool fits;
            void *result = try_overload(*op, &g, takes_scalars, &fits);
            if (fits) return result;
        }
    }
    if (tried == 1 || !*overloads) return NULL;
    python.PyErr_Clear();
    return python.PyErr_Format(*python.PyExc_TypeError, "%s: the arguments match none of its overloads",
                               overloads[0]->label);
}

fr_status fr_numpy_start(fr_context *ctx, int64_t header_bytes, void *table, void *dtypes, void *convert) {
    FR_TRY(python_load(ctx));
    void *const *api = python.PyCapsule_GetPointer(table, NULL);
    if (!api || !(overloads_key = python.PyUnicode_InternFromString("overloads"))) return FR_ERROR;
    numpy =
        (numpy_interface){.header_bytes = header_bytes, .array_type = api[NUMPY_TYPE], .convert = convert};
    memcpy(&numpy.new_array, &api[NUMPY_NEW_FROM_DESCR], sizeof numpy.new_array);
    memcpy(&numpy.set_base, &api[NUMPY_SET_BASE_OBJECT], sizeof numpy.set_base);
    for (int i = 0; i < FR_DTYPE_END; i++) {
        void *dtype = python.PyTuple_GetItem(dtypes, i);
        numpy.dtypes[i] = dtype == python.none ? NULL : dtype;
    }
    python.Py_IncRef(dtypes);
    python.Py_IncRef(convert);
    host = array_host();
    return FR_OK;
}

/* The definition is never freed, as its library is never unloaded. */
void *fr_numpy_function(const char *name, const char *doc, void *self, void *module_name) {
    const size_t name_bytes = strlen(name) + 1, doc_bytes = strlen(doc) + 1;
    python_method *method = malloc(sizeof *method + name_bytes + doc_bytes);
    if (!method) return python.PyErr_NoMemory();
    char *texts = (char *)(method + 1);
    *method = (python_method){memcpy(texts, name, name_bytes), call_function,
                              PYTHON_FAST_CALL | PYTHON_KEYWORDS, memcpy(texts + name_bytes, doc, doc_bytes)};
    return python.PyCFunction_NewEx(method, self, module_name);
}
