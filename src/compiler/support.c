#include "support.h"

#include <stdio.h>
#include <stdlib.h>

enum { CHUNK_SIZE = 1 << 16 };

struct chunk {
    struct chunk *next;
    max_align_t data[];
};

struct map_entry {
    const char *key;
    const void *value;
};

void *allocate(arena *memory, size_t size) {
    size = (size / sizeof(void *) + 1) * sizeof(void *);
    if (!memory->next || size > (size_t)(memory->end - memory->next)) {
        size_t room = size > CHUNK_SIZE ? size : CHUNK_SIZE;
        struct chunk *fresh = calloc(1, sizeof *fresh + room);
        if (!fresh) {
            (void)fputs("ferrulec: out of memory\n", stderr);
            exit(2);
        }
        fresh->next = memory->chunks;
        *memory = (arena){fresh, (char *)fresh->data, (char *)fresh->data + room};
    }
    char *piece = memory->next;
    memory->next = piece + size;
    return piece;
}

void release(arena *memory) {
    for (struct chunk *chunk = memory->chunks, *next; chunk; chunk = next) {
        next = chunk->next;
        free(chunk);
    }
    *memory = (arena){0};
}

void *make_room(arena *memory, void *items, int count, int *capacity, size_t size) {
    if (count < *capacity) return items;
    *capacity = *capacity ? 2 * *capacity : 4;
    void *grown = allocate(memory, (size_t)*capacity * size);
    return count ? memcpy(grown, items, (size_t)count * size) : grown;
}

uint64_t hash_text(uint64_t hash, const char *text) {
    do hash = (hash ^ (unsigned char)*text) * UINT64_C(1099511628211);
    while (*text++);
    return hash;
}

static struct map_entry *slot_of(const map *m, const char *key) {
    size_t at = (hash_text(HASH_START, key) >> 16) % m->capacity;
    while (m->entries[at].key && !same(m->entries[at].key, key)) at = (at + 1) % m->capacity;
    return &m->entries[at];
}

void *map_get(const map *m, const char *key) { return m->capacity ? (void *)slot_of(m, key)->value : NULL; }

void *map_add(arena *memory, map *m, const char *key, const void *value) {
    if (2 * m->count >= m->capacity) {
        map old = *m;
        m->capacity = old.capacity ? 4 * old.capacity : 16;
        m->entries = allocate(memory, m->capacity * sizeof *m->entries);
        for (size_t i = 0; i < old.capacity; i++)
            if (old.entries[i].key) *slot_of(m, old.entries[i].key) = old.entries[i];
    }
    struct map_entry *slot = slot_of(m, key);
    if (slot->key) return (void *)slot->value;
    *slot = (struct map_entry){key, value};
    m->count++;
    return NULL;
}

char *copy_text(arena *memory, const char *text, size_t length) {
    return memcpy(allocate(memory, length + 1), text, length);
}

char *format_list(arena *memory, const char *pattern, va_list values) {
    char small[256];
    va_list again;
    va_copy(again, values);
    size_t length = (size_t)fr_max(vsnprintf(small, sizeof small, pattern, again), 0);
    va_end(again);
    if (length < sizeof small) return copy_text(memory, small, length);
    char *text = allocate(memory, length + 1);
    (void)vsnprintf(text, length + 1, pattern, values);
    return text;
}

char *format(arena *memory, const char *pattern, ...) {
    va_list values;
    va_start(values, pattern);
    char *text = format_list(memory, pattern, values);
    va_end(values);
    return text;
}

char *upper_case(arena *memory, const char *text) {
    char *upper = copy_text(memory, text, strlen(text));
    for (char *c = upper; *c; c++) {
        if (!is_letter(*c) && !is_digit(*c)) *c = '_';
        if (*c >= 'a') *c -= 'a' - 'A';
    }
    return upper;
}

char *one_line(arena *memory, const char *text, size_t length) {
    char *line = allocate(memory, length + 1), quote = 0;
    size_t used = 0;
    bool after_space = false;
    for (size_t i = 0; i < length; i++) {
        char c = text[i];
        if (!quote && is_space(c)) {
            after_space = used > 0;
            continue;
        }
        if (after_space) line[used++] = ' ';
        after_space = false;
        line[used++] = c;
        if (quote && c == '\\' && i + 1 < length)
            line[used++] = text[++i];
        else if (c == quote)
            quote = 0;
        else if (!quote && (c == '"' || c == '\''))
            quote = c;
    }
    return line;
}

bool is_among(const char *word, const char *words) {
    size_t length = strlen(word);
    if (length == 0 || strchr(word, ' ')) return false;
    for (const char *at = words; (at = strstr(at, word)); at++)
        if ((at == words || at[-1] == ' ') && (at[length] == ' ' || !at[length])) return true;
    return false;
}

strings split_words(arena *memory, const char *words) {
    strings list = {0};
    while (*words) {
        size_t length = strcspn(words, " ");
        PUSH(memory, list, copy_text(memory, words, length));
        words += length + (words[length] == ' ');
    }
    return list;
}

bool contains(strings list, const char *word) {
    EACH (const char *, item, list)
        if (same(*item, word)) return true;
    return false;
}

enum { LONGEST_SUGGESTION = 48 };

/* Edits between two words, ignoring case, with a swap of neighbours as one. */
static int distance(const char *a, int a_length, const char *b, int b_length) {
    int cost[LONGEST_SUGGESTION + 1][LONGEST_SUGGESTION + 1];
    for (int i = 0; i <= a_length; i++) {
        for (int j = 0; j <= b_length; j++) {
            if (i == 0 || j == 0) {
                cost[i][j] = i + j;
                continue;
            }
            int64_t best = fr_min(fr_min(cost[i - 1][j], cost[i][j - 1]) + 1,
                                  cost[i - 1][j - 1] + ((a[i - 1] | 32) != (b[j - 1] | 32)));
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = fr_min(best, cost[i - 2][j - 2] + 1);
            cost[i][j] = (int)best;
        }
    }
    return cost[a_length][b_length];
}

const char *suggest(arena *memory, const char *word, strings candidates) {
    size_t length = strlen(word);
    const char *nearest = NULL;
    int least = (int)(length + 1) / 3 + 1;
    EACH (const char *, candidate, candidates) {
        size_t other = strlen(*candidate);
        if (length > LONGEST_SUGGESTION || other > LONGEST_SUGGESTION || same(word, *candidate)) continue;
        int edits = distance(word, (int)length, *candidate, (int)other);
        if (edits >= least) continue;
        least = edits;
        nearest = *candidate;
    }
    return nearest ? format(memory, "; did you mean `%s`?", nearest) : "";
}
