#include <ferrule/runtime.h>

#include <dirent.h>
#include <dlfcn.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

/* Counts the shared objects in a folder, and gives the path of the last. */
static int find_in(const char *folder, const char *inner, char path[PATH_MAX]) {
    DIR *entries = snprintf(path, PATH_MAX, "%s%s", folder, inner) < PATH_MAX ? opendir(path) : NULL;
    if (!entries) return 0;
    int count = 0;
    for (const struct dirent *entry; (entry = readdir(entries));)
        count += fnmatch("lib*_ops.so", entry->d_name, 0) == 0 &&
                 snprintf(path, PATH_MAX, "%s%s/%s", folder, inner, entry->d_name) < PATH_MAX;
    closedir(entries);
    return count;
}

const fr_library *fr_library_open(fr_context *ctx, const char *path) {
    char found[PATH_MAX];
    int count = find_in(path, "", found);
    if (count == 0) count = find_in(path, "/_library", found);
    if (count > 1) {
        fr_fail(ctx, "%s holds %d operator libraries; give the path of one", path, count);
        return NULL;
    }
    if (count) path = found;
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
