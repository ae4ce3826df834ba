/* What is device memory, and the check of each load and store: its bounds, its side, and races. */
#include "simulator.h"

#include <stdlib.h>
#include <string.h>

/* An address this close to a region is taken to have been meant for it. */
enum { NEAR = 1 << 20, THREAD_BITS = 16 };

static region *regions;

bool map_region(const void *owner, const char *name, const void *begin, size_t bytes, memory_kind kind) {
    region *r = malloc(sizeof *r);
    if (!r) return false;
    *r = (region){regions, (uintptr_t)begin, bytes, name, owner, kind, NULL, 0};
    regions = r;
    return true;
}

bool unmap_regions(const void *owner) {
    bool found = false;
    for (region **link = &regions; *link;) {
        region *r = *link;
        if (r->owner != owner) {
            link = &r->next;
            continue;
        }
        *link = r->next;
        free(r->writes);
        free(r);
        found = true;
    }
    return found;
}

static bool holds(const region *r, uintptr_t address, size_t bytes) {
    return address - r->begin < r->bytes && bytes <= r->bytes - (address - r->begin);
}

region *find_region(uintptr_t address, size_t bytes) {
    region *r = regions;
    while (r && !holds(r, address, bytes)) r = r->next;
    return r;
}

static uintptr_t distance(const region *r, uintptr_t address) {
    return address < r->begin              ? r->begin - address
           : address - r->begin < r->bytes ? 0
                                           : address - r->begin - r->bytes;
}

static const char *name_of(const region *r) { return r->name ? r->name : "a result or scratch"; }

static void report_stray(const region *near, uintptr_t address, size_t bytes, unsigned how,
                         const void *place) {
    const char *verb = how & WRITE ? "write" : "read";
    for (const region *r = near ? NULL : regions; r; r = r->next)
        if (distance(r, address) < (near ? distance(near, address) : NEAR)) near = r;
    if (!near)
        report(place,
               "host memory on the device: a %s of %zu bytes at %#lx, which is in no tensor. The kernel's "
               "struct, and each tensor's sizes and strides, are on the host",
               verb, bytes, (unsigned long)address);
    else
        report(place, "%s out of bounds: %zu bytes at offset %lld of %s%s, which has %zu", verb, bytes,
               (long long)(address - near->begin), near->kind == SHARED ? "__shared__ " : "", name_of(near),
               near->bytes);
}

static bool is_ordered(uint64_t write) {
    const uint64_t when = write >> THREAD_BITS;
    const int writer = (int)(write & ((1 << THREAD_BITS) - 1));
    /* A fence is taken on trust, as part of some protocol of flags. */
    if (when < running.began || when < running.last_fence) return true;
    if (when < running.block_began) return false;
    if (writer == current->number || when < running.last_barrier) return true;
    return writer / WARP == current->number / WARP &&
           (when < running.warp_met[writer / WARP] || when < current->met[writer % WARP]);
}

/* A read that comes before a racing write goes unseen, but comes after it when the order is reversed. */
static void check_race(region *r, size_t offset, size_t bytes, unsigned how, const void *place) {
    if (how & WRITE) {
        if (!r->writes)
            r->writes = calloc(r->kind == SHARED && r->owner ? MOST_SHARED : r->bytes, sizeof *r->writes);
        for (size_t i = 0; r->writes && i < bytes; i++)
            r->writes[offset + i] = running.now << THREAD_BITS | (uint64_t)current->number;
        return;
    }
    for (size_t i = offset; r->writes && i < offset + bytes; i++) {
        const uint64_t write = r->writes[i];
        if ((i > offset && write == r->writes[i - 1]) || is_ordered(write)) continue;
        if (write >> THREAD_BITS >= running.block_began)
            report(place, "race: offset %zu of %s%s is read with no barrier since thread %d wrote it", i,
                   r->kind == SHARED ? "__shared__ " : "", name_of(r),
                   (int)(write & ((1 << THREAD_BITS) - 1)));
        else if (r->kind != SHARED)
            report(place, "race: offset %zu of %s is read in the launch in which another block writes it", i,
                   name_of(r));
    }
}

void check_access(const volatile void *pointer, size_t bytes, unsigned how, const void *place) {
    const uintptr_t address = (uintptr_t)pointer;
    if (!current) {
        const region *r = find_region(address, 1);
        if (r && r->kind == GLOBAL && bytes > 0)
            report(place, "device memory on the host: host code %s %s", how & WRITE ? "writes" : "reads",
                   name_of(r));
        return;
    }
    /* So that a thread that spins on a flag lets the one that sets it run. */
    if (how == (READ | SYNCHRONISES)) fr_sim_yield();
    /* A library's own data stands for __device__ and __constant__ variables. */
    if (is_on_a_stack(address) || is_in_library(address) || bytes == 0) return;
    region *r = is_shared(address) ? shared_variable(address, place) : find_region(address, bytes);
    if (!r || !holds(r, address, bytes))
        report_stray(r, address, bytes, how, place);
    else if (r->kind != PINNED && !(how & SYNCHRONISES))
        check_race(r, address - r->begin, bytes, how, place);
}

void fr_sim_before_atomic(const void *address, size_t bytes) {
    if ((uintptr_t)address % bytes)
        report(
            CALLER,
            "misaligned access: an atomic of %zu bytes at %p; use one as wide as the elements, or align it",
            bytes, address);
    check_access(address, bytes, WRITE | SYNCHRONISES, CALLER);
    fr_sim_yield();
}

void *fr_sim_memcpy(void *to, const void *from, size_t bytes) {
    check_access(from, bytes, READ, CALLER);
    check_access(to, bytes, WRITE, CALLER);
    return memmove(to, from, bytes);
}

void *fr_sim_memset(void *to, int byte, size_t bytes) {
    check_access(to, bytes, WRITE, CALLER);
    return memset(to, byte, bytes);
}
