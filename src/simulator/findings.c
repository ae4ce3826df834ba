/* The first thing that went wrong, with the thread and the place in the library's code. */
#define _GNU_SOURCE
#include "simulator.h"

#include <link.h>
#include <stdio.h>

static char finding[768];
static bool pending;

typedef struct image {
    uintptr_t base, begin, end;
} image;

static int find_own_image(struct dl_phdr_info *object, size_t size, void *found) {
    (void)size;
    image loaded = {object->dlpi_addr, UINTPTR_MAX, 0};
    for (int i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        const uintptr_t begin = loaded.base + segment->p_vaddr, end = begin + segment->p_memsz;
        if (segment->p_type == PT_LOAD && begin < loaded.begin) loaded.begin = begin;
        if (segment->p_type == PT_LOAD && end > loaded.end) loaded.end = end;
    }
    *(image *)found = loaded;
    return loaded.begin <= (uintptr_t)finding && (uintptr_t)finding < loaded.end;
}

static const image *own_image(void) {
    static image own;
    if (!own.end) dl_iterate_phdr(find_own_image, &own);
    return &own;
}

bool is_in_library(uintptr_t address) { return own_image()->begin <= address && address < own_image()->end; }

/* A return address belongs to the line after its call. */
uintptr_t offset_in_library(const void *place) { return (uintptr_t)place - 1 - own_image()->base; }

void report(const void *place, const char *format, ...) {
    if (!pending) {
        char what[512];
        va_list values;
        va_start(values, format);
        (void)vsnprintf(what, sizeof what, format, values);
        va_end(values);
        const unsigned long offset = offset_in_library(place);
        if (current)
            (void)snprintf(finding, sizeof finding,
                           "%s, at {%lx}, in thread (%u, %u, %u) of block (%u, %u, %u) of %.80s", what,
                           offset, current->index.x, current->index.y, current->index.z, blockIdx.x,
                           blockIdx.y, blockIdx.z, running.name);
        else
            (void)snprintf(finding, sizeof finding, "%s, at {%lx}", what, offset);
        pending = true;
    }
    if (current) end_launch();
}

const char *pending_finding(void) { return pending ? finding : NULL; }

const char *fr_simulator_finding(void) {
    const char *taken = pending_finding();
    pending = false;
    return taken;
}

void fr_sim_stop(const char *text) { report(CALLER, "%s", text); }
