/* Reads a manifest's top level, and the manifests that it includes. */
#include "model.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

#define C_OR_CPP ".c .cc .cpp .cxx"

typedef struct reading {
    compiler *c;
    library *lib;
    VECTOR(struct stat) seen;
    bool extended; /* of such a manifest only the declarations are wanted */
} reading;

static void read_file(reading *r, const char *path, const char *folder, span from, const char *ns);

static const char *folder_of(arena *memory, const char *path) {
    const char *slash = strrchr(path, '/');
    return copy_text(memory, path, slash ? (size_t)(slash + 1 - path) : 0);
}

static const char *beneath(arena *memory, const char *folder, const char *path) {
    return *path == '/' ? path : format(memory, "%s%s", folder, path);
}

located locate(compiler *c, const node *n, const char *path) {
    return (located){beneath(c->memory, n->file->folder, path), at(n)};
}

static bool has_suffix(const char *path, const char *suffixes) {
    const char *dot = strrchr(path, '.');
    return dot && is_among(dot, suffixes);
}

static void read_build_item(compiler *c, library *lib, const char *key, const node *item) {
    const char *text = as_text(c, item, format(c->memory, "an item of `%s`", key));
    if (!text) return;
    located place = locate(c, item, text);
    if (same(key, "sources")) {
        if (!has_suffix(text, C_OR_CPP " .cu .s .S .o .a"))
            error(c, at(item), "a source is a .c, .cc, .cpp, .cxx, .cu, .s, .S, .o or .a file");
        PUSH(c->memory, lib->sources, place);
    } else if (same(key, "tiered_sources")) {
        if (!has_suffix(text, C_OR_CPP)) error(c, at(item), "a tiered source is a C or C++ file");
        PUSH(c->memory, lib->tiered_sources, place);
    } else if (same(key, "include_dirs")) {
        PUSH(c->memory, lib->include_dirs, place);
    } else if (same(key, "library_dirs")) {
        PUSH(c->memory, lib->library_dirs, place);
    } else if (same(key, "libraries")) {
        if (*text == '-')
            error(c, at(item),
                  "give a library's name, such as `m`, or its path; flags belong under `ldflags`");
        PUSH(c->memory, lib->libraries,
             strchr(text, '/') || has_suffix(text, ".a .so") ? beneath(c->memory, "./", place.path) : text);
    } else {
        strings *flags = same(key, "cflags")     ? &lib->cflags
                         : same(key, "cxxflags") ? &lib->cxxflags
                         : same(key, "ldflags")  ? &lib->ldflags
                                                 : &lib->nvcc_flags;
        PUSH(c->memory, *flags, text);
    }
}

static void read_typed_sources(compiler *c, library *lib, const node *mapping) {
    const named_texts lists = read_named_texts(c, mapping, "`typed_sources`");
    EACH (named_text, files, lists) {
        const char *variable = files->name.text;
        if (!contains(lib->typed_variables, variable)) PUSH(c->memory, lib->typed_variables, variable);
        EACH (const node *, item, as_list(c, files->text, "a variable's typed sources")->children) {
            const char *path = as_text(c, *item, "a typed source");
            if (path && !has_suffix(path, C_OR_CPP " .cu"))
                error(c, at(*item), "a typed source is a C, C++ or CUDA file");
            if (path) PUSH(c->memory, lib->typed_sources, (typed_source){locate(c, *item, path), variable});
        }
    }
    if (lib->typed_variables.count > MAX_NESTING || lib->typed_sources.count > MAX_ENTRY_ITEMS) {
        error(c, at(mapping), "a library has at most %d typed sources, of %d variables", MAX_ENTRY_ITEMS,
              MAX_NESTING);
        lib->typed_variables.count = lib->typed_sources.count = 0;
    }
}

static void read_layers(compiler *c, library *lib, const node *n) {
    const char *path = as_text(c, n, "`layers`");
    if (path && lib->layers.name)
        error(c, at(n), "a library has one file of `layers`");
    else if (path && !has_suffix(path, ".py"))
        error(c, at(n), "`layers` names a Python file, such as layers.py");
    else if (path)
        lib->layers = (python_function){add_python_file(c, lib, n, path), "", at(n)};
}

static named_texts read_shared_types(compiler *c, const node *mapping) {
    const named_texts types = read_named_texts(c, mapping, "`types`");
    if (types.count <= MAX_ENTRY_ITEMS) return types;
    error(c, at(mapping), "`types` has more than the limit of %d items", MAX_ENTRY_ITEMS);
    return (named_texts){0};
}

static const char *read_namespace(compiler *c, const node *n) {
    lexer l = start_lexer(c, n, "`namespace`");
    const char *ns = expect_name(&l, "a name");
    return expect_end(&l) ? ns : "invalid";
}

static void read_entries(reading *r, const node *entries, const char *what, const op *defaults) {
    EACH (const node *, entry, as_list(r->c, entries, what)->children)
        read_entry(r->c, r->lib, *entry, defaults);
}

static void read_include(reading *r, const node *item, const char *what, const char *ns) {
    arena *memory = r->c->memory;
    const char *path = as_text(r->c, item, what);
    if (path)
        read_file(r, beneath(memory, folder_of(memory, item->file->path), path),
                  folder_of(memory, beneath(memory, item->file->folder, path)), at(item), ns);
}

static void read_extension(reading *r, const node *root, const char *ns) {
    const node *base = lookup(root, "extends");
    if (root->file->number > 0) {
        error(r->c, at(base), "a manifest with `extends` cannot be included or extended");
        return;
    }
    EACH_PAIR (key, value, root)
        if (is_among(key->text,
                     "include layers allocator custom custom_autograd supported official autograd"))
            error(r->c, at(key), "a manifest with `extends` only adds kernels, so it has no `%s`", key->text);
    r->extended = true;
    read_include(r, base, "`extends`", ns);
    r->extended = false;
    if (r->c->errors) return;
    r->lib->extends = base->text;
    extend_operators(r->c, r->lib, lookup(root, "ops"));
}

static void read_root(reading *r, const node *root, const char *ns) {
    compiler *c = r->c;
    library *lib = r->lib;
    op defaults = {.ns = ns, .foreign = is_foreign_manifest(root), .default_backend = FR_BACKEND_COMPOSITE};
    if (root->kind == SEQUENCE) {
        read_entries(r, root, "the manifest", &defaults);
        return;
    }
    root = as_mapping(c, root, "a manifest");
    const node *own = lookup(root, "namespace");
    if (own) defaults.ns = read_namespace(c, own);
    defaults.shared_types = read_shared_types(c, lookup(root, "types"));
    const bool extends = lookup(root, "extends") != NULL, has_allocator = lookup(root, "allocator") != NULL;
    if (!lib->name && (own || !extends)) lib->name = defaults.ns;
    if (extends) read_extension(r, root, defaults.ns);
    if (has_allocator && !r->extended) read_allocator(c, lib, root);

    EACH_PAIR (key, value, root) {
        const char *what = format(c->memory, "`%s`", key->text);
        if (is_among(key->text, "namespace types extends allocator supported official autograd") ||
            (extends && same(key->text, "ops")) || (has_allocator && is_among(key->text, "backend fallback")))
            continue;
        if (is_among(key->text, "ops custom custom_autograd")) {
            defaults.python_keywords = !same(key->text, "ops");
            defaults.default_backend =
                same(key->text, "ops") ? FR_BACKEND_COMPOSITE : FR_BACKEND_PRIVATE_USE1;
            read_entries(r, value, what, &defaults);
        } else if (same(key->text, "include")) {
            EACH (const node *, item, as_list(c, value, what)->children)
                read_include(r, *item, "an item of `include`", defaults.ns);
        } else if (same(key->text, "doc")) {
            if (root->file->number == 0) lib->doc = as_text(c, value, what);
        } else if (same(key->text, "layers")) {
            if (!r->extended) read_layers(c, lib, value);
        } else if (!is_among(key->text, manifest_keys(c))) {
            report_manifest_key(c, key, manifest_keys(c), defaults.foreign);
        } else if (same(key->text, "typed_sources")) {
            if (!r->extended) read_typed_sources(c, lib, value);
        } else if (!r->extended) {
            EACH (const node *, item, as_list(c, value, what)->children)
                read_build_item(c, lib, key->text, *item);
        }
    }
    if (!r->extended) read_aten_entries(c, lib, root);
}

static const node *parse_text(reading *r, source given) {
    source *file = NEW(r->c->memory, source);
    *file = given;
    file->number = r->lib->manifests.count;
    PUSH(r->c->memory, r->lib->manifests, file);
    return parse_yaml(r->c, file);
}

static bool may_read(reading *r, const char *path, span from, struct stat *status) {
    if (stat(path, status) != 0) return error(r->c, from, "cannot read %s: %s", path, strerror(errno));
    if (!S_ISREG(status->st_mode)) return error(r->c, from, "%s is not a regular file", path);
    if (status->st_size > MAX_FILE_BYTES)
        return error(r->c, from, "%s is larger than the limit of %d MiB", path, MAX_FILE_BYTES >> 20);
    if (r->seen.count == MAX_MANIFESTS)
        return error(r->c, from, "a library has at most %d manifests", MAX_MANIFESTS);
    EACH (struct stat, other, r->seen)
        if (other->st_dev == status->st_dev && other->st_ino == status->st_ino)
            return error(r->c, from, "%s is already part of this library", path);
    PUSH(r->c->memory, r->seen, *status);
    return true;
}

static const node *parse_file(reading *r, const char *path, const char *folder, span from) {
    struct stat status;
    if (!may_read(r, path, from, &status)) return NULL;
    FILE *stream = fopen(path, "rb");
    if (!stream) {
        error(r->c, from, "cannot read %s: %s", path, strerror(errno));
        return NULL;
    }
    char *text = allocate(r->c->memory, (size_t)status.st_size + 1);
    size_t size = fread(text, 1, (size_t)status.st_size, stream);
    bool failed = ferror(stream);
    (void)fclose(stream);
    if (!failed) return parse_text(r, (source){.path = path, .folder = folder, .text = text, .size = size});
    error(r->c, from, "cannot read %s", path);
    return NULL;
}

static void read_file(reading *r, const char *path, const char *folder, span from, const char *ns) {
    const node *root = parse_file(r, path, folder, from);
    if (root) read_root(r, root, ns);
}

const node *read_yaml_file(compiler *c, library *lib, const char *path) {
    return parse_file(&(reading){.c = c, .lib = lib}, path, folder_of(c->memory, path), at(NULL));
}

void read_manifest_file(compiler *c, library *lib, const char *path) {
    read_file(&(reading){.c = c, .lib = lib}, path, "", at(NULL), lib->given_namespace);
}

void read_manifest_text(compiler *c, library *lib, const char *path, const char *text, size_t size) {
    source file = {.path = path, .folder = "", .text = copy_text(c->memory, text, size), .size = size};
    reading r = {.c = c, .lib = lib};
    const node *root = parse_text(&r, file);
    if (root) read_root(&r, root, lib->given_namespace);
}
