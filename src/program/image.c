/* Reads an image's header, and the tables that its programs share. */
#include "image.h"

#include <stdlib.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "an image is read in place");

#define TEXT_OF(value) TEXT_OF_TOKEN(value)
#define TEXT_OF_TOKEN(token) #token

const char *fr_image_layout(void) {
#define TABLE(table, ...) "table " #table ": " #__VA_ARGS__ "\n"
#define MEMBER(name) " " #name
    /* clang-format off */
    return "constant magic: " IMAGE_MAGIC "\nconstant version: " TEXT_OF(IMAGE_VERSION) "\n" IMAGE_TABLES(TABLE)
           "enum role:" IMAGE_ROLES(MEMBER) "\nenum relation:" IMAGE_RELATIONS(MEMBER)
           "\nenum term:" IMAGE_TERMS(MEMBER) "\nenum number:" IMAGE_NUMBERS(MEMBER);
    /* clang-format on */
}

#define TERM(name) TERM_##name,
enum { IMAGE_TERMS(TERM) };
#define SAME_TERM(name) _Static_assert((int)TERM_##name == (int)FR_TERM_##name, "as in program.h");
IMAGE_TERMS(SAME_TERM)

void *image_memory(fr_context *ctx, fr_image *image, int64_t count, size_t size) {
    void *memory = arena_take(&image->memory, (size_t)count * size, 8);
    if (memory) return memset(memory, 0, (size_t)count * size);
    fr_fail(ctx, "out of memory for an image");
    return NULL;
}

static fr_status check_header(fr_context *ctx, const char *bytes, int64_t size) {
    image_header h = {.version = IMAGE_VERSION, .size = sizeof h};
    const size_t present = (size_t)fr_min(size, sizeof h), summed = offsetof(image_header, counts);
    if (size > 0) memcpy(&h, bytes, present);
    if (size < 0 || memcmp(h.magic, IMAGE_MAGIC, (size_t)fr_min(size, sizeof h.magic)) != 0)
        return fr_fail(ctx, "this is not an image of Ferrule's programs, since it does not start as one");
    if (h.version > IMAGE_VERSION)
        return fr_fail(
            ctx,
            "the image is too new: it has version %lld, and this Ferrule reads up to %d; upgrade Ferrule",
            (long long)h.version, IMAGE_VERSION);
    if (size > MOST_IMAGE_BYTES)
        return fr_fail(ctx, "an image may have %d bytes, and this has %lld", MOST_IMAGE_BYTES,
                       (long long)size);
    if (present < sizeof h || size < h.size)
        return fr_fail(ctx, "the image is truncated: it has %lld bytes of %lld", (long long)size,
                       (long long)fr_max(h.size, sizeof h));
    NEED(ctx, h.version >= 1 && size == h.size, "its header has the wrong version or size");
    NEED(ctx, h.crc == crc32_of(bytes + summed, size - (int64_t)summed), "it does not match its checksum");
    return FR_OK;
}

static fr_status find_tables(fr_context *ctx, fr_image *image, const char *next, int64_t left) {
#define FIND(table, ...)                                                                                     \
    NEED(ctx, is_below(image->counts[TABLE_##table], left / (int64_t)sizeof *image->table + 1),              \
         "its table of " #table " does not fit");                                                            \
    image->table = (const row_##table *)next;                                                                \
    next += image->counts[TABLE_##table] * (int64_t)sizeof *image->table;                                    \
    left -= image->counts[TABLE_##table] * (int64_t)sizeof *image->table;
    IMAGE_TABLES(FIND)
    NEED(ctx, left == 0, "bytes follow its tables");
    return FR_OK;
}

static fr_status check_shared_tables(fr_context *ctx, const fr_image *m) {
    const int64_t *counts = m->counts;
    NEED(ctx, counts[TABLE_text] > 0 && text_at(m, counts[TABLE_text] * 8)[-1] == '\0',
         "its text has no end");
    for (const row_libraries *r = m->libraries; r < m->libraries + counts[TABLE_libraries]; r++)
        NEED(ctx, is_text(m, r->name) && is_text(m, r->path), "a library has no name");
    for (const row_operators *r = m->operators; r < m->operators + counts[TABLE_operators]; r++)
        NEED(ctx, is_text(m, r->name) && is_text(m, r->types), "an operator has no name");
    for (const row_weights *r = m->weights; r < m->weights + counts[TABLE_weights]; r++)
        NEED(ctx, is_text(m, r->name) && is_text(m, r->file) && r->offset >= 0 && r->bytes >= 0,
             "a weight has no name or no place");
    for (const row_states *r = m->states; r < m->states + counts[TABLE_states]; r++)
        NEED(ctx, r->axis >= -1 && r->axis < FR_MAX_RANK, "a state has no axis");
    if (counts[TABLE_programs] > MOST_PROGRAMS)
        return fr_fail(ctx, "an image may have %d programs, and this has %lld", MOST_PROGRAMS,
                       (long long)counts[TABLE_programs]);
    return FR_OK;
}

static fr_status copy_tables(fr_context *ctx, fr_image *image, const void *bytes, int64_t size) {
    image_header *header = image_memory(ctx, image, size, 1);
    if (!header) return FR_ERROR;
    memcpy(header, bytes, (size_t)size);
    image->counts = header->counts;
    FR_TRY(find_tables(ctx, image, (const char *)(header + 1), size - (int64_t)sizeof *header));
    return check_shared_tables(ctx, image);
}

fr_image *read_image(fr_context *ctx, const void *bytes, int64_t size) {
    if (check_header(ctx, bytes, size) != FR_OK) return NULL;
    fr_image *image = malloc(sizeof *image);
    if (image) *image = (fr_image){.memory.lasts = true};
    if ((image ? copy_tables(ctx, image, bytes, size) : fr_fail(ctx, "out of memory for an image")) == FR_OK)
        return image;
    fr_image_free(image);
    return NULL;
}

fr_image *fr_image_load(fr_context *ctx, const void *bytes, int64_t size,
                        const fr_library *const *libraries) {
    fr_image *image = read_image(ctx, bytes, size);
    if (!image || link_image(ctx, image, libraries) == FR_OK) return image;
    fr_image_free(image);
    return NULL;
}

void fr_image_free(fr_image *image) {
    if (image) arena_release(&image->memory);
    free(image);
}
