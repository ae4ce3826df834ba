/* Finds the built-in operators from where the runtime itself lies, so that no library holds their path. */
#define _GNU_SOURCE
#include "inner_calls.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define FILE_NAME "libferrule_ops.so"

static const fr_library *_Atomic builtins;

static const fr_library *open_builtins(fr_context *ctx) {
    /* In an installation, a bundle and a build's folder. */
    static const char *const folders[] = {"ferrule/ops/", "", "builtin_ops/"};
    Dl_info self;
    const char *own = dladdr(folders, &self) ? self.dli_fname : "", *slash = strrchr(own, '/');
    const int length = slash ? (int)(slash + 1 - own) : 0;
    char path[PATH_MAX];
    for (size_t i = 0; slash && i < sizeof folders / sizeof *folders; i++)
        if (snprintf(path, sizeof path, "%.*s%s" FILE_NAME, length, own, folders[i]) < PATH_MAX &&
            access(path, F_OK) == 0)
            return fr_library_open(ctx, path);
    fr_fail(ctx, "calls a built-in operator, but there is no %.*s%s" FILE_NAME "; install Ferrule again",
            length, own, folders[0]);
    return NULL;
}

/* Threads that race to open it get the same library. */
const fr_op *find_builtin(fr_context *ctx, const char *name) {
    const fr_library *library = atomic_load(&builtins);
    if (!library) {
        if (!(library = open_builtins(ctx))) return NULL;
        atomic_store(&builtins, library);
    }
    const fr_op *op = fr_library_find(library, name);
    if (!op) fr_fail(ctx, "calls %s, which this Ferrule lacks; upgrade Ferrule", name);
    return op;
}
