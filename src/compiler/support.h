/* Memory, containers and text. One arena owns everything that a compilation makes. */
#ifndef FERRULEC_SUPPORT_H
#define FERRULEC_SUPPORT_H

#include <ferrule/tensor.h>
#include <stdarg.h>
#include <string.h>

typedef struct arena {
    struct chunk *chunks;
    char *next, *end;
} arena;

/* Zeroed. Exits if memory runs out. */
__attribute__((returns_nonnull)) void *allocate(arena *memory, size_t size);
void release(arena *memory);

#define NEW(memory, type) ((type *)allocate(memory, sizeof(type)))
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

/* NOLINTBEGIN(bugprone-macro-parentheses, bugprone-sizeof-expression) */
#define VECTOR(type)                                                                                         \
    struct {                                                                                                 \
        type *items;                                                                                         \
        int count, capacity;                                                                                 \
    }
#define PUSH(memory, vector, ...)                                                                            \
    ((vector).items =                                                                                        \
         make_room(memory, (vector).items, (vector).count, &(vector).capacity, sizeof *(vector).items),      \
     (vector).items[(vector).count] = (__VA_ARGS__), (void)(vector).count++)
/* The outer loop runs once, and is there to evaluate `vector` once. */
#define EACH(type, item, vector)                                                                             \
    for (__typeof__(vector) item##_all = (vector), *item##_once = &item##_all; item##_once;                  \
         item##_once = NULL)                                                                                 \
        for (type *item = item##_all.items; item && item < item##_all.items + item##_all.count; item++)
/* NOLINTEND(bugprone-macro-parentheses, bugprone-sizeof-expression) */

void *make_room(arena *memory, void *items, int count, int *capacity, size_t size);

typedef VECTOR(const char *) strings;

typedef struct map {
    struct map_entry *entries;
    size_t count, capacity;
} map;

void *map_get(const map *m, const char *key);

/* Returns the value that the key already has, leaving it in place, or else adds this one and returns NULL. */
void *map_add(arena *memory, map *m, const char *key, const void *value);

#define HASH_START UINT64_C(14695981039346656037)
uint64_t hash_text(uint64_t hash, const char *text);

static inline bool same(const char *a, const char *b) { return strcmp(a, b) == 0; }
static inline bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}
static inline bool is_digit(char c) { return c >= '0' && c <= '9'; }
static inline bool is_space(char c) { return c == ' ' || c == '\t' || c == '\n' || c == '\r'; }
static inline bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }

char *copy_text(arena *memory, const char *text, size_t length);
char *format_list(arena *memory, const char *pattern, va_list values);
FR_PRINTF(2, 3) char *format(arena *memory, const char *pattern, ...);
char *upper_case(arena *memory, const char *text);

/* Trimmed, with each run of white space outside quotes made one space. */
char *one_line(arena *memory, const char *text, size_t length);

/* A word list is its words with one space between them. */
bool is_among(const char *word, const char *words);
strings split_words(arena *memory, const char *words);
bool contains(strings list, const char *word);

/* "; did you mean `x`?" for the nearest candidate, or "" if none is near. */
const char *suggest(arena *memory, const char *word, strings candidates);

#endif
