/* Checks a guard's facts about Python objects, by identity alone. _capture/facts.py writes them. */
#include "../common/cpython.h"
#include "bridge.h"

typedef enum { TABLE, ENTRY, ATTRIBUTE, TYPE, ANSWER, ITEMS } fact_kind;

typedef struct {
    int64_t kind;
    void *subject;
    void *key;   /* of an entry, or an attribute's name */
    void *value; /* NULL if it is absent; a tuple for a table or for items */
} fact;

/* Apart from the facts, since a step's weights push all this out of the cache, and few facts are read. */
typedef struct {
    const uint64_t *word; /* if not NULL, it changes whenever the fact does */
    uint64_t checked;     /* what it was when the fact last held */
} tag;

enum { AHEAD = 24 };

static bool table_holds(const fact *f) {
    if (2 * python.PyDict_Size(f->subject) != python.PyTuple_Size(f->value)) return false;
    void *key, *value;
    for (intptr_t position = 0, i = 0; python.PyDict_Next(f->subject, &position, &key, &value); i += 2)
        if (key != python.PyTuple_GetItem(f->value, i) || value != python.PyTuple_GetItem(f->value, i + 1))
            return false;
    return true;
}

/* Takes over the reference. */
static bool is(void *found, const void *wanted) {
    python.Py_DecRef(found);
    return found && found == wanted;
}

static bool attribute_holds(const fact *f) {
    void *found = python.PyObject_GenericGetAttr(f->subject, f->key);
    if (found || !python.PyErr_ExceptionMatches(*python.PyExc_AttributeError)) return is(found, f->value);
    python.PyErr_Clear();
    return !f->value;
}

static bool items_hold(const fact *f) {
    void *iterator = python.PyObject_CallNoArgs(f->subject);
    if (!iterator) return false;
    void *wanted = f->value; /* read only now, since the call may have let another thread renew it */
    const intptr_t count = python.PyTuple_Size(wanted);
    intptr_t i = 0;
    while (i < count && is(python.PyIter_Next(iterator), python.PyTuple_GetItem(wanted, i))) i++;
    void *extra = i == count ? python.PyIter_Next(iterator) : NULL;
    python.Py_DecRef(extra);
    python.Py_DecRef(iterator);
    return i == count && !extra && !python.PyErr_Occurred();
}

static bool holds(const fact *f) {
    switch ((fact_kind)f->kind) {
    case TABLE: return table_holds(f);
    case ENTRY: return python.PyDict_GetItem(f->subject, f->key) == f->value;
    case ATTRIBUTE: return attribute_holds(f);
    case TYPE: return is(python.PyObject_Type(f->subject), f->value);
    case ITEMS: return items_hold(f);
    case ANSWER: {
        void *answer = python.PyObject_CallNoArgs(f->subject);
        return is(answer, f->value);
    }
    }
    return false;
}

int64_t fr_python_check_facts(const void *facts, void *tags, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; i++) {
        tag *t = (tag *)tags + i;
        if (i + AHEAD < end) __builtin_prefetch(t[AHEAD].word);
        if (t->word && *t->word == t->checked) continue;
        if (!holds((const fact *)facts + i)) return i;
        if (t->word) t->checked = *t->word;
    }
    return end;
}
