/* The image, which users store: version 1 cannot change. docs/exporting.md explains it.
 *
 * It is little-endian words of 64 bits. The header is the magic, the version, the size in bytes, the CRC-32
 * of all that follows it, and each table's count of rows. Then come the tables, in order and with no gaps. */
#ifndef FERRULE_PROGRAM_IMAGE_H
#define FERRULE_PROGRAM_IMAGE_H

#include "../runtime/frame.h"

#include <ferrule/program.h>

#define IMAGE_MAGIC "FERRULE\x1a"
#define IMAGE_VERSION 1

/* A name, a path or any other text is its offset in `text`, where a NUL ends it. Each program has the next
 * rows of the tables from `terms` on, as many as it says, and numbers them from 0. */
/* clang-format off */
#define IMAGE_TABLES(X) \
    X(text, eight_bytes) \
    X(libraries, name, path, crc)              /* one with no name only serves a later one */ \
    X(operators, name, types) \
    X(weights, name, file, offset, bytes, crc) \
    X(states, axis)                            /* along which rows are appended, or -1 for a value */ \
    X(programs, function, form, numbers, appended, terms, lists, views, buffers, steps, values, conditions, checks) \
    X(terms, kind, a, b) \
    X(lists, term) \
    X(views, buffer, dtype, rank, geometry) \
    X(buffers, role, source)                   /* a name, or the number of a state or a weight */ \
    X(steps, op) \
    X(values, word)                            /* of each step: its arguments, and its results' views or -1 */ \
    X(conditions, term, relation, text)        /* each holds against 0 */ \
    X(checks, step, view, term, text)          /* before the step, a view of one element equals the term */

/* Buffers come in this order. A program that replaces a state's value writes all of the new one. */
#define IMAGE_ROLES(X) X(argument) X(rows) X(old_value) X(new_value) X(weight) X(result) X(intermediate)
#define IMAGE_RELATIONS(X) X(at_least) X(equal) X(unequal)
#define IMAGE_TERMS(X) X(NUMBER) X(GIVEN) X(ADD) X(MUL) X(FLOOR_DIV) X(MIN) X(MAX)
/* A model's program is given these, and then the sizes of each argument. */
#define IMAGE_NUMBERS(X) X(length) X(capacity)
/* clang-format on */

#define X(table, ...)                                                                                        \
    typedef struct row_##table {                                                                             \
        int64_t __VA_ARGS__;                                                                                 \
    } row_##table;
IMAGE_TABLES(X)
#undef X

#define X(table, ...) TABLE_##table,
enum { IMAGE_TABLES(X) TABLES };
#undef X
#define X(name) ROLE_##name,
enum { IMAGE_ROLES(X) ROLES };
#undef X
#define X(name) RELATION_##name,
enum { IMAGE_RELATIONS(X) RELATIONS };
#undef X
#define X(name) NUMBER_##name,
enum { IMAGE_NUMBERS(X) FIRST_SIZE };
#undef X

enum { MOST_IMAGE_BYTES = 1 << 28, MOST_PROGRAMS = 1 << 10, MOST_STEPS = 1 << 17, MOST_NUMBERS = 1 << 17 };

typedef struct image_header {
    char magic[8];
    int64_t version, size, crc, counts[TABLES];
} image_header;

/* One of an image's, checked and with its operators found. */
typedef struct program {
    fr_program steps;
    const row_programs *row;
    const row_buffers *buffers;
    const row_conditions *conditions;
    const row_checks *checks;
    const char *text;
    int64_t argument_count, first_weight;
} program;

struct fr_image {
    arena memory;
    const int64_t *counts;
#define X(table, ...) const row_##table *table; /* NOLINT(bugprone-macro-parentheses) */
    IMAGE_TABLES(X)
#undef X
    program *linked;
};

static inline const char *text_at(const fr_image *image, int64_t offset) {
    return (const char *)image->text + offset;
}

static inline bool is_below(int64_t value, int64_t end) { return value >= 0 && value < end; }

static inline bool is_text(const fr_image *image, int64_t offset) {
    return is_below(offset, image->counts[TABLE_text] * (int64_t)sizeof *image->text);
}

/* The numbers of the views in a step's argument, or -1 for None. */
static inline fr_ints views_in(const fr_value *value, const char *type) {
    if (!value->absent && is_tensor_list(type)) return value->ints;
    return (fr_ints){&value->integer, !value->absent && *type == FR_TYPE_TENSOR};
}

#define NEED(ctx, condition, what)                                                                           \
    do {                                                                                                     \
        if (!(condition)) return fr_fail(ctx, "the image is damaged: %s", what);                             \
    } while (0)

/* image.c. Checks the header and the tables that the programs share. */
fr_image *read_image(fr_context *ctx, const void *bytes, int64_t size);

/* Zeros that last as long as the image. NULL once it has failed the context. */
void *image_memory(fr_context *ctx, fr_image *image, int64_t count, size_t size);

/* link.c. Finds the operators, and checks each program. `libraries` ends with NULL. */
fr_status link_image(fr_context *ctx, fr_image *image, const fr_library *const *libraries);

/* crc32.c. As zlib's. */
uint32_t crc32_of(const void *data, int64_t size);

#endif
