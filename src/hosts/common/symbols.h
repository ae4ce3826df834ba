#ifndef FERRULE_HOSTS_SYMBOLS_H
#define FERRULE_HOSTS_SYMBOLS_H

#include <dlfcn.h>
#include <stdbool.h>
#include <string.h>

/* dlsym, into the pointer at `function`. */
static inline bool find_symbol(void *library, const char *name, void *function) {
    void *symbol = dlsym(library, name);
    memcpy(function, &symbol, sizeof symbol);
    return symbol != NULL;
}

#endif
