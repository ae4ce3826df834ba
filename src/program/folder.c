/* Opens an exported folder: its image, the libraries that it carries, and its weights. */
#define _GNU_SOURCE
#include "folder.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_LIBRARIES = 256 };

static fr_status join(fr_context *ctx, const char *folder, const char *name, char path[PATH_MAX]) {
    NEED(ctx, *name && *name != '/' && !strstr(name, ".."), "it names a file outside its folder");
    if (snprintf(path, PATH_MAX, "%s/%s", folder, name) < PATH_MAX) return FR_OK;
    return fr_fail(ctx, "the path of %.200s is too long", name);
}

static fr_status map_file(fr_context *ctx, const char *folder, const char *name, mapping *file) {
    char path[PATH_MAX];
    FR_TRY(join(ctx, folder, name, path));
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe would never answer */
    struct stat facts;
    void *data = MAP_FAILED;
    if (descriptor >= 0 && fstat(descriptor, &facts) == 0) {
        errno = S_ISDIR(facts.st_mode) ? EISDIR : ENODEV;
        if (S_ISREG(facts.st_mode))
            data = facts.st_size ? mmap(NULL, (size_t)facts.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0)
                                 : NULL;
    }
    const int error = errno;
    if (descriptor >= 0) close(descriptor);
    if (data == MAP_FAILED)
        return error == ENOENT ? fr_fail(ctx, "%s is missing", name)
                               : fr_fail(ctx, "%s cannot be read: %s", name, strerror(error));
    file->data = data, file->size = facts.st_size;
    return FR_OK;
}

static void unmap(const mapping *file) {
    if (file->data) munmap(file->data, (size_t)file->size);
}

static bool is_given(const fr_library *const *libraries, const char *name) {
    while (*libraries && strcmp((*libraries)->name, name) != 0) libraries++;
    return *libraries != NULL;
}

static fr_status load_library(fr_context *ctx, const char *folder, const fr_image *image,
                              const row_libraries *row, const fr_library **library) {
    const char *name = text_at(image, row->path);
    char path[PATH_MAX];
    mapping file = {0};
    FR_TRY(map_file(ctx, folder, name, &file));
    const bool is_whole = crc32_of(file.data, file.size) == row->crc;
    unmap(&file);
    if (!is_whole) return fr_fail(ctx, "%s is truncated or damaged: it does not match its checksum", name);
    FR_TRY(join(ctx, folder, name, path));
    if (*text_at(image, row->name)) return (*library = fr_library_open(ctx, path)) ? FR_OK : FR_ERROR;
    return dlopen(path, RTLD_NOW | RTLD_LOCAL) ? FR_OK : fr_fail(ctx, "cannot load a library: %s", dlerror());
}

static fr_status link_libraries(fr_context *ctx, const char *folder, fr_image *image,
                                const fr_library *const *given, unsigned flags) {
    const fr_library *all[2 * MOST_LIBRARIES + 1] = {0};
    int count = 0;
    for (; given && given[count] && count < MOST_LIBRARIES; count++) all[count] = given[count];
    if ((given && given[count]) || image->counts[TABLE_libraries] > MOST_LIBRARIES)
        return fr_fail(ctx, "a model may have %d libraries", MOST_LIBRARIES);
    for (int64_t i = 0, first = 0; i < image->counts[TABLE_libraries]; i++) {
        const char *name = text_at(image, image->libraries[i].name);
        if (!*name) continue;
        if (is_given(all, name)) first = i + 1;
        if (first <= i && !(flags & FR_TRUST_LIBRARIES)) {
            fr_fail(ctx,
                    "a library is missing: the model needs %s, whose native code in %s is loaded only if you "
                    "trust it: FR_TRUST_LIBRARIES in C, trust_libraries=True in Python, or --trust-libraries",
                    name, text_at(image, image->libraries[i].path));
            return FR_ERROR;
        }
        for (; first <= i; first++)
            FR_TRY(load_library(ctx, folder, image, &image->libraries[first], &all[count]));
        count += all[count] != NULL;
    }
    return link_image(ctx, image, all);
}

static fr_status map_weight(fr_context *ctx, const char *folder, fr_model *model, int64_t index) {
    const row_weights *row = &model->image->weights[index];
    const char *name = text_at(model->image, row->file);
    mapping *file = model->files;
    while (file < model->files + model->file_count && file->name != row->file) file++;
    if (file == model->files + MOST_FILES) return fr_fail(ctx, "a model may have %d files", MOST_FILES);
    if (file == model->files + model->file_count) {
        FR_TRY(map_file(ctx, folder, name, file));
        file->name = row->file;
        model->file_count++;
    }
    if (row->offset > file->size || row->bytes > file->size - row->offset)
        return fr_fail(ctx, "%s is truncated: it has %lld bytes, and ends before %s does", name,
                       (long long)file->size, text_at(model->image, row->name));
    /* So that checking them all reads no more than the files. */
    NEED(ctx, (file->claimed += row->bytes) <= file->size, "its weights overlap");
    model->weights[index] = file->data ? file->data + row->offset : NULL;
    return FR_OK;
}

typedef struct survey {
    const fr_model *model;
    atomic_int_fast64_t damaged;
} survey;

static void sum_weight(void *data, int64_t index, int64_t end, int worker) {
    (void)end, (void)worker;
    survey *s = data;
    const row_weights *row = &s->model->image->weights[index];
    if (crc32_of(s->model->weights[index], row->bytes) != row->crc) atomic_store(&s->damaged, index);
}

static fr_status map_weights(fr_context *ctx, const char *folder, fr_model *model) {
    fr_image *image = model->image;
    const int64_t count = image->counts[TABLE_weights];
    if (!(model->weights = image_memory(ctx, image, count, sizeof *model->weights))) return FR_ERROR;
    for (int64_t i = 0; i < count; i++) FR_TRY(map_weight(ctx, folder, model, i));
    survey s = {model, -1};
    fr_parallel_queue(ctx, count, fr_threads(ctx), sum_weight, &s);
    if (s.damaged < 0) return FR_OK;
    return fr_fail(ctx, "%s is damaged, or was saved again since the export: %s does not match its checksum",
                   text_at(image, image->weights[s.damaged].file),
                   text_at(image, image->weights[s.damaged].name));
}

static fr_status open_model(fr_context *ctx, const char *folder, const fr_library *const *libraries,
                            unsigned flags, fr_model *model) {
    if (flags & ~(unsigned)FR_TRUST_LIBRARIES)
        return fr_fail(ctx, "this Ferrule does not know the flags %u", flags);
    mapping file = {0};
    FR_TRY(map_file(ctx, folder, IMAGE_FILE, &file));
    model->image = read_image(ctx, file.data, file.size);
    unmap(&file);
    if (!model->image) return FR_ERROR;
    FR_TRY(link_libraries(ctx, folder, model->image, libraries, flags));
    return map_weights(ctx, folder, model);
}

fr_model *fr_model_open(fr_context *ctx, const char *folder, const fr_library *const *libraries,
                        unsigned flags) {
    if (!folder || !*folder) {
        fr_fail(ctx, "a model's folder must have a name");
        return NULL;
    }
    fr_model *model = calloc(1, sizeof *model);
    if ((model ? open_model(ctx, folder, libraries, flags, model) : fr_fail(ctx, "out of memory")) == FR_OK)
        return model;
    fr_model_close(model);
    fr_fail(ctx, "%.300s: %s", folder, fr_error(ctx));
    return NULL;
}

void fr_model_close(fr_model *model) {
    if (!model) return;
    for (int i = 0; i < model->file_count; i++) unmap(&model->files[i]);
    fr_image_free(model->image);
    free(model);
}
