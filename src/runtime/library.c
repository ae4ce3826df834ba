#include <ferrule/runtime.h>

#include <dlfcn.h>
#include <string.h>

const fr_library *fr_library_open(fr_context *ctx, const char *path) {
    void *object = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!object) {
        fr_fail(ctx, "cannot load an operator library: %s", dlerror());
        return NULL;
    }
    void *symbol = dlsym(object, "ferrule_library");
    const fr_library *(*entry)(void);
    memcpy(&entry, &symbol, sizeof entry);
    const fr_library *library = entry ? entry() : NULL;
    if (library && library->abi_version >= 1 && library->abi_version <= FR_ABI_VERSION) return library;
    if (library)
        fr_fail(ctx,
                "%s was built for library ABI version %u, but this Ferrule reads versions up to %d; upgrade "
                "Ferrule or rebuild the library",
                path, library->abi_version, FR_ABI_VERSION);
    else
        fr_fail(ctx, "%s is not a Ferrule operator library: it has no symbol ferrule_library", path);
    dlclose(object);
    return NULL;
}

const fr_op *fr_library_find(const fr_library *library, const char *name) {
    for (uint32_t i = 0; i < library->op_count; i++)
        if (strcmp(library->ops[i]->name, name) == 0) return library->ops[i];
    return NULL;
}
