/* Who uses each page of a KV cache, and which prefix it holds.
 *
 * A prefix has a serial number, which no other ever gets. A page is found by the serial of all that comes
 * before it and by its own tokens, which are compared in full. */
#ifndef FERRULE_ENGINE_PAGES_H
#define FERRULE_ENGINE_PAGES_H

#include <stdbool.h>
#include <stdint.h>

enum { NO_PAGE = -1 };

typedef struct prefix {
    int64_t adapter, serial; /* 0 for the empty one */
} prefix;

typedef struct page {
    int64_t users;
    int64_t serial; /* 0 unless it is published */
    prefix before;
    int64_t next_in_bucket, older, newer;
    bool has_draft_rows;
} page;

typedef struct pages {
    int64_t count, size, unused, serials, bucket_count;
    page *all;       /* and one more, which closes the ring of the unused ones */
    int64_t *tokens; /* [count, size] */
    int64_t *buckets;
} pages;

bool start_pages(pages *p, int64_t count, int64_t size);
void free_pages(pages *p);

/* One that holds nothing, or else the prefix that has gone unused longest. Some page must be unused. */
int64_t take_page(pages *p);
void share_page(pages *p, int64_t number);
void release_page(pages *p, int64_t number);

int64_t find_page(const pages *p, prefix before, const int64_t *tokens);

/* Gives the longer prefix. If another page holds that already, this one stays private. */
prefix publish_page(pages *p, int64_t number, prefix before, const int64_t *tokens);
void unpublish_pages(pages *p);

#endif
