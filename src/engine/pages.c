#include "pages.h"

#include "mix.h"

#include <stdlib.h>
#include <string.h>

static void unlink_page(pages *p, int64_t number) {
    const page *own = &p->all[number];
    p->all[own->older].newer = own->newer;
    p->all[own->newer].older = own->older;
    p->unused--;
}

static void link_after(pages *p, int64_t number, int64_t older) {
    page *own = &p->all[number];
    own->older = older, own->newer = p->all[older].newer;
    p->all[own->older].newer = p->all[own->newer].older = number;
    p->unused++;
}

bool start_pages(pages *p, int64_t count, int64_t size) {
    *p = (pages){.count = count,
                 .size = size,
                 .bucket_count = count + 1,
                 .all = calloc((size_t)count + 1, sizeof *p->all),
                 .tokens = calloc((size_t)(count * size) + 1, sizeof *p->tokens),
                 .buckets = calloc((size_t)count + 1, sizeof *p->buckets)};
    if (!p->all || !p->tokens || !p->buckets) return false;
    p->all[count].older = p->all[count].newer = count;
    for (int64_t number = count - 1; number >= 0; number--) link_after(p, number, count);
    unpublish_pages(p);
    return true;
}

void free_pages(pages *p) { free(p->all), free(p->tokens), free(p->buckets); }

static int64_t *tokens_in(const pages *p, int64_t number) { return p->tokens + number * p->size; }

static int64_t *bucket_of(const pages *p, prefix before, const int64_t *tokens) {
    uint64_t hash = mix((uint64_t)before.adapter, before.serial);
    for (int64_t i = 0; i < p->size; i++) hash = mix(hash, tokens[i]);
    return &p->buckets[hash % (uint64_t)p->bucket_count];
}

int64_t take_page(pages *p) {
    const int64_t number = p->all[p->count].newer;
    page *own = &p->all[number];
    unlink_page(p, number);
    if (own->serial) {
        int64_t *link = bucket_of(p, own->before, tokens_in(p, number));
        while (*link != number) link = &p->all[*link].next_in_bucket;
        *link = own->next_in_bucket;
    }
    *own = (page){.users = 1};
    return number;
}

void share_page(pages *p, int64_t number) {
    if (p->all[number].users++ == 0) unlink_page(p, number);
}

/* One that holds nothing is the next to be taken, so that little memory is ever touched. */
void release_page(pages *p, int64_t number) {
    if (--p->all[number].users == 0)
        link_after(p, number, p->all[number].serial ? p->all[p->count].older : p->count);
}

int64_t find_page(const pages *p, prefix before, const int64_t *tokens) {
    int64_t number = *bucket_of(p, before, tokens);
    for (; number != NO_PAGE; number = p->all[number].next_in_bucket) {
        const prefix own = p->all[number].before;
        if (own.adapter == before.adapter && own.serial == before.serial &&
            memcmp(tokens_in(p, number), tokens, (size_t)p->size * sizeof *tokens) == 0)
            break;
    }
    return number;
}

prefix publish_page(pages *p, int64_t number, prefix before, const int64_t *tokens) {
    const int64_t other = find_page(p, before, tokens);
    if (other != NO_PAGE) return (prefix){before.adapter, p->all[other].serial};
    int64_t *bucket = bucket_of(p, before, tokens);
    page *own = &p->all[number];
    own->serial = ++p->serials, own->before = before, own->next_in_bucket = *bucket;
    *bucket = number;
    memcpy(tokens_in(p, number), tokens, (size_t)p->size * sizeof *tokens);
    return (prefix){before.adapter, own->serial};
}

void unpublish_pages(pages *p) {
    for (int64_t i = 0; i < p->bucket_count; i++) p->buckets[i] = NO_PAGE;
    for (int64_t number = 0; number < p->count; number++) p->all[number].serial = 0;
}
