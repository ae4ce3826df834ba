/* Memory that lasts for one call. Each thread keeps its blocks for later calls, because the first touch of
 * fresh pages is several times slower than the kernels that use them. */
#include "context.h"

#include <pthread.h>
#include <stdlib.h>

#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define SANITIZED 1
#endif
#endif
#if defined(__SANITIZE_ADDRESS__) && !defined(SANITIZED)
#define SANITIZED 1
#endif

enum {
    HEADER = 64,
    SMALLEST_BLOCK = 64 << 10,
    SMALLEST_LASTING = 2 << 10,
    KEPT_BYTES = 64 << 20,
    KEPT_BLOCKS = 16
};

struct block {
    block *next;
    size_t size;
};

static pthread_key_t spare_key;
static pthread_once_t spare_once = PTHREAD_ONCE_INIT;
static bool has_spare_key;

static void free_blocks(void *first) {
    for (block *b = first, *next; b; b = next) {
        next = b->next;
        free(b);
    }
}

static void create_spare_key(void) {
#ifndef SANITIZED
    has_spare_key = pthread_key_create(&spare_key, free_blocks) == 0;
#endif
}

static block *spare_blocks(void) {
    pthread_once(&spare_once, create_spare_key);
    return has_spare_key ? pthread_getspecific(spare_key) : NULL;
}

static block *new_block(size_t size) {
    void *memory;
    if (posix_memalign(&memory, HEADER, HEADER + size) != 0) return NULL;
    ((block *)memory)->size = size;
    return memory;
}

/* The smallest spare block that is large enough, or a new one. */
static block *find_block(size_t size) {
    block *first = spare_blocks(), **best = NULL;
    for (block **link = &first; *link; link = &(*link)->next)
        if ((*link)->size >= size && (!best || (*link)->size < (*best)->size)) best = link;
    if (best) {
        block *found = *best;
        *best = found->next;
        pthread_setspecific(spare_key, first);
        return found;
    }
    return new_block(size);
}

void *arena_take(arena *memory, size_t bytes, size_t alignment) {
#ifdef SANITIZED
    /* A block for each request lets the sanitizer see an overrun. */
    (void)alignment;
    size_t size = bytes;
#else
    size_t skip = -(uintptr_t)memory->next & (alignment - 1);
    if (memory->next && skip + bytes <= (size_t)(memory->end - memory->next)) {
        memory->next += skip + bytes;
        return memory->next - bytes;
    }
    /* Rounding up lets a request that grows a little with each call find its block again. */
    const size_t unit = memory->lasts ? SMALLEST_LASTING : SMALLEST_BLOCK, size = (bytes / unit + 1) * unit;
#endif
    block *fresh = memory->lasts ? new_block(size) : find_block(size);
    if (!fresh) return NULL;
    fresh->next = memory->blocks;
    memory->blocks = fresh;
    char *start = (char *)fresh + HEADER;
    memory->next = start + bytes;
    memory->end = start + fresh->size;
    return start;
}

void arena_release(arena *memory) {
    if (!memory->blocks) return;
    if (memory->lasts) {
        free_blocks(memory->blocks);
        *memory = (arena){.lasts = true};
        return;
    }
    block **link = &memory->blocks;
    while (*link) link = &(*link)->next;
    *link = spare_blocks();

    size_t bytes = 0, count = 0;
    for (link = &memory->blocks; *link;) {
        block *b = *link;
        if (count < KEPT_BLOCKS && bytes + b->size <= KEPT_BYTES) {
            bytes += b->size;
            count++;
            link = &b->next;
        } else {
            *link = b->next;
            free(b);
        }
    }
    if (!has_spare_key || pthread_setspecific(spare_key, memory->blocks) != 0) free_blocks(memory->blocks);
    memory->blocks = NULL;
}
