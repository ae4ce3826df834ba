/* A manifest with `extends` declares no operator. It gives kernels for more devices to those of another, and
 * is compiled from the same contracts, so that its kernels take the same structs. */
#include "model.h"

static const char *const KEYS = "op dispatch element_check";

static op *extend(compiler *c, library *lib, const op *declared, const node *entry) {
    op *o = NEW(c->memory, op);
    *o = *declared;
    memset(o->kernels, 0, sizeof o->kernels);
    o->reference = o->fake = o->vmap = o->compare = (python_function){0};
    o->inlined = o->guards_elements = false;
    EACH_PAIR (key, value, entry) {
        if (!is_among(key->text, KEYS))
            error(c, at(key),
                  "with `extends`, an entry has only `op`, `dispatch` and `element_check`, not `%s`",
                  key->text);
        else if (!same(key->text, "op"))
            read_key(c, lib, o, key, value);
    }
    bool any = false;
    for (int i = 0; i < FR_BACKEND_END; i++) {
        any |= o->kernels[i].name != NULL;
        if (o->kernels[i].name && declared->kernels[i].name)
            error(c, o->kernels[i].where, "`%s` already has a kernel for this device, `%s`",
                  label_of(c->memory, o), declared->kernels[i].name);
    }
    if (!any) error(c, at(entry), "`%s` needs a kernel under `dispatch`", label_of(c->memory, o));
    return o;
}

void extend_operators(compiler *c, library *lib, const node *entries) {
    map declared = {0}, extended = {0};
    strings labels = {0};
    EACH (op *, o, lib->ops) {
        if ((*o)->in_aten) continue;
        PUSH(c->memory, labels, label_of(c->memory, *o));
        map_add(c->memory, &declared, labels.items[labels.count - 1], *o);
    }
    lib->ops.count = lib->python_files.count = 0;
    EACH (const node *, item, as_list(c, entries, "`ops`")->children) {
        if (c->errors > MAX_ERRORS) return;
        const node *entry = as_mapping(c, *item, "an entry"), *name = lookup(entry, "op");
        const char *label = name ? as_text(c, name, "`op`") : NULL;
        const op *found = label ? map_get(&declared, label) : NULL;
        if (!name)
            error(c, at(*item), "with `extends`, an entry names its operator under `op`");
        else if (label && !found)
            error(c, at(name), "%s has no operator `%s`%s", lib->extends, label,
                  suggest(c->memory, label, labels));
        else if (found && map_add(c->memory, &extended, label, found))
            error(c, at(name), "`%s` already has an entry here", label);
        else if (found)
            PUSH(c->memory, lib->ops, extend(c, lib, found, entry));
    }
}
